"""The GPU's kernels and its scans, held to one promise. Without a GPU, Triton's interpreter stands in."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import hmmfix as hf
from hmmfix import backend, engine, memory
from hmmfix.engine import strategy, verbs
from hmmfix.kernels import fused, fused_dual
from hmmfix.learn import device_passes, tuning
from hmmfix.learn.budget import Budget
from hmmfix.learn.runner import Run
from tests import interpreter
from tests import reference as ref
from tests.dual import paper
from tests.test_accuracy import SMALL_CASES, check, every_verb

pytestmark = pytest.mark.slow
CAN_BUILD = fused._can_build.__wrapped__
also_by_scans = pytest.mark.parametrize("way", ["kernels", "scans"])


@pytest.fixture
def way():
    return "kernels"


@pytest.fixture(autouse=True)
def kernels(monkeypatch, way):
    """The names of the kernels that the test has used."""
    seen = interpreter.use_kernels(monkeypatch) if way == "kernels" else interpreter.use_scans(monkeypatch)
    jax.clear_caches()
    yield seen
    jax.clear_caches()
    assert seen or way == "scans"


def normal_logs(x, means, variances):
    x, means, variances = (
        x.reshape(len(x), 1, -1),
        means.reshape(len(means), -1),
        variances.reshape(len(means), -1),
    )
    return np.nansum(-((x - means) ** 2 / variances + np.log(2 * np.pi * variances)) / 2, -1)


@also_by_scans
@pytest.mark.parametrize(
    ("kind", "d"),
    [("dense", 3), ("left_to_right", 5), ("tiny", 2), ("sparse", 11), ("dense", 70), ("dense", 130)],
)
def test_a_ragged_batch(kind, d):
    rng = np.random.default_rng(d)
    initial, transition, emission = ref.random_parameters(rng, kind, d, 4)
    obs, lengths = rng.integers(-1, 4, (3, 16)), [16, 1, 9]
    model = hf.HMM(initial, transition, emission)
    found = every_verb(model, [row[:length] for row, length in zip(obs, lengths, strict=True)])
    for row, length in enumerate(lengths):
        is_part = lambda node: isinstance(node, list)  # noqa: E731
        filtered, *rest = jax.tree.map(lambda part, row=row: part[row], found, is_leaf=is_part)
        logs = ref.symbol_logs(ref.as_stored(emission), obs[row, :length])
        check((filtered.evolve(_dynamics=model.dynamics), *rest), initial, transition, logs)


@pytest.mark.parametrize("name", ["impossible", "forced tiny transition", "revival", "one state"])
def test_small_hard_cases(name):
    initial, transition, emission, obs = SMALL_CASES[name]
    found = every_verb(hf.HMM(initial, transition, emission), obs)
    check(found, initial, transition, ref.symbol_logs(ref.as_stored(emission), obs))


def test_an_outlier_is_swept_in_logarithms():
    initial, transition, _ = ref.random_parameters(np.random.default_rng(1), "left_to_right", 3, 2)
    means, obs = np.array([0, 1, -3.0]), np.array([-1000, 0, 1, 1000, 0.5], np.float32)
    found = every_verb(hf.HMM(initial, transition, hf.Gaussian(means, np.ones(3))), obs)
    check(found, initial, transition, -((obs[:, None] - means) ** 2 + np.log(2 * np.pi)) / 2)


def test_drawn_paths_follow_the_posterior():
    initial, transition, emission = ref.random_parameters(np.random.default_rng(2), "left_to_right", 3, 4)
    obs = np.array([0, 3, 1, 2])
    paths = hf.sample_paths(0, hf.HMM(initial, transition, emission), obs, draws=256)
    pairs = ref.forward_backward(initial, transition, ref.symbol_logs(emission, obs)).pairs
    moves = np.bincount(3 * paths[1] + paths[2], minlength=9).reshape(3, 3) / 256
    np.testing.assert_allclose(moves, pairs[1], atol=0.1)
    assert not moves[pairs[1] == 0].any()


def test_a_stream_resumes_at_its_own_length():
    initial, transition, emission = ref.random_parameters(np.random.default_rng(3), "sticky", 3, 4)
    obs = np.array([0, 3, 1, 2, 2, 1, 0])
    state = hf.stream(hf.HMM(initial, transition, emission)).update(obs[:3]).update(obs[3:])
    expected = ref.forward_backward(initial, transition, ref.symbol_logs(emission, obs))
    ref.assert_log_likelihood(state.log_likelihood, expected.log_likelihood, len(obs))
    ref.assert_probabilities(state.filtered, expected.filtered[-1])


@pytest.mark.parametrize(("d", "columns", "dtype"), [(3, (), "f8"), (12, (3,), "f4")])
def test_normal_laws_with_gaps_are_scored_in_the_loop(d, columns, dtype):
    rng = np.random.default_rng(d)
    initial, transition, _ = ref.random_parameters(rng, "dense", d, 2)
    offset = 1e9 if dtype == "f8" else 0
    means, variances = (
        offset + rng.normal(size=(d, *columns)),
        ref.as_stored(rng.uniform(0.5, 2, (d, *columns))),
    )
    x = np.where(rng.random((16, *columns)) < 0.3, np.nan, offset + rng.normal(size=(16, *columns))).astype(
        dtype
    )
    x[5] = np.nan
    model, logs = hf.HMM(initial, transition, hf.Gaussian(means, variances)), normal_logs(x, means, variances)
    check(every_verb(model, x), initial, transition, logs)
    terms = hf.log_likelihood(model, x, per_step=True)
    np.testing.assert_allclose(
        terms, np.diff(ref.forward_backward(initial, transition, logs).so_far, prepend=0), atol=2e-6
    )
    assert terms[5] == 0


def test_another_family_passes_its_likelihoods_in():
    rng = np.random.default_rng(5)
    initial, transition, _ = ref.random_parameters(rng, "dense", 10, 2)
    rates, x = ref.as_stored(rng.uniform(1, 9, 10)), rng.integers(-1, 12, 16)
    logs = np.where(x[:, None] < 0, 0, scipy.stats.poisson.logpmf(x[:, None], rates))
    check(every_verb(hf.HMM(initial, transition, hf.Poisson(rates)), x), initial, transition, logs)


@pytest.mark.parametrize(("kind", "d", "steps"), [("dense", 20, 600), ("dense", 3, 2100)])
def test_a_long_sequence_runs_in_blocks(kind, d, steps):
    rng = np.random.default_rng(6)
    initial, transition, emission = ref.random_parameters(rng, kind, d, 4)
    obs, model = rng.integers(-1, 4, steps), hf.HMM(initial, transition, emission)
    assert strategy.strategies(verbs.Smooth(), model, 1, steps, True)[0].blocks
    check(every_verb(model, obs), initial, transition, ref.symbol_logs(ref.as_stored(emission), obs))


@pytest.mark.parametrize("way", ["scans"])
def test_blocks_that_one_pass_does_not_settle_get_more():
    """The data say nothing, so a run-up leaves 0.79 ** 16 of its guess."""
    initial, emission, obs = np.array([0.5, 0.5]), np.full((2, 2), 0.5), np.zeros(2048, int)
    transition = 0.79 * np.eye(2) + 0.21 * np.array([0.95, 0.05])
    model = hf.HMM(initial, transition, emission)
    assert strategy.strategies(verbs.Filter(), model, 1, len(obs), True)[0].blocks.most_passes == 1
    check(every_verb(model, obs), initial, transition, ref.symbol_logs(emission, obs))


@pytest.mark.parametrize(("kind", "steps"), [("sticky", 256), ("two halves", 256), ("two halves", 1024)])
def test_the_tensor_cores_rounding_does_not_add_up(kind, steps):
    """The data say almost nothing, so each step's bias stays, and the likelihood allows the least error."""
    rng, d = np.random.default_rng(7), 64
    initial, transition, _ = ref.random_parameters(rng, "sticky" if kind == "sticky" else "dense", d, 2)
    initial[[0, -1]] += 20
    if kind == "two halves":
        is_few = np.arange(d) < 8
        transition *= np.where(is_few[:, None] == is_few, 1, 2e-5)
    initial, transition = initial / initial.sum(), transition / transition.sum(1, keepdims=True)
    emission, obs = np.tile([1 - 2.0**-12, 2.0**-12], (d, 1)), np.zeros(steps, int)
    found = hf.filter(hf.HMM(initial, transition, emission), obs)
    expected = ref.forward_backward(initial, transition, ref.symbol_logs(emission, obs))
    ref.assert_log_likelihood(found.log_likelihood, expected.log_likelihood, steps)
    for size in (1, 8):
        ref.assert_probabilities(found.filtered[:, :size].sum(1), expected.filtered[:, :size].sum(1))


