"""How soon each way of fitting reaches a held-out loss, and how often the defaults find the best optimum.

    python benchmarks/fitting.py [DATA] [--states 64] [--target LOSS] [--cap 12] [--peer-cap 150]
    python benchmarks/fitting.py DATA --check race characters chromatin many seeds small    (or any of them)

DATA is a folder of the files that docs/fitting.md lists. Without it, the race runs on Python's own
documentation. Every timing is taken in a new process with no compilation cache, and includes compiling.
The package's Python is compiled to bytecode first, as pip does when it installs it.
"""

import argparse
import compileall
import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

OURS = ["auto", "same start", "em", "gradient", "unrolled-2", "unrolled-8"]
PEERS = ["hmmlearn", "dynamax"]
UNTUNED_TEXT = "pride_and_prejudice.txt"  # No setting for many states was tuned on it.
WINDOW = 1024
ONLY_PRODUCTS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
Curve = list[tuple[float, float]]


def corpus(path: str | None) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the first nine tenths of a text, the last tenth, and the size of its alphabet."""
    from pydoc_data.topics import topics

    text = Path(path).read_text("utf-8-sig") if path else " ".join(" ".join(topics.values()).split())
    alphabet, symbols = np.unique(list(text), return_inverse=True)
    return symbols[: len(symbols) * 9 // 10], symbols[len(symbols) * 9 // 10 :], len(alphabet)


def random_start(states: int, size: int) -> list[np.ndarray]:
    """The model that both peers, and our "same start", begin from."""
    rng = np.random.default_rng(0)
    return [np.full(states, 1 / states), *(rng.dirichlet(np.ones(n), states) for n in (states, size))]


def our_curve(name: str, path: str | None, states: int, cap: float) -> Curve:
    """Our clock also runs while the held-out text is scored; the peers' does not."""
    from hmmfix import HMM, fit

    train, held_out, size = corpus(path)
    method, _, layers = name.partition("-")
    options: dict[str, Any] = {"layers": int(layers), "polish": False} if layers else {}
    if name == "same start":
        method, options = "auto", {"start": HMM(*random_start(states, size))}
    else:
        options["alphabet"] = range(size)
    times, began = [], time.perf_counter()

    def note_time(*_: Any) -> None:
        times.append(time.perf_counter() - began)
        if times[-1] > cap:
            raise KeyboardInterrupt

    options |= {"validation": held_out, "progress": note_time}
    history = fit(train, states, method=method, **options).history
    # The starts come from counts, not from the method, so they reach no target.
    timed = [(at, record) for at, record in zip(times, history, strict=False) if record.phase != "start"]
    return [(at, -record.validation_log_likelihood / len(held_out)) for at, record in timed]


def hmmlearn_steps(train: np.ndarray, states: int, size: int) -> Iterator[Any]:
    from hmmlearn.hmm import CategoricalHMM

    model = CategoricalHMM(states, n_features=size, n_iter=1, implementation="scaling", init_params="")
    model.startprob_, model.transmat_, model.emissionprob_ = random_start(states, size)
    model.emissionprob_prior = 1.001
    yield None
    while True:
        model.fit(train[:, None])
        yield model.startprob_, model.transmat_, model.emissionprob_


def dynamax_steps(train: np.ndarray, states: int, size: int) -> Iterator[Any]:
    """Its own E-step and M-step, compiled once and mapped over windows, which is its fastest form."""
    import jax
    from dynamax.hidden_markov_model import CategoricalHMM

    model = CategoricalHMM(states, 1, size)
    windows = train[: len(train) // WINDOW * WINDOW].reshape(-1, WINDOW, 1)
    yield None
    initial, transition, emission = map(jax.numpy.asarray, random_start(states, size))
    params, properties = model.initialize(
        initial_probs=initial, transition_matrix=transition, emission_probs=emission[:, None]
    )
    memory = model.initialize_m_step_state(params, properties)

    # With all windows at once, or with XLA's library for sums, it takes two to five times as long.
    @partial(jax.jit, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ONLY_PRODUCTS})
    def step(params: Any, memory: Any, windows: Any) -> Any:
        statistics, _ = jax.lax.map(partial(model.e_step, params), windows, batch_size=8)
        return model.m_step(params, properties, statistics, memory)

    while True:
        params, memory = jax.block_until_ready(step(params, memory, windows))
        yield params.initial.probs, params.transitions.transition_matrix, params.emissions.probs[:, 0]


