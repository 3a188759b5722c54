"""Time the dual calls in filters, and N against its literal definition: `python benchmarks/dual.py`."""

import argparse
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
from cases import Shape, build
from measure import best_time, machine, once

import hmmfix as hf
from hmmfix.kernels import dual

LAYERS = 8
SHAPES = [
    Shape("batch", 4, 4, 1024, 1024),
    Shape("batch", 16, 32, 1024, 1024),
    Shape("batch", 64, 65, 256, 1024),
    Shape("one", 4, 4, 1, 2000),
    Shape("one", 64, 65, 1, 256),
    Shape("long", 16, 32, 1, 100_000),
]
LITERAL = Shape("one", 64, 65, 1, 256)
TRAINING_ROWS = 32


def literal_map(mu, A, C, z, rho, bases):
    """Run the paper's equations: a backward pass for each time and each `[d, k]` set of terminals."""
    mapped = []
    for t in range(1, len(z) + 1):
        for y in bases:
            total = 0
            for s in reversed(range(t)):
                nu, c, g = rho[s - 1] if s else mu, 2 * C[:, z[s]] - 1, A @ y
                u = -(nu * (c - nu @ c)) @ g / (1 - (nu @ c) ** 2)
                y, total = g + c[:, None] * u, total + u
            mapped.append(mu @ y - total)
    return np.concatenate(mapped).reshape(rho.shape)


def against_literal(shape):
    """Return how many times faster `apply_map` is than NumPy, with terminals one by one and all at once."""
    case = build(shape, "categorical")
    model, z, basis = case.model, case.obs, np.eye(shape.states, dtype=np.float32)
    rho = np.random.default_rng(0).dirichlet(np.ones(shape.states), shape.steps).astype(np.float32)
    parameters = map(np.asarray, (model.initial, model.transition, model.emission.probs))
    literal = functools.partial(literal_map, *parameters, z, rho)
    np.testing.assert_allclose(hf.dual.apply_map(model, z, rho), literal([basis]), atol=1e-4)
    ours = best_time(lambda: hf.dual.apply_map(model, z, rho))
    return {
        "one terminal a pass": once(lambda: literal(basis[:, :, None])) / ours,
        "all terminals in one pass": best_time(lambda: literal([basis])) / ours,
    }


@jax.jit
@jax.grad
def training_step(logits, z):
    mu, A, C = map(jax.nn.softmax, logits)
    beliefs = dual.layers(dual.Tables.of(mu, A, C), z, LAYERS)
    return -jnp.log(jnp.sum(beliefs[:-1] * C.T[z[1:]], -1)).mean()


def seconds(call):
    once(call)
    return best_time(call)


def in_filters(shape):
    """Return the cost of each call as a multiple of `hf.filter` on the same input."""
    case = build(shape, "categorical")
    model, obs, few = case.model, case.obs, np.stack(case.sequences[:TRAINING_ROWS])
    pi, f = hf.filter(model, obs).predicted, np.asarray(model.emission.probs)[:, 0]
    np.testing.assert_allclose(hf.dual.apply_map(model, obs, pi), pi, atol=2e-5)
    np.testing.assert_allclose(hf.explain(model, obs, 0).probability, pi[..., -1, :] @ f, atol=2e-5)
    logits, time_major = [model.log_initial, model.log_transition, model.emission.log_probs], jnp.array(few.T)
    unit = seconds(lambda: hf.filter(model, obs))
    return {
        "filter (ms)": 1e3 * unit,
        "explain": seconds(lambda: hf.explain(model, obs, 0)) / unit,
        "solve_backward": seconds(lambda: hf.dual.solve_backward(model, obs, pi, f)) / unit,
        "apply_map": seconds(lambda: hf.dual.apply_map(model, obs, pi)) / unit,
        # This includes the layer's share of the filter that measures its error.
        "a layer": seconds(lambda: hf.dual.iterate(model, obs, LAYERS)) / LAYERS / unit,
        "a trained layer": seconds(lambda: training_step(logits, time_major))
        / (LAYERS * seconds(lambda: hf.filter(model, few))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--quick", action="store_true", help="only check that it runs, at a tiny size")
    options, tiny = parser.parse_args(), Shape("tiny", 3, 4, 1, 16)
    costs = {str(shape[1:]): in_filters(shape) for shape in ([tiny] if options.quick else SHAPES)}
    speedups = against_literal(tiny if options.quick else LITERAL)
    if options.json:
        print(json.dumps({"machine": machine(), "in_filters": costs, "speedup_over_literal": speedups}))
        return
    columns = list(next(iter(costs.values())))
    print(f"{machine()}\n\n| d, V, B, T | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in costs.items():
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in row.values())} |")
    for name, speedup in speedups.items():
        print(f"\napply_map is {speedup:,.0f}x faster than the literal definition with {name}")


if __name__ == "__main__":
    main()