@also_by_scans
@pytest.mark.parametrize(
    ("kind", "d", "V"),
    [("dense", 3, 4), ("dense", 20, 4), ("dense", 70, 4), ("dense", 70, 70), ("revival", 2, 2)],
)
def test_gradients_and_em_are_expected_counts(kind, d, V):
    rng = np.random.default_rng(4)
    if kind == "revival":  # Only logarithms can vouch for this.
        initial, transition, emission = np.full(2, 0.5), np.eye(2), np.array([[1, 1e-28], [1e-28, 1]])
        obs, lengths = np.repeat([[0, 1]] * 2, 16, 1), np.array([32, 31])
    else:
        initial, transition, emission = ref.random_parameters(rng, kind, d, V)
        obs, lengths = rng.integers(-1, V, (2, 16)), np.array([16, 9])
    weights, moves, symbols = np.array([1, -0.5], "f4"), [], []
    for row, length in zip(obs, lengths, strict=True):
        expected = ref.forward_backward(initial, transition, ref.symbol_logs(emission, row[:length]))
        moves.append(expected.pairs.sum(0))
        symbols.append(expected.smoothed.T @ (row[:length, None] == np.arange(emission.shape[1])))
    model = hf.HMM(initial, transition, emission)
    gradient = jax.grad(lambda p: hf.log_likelihood(hf.from_unconstrained(p), obs, lengths) @ weights)
    found = gradient(hf.to_unconstrained(model))
    for by_logits, counts, probs in (
        (found.transition, moves, transition),
        (found.emission, symbols, emission),
    ):
        counts = np.tensordot(weights, counts, 1)
        np.testing.assert_allclose(by_logits, counts - counts.sum(1, keepdims=True) * probs, atol=1e-5)
    stepped = hf.em_step(model, obs, lengths).model
    for probs, counts in (stepped.transition, sum(moves)), (stepped.emission.probs, sum(symbols)):
        ref.assert_probabilities(probs, counts / counts.sum(1, keepdims=True))