def peer_curve(name: str, path: str | None, states: int, cap: float) -> Curve:
    import hmmfix as hf

    train, held_out, size = corpus(path)
    steps = {"hmmlearn": hmmlearn_steps, "dynamax": dynamax_steps}[name](train, states, size)
    next(steps)  # Imports are off the clock, as ours are.
    curve, spent = [], 0.0
    while spent < cap:
        began = time.perf_counter()
        _, transition, emission = next(steps)
        spent += time.perf_counter() - began
        model = hf.HMM(np.full(states, 1 / states), transition, emission)
        curve.append((spent, -float(hf.log_likelihood(model, held_out)) / len(held_out)))
    return curve


def character_model(path: str, states: int) -> dict[str, float]:
    began = time.perf_counter()
    import hmmfix as hf

    train, held_out, size = corpus(path)
    model = hf.fit(train, states, alphabet=range(size)).model
    return {
        "seconds": time.perf_counter() - began,
        "loss": -float(hf.log_likelihood(model, held_out)) / len(held_out),
    }


def small_fit(path: str) -> list[float]:
    times = [time.perf_counter()]
    import hmmfix as hf

    for _ in range(2):
        hf.fit(np.loadtxt(path), 3, emission="poisson")
        times.append(time.perf_counter())
    return np.diff(times).tolist()


def chromatin_fit(folder: str, states: int, seed: int) -> str:
    began = time.perf_counter()
    import hmmfix as hf

    marks = hf.read_data([Path(folder) / f"{cell}_chr11_binary.txt.gz" for cell in ("GM12878", "K562")])
    fit = hf.fit(marks.codes, states, emission="bernoulli", seed=seed)
    return f"{fit.log_likelihood:.1f}, {fit.status}, in {time.perf_counter() - began:.1f} s"


def many_small_fits(name: str) -> list[Any]:
    """Fit a model to each of 20 classes of short recordings. Return the seconds and the log-likelihoods."""
    from hmmlearn.hmm import GaussianHMM

    import hmmfix as hf
    from hmmfix.sklearn import HMMClassifier

    rng, classes = np.random.default_rng(1), []
    for means in rng.normal(size=(20, 5, 6)):
        lengths = rng.integers(30, rng.integers(60, 200), rng.integers(20, 60))
        classes.append(
            [means[np.cumsum(rng.random(n) < 0.15) % 5] + rng.normal(size=(n, 6)) for n in lengths]
        )

    def best_of_three(sequences: list[np.ndarray]) -> float:
        data = np.vstack(sequences), list(map(len, sequences))
        peers = (GaussianHMM(5, n_iter=200, implementation="scaling", random_state=n) for n in range(3))
        return max(peer.fit(*data).score(*data) for peer in peers)

    began = time.perf_counter()
    if name == "HMMClassifier":
        labels = np.repeat(np.arange(20), list(map(len, classes)))
        fitted = HMMClassifier(5).fit([each for members in classes for each in members], labels)
        totals = [fit.log_likelihood for fit in fitted.results_]
    else:
        totals = [best_of_three(c) if name == "hmmlearn" else hf.fit(c, 5).log_likelihood for c in classes]
    return [time.perf_counter() - began, totals]


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    command = [sys.executable, __file__, "--call", json.dumps([function.__name__, *arguments])]
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        print(f"{arguments[0]} failed: {(done.stderr.splitlines() or ['killed'])[-1]}")
        return None
    return json.loads(done.stdout.splitlines()[-1])


def time_to(curve: Curve, loss: float) -> float | None:
    return next((at for at, reached in curve if reached <= loss), None)


def race(options: argparse.Namespace) -> None:
    path, states = options.data and str(options.data / UNTUNED_TEXT), options.states or 64
    curves = {name: in_new_process(peer_curve, name, path, states, options.peer_cap) for name in PEERS}
    peers_best = [(loss, at) for curve in curves.values() for at, loss in curve or [] if np.isfinite(loss)]
    target = options.target or min(peers_best)[0]
    fastest = min(filter(None, (time_to(curve or [], target) for curve in curves.values())), default=None)
    print(f"{states} states; the target is {target:.4f} nats a character on held-out text\n")
    print(
        "| fit | seconds to the target | sooner than the faster peer | best loss | seconds run |\n"
        + "|---" * 5
        + "|"
    )
    for name in PEERS + OURS:
        curve = curves[name] if name in PEERS else in_new_process(our_curve, name, path, states, options.cap)
        if curve:
            at = time_to(curve, target)
            ratio = (
                "" if not at else f"{fastest / at:.1f}x" if fastest else f"over {options.peer_cap / at:.1f}x"
            )
            reached, best = f"{at:.1f}" if at else "not reached", min(loss for _, loss in curve)
            print(f"| {name} | {reached} | {ratio} | {best:.4f} | {curve[-1][0]:.0f} |", flush=True)
        else:
            print(f"| {name} | no step finished | | | |", flush=True)


