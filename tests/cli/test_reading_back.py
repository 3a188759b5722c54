"""What `sample` and `decode` write reads back, under the settings that the model remembers."""

import json
from pathlib import Path

import numpy as np
import pytest

import hmmfix as hf

REALS = {"family": "gaussian", "means": [1200, 1203], "covariances": [1, 1]}
TABLE = {"format": "table", "columns": ["=x"]}


def labels(*alphabet, **rest):
    return {
        "family": "categorical",
        "probs": [[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]],
        "alphabet": alphabet,
        **rest,
    }


CASES = {
    "formulas": (labels("+ve", "-ve", "'+ve"), TABLE, "s.csv"),
    "quotes": (labels('"', "a b", "NA"), TABLE, "s.tsv"),
    "an encoding": (labels("é", "ü", "x"), TABLE | {"encoding": "utf-16"}, "s.csv"),
    "decimal commas": (REALS, TABLE | {"decimal": ","}, "s.csv"),
    "dates": (REALS, TABLE | {"order_by": "day", "date_format": "%d/%m/%Y"}, "s.csv"),
    "groups": (REALS, TABLE | {"group": "user"}, "s.csv"),
    "no settings": (REALS, {}, "s.csv"),
    "a list": (REALS, {"format": "numbers", "decimal": ",", "lines": True}, "s.txt"),
    "a track": (REALS, {"format": "wig", "columns": ["value"]}, "s.txt"),
    "white space": (labels("\n", " ", "a"), {"format": "text"}, "s.csv"),
    "an unknown letter": (labels("a", "b", "<?>", unknown="<?>"), {"format": "text", "lines": True}, "s.txt"),
    "bases": (labels("A", "C", "G"), {}, "s.fa"),
}


def write_model(emission, reading):
    chain = {"initial": [1, 0], "transition": [[0.9, 0.1], [0.1, 0.9]]}
    Path("m.json").write_text(json.dumps(chain | {"emission": emission, "reading": reading}))
    return hf.load("m.json")


@pytest.mark.parametrize("case", CASES)
def test_a_sample_scores_as_what_was_drawn(hmmfix, case):
    emission, reading, name = CASES[case]
    model = write_model(emission, reading)
    drawn = hmmfix(f"sample m.json --length 30 --count 2 -o {name} --json")["observations"]
    expected = hf.log_likelihood(
        model, [model.alphabet.encode(s) if model.alphabet else np.array(s) for s in drawn]
    )
    found = hmmfix(f"score m.json {name} --json")
    assert (found["num_sequences"], found["num_observations"]) == (2, 60)
    assert found["log_likelihood"] == pytest.approx(expected.sum(), rel=1e-5)


def test_a_text_and_its_decoded_table_have_the_steps_that_were_drawn(hmmfix):
    write_model(labels("\n", " ", "a"), {"format": "text"})
    hmmfix("sample m.json --length 30 -o s.txt")
    hmmfix("decode m.json s.txt --method posterior -o d.tsv")
    text, table = (hmmfix(f"score m.json {name} --json") for name in ("s.txt", "d.tsv"))
    assert text == table and text["num_observations"] == 30


@pytest.mark.parametrize("name", ["s.npy", "s.xlsx", "s.fq", "s.fa", "other.safetensors"])
def test_a_sample_takes_no_name_that_promises_another_format(hmmfix, name):
    write_model(REALS, {})
    hmmfix(f"sample m.json -o {name}", fails="cannot write")