@pytest.mark.parametrize("d", [4, 128])
def test_the_backward_kernel_stores_only_counts(d, monkeypatch):
    (rows, steps), run, stored = (32, 256), fused.run, {}

    def watched(name, arrays, outputs, *rest, **constants):
        stored[name] = max(math.prod(shape) for shape, _ in outputs)
        return run(name, arrays, outputs, *rest, **constants)

    monkeypatch.setattr(fused, "run", watched)
    model = hf.HMM(*ref.random_parameters(np.random.default_rng(d), "dense", d, 4))
    jax.eval_shape(hf.em_step, model, np.zeros((rows, steps), "i4"))
    assert stored["exact.backward"] <= rows * steps * d // 2


def test_under_jit_one_verdict_settles_a_batch():
    model = hf.HMM(*ref.random_parameters(np.random.default_rng(0), "dense", 12, 4))
    lowered = jax.jit(hf.log_likelihood).lower(model, np.zeros((512, 1024), "i4"))
    entry = lowered.compile().as_text().partition("\nENTRY")[2]
    assert entry.count(" conditional(") == 1 and " while(" not in entry


def test_the_layers_never_ask_the_host_whether_to_go_on():
    model = hf.HMM(*ref.random_parameters(np.random.default_rng(0), "dense", 12, 4))
    gradient = jax.grad(functools.partial(hf.layered_loss, layers=2))
    program = str(jax.make_jaxpr(gradient)(model, np.zeros((2, 1 << 14), "i4")))
    assert " while[" not in program and " cond[" not in program


def dual_case(d, steps, lengths, family="symbols"):
    """Return a model, data, and a guess near the truth, with NaN past each length."""
    rng = np.random.default_rng(d)
    mu, A, C = ref.random_parameters(rng, "dense", d, 4)
    z = rng.integers(-1, 4, (len(lengths), steps))
    guess = np.stack([paper.predicted(mu, A, C, row) for row in z]) * rng.uniform(0.8, 1.2, (*z.shape, d))
    guess /= guess.sum(2, keepdims=True)
    guess[np.arange(steps) >= np.array(lengths)[:, None]] = np.nan
    if family == "normal":
        return (
            (mu, A, hf.Gaussian(rng.normal(size=d), np.ones(d))),
            np.where(z < 0, np.nan, z / 2).astype("f4"),
            guess,
        )
    return (mu, A, C), z, guess


