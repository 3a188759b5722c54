"""`fit` on small data of one shape, so that the tests share their programs."""

from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from hmmlearn import hmm

import hmmfix as hf

FORMATS = Path(__file__).parent / "formats"
RNG = np.random.default_rng(0)
STATES = np.cumsum(RNG.random(400) < 0.05) % 2
COUNTS = RNG.poisson(np.array([10, 16])[STATES])
REALS = RNG.normal(0, np.array([0.01, 0.03])[STATES])
START = hf.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], hf.Poisson([20.1, 9.3]))


def fit_counts(**options):
    return hf.fit(COUNTS, 2, emission="poisson", **options)


def assert_identical(first, second):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.fixture(scope="module")
def optimum():
    """What hmmlearn reaches from the true parameters."""
    peer = hmm.PoissonHMM(2, n_iter=500, tol=1e-9, init_params="")
    peer.startprob_, peer.transmat_ = np.array([0.5, 0.5]), np.array([[0.95, 0.05], [0.05, 0.95]])
    peer.lambdas_ = np.array([[10.0], [16.0]])
    return peer.fit(COUNTS[:, None])


@pytest.mark.parametrize("method", ["auto", "stepwise", "gradient"])
def test_each_method_reaches_the_optimum(method, optimum):
    fit = fit_counts(method=method)
    assert fit.log_likelihood == pytest.approx(optimum.score(COUNTS[:, None]), abs=1e-3)
    np.testing.assert_allclose(fit.model.emission.rates, optimum.lambdas_[:, 0], atol=2e-3)
    assert (fit.status, fit.converged, fit.family, fit.model.dtype) == (
        "converged",
        True,
        "poisson",
        np.float32,
    )
    assert fit.history[-1].loss == pytest.approx(-fit.log_likelihood / 400, abs=1e-6)
    assert (fit.aic, fit.bic) == pytest.approx(
        (optimum.aic(COUNTS[:, None]), optimum.bic(COUNTS[:, None])), abs=2e-3
    )


def test_a_seed_fixes_the_model_and_every_seed_the_order():
    assert_identical(fit_counts(seed=3).model, fit_counts(seed=3).model)
    for seed in range(4):
        fit = fit_counts(seed=seed)
        assert fit.model.emission.rates[0] < fit.model.emission.rates[1]
        assert 1 < fit.starts_agreed <= fit.starts
        assert (np.diff([record.loss for record in fit.history]) < 1e-7).all()


def test_units_do_not_matter():
    raw, moved = hf.fit(REALS, 2), hf.fit(1e9 + 100 * REALS, 2)
    np.testing.assert_allclose(
        moved.model.emission.covariances, 1e4 * raw.model.emission.covariances, rtol=1e-3
    )
    assert moved.log_likelihood == pytest.approx(raw.log_likelihood - 400 * np.log(100), abs=1e-3)
    np.testing.assert_array_equal(
        hf.viterbi(raw.model, REALS).path, hf.viterbi(moved.model, 1e9 + 100 * REALS).path
    )


def test_tied_values_do_not_win_by_collapsing():
    tied = np.where(np.arange(400) % 12 == 0, 0.02, REALS)
    fit = hf.fit(tied, 2)
    assert fit.status == "converged"
    assert fit.model.emission.covariances.min() > 1e-5


def test_the_status_says_what_is_wrong():
    assert hf.fit(np.full(400, 2.5), 2).status == "no better than one state"
    assert hf.fit(RNG.poisson(12, 400), 2, emission="poisson").status == "no better than one state"
    assert fit_counts(start=START.evolve(emission=hf.Poisson([12, 900]))).status == "unused state"
    short = fit_counts(start=START, max_iterations=2)
    assert (short.status, short.converged) == ("out of iterations", False)
    twice = hf.em_step(hf.em_step(START, COUNTS).model, COUNTS).model
    np.testing.assert_allclose(short.model.emission.rates, twice.emission.rates, rtol=1e-5)


