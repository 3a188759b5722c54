"""Several devices, and two processes on loopback, give one device's results. This file is also the worker."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import hmmfix as hf


def results(model, obs, lengths):
    def total(params):
        return hf.log_likelihood(hf.from_unconstrained(params), obs, lengths).sum()

    return (
        hf.log_likelihood(model, obs, lengths),
        jax.jit(jax.grad(total))(hf.to_unconstrained(model)),
        hf.em_step(model, obs, lengths),
    )


def work(processes, rank, port):
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, processes, rank, coordinator_bind_address=address)
    model = hf.HMM([0.5, 0.5], [[0.9, 0.1], [0, 1]], [[0.9, 0.1], [0.1, 0.9]])
    # Seven rows do not divide among the devices, and the first needs a safer strategy than the others.
    obs, lengths = np.random.default_rng(0).integers(2, size=(7, 128)), np.array([128, 9, 0, 30, 31, 2, 17])
    obs[0] = np.arange(128) < 64
    expected = jax.device_get(results(model, obs, lengths))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), "batch")):
        found = results(jax.device_get(model), obs, lengths)
        filtered = hf.filter(jax.device_get(model), jax.device_put(obs[:4], jax.P("batch"))).filtered
    assert len(filtered.sharding.device_set) == 4 and not filtered.is_fully_replicated
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_sharded_results_equal_one_devices(processes):
    if processes > 1 and not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("JAX's CPU collectives listen on this host's name, which is not a loopback address")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(4 // processes)}
    commands = [[sys.executable, __file__, str(processes), str(rank), str(port)] for rank in range(processes)]
    workers = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0] * processes
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    work(*map(int, sys.argv[1:]))