@also_by_scans
@pytest.mark.parametrize("d", [3, 12])
def test_the_map_and_the_backward_equation_are_the_papers(d):
    lengths, f = [9, 0, 70], np.arange(d) / d
    tables, z, guess = dual_case(d, 70, lengths)
    model = hf.HMM(*tables)
    mapped, solved = (
        hf.dual.apply_map(model, z, guess, lengths),
        hf.dual.solve_backward(model, z, guess, f, lengths),
    )
    ref.assert_probabilities(mapped[0, :9], paper.apply_map(*tables, z[0, :9], guess[0]), 2e-6)
    for row, length in enumerate(lengths):
        y, u = paper.backward(*tables, z[row, :length], guess[row], f)
        ref.assert_probabilities(solved.y[row], np.pad(y, [(0, 70 - length), (0, 0)]), 2e-6)
        ref.assert_probabilities(solved.u[row], np.pad(u, (0, 70 - length)), 2e-6)
        assert not mapped[row, length:].any()
    guess[2, 1, 0] = np.inf
    for call in hf.dual.apply_map, functools.partial(hf.dual.solve_backward, terminal=f):
        with pytest.raises(ValueError, match="sequence 2, position 1"):
            call(model, z, guess, lengths=lengths)


def by_float64_scans(function, tables, *arguments):
    with pytest.MonkeyPatch.context() as patch, jax.enable_x64(True):
        interpreter.use_scans(patch)
        jax.clear_caches()
        found = function(hf.HMM(*tables), *arguments)
    jax.clear_caches()
    return found


def assert_near(found, expected, tolerance=2e-5):
    for ours, right in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, right, rtol=0, atol=tolerance * max(np.abs(right).max(), 0.01))


@pytest.mark.parametrize(
    ("d", "family", "cuttings"),
    [(3, "normal", ()), (12, "symbols", ((8, 1), (16, 16))), (12, "symbols", ((4, 1),)), (70, "symbols", ())],
)
def test_the_layers_and_their_gradient_are_those_of_float64_scans(d, family, cuttings, monkeypatch, kernels):
    """A run-up of one step is too short, so those blocks must be found wrong."""
    monkeypatch.setattr(fused_dual, "_CUTTINGS", cuttings)
    lengths = np.array([64, 0, 37] if cuttings else [12, 0, 7])
    tables, z, _ = dual_case(d, lengths[0], lengths, family)

    def measure(model):
        loss = jax.jit(jax.value_and_grad(lambda model: hf.layered_loss(model, z, 2, lengths)))
        layers = hf.dual.iterate(model, z, 2, lengths, start="token")
        return jax.device_get((loss(model), layers.beliefs)), layers.error_by_layer

    (found, error), (expected, right_error) = measure(hf.HMM(*tables)), by_float64_scans(measure, tables)
    assert_near(found, expected)
    ref.assert_probabilities(error, right_error)
    assert "dual.pull_back" in kernels


def test_the_map_and_the_equation_can_be_mapped_over_and_differentiated():
    tables, z, guess = dual_case(3, 6, [6, 6])

    def gradients(model):
        def total(model, z, guess):
            controls = hf.dual.solve_backward(model, z, guess, np.arange(3.0)).u
            return (hf.dual.apply_map(model, z, guess) ** 2).sum() + controls.sum()

        return jax.device_get(jax.vmap(jax.grad(total, (0, 2)), (None, 0, 0))(model, z, guess))

    assert_near(gradients(hf.HMM(*tables)), by_float64_scans(gradients, tables))


def test_the_likelihood_holds_no_array_of_beliefs():
    rng, (rows, steps, d) = np.random.default_rng(8), (6, 640, 20)
    initial, transition, emission = ref.random_parameters(rng, "dense", d, 4)
    for family, dtype in (emission, "i4"), (hf.Gaussian(np.arange(d), np.ones(d)), "f4"):
        lowered = jax.jit(hf.log_likelihood).lower(
            hf.HMM(initial, transition, family), np.zeros((rows, steps), dtype)
        )
        shapes = re.findall(r"tensor<((?:\d+x)+)f\d\d>", lowered.as_text())
        assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) < rows * steps * d // 4