@pytest.mark.parametrize("method", ["em", "gradient"])
@pytest.mark.slow
def test_frozen_parts_and_zeros_are_kept(method):
    fit = fit_counts(start=START, frozen=["emission", "initial"], method=method)
    assert_identical((fit.model.emission, fit.model.initial), (START.emission, START.initial))
    assert fit.num_parameters == 2
    assert fit.log_likelihood > hf.log_likelihood(START, COUNTS) + 1
    onward = fit_counts(start=hf.HMM([1, 0], [[0.9, 0.1], [0, 1]], START.emission), method=method).model
    assert (onward.initial[1], onward.transition[1, 0]) == (0, 0)


def test_variances_are_taken_about_frozen_means():
    start = hf.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], hf.Gaussian([0.0031, -0.0017], [1e-4, 1e-3]))
    model = hf.fit(REALS, 2, start=start, frozen="means").model
    np.testing.assert_array_equal(model.emission.means, start.emission.means)
    weights = hf.smooth(model, REALS).smoothed
    expected = (weights * (REALS[:, None] - start.emission.means) ** 2).sum(0) / weights.sum(0)
    np.testing.assert_allclose(model.emission.covariances, expected, rtol=1e-3)


def test_labels_and_priors_give_the_counted_answer():
    fit = fit_counts(labels=np.array(["calm", "busy"])[STATES], prior=hf.Prior(transition=1, sticky=30))
    assert fit.state_names == ("busy", "calm")
    pairs = np.histogram2d(1 - STATES[:-1], 1 - STATES[1:], 2)[0] + 1 + 30 * np.eye(2)
    np.testing.assert_allclose(fit.model.transition, pairs / pairs.sum(1, keepdims=True), atol=1e-6)
    np.testing.assert_allclose(
        fit.model.emission.rates, [COUNTS[s == STATES].mean() for s in (1, 0)], rtol=1e-6
    )
    assert fit.log_likelihood == pytest.approx(hf.log_likelihood(fit.model, COUNTS), rel=1e-6)


def test_a_few_labels_fix_the_order():
    fit = fit_counts(labels=np.where(np.arange(400) % 40 == 0, 1 - STATES, -1))
    np.testing.assert_allclose(fit.model.emission.rates, [16, 10], atol=0.7)


def test_validation_keeps_the_best_model_on_the_way():
    held_out = np.random.default_rng(1).poisson(np.array([20, 9])[STATES])
    fit = fit_counts(start=START, validation=held_out)
    scores = [record.validation_log_likelihood for record in fit.history]
    assert fit.status == "stopped early"
    assert hf.log_likelihood(fit.model, held_out) == pytest.approx(max(scores), rel=1e-6)
    assert scores[-1] < max(scores)


@pytest.mark.parametrize("method", ["em", "gradient"])
def test_an_interrupted_fit_keeps_its_model_and_resumes_to_the_same_end(method, tmp_path):
    calls = []

    def interrupt(description, done, total):
        calls.append(done)
        assert done <= total
        if len(calls) == 6:
            raise KeyboardInterrupt

    path = tmp_path / "fit.safetensors"
    stopped = fit_counts(method=method, checkpoint=path, progress=interrupt)
    assert (stopped.status, stopped.converged) == ("interrupted", False)
    assert np.isfinite(stopped.log_likelihood)
    resumed, straight = (
        fit_counts(method=method, checkpoint=path, progress=interrupt),
        fit_counts(method=method),
    )
    assert calls == sorted(calls)
    assert resumed.history == straight.history
    assert_identical(resumed.model, straight.model)
    with pytest.raises(ValueError, match="other data or with other settings"):
        fit_counts(method=method, checkpoint=path, seed=1)
    with pytest.raises(ValueError, match="other data or with other settings"):
        hf.fit(COUNTS[::-1], 2, emission="poisson", method=method, checkpoint=path)


