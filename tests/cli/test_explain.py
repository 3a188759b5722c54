import json

import numpy as np
import pytest

import hmmfix as hf
from hmmfix import cli
from tests.dual import paper

PARAMETERS = (
    np.array([0.5, 0.5]),
    np.array([[0.9, 0.1], [0.2, 0.8]]),
    np.array([[6, 2, 2, 0], [1, 1, 8, 0]]) / 10,
)
ALPHABET = "$\x1b[z"
TEXT, SYMBOLS = "$[\x1b$[[", [0, 2, 1, 0, 2, 2]


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    hf.save("model.safetensors", hf.HMM(*PARAMETERS[:2], hf.Categorical(PARAMETERS[2], ALPHABET)))

    def run(*arguments, text=TEXT):
        status = cli.run(["explain", "model.safetensors", "--text", text, *arguments])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("flags", "symbol", "f"),
    [([], "[", [0.2, 0.8]), (["--symbol", "$"], "$", [0.6, 0.1]), (["--state", "1"], None, [0, 1])],
)
def test_json_holds_the_reference_explanation(explain, flags, symbol, f):
    found = json.loads(explain("--json", *flags)[1])
    assert found["symbol"] == symbol and found["tokens"] == list(TEXT)
    for name, expected in vars(
        paper.explanation(*PARAMETERS[:2], paper.log_events(PARAMETERS[2], SYMBOLS), f)
    ).items():
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=1e-6)


def test_the_table_adds_up_and_the_text_stays_text(explain):
    text, *rows = explain("--top", "2")[1].splitlines()
    assert text == r"$[\x1b$[["
    *parts, total = (float(row.split()[-1]) for row in rows)
    assert len(parts) == 4 and sum(parts) == pytest.approx(total, abs=3e-4)


def test_a_terminal_gets_red_for_a_rise_and_blue_for_a_fall(explain, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    assert "48;2;235;95;70m[" in explain("--symbol", "[", text="[")[1]
    assert "48;2;80;150;225m[" in explain("--symbol", "$", text="[")[1]


def test_pictures_are_written_and_an_empty_text_has_only_a_baseline(explain, tmp_path):
    assert explain("--symbol", "$", "--plot", "bars.png", "--map", "map.png")[0] == 0
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("bars.png", "map.png"))
    found = json.loads(explain("--json", "--plot", "empty.png", text="")[1])
    assert found["probability"] == found["baseline"] == pytest.approx(0.5) and found["contributions"] == []


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ([], "$z", "probability 0"),
        ([], "$q", "'q'"),
        (["--symbol", "q"], "$", "not one of the model's 4 symbols"),
        (["--state", "2"], "$", "state is 2"),
        (["--symbol", "$", "--state", "0"], "$", "one thing at a time"),
        (["--map", "a.png", "--plot", "a.png"], "$", "a file of its own"),
        (["--map", "a.png"], "$" * 3000, "from 1 to 2,048 symbols"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_gets_one_line(explain, flags, text, message):
    status, out, error = explain(*flags, text=text)
    assert status == 1 and not out and message in error and error.count("\n") == 1