@pytest.mark.parametrize("way", ["scans"])
def test_new_lengths_compile_nothing(compilations):
    model, rng = hf.processes.casino(), np.random.default_rng(9)
    chunks = [
        jax.device_put(rng.integers(6, size=shape, dtype="i4"))
        for n in (100, 101, 117)
        for shape in (n, (3, n))
    ]
    for number, obs in enumerate(chunks):
        before, found = len(compilations), hf.filter(model, obs)
        assert isinstance(found.filtered, jax.Array) and found.filtered.shape == (*obs.shape, 2)
        assert isinstance(found.log_likelihood, jax.Array) and found.log_likelihood.shape == obs.shape[:-1]
        assert number < 2 or len(compilations) == before


@pytest.mark.parametrize("way", ["scans"])
def test_a_batch_that_does_not_fit_on_the_device_runs_in_pieces(monkeypatch):
    model, obs = hf.processes.casino(), np.random.default_rng(10).integers(6, size=(7, 100))
    run = lambda: (hf.smooth(model, obs, counts=True), hf.em_step(model, obs))  # noqa: E731
    whole = run()
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "_device_stats", lambda: {"bytes_limit": 20_000, "bytes_in_use": 4_000})
    assert_near(run(), whole)
    for too_much in np.zeros(2000, int), jnp.zeros((70, 100), int):
        with pytest.raises(MemoryError, match="device's memory"):
            hf.filter(model, too_much)


@pytest.mark.parametrize("way", ["scans"])
def test_a_wide_model_that_needs_logarithms():
    d, obs = 130, np.repeat([0, 1], 14)
    emission = np.where(np.arange(d)[:, None] % 2 == np.arange(2), 1, 1e-28)
    initial, transition = np.full(d, 1 / d), np.roll(np.eye(d), 2, 1)
    model, logs = hf.HMM(initial, transition, emission), ref.symbol_logs(ref.as_stored(emission), obs)
    expected = ref.forward_backward(initial, transition, logs)
    totals, found = engine.expected_statistics(verbs.Expect(), model, engine.read(model, obs))
    ref.assert_log_likelihood(totals, expected.log_likelihood, len(obs))
    ref.assert_probabilities(found.transition, expected.pairs.sum(0))


