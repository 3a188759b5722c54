"""Every verb lowers for an H100, and its kernels assemble and fit there. This file is also the worker.

It needs no GPU: only jax-triton, and `jax-cuda13-plugin` installed with `--no-deps`.
"""

import functools
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import warnings

import jax
import numpy as np
import pytest
import scipy.sparse

import hmmfix as hf
from hmmfix import backend
from hmmfix.kernels import fused

SHARED_BYTES = 227 << 10
# Spilled registers are slow, not wrong. A kernel with more than the heaviest has today is laid out badly.
SPILLED_BYTES = 2048
ROWS, STEPS = 1024, 1024


def dense(d, emission="symbols"):
    rng = np.random.default_rng(d)
    families = {
        "symbols": lambda: rng.dirichlet(np.ones(65), d),
        "normal": lambda: hf.Gaussian(rng.normal(size=d), np.ones(d)),
        "counts": lambda: hf.Poisson(np.arange(1.0, d + 1)),
    }
    return hf.HMM(rng.dirichlet(np.ones(d)), rng.dirichlet(np.ones(d), d), families[emission]())


def structured(kind):
    initial, symbols = np.full(4, 0.25), np.eye(4) / 2 + 1 / 8
    if kind == "cloned":
        moves = hf.Cloned([2, 2], np.full((4, 2), 0.5), np.full((2, 2, 2, 2), 0.5))
        return hf.HMM(initial, moves, hf.Clustered([2, 2], [0, 0, 1, 1]))
    moves = {
        "sparse": lambda: scipy.sparse.csr_array((np.eye(4) + np.roll(np.eye(4), 1, 1)) / 2),
        "durations": lambda: hf.Durations((1 - np.eye(4)) / 3, [[0.5, 0.25, 0.25]] * 4),
        "logistic": lambda: hf.LogisticTransition(np.zeros((4, 4)), 1 - np.eye(4)[..., None]),
    }
    return hf.HMM(initial, moves[kind](), symbols)


def gradient(loss):
    return lambda model, obs, **more: jax.grad(lambda model: loss(model, obs, **more).sum())(model)


def guess(model, obs):
    return jax.numpy.ones((*obs.shape, model.num_states)) / model.num_states


CALLS = {
    "log_likelihood": hf.log_likelihood,
    "terms": functools.partial(hf.log_likelihood, per_step=True),
    "filter": hf.filter,
    "predict": hf.predict,
    "predict_top": functools.partial(hf.predict_top, k=2),
    "smooth": functools.partial(hf.smooth, counts=True),
    "viterbi": hf.viterbi,
    "sample_paths": functools.partial(hf.sample_paths, 0),
    "forecast": lambda model, obs: hf.forecast(model, obs, 2),
    "em_step": hf.em_step,
    "gradient": gradient(hf.log_likelihood),
    "apply_map": lambda model, obs: hf.dual.apply_map(model, obs, guess(model, obs)),
    "solve_backward": lambda model, obs: hf.dual.solve_backward(model, obs, guess(model, obs), model.initial),
    "layers": gradient(functools.partial(hf.layered_loss, layers=2)),
}
DUAL = ["apply_map", "solve_backward", "layers"]
CASES = {
    "every verb": (lambda: dense(5), list(CALLS)),
    "tensor cores": (lambda: dense(64), ["gradient", *DUAL]),
    "most states": (lambda: dense(128), ["filter", "layers"]),
    "normal laws": (lambda: dense(20, "normal"), ["em_step", "viterbi", "layers"]),
    "given likelihoods": (lambda: dense(12, "counts"), ["smooth"]),
    "wide": (lambda: dense(384), ["viterbi", "gradient"]),
} | {
    kind: (functools.partial(structured, kind), ["viterbi", "gradient"])
    for kind in ("sparse", "durations", "logistic", "cloned")
}


def work(name):
    import jax_triton
    from jax_triton import triton_lib
    from triton.backends.nvidia.compiler import get_ptxas

    def compile_and_check(*given, compile=triton_lib.compile_ttir_inplace):
        kernel = compile(*given)
        with tempfile.NamedTemporaryFile("w", suffix=".ptx") as ptx:
            print(kernel.binary, file=ptx, flush=True)
            command = [get_ptxas(90).path, "-v", "-arch=sm_90a", ptx.name, "-o", os.devnull]
            said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        spilled = int(re.search(r"(\d+) bytes spill stores", said)[1])
        print(kernel.name, kernel.shared_mem_bytes, "bytes shared,", spilled, "spilled")
        assert kernel.shared_mem_bytes <= SHARED_BYTES and spilled <= SPILLED_BYTES
        return kernel

    def lowered(function, *arguments):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()

    triton_lib.compile_ttir_inplace = compile_and_check
    jax_triton.triton_call = functools.partial(jax_triton.triton_call, compute_capability=90)
    backend.platform = lambda: "gpu"
    fused._launch_idle = jax.enable_x64(True)(lambda build: lowered(fused._idle(build)))
    warnings.filterwarnings("error", ".*slower scans")
    model, calls = CASES[name][0](), CASES[name][1]
    obs = jax.ShapeDtypeStruct((ROWS, STEPS), np.int32 if model.emission.is_discrete else np.float32)
    more = {"transition_covariates": np.ones((ROWS, STEPS, 1), "f4")} if name == "logistic" else {}
    for call in calls:
        text = lowered(functools.partial(CALLS[call], **more), model, obs)
        assert ("triton_kernel_call" if model.dynamics.has_kernels else "stablehlo.while") in text, call


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_lowering_for_sm_90(name):
    if not all(map(importlib.util.find_spec, ["jax_triton", "jax_cuda13_plugin"])):
        pytest.skip("jax-triton or JAX's CUDA plugin is not installed")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, __file__, name], env=environment, check=True, timeout=600)


if __name__ == "__main__":
    work(sys.argv[1])
