"""Check, then time, hmmfix's targets on a GPU: `python benchmarks/gpu.py --text tinyshakespeare.txt`.

Each part runs in a process of its own under a time limit, and every figure is logged as soon as it is known.
Several parts compile side by side, but each is timed with the others at rest.
Peers: dynamax's two scans; pyjuice and torbi if they are installed. `--tiny` tries the script out anywhere.
"""

import argparse
import fcntl
import functools
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
VERBS = ["log_likelihood", "filter", "smooth", "gradient", "viterbi"]
# Each cell is states, symbols, sequences and steps.
BATCHES = [(4, 4, 4096, 1024), (16, 32, 4096, 1024), (64, 65, 4096, 1024), (128, 65, 1024, 1024)]
LONG = [(4, 4, 1, 1 << 20), (64, 65, 1, 1 << 20)]
WIDE = [(384, 65, 1024, 256), (4096, 1024, 256, 64)]
LAYERS = 4
ROW = 256  # Characters in each sequence of a text that is scored and decoded.
# A peer may multiply in TF32, so this only shows that it solved the same problem.
PEER_TOLERANCE = 2e-2
# The parallel scan holds a matrix for each step, so it gets only as much of the data as this allows.
MOST_PARALLEL_BYTES = 1 << 30
PEERS = ("dynamax", "dynamax parallel", "pyjuice", "torbi")


# The parts. Each yields its verbs as a record, and a call that returns when the GPU is done.


def problem(cell):
    """Return the tables of a dense random model, and random symbols."""
    (d, symbols, count, steps), rng = cell, np.random.default_rng(0)
    tables = rng.dirichlet(np.ones(d)), rng.dirichlet(np.ones(d), d), rng.dirichlet(np.ones(symbols), d)
    return tables, rng.integers(symbols, size=(count, steps), dtype=np.int32)


def case_of(cell):
    import cases

    import hmmfix as hf

    tables, obs = problem(cell)
    return cases.Case(hf.HMM(*tables), list(obs))


def first_call(call):
    """Return the result, a record of the seconds that it took, and the call to time again."""
    import jax

    start = time.perf_counter()
    found = jax.block_until_ready(call())
    return found, {"first_s": time.perf_counter() - start}, lambda: jax.block_until_ready(call())