@pytest.mark.parametrize("way", ["scans"])
@pytest.mark.parametrize(("method", "d"), [("stepwise", 66), ("unrolled", 2), ("gradient", 2), ("em", 2)])
def test_a_fit_on_the_device_learns_what_it_does_on_the_host(method, d, monkeypatch):
    monkeypatch.setattr(tuning, "window_length", lambda states: 8)
    monkeypatch.setattr(tuning, "tile_steps", lambda states: 16)
    monkeypatch.setattr(tuning, "MINI_BATCH", 128)
    obs = np.random.default_rng(11).integers(5, size=150)
    layers = 2 if method == "unrolled" else None
    fit = functools.partial(
        hf.fit, obs, d, method=method, starts=2, layers=layers, max_iterations=8, polish=False
    )
    # A device's own tiles would hold all of this data, and leave no mini-batches.
    monkeypatch.setattr(Budget, "_tile_size", lambda self, is_for_cpu: 2)
    on_device = fit()
    monkeypatch.setattr(backend, "platform", lambda: "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        on_host = fit()
    np.testing.assert_allclose(
        *([record.loss for record in f.history] for f in (on_device, on_host)), rtol=1e-5
    )
    ref.assert_probabilities(on_device.model.transition, on_host.model.transition, 1e-4)


@pytest.mark.parametrize("way", ["scans"])
@pytest.mark.parametrize("trouble", [None, "two batches", "a doubt", "checkpoint"])
def test_em_keeps_its_starts_on_the_device(trouble, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "window_length", lambda states: 32)
    obs, passes, expect = hf.sample(3, hf.processes.casino(), 300).observations, [], device_passes.expect

    def watched(step, size, messages, parameters, *rest):
        passes.append(isinstance(parameters[0], jax.Array))
        messages, total, statistics = expect(step, size, messages, parameters, *rest)
        return messages, total * (np.nan if trouble == "a doubt" and len(passes) == 8 else 1), statistics

    whole = Budget.whole.func
    lanes = 3 if trouble == "two batches" else 6
    monkeypatch.setattr(Budget.whole, "func", lambda self: dataclasses.replace(whole(self), lanes=lanes))
    monkeypatch.setattr(device_passes, "expect", watched)
    checkpoint = tmp_path / "fit" if trouble == "checkpoint" else None
    on_device = hf.fit(obs, 2, starts=6, max_iterations=20, checkpoint=checkpoint)
    assert np.mean(passes) > 0.7
    monkeypatch.setattr(backend, "platform", lambda: "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        on_host = hf.fit(obs, 2, starts=6, max_iterations=20)
    np.testing.assert_allclose(*([r.loss for r in f.history] for f in (on_device, on_host)), rtol=1e-9)
    ref.assert_probabilities(on_device.model.emission.probs, on_host.model.emission.probs, 1e-6)


@pytest.mark.parametrize("way", ["scans"])
def test_an_interrupted_fit_gets_its_newton_steps_back_from_the_device(monkeypatch):
    model = hf.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], hf.NegativeBinomial([2.0, 9.0], [3.0, 3.0]))
    obs, record = hf.sample(0, model, 200).observations, Run.record

    def interrupting(run, *given):
        record(run, *given)
        if len(run.state.history) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Run, "record", interrupting)
    on_device = hf.fit(obs, 2, emission="negative-binomial", starts=3)
    monkeypatch.setattr(backend, "platform", lambda: "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        on_host = hf.fit(obs, 2, emission="negative-binomial", starts=3)
    assert on_device.status == "interrupted"
    ref.assert_probabilities(on_device.model.transition, on_host.model.transition, 1e-6)


@pytest.mark.parametrize("way", ["scans"])
def test_a_chain_wider_than_one_product():
    initial, transition, emission = ref.random_parameters(np.random.default_rng(12), "dense", 530, 4)
    obs, model = np.array([0, 3, -1, 2, 2]), hf.HMM(initial, transition, emission)
    expected = ref.forward_backward(initial, transition, ref.symbol_logs(emission, obs))
    found = hf.smooth(model, obs)
    ref.assert_log_likelihood(found.log_likelihood, expected.log_likelihood, len(obs))
    # The factors are split, so even the smallest beliefs keep float32's digits.
    np.testing.assert_allclose(found.smoothed, expected.smoothed, rtol=3e-6)


def test_the_starts_of_a_fit_run_side_by_side():
    obs = np.tile([0, 0, 1, 1, 2], 3)
    fitted = hf.fit(obs, 2, starts=3, max_iterations=2)
    model = fitted.model
    logs = ref.symbol_logs(model.emission.probs, obs)
    expected = ref.forward_backward(model.initial, model.transition, logs).log_likelihood
    ref.assert_log_likelihood(fitted.log_likelihood, expected, len(obs))


def test_a_text_is_fitted_through_the_layers_then_scored_and_decoded(kernels, monkeypatch):
    monkeypatch.setattr(tuning, "window_length", lambda states: 8)
    text = "it was the best of times, it was the worst of times, it was the age of wisdom"  # Dickens
    fitted = hf.fit(text, 9, method="unrolled", layers=2, starts=1, max_iterations=4, polish=False)
    losses = [record.loss for record in fitted.history if record.phase == "unrolled"]
    assert losses[-1] < losses[0] and "dual.pull_back" in kernels
    model, lines = fitted.model, text.split(", ")
    scores, paths = hf.log_likelihood(model, lines), hf.viterbi(model, lines).path
    for line, score, path in zip(lines, scores, paths, strict=True):
        logs = ref.symbol_logs(model.emission.probs, model.alphabet.encode(line))
        tables = np.asarray(model.initial, float), np.asarray(model.transition, float), logs
        expected = ref.forward_backward(*tables)
        ref.assert_log_likelihood(score, expected.log_likelihood, len(line))
        assert ref.path_score(*tables, path) == pytest.approx(expected.best, abs=1e-4)


@pytest.mark.parametrize("broken", ["exact.backward", "dual.pull_back"])
def test_a_kernel_that_cannot_be_built_gives_way_to_the_scans(broken, monkeypatch):
    launch = fused._launch_idle
    monkeypatch.setattr(fused, "_launch_idle", lambda build: 1 / 0 if build.name == broken else launch(build))
    monkeypatch.setattr(fused, "_can_build", functools.cache(CAN_BUILD))
    tables, z, _ = dual_case(3, 6, [6, 6])

    def measure(model):
        return jax.device_get((hf.smooth(model, z), jax.grad(hf.layered_loss)(model, z, 2)))

    with pytest.warns(UserWarning, match=f"{broken} cannot run here"):
        found = measure(hf.HMM(*tables))
    assert_near(found, by_float64_scans(measure, tables))