@pytest.mark.parametrize("criterion", ["bic", "held-out"])
def test_choosing_the_number_of_states(criterion):
    table = hf.choose_states(COUNTS, [1, 2], emission="poisson", criterion=criterion)
    assert table.best.model.num_states == 2
    one = table.rows[0]
    single = hf.HMM([1], [[1]], hf.Poisson([COUNTS.mean()]))
    assert one.log_likelihood == pytest.approx(hf.log_likelihood(single, COUNTS), rel=1e-6)
    if criterion == "held-out":
        trained = single.evolve(emission=hf.Poisson([COUNTS[:320].mean()]))
        assert one.held_out_loss == pytest.approx(-hf.log_likelihood(trained, COUNTS[320:]) / 80, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "best"),
    [
        ("counts", {"emission": "poisson", "starts": 4}, -1097.67663),
        ("reals", {"starts": 4}, -836.52548),
        pytest.param("text", {"method": "gradient", "starts": 2}, -234.45724, marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_of_version_1_resumes_from_its_candidates(name, options, best, tmp_path):
    """Version 0.1.0 was interrupted as it wrote each file, and reached `best` when it was not."""
    path, obs = tmp_path / "fit", np.load(FORMATS / "data.npz")[name][()]
    path.write_bytes((FORMATS / f"fit-1-{name}.safetensors").read_bytes())
    saved = safetensors.numpy.load_file(path)
    if name != "text":
        with pytest.raises(ValueError, match="other data"):
            hf.fit(np.sort(obs), 2, checkpoint=path, **options)
    fit = hf.fit(obs, 2, checkpoint=path, **options)
    assert fit.log_likelihood == pytest.approx(best, abs=1e-3)
    assert fit.starts == len(saved["theta"])
    assert fit.history[0].loss < -best / 400 + 1e-3
    assert hf.fit(obs, 2, checkpoint=path, **options).history == fit.history


def test_fully_labelled_data_is_counted_and_the_unknown_label_follows_the_rare_words():
    words = [["the", f"noun{i}"] for i in range(60)] + [["the", "cat"]] * 40 + [["hm"]] * 3
    tags = [["DET", "NOUN"]] * 100 + [["X"]] * 3
    fit = hf.fit(words, 3, labels=tags, unknown="?")
    assert (fit.starts, fit.status) == (1, "converged") and len(fit.history) <= 3
    unknown = dict(zip(fit.state_names, np.asarray(fit.model.emission.probs)[:, -1], strict=True))
    assert unknown["NOUN"] == pytest.approx(0.6 / 1.6, abs=0.01)
    assert max(unknown["DET"], unknown["X"]) < 0.01
    assert fit.log_likelihood == pytest.approx(hf.log_likelihood(fit.model, words).sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_states": 0}, "num_states is 0"),
        ({"method": "newton"}, "method is 'newton'"),
        ({"emission": "cauchy"}, "emission is 'cauchy'"),
        ({"emission": "auto"}, "may be counts"),
        ({"obs": []}, "no observations"),
        ({"obs": np.full(400, -1)}, "no observations"),
        ({"obs": np.where(np.arange(400) == 7, -3, COUNTS)}, "position 7: the value is -3"),
        ({"frozen": ["transition"]}, "`start`"),
        ({"start": START, "num_states": 3}, "start has 2 states"),
        ({"start": START, "frozen": ["rate"]}, "cannot freeze 'rate'"),
        ({"start": START.evolve(emission=hf.Poisson([0, 0]))}, "impossible"),
        ({"labels": STATES + 1}, "the label is 2"),
        ({"labels": STATES[1:]}, "labels must have shape"),
        ({"prior": hf.Prior(sticky=-1)}, "sticky"),
        ({"layers": 4}, "`layers` needs"),
        ({"components": 3}, "`components` applies to none"),
        ({"alphabet": "ab"}, "`alphabet` applies to none"),
        ({"prior": hf.Prior(emission=1)}, "the prior's `emission`"),
        ({"structure": "ring"}, "structure is 'ring'"),
        ({"start": START, "starts": 5}, "the only start"),
        ({"start": START, "emission": "gaussian"}, "the start, which settles it"),
        ({"start": START, "structure": "banded"}, "the start, which settles it"),
        ({"start": START, "unknown": "?"}, "the start, which settles it"),
        ({"start": START, "covariates": REALS}, "takes no covariates"),
        ({"num_states": 12_000}, "at most 8,192"),
        ({"num_states": 500}, "only 400 steps"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        hf.fit(**{"obs": COUNTS, "num_states": 2, "emission": "poisson"} | options)
