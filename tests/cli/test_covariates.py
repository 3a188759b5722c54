"""Covariates, lags, labels, starts and priors by column name give what the library gives."""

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
