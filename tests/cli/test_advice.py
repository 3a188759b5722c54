"""Each flag that an error suggests is taken from the message and passed, and must give the right steps."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import hmmfix as hf
from hmmfix import cli

SWITCHES = "whole|lines|vectors|all-columns|one-based|zero-based|exact-groups|segments|unknown-as-missing"
FLAG = rf"--(?:(?:{SWITCHES})\b|[a-z-]+[ =](?:'[^']*'(?:\\''[^']*')*|[.,]|\d+|-1|[a-z]+))"
NAN = np.nan
# A file, its flags, and the sequences that each suggestion gives, in the order of the message.
DOUBTS = {
    "units": ("t.csv --column x", "t,x\ns,mV\n0,1.5\n1,2.5", [[1.5, 2.5]]),
    "units and keys": ("t.csv --group id", "id,x\n,mV\na,1.5\na,2.5", [[1.5, 2.5]]),
    "twins": ("t.csv --group id", "id,x\nAna,1.5\nana,2.5", [[1.5], [2.5]]),
    "two levels": ("t.csv --column Close", "Date,Close\n,SPY\n2024-01-01,1.5\n2024-01-02,2.5", [[1.5, 2.5]]),
    "a title": ("t.csv", "Levels\n\nx\n1.5\n2.5\n", [[1.5, 2.5]], None),
    "years": ("t.csv --all-columns", "id,2019\na,5\n", [[["a", 5]]], [[["id", 2019], ["a", 5]]]),
    "pandas": ("t.csv", "0\n1.5\n", [[1.5]], [[0, 1.5]]),
    "labels alone": ("t.csv", "up\ndown\nup\n", [["up", "down", "up"]], [["down", "up"]]),
    "no header": ("t.tsv --column column2", "she\tP\nran\tV\n", [["P", "V"]]),
    "columns": ("t.csv", "a,b\n1.5,2\n", [[[1.5, 2]]]),
    "a key": ("t.csv --all-columns", "day,x\n2024-01-01,1.5\n2024-01-02,2.5\n", [[1.5, 2.5]]),
    "gaps": (
        "t.csv --column x",
        "t,x\n0,1.5\n1,-\n2,2.5\n3,n'a",
        [[1.5, NAN, 2.5, NAN]],
        [["1.5", "-", "2.5", "n'a"]],
    ),
    "gaps in labels": ("t.csv", "x\nup\nNA\nnull\n", [["up", None, None]], [["up", "NA", "null"]]),
    "thousands": ("t.csv --column x", "x;y\n1.234;a\n", [[1.234]], [[1234]]),
    "newest first": (
        "t.csv --column x",
        "it's,x\n2024-01-03,.3\n2024-01-02,.2\n2024-01-01,.1",
        [[0.1, 0.2, 0.3]],
        [[0.3, 0.2, 0.1]],
    ),
    "days": ("t.csv --order-by t", "t,x\n01/02/2024,.1\n02/01/2024,.2\n", [[0.2, 0.1]], [[0.1, 0.2]]),
    "one row": ("t.csv", "1.5,2.5,3.5\n", [[1.5, 2.5, 3.5]]),
    "pairs": ("t.csv", "1,5\n2,5\n", [[[1, 5], [2, 5]]], [[1.5, 2.5]]),
    "lines": ("t.txt", "1.5 2\n3 4\n", [[1.5, 2, 3, 4]], [[1.5, 2], [3, 4]], [[[1.5, 2], [3, 4]]]),
    "commas": ("t.txt", "1,500\n2,500\n", [[1.5, 2.5]], [[1500, 2500]], [[[1, 500], [2, 500]]]),
    "a list's header": ("t.txt", "major quakes\n1.5\n2.5\n3.5\n", [[1.5, 2.5, 3.5]]),
    "json": ("t.json", '{"x": 1.5}\n{"x": 2.5}\n', [[1.5, 2.5]]),
    "bedGraph": ("t.wig", "c 0 5 1.5\nc 5 10 2.5\n", [[1.5, 2.5]]),
    "peptide": ("t.fa", ">p\nMKVA\n", [list("MKVA")], [[None, None, None, "A"]]),
    "stray letter": ("t.fa", ">p\nAAAAAAAAAE\n", [list("AAAAAAAAAE")]),
}


@pytest.fixture
def suggestions(hmmfix, capsys):
    def of(line):
        assert cli.run(shlex.split(line)) == 1
        advice = capsys.readouterr().err.splitlines()[-1].partition("pass ")[2]
        return re.findall(rf"{FLAG}(?: {FLAG})*", advice)

    return of


@pytest.mark.parametrize("doubt", DOUBTS)
def test_advice_on_reading(hmmfix, suggestions, monkeypatch, doubt):
    arguments, content, *expected = DOUBTS[doubt]
    Path(arguments.split()[0]).write_text(content)
    read_data, seen = hf.read_data, []

    def read_and_stop(*given, **options):
        seen.append(read_data(*given, **options))
        raise ValueError("enough")

    monkeypatch.setattr(hf, "read_data", read_and_stop)
    line = f"fit {arguments} --states 1"
    for flags, sequences in zip(suggestions(line), expected, strict=True):
        if sequences is not None:  # Otherwise the advice is for a file that this one is not.
            hmmfix(f"{line} {flags}", fails="enough")
            np.testing.assert_equal([steps.tolist() for steps in seen.pop().sequences], sequences)


@pytest.mark.parametrize(
    ("line", "content"),
    [
        ("score reals.json t.txt", "1.5 2\n3 4\n"),
        ("score reals.json t.csv --column x", "t,x\n0,1.5\n1,?\n2,3\n"),
        ("score letters.json t.txt", "ab\nba\n"),
        ("score letters.json t.txt", "abc"),
        ("sample letters.json --text abc", ""),
        ("decode reals.json t.csv --column x -o o.bed", "chrom,start,end,x\nc,1,5,0\nc,6,10,1\n"),
        ("decode reals.json t.csv --column x -o o.bed", "chrom,start,end,x\nc,5,10,0\nc,0,5,1\n"),
        ("decode reals.json t.txt -o o.bed", "1.5 2.5"),
    ],
)
def test_advice_with_a_model(hmmfix, suggestions, line, content):
    chain = {"initial": [1], "transition": [[1]]}
    Path("reals.json").write_text(
        json.dumps(chain | {"emission": {"family": "gaussian", "means": [0], "covariances": [1]}})
    )
    Path("letters.json").write_text(json.dumps(chain | {"emission": [[0.5, 0.5]], "alphabet": "ab"}))
    for name in ("t.txt", "t.csv"):
        Path(name).write_text(content)
    # Advice to fit again is not for this command.
    found = [flags for flags in suggestions(line) if not flags.startswith("--vocabulary")]
    assert found
    for flags in found:
        hmmfix(f"{line} {flags}" + " -o segments.tsv" * (flags == "--segments"))


@pytest.mark.slow
def test_advice_on_a_minus_one(hmmfix, suggestions):
    Path("t.txt").write_text("1 -1 1 0 -1 1")
    line = "fit t.txt --states 1"
    assert [hmmfix(f"{line} {flags} --json")["num_observations"] for flags in suggestions(line)] == [4, 6]
