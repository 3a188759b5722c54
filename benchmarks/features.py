"""Time each feature of the Python interface on a small and a large input, first call and repeated.

python benchmarks/features.py [FEATURE ...]

The large input is also given in filters: multiples of `hf.filter` on as many plain symbols.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
from measure import best_time, machine, once

import hmmfix as hf

STATES, SYMBOLS = 5, 11
SIZES = {"small": (3, 150), "large": (310, 2900)}


def symbols_and_chain(rng):
    d = STATES
    chain = rng.dirichlet(np.ones(d)), 0.8 * np.eye(d) + 0.2 * rng.dirichlet(np.ones(d), d)
    return rng.dirichlet(np.ones(SYMBOLS), d), chain


def other_models():
    """A model for each further family and kind of transition."""
    rng, d = np.random.default_rng(0), STATES
    probs, chain = symbols_and_chain(rng)
    means, ones, rising = rng.normal(0, 2, (d, 3)), np.ones(d), np.arange(1.0, d + 1)
    families = {
        "Poisson": hf.Poisson(rising**2),
        "Bernoulli x 3": hf.Bernoulli(rng.random((d, 3))),
        "Gaussian x 3": hf.Gaussian(means, np.ones((d, 3))),
        "full Gaussian x 3": hf.Gaussian(means, np.tile(np.eye(3) + 0.3, (d, 1, 1))),
        "mixture of 3": hf.GaussianMixture(np.full((d, 3), 1 / 3), means, np.ones((d, 3))),
        "product of 2": hf.Product([hf.Gaussian(means[:, 0], ones), hf.Categorical(probs)]),
        "gamma": hf.Gamma(rising, ones),
        "negative binomial": hf.NegativeBinomial(rising**2, 5 * ones),
        "Student's t": hf.StudentT(means[:, 0], ones, 5 * ones),
        "von Mises": hf.VonMises(rising - 3, 2 * ones),
        "zero-inflated Poisson": hf.ZeroInflated(hf.Poisson(rising**2), ones / 5),
        "Gaussian regression on 3": hf.GaussianRegression(rising, means, ones),
        "Poisson regression on 3": hf.PoissonRegression(rising / 2, means / 10),
    }
    elsewhere, band = 1 - np.eye(d), np.tile([0.1, 0.8, 0.1], (d, 1))
    band[[0, -1]] = [0, 0.9, 0.1], [0.1, 0.9, 0]
    transitions = {
        "3 transition covariates": hf.LogisticTransition(-3 * elsewhere, elsewhere[..., None] * means / 4),
        "banded": hf.Banded(band, (-1, 0, 1)),
        "sparse": hf.Sparse(0.8 * np.eye(d) + 0.2 * np.roll(np.eye(d), 1, 1)),
        "durations up to 10": hf.Durations(elsewhere / (d - 1), rng.dirichlet(np.ones(10), d)),
    }
    clones, states = [d] * SYMBOLS, d * SYMBOLS
    cloned = hf.Cloned(
        clones, rng.dirichlet(np.ones(SYMBOLS), states), rng.dirichlet(ones, (SYMBOLS, SYMBOLS, d))
    )
    return (
        {name: hf.HMM(*chain, emission) for name, emission in families.items()}
        | {name: hf.HMM(chain[0], transition, probs) for name, transition in transitions.items()}
        | {
            "5 clones a symbol": hf.HMM(
                np.ones(states) / states, cloned, hf.Clustered(clones, range(SYMBOLS))
            )
        }
    )


def drawn(model):
    """Return a large sample of a model and its covariates, as keywords. The small input is a corner of it."""
    sequences, steps = SIZES["large"]
    given = np.random.default_rng(0).standard_normal((few := sequences // 10, steps, 3), np.float32)
    parts = {"covariates": model.emission, "transition_covariates": model.dynamics}
    data = {name: given for name, part in parts.items() if part.regressors.width}
    data["obs"] = hf.sample(0, model, steps, few, **data).observations
    # Some families take far longer to draw than to score, so the sequences repeat.
    return {name: np.concatenate([np.asarray(array)] * 10) for name, array in data.items()}


def corner(data, sequences, steps):
    return {name: array[:sequences, :steps] for name, array in data.items()}


def features(sequences, steps):
    rng, d = np.random.default_rng(0), STATES
    probs, chain = symbols_and_chain(rng)
    model, spelled = hf.HMM(*chain, probs), hf.HMM(*chain, hf.Categorical(probs, "abcdefghijk"))
    obs = drawn(model)["obs"][:sequences, :steps]
    one, texts = obs.ravel(), [spelled.alphabet.text(row) for row in obs]
    ragged = [row[: rng.integers(1, steps)] for row in np.vstack([obs, obs])]
    labels, gaps = pd.Series(list("".join(texts))), np.where(rng.random(obs.shape) < 0.1, -1, obs)
    categories, path = labels.astype("category"), Path(tempfile.mkdtemp(), "model.safetensors")
    varying = hf.HMM(chain[0], np.broadcast_to(chain[1], (steps, d, d)), probs)
    one_way = hf.HMM(np.eye(d)[0], np.triu(chain[1]) / np.triu(chain[1]).sum(1, keepdims=True), probs)
    from_one_way = drawn(one_way)["obs"][:sequences, :steps]
    guess, normal = (
        np.full((*obs.shape, d), 1 / d, np.float32),
        hf.HMM(*chain, hf.Gaussian(range(d), [1] * d)),
    )
    logs, given = np.log(probs.T[obs], dtype=np.float32), hf.HMM(*chain, hf.LogLikelihoods(d))
    ten = [hf.HMM(*chain, rng.dirichlet(np.ones(SYMBOLS), d)) for _ in range(10)]
    params, optimizer = hf.to_unconstrained(model), optax.adam(0.01)

    @jax.jit
    def training_step(params, state, obs):
        loss = jax.value_and_grad(lambda p: -hf.log_likelihood(hf.from_unconstrained(p), obs).mean())
        value, slope = loss(params)
        return value, optimizer.update(slope, state)

    state = optimizer.init(params)
    return {
        "filter": lambda: hf.filter(model, obs),
        "filter, then predicted": lambda: hf.filter(model, obs).predicted,
        "log_likelihood by step": lambda: hf.log_likelihood(model, obs, per_step=True),
        "log_likelihood, 10 models": lambda: hf.log_likelihood(ten, obs),
        "residuals": lambda: hf.residuals(model, obs),
        "residuals, Gaussian": lambda: hf.residuals(normal, logs[..., 0]),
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
        "filter, left-to-right": lambda: hf.filter(one_way, from_one_way),
        "filter, varying transitions": lambda: hf.filter(varying, obs),
        "filter, own log-likelihoods": lambda: hf.filter(given, logs),
    }


def rows(is_wanted):
    """Yield each feature's name, and its call at each size."""
    by_size = [features(*size) for size in SIZES.values()]
    jax.clear_caches()
    yield from ((name, [calls[name] for calls in by_size]) for name in by_size[0] if is_wanted(name))
    for kind, model in other_models().items():
        has_m_step = model.emission.has_m_step and model.dynamics.has_m_step
        offered = ("filter", "em_step" if has_m_step else "smooth")
        if verbs := [verb for verb in offered if is_wanted(f"{verb}, {kind}")]:
            data = drawn(model)
        for verb in verbs:
            calls = [partial(getattr(hf, verb), model, **corner(data, *size)) for size in SIZES.values()]
            yield f"{verb}, {kind}", calls


def main(wanted):
    print(f"{machine()}\n\n| feature | small: first, s | again, ms | large: first, s | again, ms | filters |")
    print("|---|" + "--:|" * 5)
    seconds = {}
    for name, calls in rows(lambda name: name == "filter" or not wanted or any(w in name for w in wanted)):
        times = [(once(call), best_time(call, 0.03)) for call in calls]
        seconds[name] = times[1][1]
        cells = " | ".join(f"{first:.2f} | {again * 1e3:.3g}" for first, again in times)
        print(f"| {name} | {cells} | {seconds[name] / seconds['filter']:.1f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
