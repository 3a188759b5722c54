"""The verbs against enumeration, published figures, and each other."""

import json

import jax
import numpy as np
import pytest
from hmmlearn import hmm as hmmlearn

import hmmfix as hf
from hmmfix import backend
from tests import reference as ref

OBS = np.array([2, 0, -1, 3, 1, 1])


def example(varying=0):
    rng = np.random.default_rng(5)
    initial, transition, emission = ref.random_parameters(rng, "dense", 3, 4)
    return initial, rng.dirichlet(np.ones(3), (varying, 3)) if varying else transition, emission


@pytest.mark.parametrize("varying", [0, 5, 6], ids=["constant", "T - 1 matrices", "T matrices"])
def test_every_verb_matches_enumeration(varying):
    initial, transition, emission = example(varying)
    model, logs = hf.HMM(initial, transition, emission), ref.symbol_logs(emission, OBS)
    paths, joint = ref.enumerate_paths(initial, transition, logs)
    visits = np.eye(3)[paths]
    pairs = np.einsum("p,pti,ptj->tij", joint, visits[:, :-1], visits[:, 1:]) / joint.sum()

    smoothed = hf.smooth(model, OBS, counts=True, pairs=True)
    ref.assert_log_likelihood(smoothed.log_likelihood, np.log(joint.sum()), 6)
    ref.assert_probabilities(smoothed.smoothed, np.einsum("p,pti->ti", joint, visits) / joint.sum())
    ref.assert_probabilities(smoothed.pairs, np.concatenate([pairs, np.zeros((1, 3, 3))]))
    ref.assert_probabilities(smoothed.transition_counts, pairs.sum(0))
    np.testing.assert_array_equal(hf.viterbi(model, OBS).path, paths[joint.argmax()])

    filtered, so_far = hf.filter(model, OBS), hf.log_likelihood(model, OBS, per_step=True).cumsum()
    for t in range(1, 6):
        prefixes, weights = ref.enumerate_paths(initial, transition, np.vstack([logs[:t], np.zeros(3)]))
        ref.assert_log_likelihood(so_far[t - 1], np.log(weights.sum()), t)
        ref.assert_probabilities(
            filtered.filtered[t - 1], np.bincount(prefixes[:, -2], weights) / weights.sum()
        )
        ref.assert_probabilities(
            filtered.predicted[t - 1], np.bincount(prefixes[:, -1], weights) / weights.sum()
        )
    assert np.isnan(filtered.predicted[-1]).all() == (varying == 5)

    drawn = hf.sample_paths(0, model, OBS, draws=20_000)
    frequencies = np.bincount(3 ** np.arange(6)[::-1] @ drawn, minlength=len(paths)) / 20_000
    np.testing.assert_allclose(frequencies, joint / joint.sum(), atol=0.01)


def test_gradient_by_transitions_that_vary():
    initial, transition, emission = example(varying=5)
    found = jax.grad(lambda moves: hf.log_likelihood(hf.HMM(initial, moves, emission), OBS))(transition)
    pairs = ref.forward_backward(initial, transition, ref.symbol_logs(emission, OBS)).pairs
    np.testing.assert_allclose(found, pairs / transition, rtol=1e-5)


def test_too_few_transitions_are_refused():
    with pytest.raises(ValueError, match="takes 5 transition matrices, but the model has 4"):
        hf.filter(hf.HMM(*example(varying=4)), OBS)


def test_an_impossible_row_leaves_the_others_alone():
    model = hf.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5, 0], [0.1, 0.9, 0]])
    obs = np.array([[0, 2, 1], [0, 1, 1]])
    found = hf.filter(model, obs)
    assert found.log_likelihood[0] == -np.inf
    ref.assert_probabilities(found.filtered[0], [[5 / 6, 1 / 6], [0, 0], [0, 0]])
    ref.assert_probabilities(found.filtered[1], hf.filter(model, obs[1]).filtered)
    assert (hf.sample_paths(0, model, obs) == -1).all(1).tolist() == [True, False]
    assert hf.smooth(model, obs, [3, 1]).smoothed.any(2).tolist() == [[False] * 3, [True, False, False]]


