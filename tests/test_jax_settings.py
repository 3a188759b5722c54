"""Whatever the caller has set in JAX, the results stay the same."""

import jax
import pytest

import hmmfix as hf
from tests import reference as ref
from tests.test_accuracy import SMALL_CASES


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.debug_nans(True),
        lambda: jax.disable_jit(True),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "batch")),
    ],
    ids=["debug_nans", "disable_jit", "strict promotion", "a mesh of one"],
)
def test_a_call_that_needs_a_safer_strategy(setting):
    initial, transition, emission, obs = SMALL_CASES["revival"]
    expected = ref.forward_backward(initial, transition, ref.symbol_logs(emission, obs))
    model = hf.HMM(initial, transition, emission)
    with setting():
        found = hf.log_likelihood(model, obs)
    ref.assert_log_likelihood(found, expected.log_likelihood, len(obs))


def test_every_bit_of_a_seed_counts():
    low, high = (hf.sample(seed, hf.processes.casino(), 40).observations for seed in (1, 1 + 2**32))
    assert (low != high).any()
    with pytest.raises(ValueError, match="64 bits"):
        hf.sample(2**64, hf.processes.casino(), 40)
