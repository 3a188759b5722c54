"""Covariates, lags, labels, starts and priors by column name give what the library gives."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hmmfix as hf

RNG = np.random.default_rng(0)
STATES = np.cumsum(RNG.random(300) < 0.06) % 2
TABLE = pd.DataFrame({"id": ["a", "b"] * 150, "x": RNG.normal(size=300), "z": RNG.normal(size=300)})
TABLE["season"] = RNG.choice(["dry", "wet"], 300)
TABLE["y"] = 6 * STATES + np.where(STATES, 2, -1) * TABLE.x + (TABLE.season == "wet") + RNG.normal(size=300)
TABLE.loc[[7, 20], "x"] = np.nan
PARTS = [part for _, part in TABLE.groupby("id")]
GIVEN = {
    "covariates": [part[["x", "season"]] for part in PARTS],
    "transition_covariates": [part[["z"]] for part in PARTS],
}
FIT = "fit t.csv --group id --states 2 --covariate x,season --transition-covariate z -o m.json"


@pytest.mark.slow
def test_a_regression_is_fitted_scored_and_decoded_by_column_name(hmmfix):
    TABLE.to_csv("t.csv", index=False)
    report = hmmfix(f"{FIT} --lags 1 --shared lag1,season --summary --json")
    obs = [part.y for part in PARTS]
    fit = hf.fit(obs, 2, lags=1, shared=["lag1", "season"], **GIVEN)
    assert report["log_likelihood"] == pytest.approx(fit.log_likelihood, abs=1e-3)
    for found, row in zip(report["summary"], fit.summary().rows, strict=True):
        assert found["name"] == row.name and found["estimate"] == pytest.approx(row.estimate, abs=1e-2)

    TABLE[["season", "z", "y", "x", "id"]].to_csv("other.csv", index=False)
    score = hmmfix("score m.json other.csv --json")
    assert score["log_likelihood"] == pytest.approx(fit.log_likelihood, abs=1e-3)
    assert score["num_observations"] == fit.num_observations == 296
    states = np.array(hmmfix("decode m.json other.csv --json")["table"]["state"])
    np.testing.assert_array_equal(states[::2], hf.viterbi(fit.model, obs, **GIVEN).path[0])

    TABLE.drop(columns="z").to_csv("bad.csv", index=False)
    hmmfix("score m.json bad.csv", fails="'z'")
    TABLE.assign(season=["dry"] * 5 + ["hot"] * 295).to_csv("bad.csv", index=False)
    hmmfix("score m.json bad.csv", fails="line 8: 'hot' is none of the model's levels")


def test_bad_covariates_are_named_with_their_line(hmmfix):
    TABLE.to_csv("t.csv", index=False)
    hmmfix("fit t.csv --column y --states 2 --transition-covariate x", fails="line 9: 'x' is missing")
    hmmfix("fit t.csv --column y --states 2 --covariate y", fails="cannot also be a covariate")
    hmmfix("fit t.csv --column y --states 2 --prior stickiness=3", fails="--prior takes NAME=COUNT")
    hmmfix("fit t.csv --column y", fails="--states 2")


def test_labels_name_the_states_and_a_prior_adds_to_their_counts(hmmfix):
    pd.DataFrame({"word": list("aabbba"), "tag": list("XXYYYX")}).to_csv("t.csv", index=False)
    hmmfix("fit t.csv --labels tag --prior sticky=2 -o m.json")
    np.testing.assert_allclose(hf.load("m.json").transition, [[3 / 4, 1 / 4], [1 / 5, 4 / 5]], atol=1e-4)
    table = hmmfix("decode m.json t.csv --method posterior --json")["table"]
    assert table["state"] == list("XXYYYX") and table["probability_Y"][2] > 0.99
    assert hmmfix("decode m.json t.csv --segments --json")["table"]["state"] == list("XYX")


@pytest.mark.slow
def test_a_start_keeps_its_order_and_its_frozen_parts(hmmfix):
    TABLE.to_csv("t.csv", index=False)
    start = hf.HMM([0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]], hf.Gaussian([7.0, 0.0], [1.0, 1.0]))
    hf.save("start.json", start)
    report = hmmfix("fit t.csv --column y --start start.json --frozen means --stationary -o m.json --json")
    expected = hf.fit(TABLE.y, 2, start=start, frozen=["means"], stationary=True)
    assert report["log_likelihood"] == pytest.approx(expected.log_likelihood, abs=1e-4)
    assert hf.load("m.json").emission.means.tolist() == [7, 0]
    hmmfix("fit t.csv --column y --start start.json -o start.json", fails="is an input")


LINES = hf.HMM(
    [0.5, 0.5],
    hf.LogisticTransition([[0, -2], [-1, 0]], [[[0], [1]], [[-1], [0]]], covariates=["z"]),
    hf.GaussianRegression([0.0, 5.0], [[1.0], [-2.0]], [1.0, 4.0], covariates=["x"]),
)


@pytest.mark.slow
def test_a_sample_with_covariates_reads_back_and_its_residuals_are_normal(hmmfix):
    hf.save("m.json", LINES)
    pd.DataFrame(RNG.normal(size=(2000, 2)), columns=["z", "x"]).to_csv("given.csv", index=False)
    hmmfix("sample m.json", fails="pass --covariates FILE, with x, z")
    hmmfix("sample m.json --covariates given.csv --length 3000", fails="for 2,000 steps, not 3,000")
    hmmfix("sample m.json --covariates given.csv -o s.csv")
    plots = "--plot r.png --plot-laws l.png --plot-transitions t.png"
    found = hmmfix(f"check m.json s.csv -o r.csv {plots} --json")["value"]
    assert found == pytest.approx({"mean": 0, "deviation": 1, "autocorrelation": 0}, abs=0.08)
    table = pd.read_csv("r.csv")
    expected = hf.residuals(LINES, table.value, covariates=table, transition_covariates=table)
    np.testing.assert_allclose(table.residual_value, expected, atol=1e-6)
    assert all(Path(f"{name}.png").stat().st_size > 5000 for name in "rlt")


@pytest.mark.slow
def test_a_forecast_follows_the_covariates_to_come(hmmfix):
    hf.save("m.json", LINES)
    Path("past.csv").write_text("y,x,z\n60,-30,0\n")  # Only state 1 could have given this.
    Path("future.csv").write_text("z,x\n-1,2\n0,0\n")
    found = hmmfix("forecast m.json past.csv --covariates future.csv --quantiles 0.5 --json")
    # The odds of leaving state 1 are exp(-1 + 1).
    assert found["step"] == [1, 2] and found["probability_0"][0] == pytest.approx(0.5)
    assert found["mean"][0] == pytest.approx((2 + 1) / 2)
    assert found["deviation"][0] == pytest.approx(np.sqrt((1 + 4) / 2 + 0.5**2))
    assert found["quantile_0.5"][0] == pytest.approx(5 / 3)
    hmmfix("predict m.json past.csv", fails="hmmfix forecast")


def test_a_forecast_of_symbols_names_the_likeliest(hmmfix):
    hf.save("m.json", hf.HMM([1, 0], [[0, 1], [1, 0]], hf.Categorical([[0.9, 0.1], [0.2, 0.8]], "ab")))
    Path("t.txt").write_text("aba")
    found = hmmfix("forecast m.json t.txt --steps 2 --json")
    assert found["likeliest"] == ["b", "a"] and found["its_probability"] == pytest.approx([0.8, 0.9])


def test_an_impossible_past_gets_no_forecast(hmmfix):
    hf.save("m.json", hf.HMM([1, 0], [[0, 1], [1, 0]], hf.Categorical(np.eye(2), "ab")))
    Path("t.txt").write_text("abb")
    hmmfix("forecast m.json t.txt", fails="probability 0")