@pytest.mark.parametrize(("kind", "d"), [("dense", 70), ("left_to_right", 40)])
def test_many_states_in_a_padded_batch(kind, d):
    rng, lengths = np.random.default_rng(0), [9, 2, 0]
    initial, transition, emission = ref.random_parameters(rng, kind, d, 4)
    model, obs = hf.HMM(initial, transition, emission), rng.integers(4, size=(3, 12))
    found = np.stack([hf.filter(model, obs, lengths).filtered, hf.smooth(model, obs, lengths).smoothed])
    expected = np.zeros((2, 3, 12, d))
    for row, length in enumerate(lengths[:2]):
        exact = ref.forward_backward(initial, transition, ref.symbol_logs(emission, obs[row, :length]))
        expected[:, row, :length] = exact.filtered, exact.smoothed
    ref.assert_probabilities(found, expected)


def test_top_symbols_are_the_largest_predictions():
    model = hf.HMM(*example())
    full, top = hf.predict(model, OBS), hf.predict_top(model, OBS, 2)
    np.testing.assert_array_equal(top.symbols, np.argsort(-full)[:, :2])
    ref.assert_probabilities(top.probabilities, np.sort(full)[:, :-3:-1])


def test_forecasts_are_matrix_powers():
    initial, transition, emission = example()
    found = hf.forecast(hf.HMM(initial, transition, emission), [OBS, OBS[:2]], 4)
    last = ref.forward_backward(initial, transition, ref.symbol_logs(emission, OBS)).filtered[[5, 1]]
    states = np.stack([last @ np.linalg.matrix_power(transition, h) for h in range(1, 5)], 1)
    ref.assert_probabilities(found.states, states)
    ref.assert_probabilities(found.symbols, states @ emission)


@pytest.mark.parametrize(
    ("transition", "shares"),
    [
        ([[0.9, 0.1], [0.3, 0.7]], [0.75, 0.25]),
        ([[0, 1], [1, 0]], [0.5, 0.5]),
        ([[1, 1e-50], [3e-50, 1]], [0.75, 0.25]),
        ([[0.99, 0.01], [0, 1]], [0, 1]),
        (np.eye(2), [0.4, 0.6]),
    ],
)
def test_stationary_shares(transition, shares):
    ref.assert_probabilities(hf.stationary(hf.HMM([0.4, 0.6], transition, np.eye(2))), shares)


def test_samples_follow_the_model():
    initial, transition, emission = ref.random_parameters(np.random.default_rng(7), "sparse", 5, 3)
    states, obs = map(
        np.asarray, hf.sample(jax.random.key(0), hf.HMM(initial, transition, emission), 20, 20_000)
    )
    np.testing.assert_allclose(np.bincount(states[:, 0], minlength=5) / 20_000, initial, atol=0.015)
    for table, rows, columns in ((transition, states[:, :-1], states[:, 1:]), (emission, states, obs)):
        counts = np.zeros(table.shape)
        np.add.at(counts, (rows, columns), 1)
        assert not counts[table == 0].any()
        assert (abs(counts - table * counts.sum(1, keepdims=True)) <= 5 * np.sqrt(counts + 1)).all()


def test_a_prompt_is_continued():
    model = hf.processes.zero_one_random()
    drawn = hf.sample(0, model, 2, 50, prompt=["01101", "011011"]).observations
    assert (drawn[:, 0, 1] == 0).all() and 0 < drawn[:, 0, 0].mean() < 1
    assert (drawn[:, 1] == np.array([0, 1])).all()
    with pytest.raises(ValueError, match="prompt 0 has probability 0"):
        hf.sample(0, model, 2, prompt="000")


