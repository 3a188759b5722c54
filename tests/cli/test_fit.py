"""`fit`, the recipes and the demo, on generated files whose hidden states are known."""

import csv
import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hmmfix as hf
from hmmfix.cli import demo
from tests import reference

RECIPES = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
STATES = np.arange(400) // 50 % 2


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def follow(hmmfix, title):
    """Run a recipe's commands as they are written, and return their results."""
    block = re.search(rf"## {title}\n.*?```sh\n(.*?)```", RECIPES, re.DOTALL)[1]
    return [hmmfix(line.removeprefix("hmmfix ")) for line in block.splitlines()]


def column(path, name):
    return [row[name] for row in csv.DictReader(Path(path).read_text().splitlines())]


def assert_recovered(states):
    agreement = np.mean(np.array(states, int) == STATES)
    assert max(agreement, 1 - agreement) > 0.95


def test_every_recipe_is_tested():
    assert RECIPES.count("```sh") == len([name for name in globals() if name.endswith("_recipe")])


def test_the_genome_recipe(hmmfix, rng):
    Path("genome.fa").write_text(
        ">chr1\n" + "".join(rng.choice(list(("AAATTtCGN", "CCcGGGATN")[s])) for s in STATES)
    )
    follow(hmmfix, "A genome")
    start, end, state = np.loadtxt("segments.bed", int, usecols=(1, 2, 3)).T
    assert_recovered(np.repeat(state, end - start))


