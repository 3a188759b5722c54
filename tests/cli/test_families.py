"""The commands on models whose observations are not plain numbers, or whose sequences end."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy import stats

import hmmfix as hf

EVEN = [0.5, 0.5], np.full((2, 2), 0.5)


def test_the_next_angle_is_the_circular_mean(hmmfix):
    hf.save("m.json", hf.HMM(*EVEN, hf.VonMises([3.0, -2.8], [9, 9])).named(["left", "right"]))
    mean = hmmfix("predict m.json --text 3 --json")["mean"]
    assert mean == pytest.approx(stats.circmean([3.0, -2.8], np.pi, -np.pi), abs=1e-5)
    assert "left (0.5000)" in hmmfix("predict m.json --text 3").out


def test_a_chain_that_ends_is_predicted_if_it_goes_on_and_sampled_until_it_stops(hmmfix):
    moves = hf.Sparse(scipy.sparse.csr_array([[0, 1.0], [0, 0.5]]), end=[0, 0.5])
    hf.save("m.json", hf.HMM([1, 0], moves, hf.Poisson([1, 20])).named(["first", "rest"]))
    assert hmmfix("predict m.json --text '1 20' --json")["mean"] == pytest.approx(20)

    hmmfix("sample m.json --length 50 --count 4 --states -o drawn.csv")
    drawn = pd.read_csv("drawn.csv")
    assert drawn.value.min() >= 0 and 8 <= len(drawn) < 50
    assert (drawn.state == np.where(drawn.position, "rest", "first")).all()


def test_labels_among_several_columns_are_forecast(hmmfix):
    events = hf.Categorical([[0.1, 0.2, 0.7], [0.3, 0.2, 0.5]], ["buy", "search", "view"])
    hf.save("m.json", hf.HMM(*EVEN, hf.Product({"seconds": hf.Gaussian([1, 3], [1, 1]), "event": events})))
    Path("t.csv").write_text("seconds,event\n1.5,view\n2.5,buy\n")
    found = hmmfix("forecast m.json t.csv --steps 2 --json")
    assert found["event_likeliest"] == ["view", "view"]
    assert found["event_its_probability"] == pytest.approx([0.6, 0.6])
    assert found["seconds_mean"] == pytest.approx([2, 2])


@pytest.mark.slow
def test_labels_with_lags_are_forecast(hmmfix):
    pd.DataFrame({"sky": ["dry"] * 9 + ["wet"] * 3 + ["dry", "wet", "wet"]}).to_csv("t.csv", index=False)
    hmmfix("fit t.csv --column sky --states 1 --lags 1 -o m.json")
    moves = np.array([[8 / 10, 2 / 10], [1 / 4, 3 / 4]])  # The shares of the file's own moves.
    laws = np.array([np.linalg.matrix_power(moves, steps)[1] for steps in range(1, 7)])
    found = hmmfix("forecast m.json t.csv --steps 6 --json")
    assert found["likeliest"] == [("dry", "wet")[code] for code in laws.argmax(1)]
    assert found["its_probability"] == pytest.approx(laws.max(1), abs=0.01)


def test_depths_of_reads_are_shown_in_full(hmmfix):
    hf.save("m.json", hf.HMM(*EVEN, hf.Gaussian([9345, 12761], [1430**2, 1702**2])))
    assert "12761 ± 1702" in hmmfix("show m.json").out