@pytest.mark.parametrize("kind", ["dense", "sparse", "identity", "left_to_right", "varying"])
def test_a_stream_gives_what_the_whole_array_gives(kind):
    tables = (
        example(1204) if kind == "varying" else ref.random_parameters(np.random.default_rng(1), kind, 3, 4)
    )
    obs = np.concatenate([[1, -1, 1, 1, 1], np.full(600, 0), np.full(600, 1)])
    expected = ref.forward_backward(*tables[:2], ref.symbol_logs(tables[2], obs))
    state = hf.stream(hf.HMM(*tables))
    for chunk in (obs[0], [], obs[1:5], obs[5:605], obs[605:-1], obs[-1]):
        state = state.update(chunk)
        ref.assert_log_likelihood(state.log_likelihood, expected.so_far[state.num_steps - 1], state.num_steps)
        ref.assert_probabilities(state.filtered, expected.filtered[state.num_steps - 1])
    assert state.num_steps == len(obs)


def test_the_accelerator_route_gives_the_same_results(monkeypatch):
    model, obs = hf.HMM(*example()), [OBS, np.tile(OBS, 700), OBS[:0]]
    expected = hf.smooth(model, obs, counts=True)
    monkeypatch.setattr(backend, "platform", lambda: "tpu")
    found = hf.smooth(model, obs, counts=True)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=2e-6), found, expected)
    with pytest.raises(ValueError, match="sequence 1, position 0"):
        hf.smooth(model, [OBS, np.full(4200, 4), OBS[:0]], counts=True)


@pytest.mark.parametrize(
    "peer",
    [
        hmmlearn.CategoricalHMM(2),
        hmmlearn.PoissonHMM(2),
        *(hmmlearn.GaussianHMM(2, kind) for kind in ("spherical", "diag", "full", "tied")),
        *(hmmlearn.GMMHMM(2, 2, covariance_type=kind) for kind in ("spherical", "diag", "full", "tied")),
    ],
    ids=lambda peer: type(peer).__name__ + getattr(peer, "covariance_type", ""),
)
def test_models_converted_from_hmmlearn_agree_with_it(peer):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(60, 2)) if hasattr(peer, "covariance_type") else rng.integers(5, size=(60, 1))
    peer.set_params(n_iter=2, random_state=0).fit(data, [30, 30])
    found = hf.smooth(hf.from_hmmlearn(peer), hf.split(data, [30, 30]))
    ref.assert_log_likelihood(found.log_likelihood.sum(), peer.score(data, [30, 30]), 60)
    ref.assert_probabilities(np.concatenate(found.smoothed), peer.predict_proba(data, [30, 30]))


def published_results(name, model, obs):
    if name == "earthquakes_fixed_3":
        return {
            "neg_log_lik": -hf.log_likelihood(model, obs),
            "stationary": hf.stationary(model),
            "state_forecast_h_1_2_3_10_20_30": hf.forecast(model, obs, 30).states[[0, 1, 2, 9, 19, 29]],
        }
    if name == "depmix_speed":
        return {"log_likelihood": hf.log_likelihood(model, obs).sum()}
    return {
        "viterbi_path_first_299": hf.viterbi(model, obs).path[:299],
        "beliefs_derived": hf.filter(model, obs).filtered,
    }


@pytest.mark.parametrize("name", ["earthquakes_fixed_3", "durbin_casino", "depmix_speed", "mess3"])
def test_published_results(name):
    case = next(
        c for c in json.loads(ref.shared("cases/published.json").read_text())["cases"] if c["name"] == name
    )
    family, obs = case["emission"], case["observations"]
    with jax.enable_x64(True):
        if family["family"] == "product":
            rt = hf.Gaussian(family["rt"]["means"], np.square(family["rt"]["sds"]))
            emission = hf.Product([rt, hf.Categorical(family["corr"]["probs"])])
            obs = hf.split(np.column_stack([obs["rt"], obs["corr"]]), obs["lengths"])
        else:
            emission = hf.Poisson(family["rates"]) if "rates" in family else family["probs"]
        found = published_results(name, hf.HMM(case["initial"], case["transition"], emission), obs)
    assert found.keys() & case["expected"].keys()
    for key in found.keys() & case["expected"].keys():
        np.testing.assert_allclose(
            found[key], case["expected"][key]["value"], 0, case["expected"][key]["atol"]
        )
