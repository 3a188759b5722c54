"""The GPU kernels against the float64 reference. Without a GPU, Triton's interpreter runs them."""

import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hmmfix as hf
from hmmfix import backend
from hmmfix.kernels import fused
from tests import reference as ref
from tests.test_accuracy import SMALL_CASES, check, every_verb

pytestmark = pytest.mark.slow
HAS_GPU = backend.platform() == "gpu"
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("jax_triton" if HAS_GPU else "triton")
ONE_AT_A_TIME, TRY_A_KERNEL = threading.Lock(), fused._works.__wrapped__


class Buffer:
    """What the interpreter needs of a tensor."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype.name

    def data_ptr(self):
        return self.array.ctypes.data


def interpret(name, arrays, sizes, out_type, grid, num_warps, **constants):
    from hmmfix.kernels import triton_loops

    # Arrays cross as bytes, since a callback would narrow float64.
    def run(*given):
        inputs = [Buffer(np.array(data).view(like.dtype)) for data, like in zip(given, arrays, strict=True)]
        outputs = [Buffer(np.full(like.shape, 77, like.dtype)) for like in out_type]
        with ONE_AT_A_TIME, np.errstate(all="ignore"):
            getattr(triton_loops, name)[grid](
                *inputs, *map(triton_loops.tl.constexpr, sizes), *outputs, **constants
            )
        return [output.array[..., None].view(np.uint8) for output in outputs]

    shapes = [jax.ShapeDtypeStruct((*like.shape, like.dtype.itemsize), np.uint8) for like in out_type]
    found = jax.pure_callback(run, shapes, *(lax.bitcast_convert_type(array, np.uint8) for array in arrays))
    return [lax.bitcast_convert_type(data, like.dtype) for data, like in zip(found, out_type, strict=True)]


@pytest.fixture(autouse=True)
def kernels_run(monkeypatch):
    call, seen = fused._call if HAS_GPU else interpret, []
    monkeypatch.setattr(fused, "_call", lambda name, *a, **k: seen.append(name) or call(name, *a, **k))
    if not HAS_GPU:
        from triton.runtime import interpreter

        monkeypatch.setattr(interpreter.GridExecutor, "_init_args_hst", lambda _, *given: given)
        monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
        monkeypatch.setattr(backend, "platform", lambda: "gpu")
        monkeypatch.setattr(fused, "_works", lambda: True)
        monkeypatch.setattr(lax, "platform_dependent", lambda cuda, default: cuda())
    jax.clear_caches()
    yield
    jax.clear_caches()
    assert seen


@pytest.mark.parametrize(("kind", "d"), [("dense", 3), ("left_to_right", 5), ("tiny", 2), ("dense", 70)])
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


def test_the_gradient_by_log_transitions_is_their_expected_count():
    initial, transition, emission = ref.random_parameters(np.random.default_rng(4), "dense", 3, 4)
    model, obs = hf.HMM(initial, transition, emission), np.array([0, 3, 1, 2, 2, 1, 0])
    found = jax.grad(lambda logs: hf.log_likelihood(hf.HMM(initial, jnp.exp(logs), emission), obs))
    expected = ref.forward_backward(initial, transition, ref.symbol_logs(emission, obs)).pairs.sum(0)
    np.testing.assert_allclose(found(model.log_transition), expected, rtol=1e-4, atol=1e-6)


def test_the_starts_of_a_fit_run_side_by_side():
    obs = np.tile([0, 0, 1, 1, 2], 3)
    fitted = hf.fit(obs, 2, starts=3, max_iterations=2)
    model = fitted.model
    logs = ref.symbol_logs(model.emission.probs, obs)
    expected = ref.forward_backward(model.initial, model.transition, logs).log_likelihood
    ref.assert_log_likelihood(fitted.log_likelihood, expected, len(obs))


def test_kernels_that_do_not_work_give_way_to_the_scan(monkeypatch):
    monkeypatch.setattr(fused.importlib.util, "find_spec", lambda name: name)
    assert TRY_A_KERNEL()
    monkeypatch.setattr(fused, "_call", lambda *_, out_type, **__: [jnp.zeros(o.shape) for o in out_type])
    with pytest.warns(UserWarning, match="uses slower scans"):
        assert not TRY_A_KERNEL()
