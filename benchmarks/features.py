"""Time each feature of the Python interface on a small and a large input, first call and repeated.

python benchmarks/features.py [FEATURE ...]

The large input is also given in filters: multiples of `hf.filter` on as many plain symbols.
"""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
from measure import best_time, machine, once

import hmmfix as hf

STATES, SYMBOLS = 5, 11
SIZES = {"small": (3, 150), "large": (310, 2900)}


def features(sequences, steps):
    rng, d = np.random.default_rng(0), STATES
    chain = rng.dirichlet(np.ones(d)), 0.8 * np.eye(d) + 0.2 * rng.dirichlet(np.ones(d), d)
    probs, letters = rng.dirichlet(np.ones(SYMBOLS), d), "abcdefghijk"
    model, spelled = hf.HMM(*chain, probs), hf.HMM(*chain, hf.Categorical(probs, letters))
    obs = np.array(hf.sample(0, model, steps, sequences).observations)
    one, texts = obs.ravel(), [spelled.alphabet.text(row) for row in obs]
    ragged = [row[: rng.integers(1, steps)] for row in np.vstack([obs, obs])]
    labels, gaps = pd.Series(list("".join(texts))), np.where(rng.random(obs.shape) < 0.1, -1, obs)
    categories, path = labels.astype("category"), Path(tempfile.mkdtemp(), "model.safetensors")
    varying = hf.HMM(chain[0], np.broadcast_to(chain[1], (steps, d, d)), probs)
    sparse = hf.HMM(np.eye(d)[0], np.triu(chain[1]) / np.triu(chain[1]).sum(1, keepdims=True), probs)
    from_sparse = np.array(hf.sample(0, sparse, steps, sequences).observations)
    guess, means = np.full((*obs.shape, d), 1 / d, np.float32), rng.normal(0, 2, (d, 3))
    logs, given = np.log(probs.T[obs], dtype=np.float32), hf.HMM(*chain, hf.LogLikelihoods(d))
    families = {
        "Poisson": hf.Poisson(np.arange(1.0, d + 1) ** 2),
        "Bernoulli x 3": hf.Bernoulli(rng.random((d, 3))),
        "Gaussian x 3": hf.Gaussian(means, np.ones((d, 3))),
        "full Gaussian x 3": hf.Gaussian(means, np.tile(np.eye(3) + 0.3, (d, 1, 1))),
        "mixture of 3": hf.GaussianMixture(np.full((d, 3), 1 / 3), means, np.ones((d, 3))),
        "product of 2": hf.Product([hf.Gaussian(means[:, 0], np.ones(d)), hf.Categorical(probs)]),
    }
    params, optimizer = hf.to_unconstrained(model), optax.adam(0.01)

    @jax.jit
    def training_step(params, state, obs):
        loss = jax.value_and_grad(lambda p: -hf.log_likelihood(hf.from_unconstrained(p), obs).mean())
        value, slope = loss(params)
        return value, optimizer.update(slope, state)

    state = optimizer.init(params)
    calls = {
        "filter": lambda: hf.filter(model, obs),
        "filter, then predicted": lambda: hf.filter(model, obs).predicted,
        "log_likelihood by step": lambda: hf.log_likelihood(model, obs, per_step=True),
        "predict_top": lambda: hf.predict_top(model, obs, 3),
        "smooth": lambda: hf.smooth(model, obs),
        "smooth, counts": lambda: hf.smooth(model, obs, counts=True),
        "smooth, pairs": lambda: hf.smooth(model, obs, pairs=True),
        "viterbi": lambda: hf.viterbi(model, obs),
        "forecast": lambda: hf.forecast(model, obs, 20),
        "sample": lambda: hf.sample(0, model, steps, sequences),
        "sample_paths": lambda: hf.sample_paths(0, model, obs),
        "stream": lambda: hf.stream(model).update(one),
        "explain": lambda: hf.explain(model, obs, 0),
        "predict_linear": lambda: hf.dual.predict_linear(model, obs),
        "apply_map": lambda: hf.dual.apply_map(model, obs, guess),
        "em_step": lambda: hf.em_step(model, obs),
        "optax step under jit": lambda: training_step(params, state, obs),
        "save and load": lambda: (hf.save(path, spelled), hf.load(path)),
        "filter, gaps": lambda: hf.filter(model, gaps),
        "filter, ragged": lambda: hf.filter(model, ragged),
        "filter, strings": lambda: hf.filter(spelled, texts),
        "filter, pandas labels": lambda: hf.filter(spelled, labels),
        "filter, pandas categories": lambda: hf.filter(spelled, categories),
        "filter, left-to-right": lambda: hf.filter(sparse, from_sparse),
        "filter, varying transitions": lambda: hf.filter(varying, obs),
        "filter, own log-likelihoods": lambda: hf.filter(given, logs),
    }
    for name, emission in families.items():
        other = hf.HMM(*chain, emission)
        data = np.array(hf.sample(0, other, steps, sequences).observations)
        calls[f"filter, {name}"] = lambda other=other, data=data: hf.filter(other, data)
        calls[f"em_step, {name}"] = lambda other=other, data=data: hf.em_step(other, data)
    jax.clear_caches()
    return calls


def main(wanted):
    small, large = (features(*size) for size in SIZES.values())
    print(f"{machine()}\n\n| feature | small: first, s | again, ms | large: first, s | again, ms | filters |")
    print("|---|" + "--:|" * 5)
    seconds = {}
    for name in small:
        if name == "filter" or not wanted or any(word in name for word in wanted):
            times = [(once(call), best_time(call)) for call in (small[name], large[name])]
            seconds[name] = times[1][1]
            cells = " | ".join(f"{first:.2f} | {again * 1e3:.3g}" for first, again in times)
            print(f"| {name} | {cells} | {seconds[name] / seconds['filter']:.1f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