def seeds(options: argparse.Namespace) -> None:
    import hmmfix as hf

    folder, count = options.data, options.seeds or 20
    genome = "".join((folder / "lambda_virus.fa").read_text().splitlines()[1:])
    quakes = np.loadtxt(folder / "earthquakes.txt")
    letters = re.sub("[^a-z]+", " ", (folder / "pride_and_prejudice.txt").read_text("utf-8-sig").lower())
    durations = np.loadtxt(folder / "geyser.csv", delimiter=",", skiprows=1)[:, 2]
    rng = np.random.default_rng(0)
    returns = rng.standard_t(8, 2500) * np.array([0.006, 0.017])[np.cumsum(rng.random(2500) < 0.02) % 2]

    def is_published(states: int, loss: float, seed: int) -> bool:
        return abs(hf.fit(quakes, states, emission="poisson", seed=seed).log_likelihood + loss) < 0.01

    def finds_vowels(seed: int) -> bool:
        model = hf.fit(letters[:50_000], 2, seed=seed).model
        likelier = np.argmax(np.asarray(model.emission.probs), 0)
        vowels, consonants = (set(likelier[model.alphabet.encode(group)]) for group in ("aeiou", "tnsrhld"))
        return len(vowels) == 1 and not vowels & consonants

    def ignores_units(seed: int) -> bool:
        paths = [hf.viterbi(hf.fit(x, 2, seed=seed).model, x).path for x in (returns, 100 * returns)]
        return np.array_equal(*paths)

    checks: dict[str, Callable[[int], bool]] = {
        "phage lambda, at least -66681": lambda seed: hf.fit(genome, 2, seed=seed).log_likelihood >= -66681,
        "earthquakes, 2 states": lambda seed: is_published(2, 341.8787, seed),
        "earthquakes, 3 states": lambda seed: is_published(3, 328.5275, seed),
        "simulated returns, raw and in per cent": ignores_units,
        "geyser, every deviation over 0.05": lambda seed: (
            hf.fit(durations, 4, seed=seed).model.emission.covariances.min() > 0.05**2
        ),
        "vowels share a state": finds_vowels,
    }
    for name, check in checks.items():
        print(f"{name}: {sum(bool(check(seed)) for seed in range(count))} of {count} seeds", flush=True)


def characters(options: argparse.Namespace) -> None:
    for states in [options.states] if options.states else [64, 384]:
        if found := in_new_process(character_model, str(options.data / UNTUNED_TEXT), states):
            print(f"{states} states: {found['loss']:.4f} in {found['seconds']:.0f} s", flush=True)


def chromatin(options: argparse.Namespace) -> None:
    for seed in range(options.seeds or 10):
        found = in_new_process(chromatin_fit, str(options.data), options.states or 10, seed)
        print(f"seed {seed}: {found}", flush=True)


def many(_: argparse.Namespace) -> None:
    found = {}
    for name in ("hmmlearn", "HMMClassifier", "hf.fit"):
        seconds, found[name] = in_new_process(many_small_fits, name)
        gains = np.subtract(found[name], found["hmmlearn"])
        over = f"{gains.min():+.2f} to {gains.max():+.2f} nats over hmmlearn"
        print(f"{name}: {seconds:.1f} s; {over}", flush=True)


def small(options: argparse.Namespace) -> None:
    if times := in_new_process(small_fit, str(options.data / "earthquakes.txt")):
        print("earthquakes, 3 states: {:.2f} s with imports, {:.2f} s the second time".format(*times))


CHECKS = {check.__name__: check for check in (race, characters, chromatin, many, seeds, small)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--check", nargs="+", choices=CHECKS, default=["race"])
    parser.add_argument(
        "--states", type=int, help="by default 64 to race, 64 and 384 for text, 10 for chromatin"
    )
    parser.add_argument("--target", type=float, help="by default, the best loss that a peer reaches")
    parser.add_argument("--cap", type=float, default=12, help="seconds for each of our methods")
    parser.add_argument("--peer-cap", type=float, default=150, help="seconds for each peer")
    parser.add_argument("--seeds", type=int, help="by default 20, and 10 for chromatin")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        print(json.dumps(globals()[options.call[0]](*options.call[1:])))
        return
    if options.data is None and not {"race", "many"} >= set(options.check):
        parser.error("these checks need the data folder")
    compileall.compile_dir(Path(importlib.util.find_spec("hmmfix").origin).parent, quiet=2)
    for name in options.check:
        print(f"\n## {name}\n", flush=True)
        CHECKS[name](options)


if __name__ == "__main__":
    main()