def milliseconds(call):
    """Return the median of up to 25 calls, after one that wakes the GPU."""
    times = []
    while len(times) < 3 or (len(times) < 26 and sum(times) < 0.3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def fingerprint(values):
    values = np.ravel(np.asarray(values, np.float64))
    return values[:: max(len(values) // 61, 1)].tolist()


def keeps_the_promise(verb, case, found):
    """Compare the first sequence's result with that of float64 on the CPU."""
    import jax

    import hmmfix as hf

    tables, obs = (case.model.initial, case.model.transition, case.model.emission.probs), case.sequences[0]
    tables = [np.asarray(table, np.float64) for table in tables]
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True):
        model = hf.HMM(*(table / table.sum(-1, keepdims=True) for table in tables))
        if verb == "log_likelihood":
            right = hf.log_likelihood(model, obs)
            return bool(abs(float(found) - right) <= 1e-6 * abs(right) + 2e-7 * len(obs))
        if verb == "viterbi":  # Scoring a path with float32 tables costs a rounding error a step.
            return bool(hf.viterbi(model, obs).log_prob - found <= 0.01 + 2e-7 * len(obs))
        if verb in ("filter", "smooth"):
            right = hf.filter(model, obs).filtered if verb == "filter" else hf.smooth(model, obs).smoothed
            return bool(abs(np.asarray(found) - right).max() <= 2e-5)
    return None


def fitted_case(model_file, text_file):
    """Return a fitted model, and its text in rows."""
    import cases

    import hmmfix as hf

    model = hf.load(model_file)
    symbols = model.alphabet.encode(Path(text_file).read_text("utf-8")).astype(np.int32)
    return cases.Case(model, list(symbols[: len(symbols) // ROW * ROW].reshape(-1, ROW)))


def in_jax(who, cell, verbs):
    import contenders

    whole = case = fitted_case(*cell) if who == "fitted" else case_of(cell)
    contender = contenders.dynamax if who.startswith("dynamax") else contenders.ours
    if who == "dynamax parallel":
        contender = functools.partial(contender, parallel=True)
        case = whole.first(MOST_PARALLEL_BYTES // (4 * cell[0] ** 2))
    for verb in verbs:
        if (entry := contender(verb, case)) is None:
            continue
        found, record, call = first_call(entry[0])
        found = entry[1](found)
        if who in ("hmmfix", "fitted"):
            record["is_right"] = keeps_the_promise(verb, case, found)
        if case.steps == whole.steps:
            record["values"] = fingerprint(found)
        yield {"verb": verb, "share": case.steps / whole.steps, **record}, call


def dual(who, cell, verbs):
    import jax

    import hmmfix as hf

    case = case_of(cell)
    model, obs, params = case.model, jax.device_put(case.obs), hf.to_unconstrained(case.model)
    pi, terminal = hf.filter(model, obs).predicted, np.linspace(0, 1, cell[0])
    gradient = jax.jit(jax.grad(lambda p, obs: hf.layered_loss(hf.from_unconstrained(p), obs, LAYERS)))

    def adds_up(found):
        ends = np.asarray(pi[..., -1, :], np.float64) @ terminal
        starts = np.asarray(found.y[..., 0, :], np.float64) @ np.asarray(model.initial)
        return abs(starts - np.asarray(found.u.sum(-1)) - ends).max() <= 2e-5

    calls = {
        "apply_map": (lambda: hf.dual.apply_map(model, obs, pi), lambda found: abs(found - pi).max() <= 2e-5),
        "solve_backward": (lambda: hf.dual.solve_backward(model, obs, pi, terminal), adds_up),
        "layers": (lambda: gradient(params, obs), lambda found: np.isfinite(found.transition).all()),
    }
    for verb in verbs:
        found, record, call = first_call(calls[verb][0])
        yield {"verb": verb, **record, "is_right": bool(calls[verb][1](found))}, call


def likelihood_memory(who, cell, verbs):
    import jax

    import hmmfix as hf

    case = case_of(cell)
    used = jax.jit(hf.log_likelihood).lower(case.model, case.obs).compile().memory_analysis()
    share = used.temp_size_in_bytes / (4 * cell[0] * case.steps)
    yield {"verb": "log_likelihood", "share_of_beliefs": share}, None


def in_torch(who, cell, verbs):
    import torch

    tables, obs = problem(cell)
    (initial, transition, emission), symbols = (
        (torch.tensor(t).float() for t in tables),
        torch.tensor(obs).long().cuda(),
    )

    def wait(found):
        torch.cuda.synchronize()
        return found

    if who == "torbi":
        import torbi

        logs, lengths = list(map(np.log, tables)), torch.full((cell[2],), cell[3], dtype=torch.int32).cuda()
        first, scores, tries = initial.log().cuda(), emission.T.log().cuda().contiguous(), []
        # It does not say which way round its matrix goes, so the way that finds the better path counts.
        for moves in transition.log().cuda(), transition.T.log().cuda().contiguous():

            def decode(moves=moves):
                return wait(torbi.decode(scores[symbols], lengths, moves, first))

            path = decode()[0].cpu().numpy()
            score = logs[0][path[0]] + logs[1][path[:-1], path[1:]].sum() + logs[2][path, obs[0]].sum()
            tries.append(({"verb": "viterbi", "values": fingerprint(score)}, decode))
        yield max(tries, key=lambda each: each[0]["values"])
        return

    import pyjuice

    nodes = pyjuice.structures.HMM(cell[3], cell[0], cell[1], alpha=transition, beta=emission, gamma=initial)
    circuit = pyjuice.compile(nodes).to(symbols.device)

    def em_step():
        circuit(symbols)
        circuit.backward(symbols, flows_memory=0.0)
        wait(circuit.mini_batch_em(step_size=1.0))

    torch.set_grad_enabled(False)
    circuit(symbols, record_cudagraph=True)
    found = circuit(symbols)[0].cpu()
    yield {"verb": "log_likelihood", "values": fingerprint(found)}, lambda: wait(circuit(symbols))
    circuit.backward(symbols, record_cudagraph=True)
    em_step()
    yield {"verb": "em_step"}, em_step


PARTS = {"dual": dual, "memory": likelihood_memory, "pyjuice": in_torch, "torbi": in_torch}


def run_part(who, cell, verbs, lock, limit):
    """Compile and check beside other parts, and then time with none at work."""
    with open(lock) as turn:
        fcntl.flock(turn, fcntl.LOCK_SH)
        signal.alarm(limit)  # A part that hangs must give up before those that wait for it do.
        prepared = list(PARTS.get(who, in_jax)(who, cell, verbs))
        signal.alarm(0)
        fcntl.flock(turn, fcntl.LOCK_EX)
        for record, call in prepared:
            times = {"ms": milliseconds(call) / record.pop("share", 1)} if call else {}
            print(json.dumps(record | times), flush=True)


# Running them.


class Log:
    def __init__(self, path, limit):
        self.path, self.limit, self.records = path, limit, []
        path.write_text("")

    def add(self, **record):
        self.records.append(record)
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)
        shown = {key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in record.items()}
        line = " ".join(f"{key}={v}" for key, v in shown.items() if key != "values" and v is not None)
        print(line + "\n", end="", flush=True)  # In one write, since threads log.

    def run(self, who, cell, command, limit=None):
        """Run a command with no compilation cache, log the records that it prints, and return its seconds."""
        with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as errors:
            caches = dict.fromkeys(["JAX_COMPILATION_CACHE_DIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR"], cache)
            start, command = (
                time.perf_counter(),
                ["timeout", "-k", "5", str(limit or self.limit), sys.executable, *command],
            )
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, text=True, env=os.environ | caches
            ) as child:
                for line in child.stdout:
                    if line.startswith('{"verb"'):
                        self.add(who=who, cell=cell, **json.loads(line))
                    else:
                        errors.write(line)
            errors.seek(0)
            said = errors.read()
        if child.returncode or "slower scans" in said:
            is_late = child.returncode in (124, -signal.SIGALRM, 128 + signal.SIGALRM)
            self.add(who=who, cell=cell, failed="out of time" if is_late else said[-600:])
        return None if child.returncode else time.perf_counter() - start

    def parts(self, parts, jobs):
        def run(part):
            command = [__file__, "--part", json.dumps([*part, str(self.path), self.limit])]
            self.run(*part[:2], command, 2 * self.limit)

        with ThreadPoolExecutor(jobs) as pool:
            for start in range(0, len(parts), jobs):
                list(pool.map(run, parts[start : start + jobs]))

    def find(self, who, cell, verb):
        found = (r for r in self.records if (r["who"], r["cell"], r.get("verb")) == (who, cell, verb))
        return next(found, {})

    def ms(self, who, cell, verb):
        return self.find(who, cell, verb).get("ms", np.nan)

    def speed_up(self, cell, verb, peers=PEERS[:2]):
        """Return our lead over the fastest of the peers whose answers agree with ours."""
        ours, times = self.find("hmmfix", cell, verb), []
        for theirs in filter(None, (self.find(peer, cell, verb) for peer in peers)):
            a, b = (
                np.array(ours.get("values", np.nan)),
                np.array(theirs.get("values", ours.get("values", np.nan))),
            )
            if abs(a - b).max() <= PEER_TOLERANCE * abs(a).max():
                times.append(theirs["ms"])
        return min(times, default=np.nan) / ours.get("ms", np.nan)


def summarise(log, batches, long, wide):
    """Print each target with its figure. Return whether all were measured and met."""
    verdicts = []

    def target(name, figure, least=-np.inf, most=np.inf):
        verdicts.append(bool(least <= figure <= most))
        bound = f"at least {least}" if least > 0 else f"at most {most}"
        verdict = "not measured" if np.isnan(figure) else "met" if verdicts[-1] else "MISSED"
        print(f"| {name} | {figure:.3g} | {bound} | {verdict} |")

    print("\n| what | figure | target | |\n|---|--:|---|---|")
    ours = [r for r in log.records if r["who"] not in PEERS]
    target("failed checks", sum(r.get("is_right") is False or "failed" in r for r in ours), most=0)
    grid = [(cell, verb) for cell in batches for verb in VERBS] + [(c, v) for c in long for v in VERBS[:2]]
    target("geometric mean over dynamax", np.exp(np.mean(np.log([log.speed_up(*at) for at in grid]))), 12)
    for cell, verb in grid + [(cell, verb) for cell in wide for verb in VERBS]:
        is_core = cell in batches and cell[0] >= 16 and verb in VERBS[:2]
        target(f"{cell} {verb} over dynamax", log.speed_up(cell, verb), 8 if is_core else 2)
    for cell in wide:
        for verb, peer in ("log_likelihood", "pyjuice"), ("em_step", "pyjuice"), ("viterbi", "torbi"):
            target(f"{cell} {verb} over {peer}", log.speed_up(cell, verb, [peer]), 1)
    for cell in batches + long:
        for verb, count, most in ("apply_map", 1, 2), ("solve_backward", 1, 2), ("layers", LAYERS, 6):
            filters = log.ms("dual", cell, verb) / count / log.ms("hmmfix", cell, "filter")
            target(f"{cell} {verb}, in filters each", filters, most=most)
    for record in log.records:
        if "share_of_beliefs" in record:
            target("log_likelihood's memory, in [B, T, d] arrays", record["share_of_beliefs"], most=0.5)
        elif record["who"] == "first call" and "ms" in record:
            most = 10 if record["verb"] == "gradient" else 5
            target(f"{record['cell']} first {record['verb']}, seconds", record["first_s"], most=most)
        elif record["who"] == "fit" and "seconds" in record:
            target(f"hmmfix fit --method {record['verb']}, seconds", record["seconds"] or np.nan, most=20)
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="the text to fit; without one, no fit is timed")
    parser.add_argument("--log", type=Path, default=Path("gpu.jsonl"))
    parser.add_argument("--limit", type=int, default=180, help="the seconds that each part may take")
    parser.add_argument("--jobs", type=int, default=max(os.cpu_count() // 2, 1), help="parts at a time")
    stages = ["tests", "verbs", "dual", "wide", "first", "fit"]
    parser.add_argument("--only", nargs="+", choices=stages, default=stages)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return run_part(*json.loads(options.part))

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or the first process would take most of the GPU.
    batches, long, wide = ([(3, 4, 4, 16)], [], [(5, 4, 2, 16)]) if options.tiny else (BATCHES, LONG, WIDE)
    log, only = Log(options.log, options.limit), options.only
    if "tests" in only:
        files = [str(ROOT / "tests" / name) for name in ("test_fused.py", "test_accuracy.py")]
        chosen = ["-k", "small_hard_cases and step"] if options.tiny else []
        seconds = log.run(
            "tests",
            None,
            ["-m", "pytest", "-q", f"-n{options.jobs}", "-m", "slow or not slow", *files, *chosen],
            10 * options.limit,
        )
        log.add(who="tests", cell=None, seconds=seconds)
    torch_peers, parts = list(filter(importlib.util.find_spec, PEERS[2:])), []
    if "verbs" in only:
        for who in "hmmfix", *PEERS[:2]:
            parts += [(who, cell, VERBS[:2] if cell in long else VERBS) for cell in batches + long]
        parts.append(("memory", batches[-1], []))
    if "dual" in only:
        parts += [("dual", cell, ["apply_map", "solve_backward", "layers"]) for cell in batches + long]
    if "wide" in only:
        parts += [
            (who, cell, [*VERBS, "em_step"]) for who in ["hmmfix", "dynamax", *torch_peers] for cell in wide
        ]
    log.parts(parts, options.jobs)
    if "first" in only:
        cells = batches[::2] + batches[3:] + wide
        firsts = [("first call", cell, [verb]) for verb in ("smooth", "gradient") for cell in cells]
        log.parts(firsts, max(options.jobs // 3, 1))  # XLA compiles on several cores.
    for method in ("auto", "unrolled") if options.text and "fit" in only else ():
        size = "--states 2 --max-iterations 2 --starts 1" if options.tiny else "--states 384"
        with tempfile.TemporaryDirectory() as folder:
            model, text = f"{folder}/model.safetensors", str(options.text)
            command = ["-m", "hmmfix", "fit", text, *size.split(), "--method", method, "--output", model]
            log.add(who="fit", cell=None, verb=method, seconds=log.run("fit", None, command))
            log.parts([("fitted", (model, text), ["log_likelihood", "viterbi"])], 1)
    return not summarise(log, batches, long, wide)


if __name__ == "__main__":
    sys.exit(main())