@pytest.mark.slow
def test_the_chromatin_recipe(hmmfix, rng):
    for cell in ("GM12878", "K562"):
        calls = rng.random((400, 8)) < np.array([0.01, 0.99])[STATES, None]
        header = f"{cell}\tchr11\n" + "\t".join("ABCDEFGH")
        np.savetxt(f"{cell}_chr11_binary.txt.gz", calls, "%d", "\t", header=header, comments="")
    follow(hmmfix, "Chromatin states")
    runs = pd.read_csv("states.bed", sep="\t", names=["chrom", "start", "end", "name"])
    runs = runs[runs.name.str.endswith(":K562_chr11")]
    is_marked = np.asarray(hf.load("marks.safetensors").emission.probs).mean(1) > 0.5
    assert_recovered(np.repeat(is_marked[runs.name.str[0].astype(int)], (runs.end - runs.start) // 200))


@pytest.mark.slow
def test_the_copy_number_recipe(hmmfix, rng):
    header = "fixedStep chrom=6 start=1 step=1000 span=1000"
    np.savetxt("tumour.wig", rng.normal(1000 + 500 * STATES, 30), "%d", header=header, comments="")
    follow(hmmfix, "Copy number")
    start, end, state = np.loadtxt("copies.bed", int, usecols=(1, 2, 3)).T
    is_gained = np.asarray(hf.load("depth.safetensors").emission.means) > 1250
    assert_recovered(np.repeat(is_gained[state], (end - start) // 1000))


@pytest.mark.slow
def test_the_series_recipe(hmmfix, rng):
    np.savetxt("counts.txt", rng.poisson(np.array([10, 25])[STATES]), "%d")
    fitted, *_ = follow(hmmfix, "A numeric series")
    assert re.findall(r"(?m)^([* ]) +(\d) +-\d+\.\d\d ", fitted.out) == [(" ", "1"), ("*", "2"), (" ", "3")]
    assert_recovered(column("counts.csv", "state"))
    hmmfix("fit counts.txt --states 2", fails="--emission")


@pytest.mark.slow
def test_the_event_log_recipe(hmmfix, rng):
    times = np.datetime64("2025-03-01T09:00") + np.arange(400).astype("timedelta64[m]")
    events = [rng.choice((["search", "view", "log in"], ["view", "buy", ""])[s]) for s in STATES]
    seconds, shuffled = rng.normal(5 + 4 * STATES), rng.permutation(400)
    rows = [f"user{i // 100},{times[i]},{events[i]},{seconds[i]:.2f}\n" for i in shuffled]
    Path("events.csv").write_text("user,time,event,seconds\n" + "".join(rows))
    fitted, *_ = follow(hmmfix, "An event log")
    assert "4 sequences, 400 observations" in fitted.err and "categorical x gaussian" in fitted.err
    assert_recovered(np.array(column("decoded.csv", "state"))[shuffled.argsort()])
    hmmfix("score events.safetensors events.csv --per-step -o surprise.csv")
    total = np.array(column("surprise.csv", "log_likelihood"), float).sum()
    assert float(fitted.out.split()[1]) == pytest.approx(total, abs=1e-2)
    # The model's columns have names, so it finds them in a file that orders them otherwise.
    Path("new.csv").write_text("Seconds;Event;Time;User\n9,5;buy;01.03.2025;x\n")
    assert hmmfix("score events.safetensors new.csv --json")["num_observations"] == 1


@pytest.mark.slow
def test_the_anomaly_recipe(hmmfix, rng):
    def write(name, sessions):
        rows = (f"{number},{event}\n" for number, events in enumerate(sessions) for event in events)
        Path(name).write_text("session,event\n" + "".join(rows))

    write("normal.csv", [["open", "close"] * count for count in rng.integers(2, 9, 30)])
    write("new.csv", [["open", "close"] * 50, ["open", "export", "open"], ["open", "", "", "close"]])
    follow(hmmfix, "Anomalies")
    assert column("sessions.csv", "observations") == ["100", "3", "2"]
    assert np.array(column("sessions.csv", "loss"), float).argmax() == 1
    surprise = np.array(column("surprise.csv", "log_likelihood"), float)
    assert column("surprise.csv", "event")[(surprise < -5).argmax()] == "export"


def test_columns_are_treated_as_those_of_a_data_frame(hmmfix, rng):
    frame = pd.DataFrame({"level": rng.normal(5 * STATES), "spread": rng.normal(100, 1 + STATES)})
    frame.assign(count=rng.poisson(40, 400)).to_csv("series.csv", index=False)
    fitted = hmmfix("fit series.csv --states 2 --column level --column spread -o m.safetensors --json")
    swapped = hf.log_likelihood(hf.load("m.safetensors"), frame[["spread", "level"]])
    assert swapped == pytest.approx(fitted["log_likelihood"], rel=1e-6)
    hmmfix("fit series.csv --states 2 --column level --column count", fails="column 'count' may be counts")


@pytest.fixture
def book(hmmfix, rng):
    text = "".join(rng.choice(list(("oooo f", "tttt h")[s])) for s in STATES)
    Path("book.txt").write_text(text)
    return text


@pytest.mark.slow
def test_the_text_recipe(hmmfix, book):
    _, scored, _, sampled = follow(hmmfix, "A text")
    model = hf.load("book.safetensors")
    logs = reference.symbol_logs(model.emission.probs, [sorted(set(book)).index(letter) for letter in book])
    expected = reference.forward_backward(model.initial, model.transition, logs).log_likelihood
    assert (scored["log_likelihood"], scored["num_observations"]) == (pytest.approx(expected), 400)
    assert set(sampled.out[:-1]) == set(book) and len(sampled.out) == 301


def test_fit_never_replaces_a_model_unasked_or_with_half_a_fit(hmmfix, book, monkeypatch):
    Path("book.safetensors").write_text("precious")
    fitted = hmmfix("fit book.txt --states 2 --json --plot history.svg")
    assert fitted["model"] == "book-2.safetensors"
    scored = hmmfix("score book-2.safetensors book.txt --json")
    assert (fitted["log_likelihood"], fitted["num_observations"]) == (
        pytest.approx(scored["log_likelihood"]),
        400,
    )

    fit = hf.fit
    monkeypatch.setattr(
        hf, "fit", lambda *given, **options: replace(fit(*given, **options), status="interrupted")
    )
    hmmfix("fit book.txt --states 2 -o book.safetensors", status=130)
    assert Path("book.safetensors").read_text() == "precious"
    assert hf.load("book-interrupted.safetensors").num_states == 2


def test_a_name_taken_during_a_fit_is_left_to_its_taker(hmmfix, book, monkeypatch):
    fit = hf.fit

    def fit_beside_another(*given, **options):
        Path("book.safetensors").write_text("the other fit")
        return fit(*given, **options)

    monkeypatch.setattr(hf, "fit", fit_beside_another)
    assert hmmfix("fit book.txt --states 2 --json")["model"] == "book-2.safetensors"
    assert Path("book.safetensors").read_text() == "the other fit"


def test_what_is_past_a_limit_is_refused_before_any_fit(hmmfix, book, monkeypatch):
    monkeypatch.setattr(hf, "fit", None)
    monkeypatch.setattr(hf, "choose_states", None)
    for states in ("12000", "2,12000"):
        hmmfix(f"fit book.txt --states {states}", fails="400 observations, whose limit is 400")
    for states in ("2:1000000000", f"1:{10**30}"):
        hmmfix(f"fit book.txt --states {states}", fails="limit of 100 fits")
    Path("ids.csv").write_text("id\n" + "".join(f"user{i}\n" for i in range(200_001)))
    hmmfix("fit ids.csv --states 2", fails="the limit is 200,000: pass --vocabulary")


@pytest.mark.slow
def test_a_vocabulary_limits_labels_beside_other_columns(hmmfix):
    Path("t.csv").write_text("word,kind\n" + "".join(f"the,a\nrare{i},b\n" for i in range(20)))
    hmmfix("fit t.csv --column word,kind --vocabulary 2 --states 1 -o m.json")
    Path("new.csv").write_text("word,kind\nnovelty,a\n")
    # The 19 labels that were cut, and room for new ones: a share for the one kept that is rare, and one more.
    expected = np.log((19 / 40 + 2 / 41) / (1 + 2 / 41)) + np.log(1 / 2)
    assert hmmfix("score m.json new.csv --json")["log_likelihood"] == pytest.approx(expected, abs=0.05)


@pytest.mark.slow
def test_the_demo_reports_losses_on_text_that_it_did_not_train_on(hmmfix):
    training, held_out = demo.english()
    assert np.mean([held_out[i : i + 80] in training for i in range(0, len(held_out), 400)]) < 0.1
    out = hmmfix("demo --states 2 --characters 10000").out
    unigram, bigram, hmm = map(float, re.findall(r"(?m)^(?:\w+gram|HMM, 2 states) +(\S+)$", out))
    pairs, singles = Counter(pairwise(training[:10_000])), Counter(training[: 10_000 - 1])
    terms = [(pairs[a, b] + 0.1) / (singles[a] + 2.7) for a, b in pairwise(held_out)]
    assert bigram == pytest.approx(-np.log(terms).mean(), abs=1e-3)
    assert float(re.search(r"cloned, 100 states +(\S+)", out)[1]) < bigram < hmm < unigram
    assert "million symbols a second" in out and "baseline" in out
