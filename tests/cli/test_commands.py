"""The commands that use a model, against the reference recursion."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import hmmfix as hf
from hmmfix.cli import running
from hmmfix.io.write import results
from tests import reference

INITIAL, TRANSITION = [0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]]
BASES = [[0.45, 0.05, 0.05, 0.45], [0.05, 0.5, 0.4, 0.05]]
RECORDS = {"one": "AATTANTACGGCGCGATTAT", "none": "", "two": "GGCCGAT"}
RATES = np.array([2.0, 9.0])


def write_model(name, emission, **rest):
    Path(name).write_text(
        json.dumps({"initial": INITIAL, "transition": TRANSITION, "emission": emission} | rest)
    )


@pytest.fixture(autouse=True)
def files(hmmfix):
    write_model("dna.json", BASES, alphabet="ACGT")
    write_model("counts.json", {"family": "poisson", "rates": list(RATES)})
    Path("x.fa").write_text("".join(f">{name} about\n{bases}\n" for name, bases in RECORDS.items()))


def logs_of(bases):
    return reference.symbol_logs(BASES, ["ACGT".find(base) for base in bases])


def exact(bases):
    return reference.forward_backward(INITIAL, TRANSITION, logs_of(bases))


def rows(text, **dialect):
    return list(csv.DictReader(io.StringIO(text), **dialect))


@pytest.mark.parametrize("steps_at_once", [running.STEPS_AT_ONCE, 8])
def test_score_adds_up_the_records_however_they_are_batched(hmmfix, monkeypatch, steps_at_once):
    monkeypatch.setattr(running, "STEPS_AT_ONCE", steps_at_once)
    expected = [exact(bases).log_likelihood if bases else 0 for bases in RECORDS.values()]
    found = hmmfix("score dna.json x.fa --json -o scores.tsv")
    assert found["log_likelihood"] == pytest.approx(sum(expected), rel=1e-6)
    assert (found["num_observations"], found["num_missing"], found["num_sequences"]) == (26, 1, 3)
    written = {
        r["sequence"]: float(r["log_likelihood"])
        for r in rows(Path("scores.tsv").read_text(), delimiter="\t")
    }
    assert written == pytest.approx(dict(zip(RECORDS, expected, strict=True)), rel=1e-6)


def test_score_by_step(hmmfix):
    assert (
        "3 sequences, 26 observations, 1 missing" in hmmfix("score dna.json x.fa --per-step -o s.parquet").err
    )
    terms = pyarrow.parquet.read_table("s.parquet")["log_likelihood"].to_numpy()
    np.testing.assert_allclose(terms[:20].cumsum(), exact(RECORDS["one"]).so_far, rtol=1e-5)


def test_bed_holds_the_runs_of_the_best_path(hmmfix):
    hmmfix("decode dna.json x.fa -o x.bed.gz --plot x.png --sequence two --span 2:")
    lines = [
        line.split("\t") for line in gzip.decompress(Path("x.bed.gz").read_bytes()).decode().splitlines()
    ]
    assert [name for name, _ in groupby(line[0] for line in lines)] == ["one", "two"]
    for name, runs in groupby(lines, lambda line: line[0]):
        start, end, state = np.array([line[1:] for line in runs], int).T
        assert [*start, len(RECORDS[name])] == [0, *end] and np.diff(state).all()
        score = reference.path_score(
            INITIAL, TRANSITION, logs_of(RECORDS[name]), np.repeat(state, end - start)
        )
        assert score == pytest.approx(exact(RECORDS[name]).best)
    assert Path("x.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("flags", "field"), [("--method posterior", "smoothed"), ("--causal", "filtered")])
def test_posteriors_by_step(hmmfix, monkeypatch, flags, field):
    monkeypatch.setattr(results, "_PART", 8)
    table = rows(hmmfix(f"decode dna.json x.fa {flags}").out)
    expected = np.concatenate([getattr(exact(RECORDS[name]), field) for name in ("one", "two")])
    reference.assert_probabilities(
        [[float(row[f"probability_{i}"]) for i in (0, 1)] for row in table], expected
    )
    assert [int(row["state"]) for row in table] == expected.argmax(1).tolist()
    keys = [
        (name, str(i), base.strip("N")) for name, bases in RECORDS.items() for i, base in enumerate(bases)
    ]
    assert [(row["sequence"], row["position"], row["base"]) for row in table] == keys


LOG = 'id,t,n,state\n007,3,11,"=1+1"\n7,1,12,"a,""b"""\n007,1,0,@SUM(A1)\n007,2,,-2.5\n7,0,10,\x1b[2J\n'


def test_a_table_keeps_its_rows_and_its_text_stays_text(hmmfix):
    Path("log.csv").write_text(LOG)
    line = "decode counts.json log.csv --column n --group id --order-by t"
    table = rows(hmmfix(line).out)
    assert [row["id"] for row in table] == ["007", "7", "007", "007", "7"]
    assert [row["state"] for row in table] == ["'=1+1", 'a,"b"', "'@SUM(A1)", "-2.5", r"\x1b[2J"]
    assert [row["hmm_state"] for row in table] == list("11001")
    assert hmmfix(f"{line} --segments").out.splitlines() == [
        "sequence,start,end,state,first_t,last_t",
        *("007,0,2,0,1,2", "007,2,3,1,3,3", "7,0,2,1,0,1"),
    ]
    assert hmmfix(f"{line} --json")["table"]["hmm_state"] == [1, 1, 0, 0, 1]


def test_an_impossible_record_is_named(hmmfix):
    write_model("no-g.json", [[0.5, 0.25, 0, 0.25]] * 2, alphabet="ACGT")
    found = hmmfix("score no-g.json x.fa --json")
    assert (found["log_likelihood"], found["num_impossible"]) == (None, 2)
    hmmfix("decode no-g.json x.fa -o out.csv", fails="record one, position 10")
    hmmfix("predict no-g.json --text G", fails="probability 0")
    assert not list(Path().glob("*out.csv"))


def test_predict_gives_the_law_of_the_next_step(hmmfix):
    law = exact(RECORDS["two"]).filtered[-1] @ TRANSITION @ BASES
    for past in (f"--text {RECORDS['two']}", "x.fa --sequence two"):
        found = hmmfix(f"predict dna.json {past} --json")
        assert found["symbols"] == ["ACGT"[i] for i in np.argsort(-law, kind="stable")]
        reference.assert_probabilities(found["probabilities"], np.sort(law)[::-1])
    assert hmmfix("predict dna.json --text '' --json")["states"] == pytest.approx(INITIAL)
    logs = np.outer([1, 8], np.log(RATES)) - RATES
    mean = reference.forward_backward(INITIAL, TRANSITION, logs).filtered[-1] @ TRANSITION @ RATES
    assert hmmfix("predict counts.json --text '1 8' --json")["mean"] == pytest.approx(mean, rel=1e-5)


def test_a_sample_has_the_form_of_the_training_file_and_the_models_law(hmmfix):
    write_model("m.json", BASES, alphabet="ACGT", reading={"format": "fasta"})
    hmmfix("sample m.json --length 3000 --count 2 -o drawn.fa")
    drawn = np.concatenate(hf.read_fasta("drawn.fa").codes)
    np.testing.assert_allclose(np.bincount(drawn) / 6000, np.array([2, 1]) @ BASES / 3, atol=0.03)
    write_model("far.json", {"family": "gaussian", "means": [1e9, 1e9], "covariances": [1, 1]})
    hmmfix("sample far.json --states -o far.csv")
    assert np.std([float(row["value"]) for row in rows(Path("far.csv").read_text())]) == pytest.approx(
        1, abs=0.2
    )


def test_show_gives_dwell_times_and_shares(hmmfix):
    found = hmmfix("show counts.json --json -o copy.safetensors")
    assert found["dwell_times"] == pytest.approx([10, 5])
    assert found["stationary"] == pytest.approx([2 / 3, 1 / 3])
    assert "1 0.333 5.0 9 ± 3" in " ".join(hmmfix("show copy.safetensors").out.split())


def test_labels_cannot_command_the_terminal(hmmfix):
    write_model("m.json", BASES, alphabet=["\x1b[2J", "[bold]", "c", "d"])
    for line in ("show m.json", "predict m.json --text c", "sample m.json"):
        out = hmmfix(line).out
        assert "\x1b" not in out and "[bold]" in out


def test_no_command_overwrites_its_input(hmmfix):
    Path("n.csv").write_text("n\n1\n")
    os.link("n.csv", "hard.csv")
    Path("soft.csv").symlink_to("n.csv")
    for name in ("n.csv", "./hard.csv", "soft.csv"):
        for command in ("decode counts.json n.csv", "score counts.json n.csv", "fit n.csv --states 2"):
            hmmfix(f"{command} -o {name}", fails="is an input")
    for command in ("sample", "show"):
        hmmfix(f"{command} dna.json -o dna.json", fails="is an input")
    assert Path("n.csv").read_text() == "n\n1\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("score dna.json", "Missing argument"),
        ("scor", "No such command"),
        ("sample dna.json --length 0", "--length"),
        ("score dna.json absent.fa", "no such file: absent.fa"),
        ("score x.fa dna.json", "x.fa is damaged or is not an hmmfix model"),
        ("score counts.json x.fa", "read as labels, but the model takes numbers"),
        ("score counts.json n.txt", "position 2: the value is 2.5, but it must be a count"),
        (
            "score dna.json lines.txt",
            "line 1, position 4: '\\n' is none of the model's 4 symbols; pass --lines",
        ),
        ("score dna.json x.fa --column a", "are for tables"),
        ("decode dna.json x.fa -o no/out.csv", "does not exist"),
        ("decode dna.json x.fa -o out.xlsx", "end the name in .csv"),
        ("decode dna.json x.fa --plot out.csv", "must end in one of .png"),
        ("decode dna.json x.fa --method viterbi --causal", "--causal needs"),
        ("decode dna.json x.fa --plot x.png --span 30:40", "within the sequence's 20 steps"),
        ("predict dna.json --text ACZ", "position 3: 'Z'"),
        ("predict dna.json x.fa", "--sequence 'one'"),
        ("fit spins.txt --states 2", "position 2: -1 may be a value or a gap"),
        ("fit x.fa --states 6:2", "a range like 2:6"),
        ("fit x.fa --states 2 -o no/m.json", "does not exist"),
        ("fit x.fa --states 2 --emission gaussian", "gaussian takes numbers"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(hmmfix, line, cause):
    Path("spins.txt").write_text("1 -1 1")
    Path("n.txt").write_text("1 2.5 3")
    Path("lines.txt").write_text("ACG\nTTA\n")
    hmmfix(line, fails=cause)


def test_help_loads_no_heavy_library_and_needs_no_cache():
    code = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import hmmfix.cli as c; c.main()"
    )
    unwritable = os.environ | {"XDG_CACHE_HOME": str(Path("x.fa").resolve())}
    words = subprocess.check_output([sys.executable, "-c", code, "--help"], text=True, env=unwritable).split()
    assert "decode" in words and not {"jax", "numpy", "pyarrow", "matplotlib", "rich"} & set(words)
