import numpy as np
import pandas as pd
import pytest

import hmmfix as hf

COIN = hf.Categorical([[0.5, 0.5], [0.95, 0.05]], alphabet="HT")
MODEL = hf.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], COIN, state_names=["fair", "bent"])
TOSSES = pd.Series(list("THTT" + "H" * 12), pd.date_range("2020-01-01", periods=16, name="day"))


def test_results_keep_the_index_and_name_the_states():
    for verb, field in (("filter", "filtered"), ("smooth", "smoothed")):
        found, values = getattr(hf.frames, verb)(MODEL, TOSSES), getattr(hf, verb)(MODEL, "".join(TOSSES))
        expected = pd.DataFrame(
            getattr(values, field), TOSSES.index, pd.Index(["fair", "bent"], name="state")
        )
        pd.testing.assert_frame_equal(found, expected)
    path = hf.frames.viterbi(MODEL, TOSSES.to_frame("toss"))
    assert (path["2020-01-04"], path["2020-01-05"]) == ("fair", "bent")
    assert list(hf.frames.predict(MODEL, TOSSES)) == ["H", "T"]
    first, second = hf.frames.log_likelihood(MODEL, [TOSSES[:4], TOSSES[4:]])
    assert first.iloc[0] == pytest.approx(np.log(0.275)) and second.index.equals(TOSSES.index[4:])
    with pytest.raises(TypeError, match="pandas series"):
        hf.frames.smooth(MODEL, "HTH")


def test_state_names_come_from_labels_and_are_saved(tmp_path):
    labels = ["tails"] * 4 + ["heads"] * 12
    fitted = hf.fit(TOSSES, 2, labels=labels).model
    assert fitted.state_names == ("heads", "tails") and fitted.emission.probs[0, 0] > 0.99
    for name in ("model.json", "model.safetensors"):
        hf.save(tmp_path / name, MODEL)
        assert hf.load(tmp_path / name).state_names == ("fair", "bent")
    assert hf.from_unconstrained(hf.to_unconstrained(MODEL)).state_names == ("fair", "bent")
    # A start's names keep their order, which is not the alphabet's.
    again = hf.fit(TOSSES, 2, start=MODEL, labels=["fair"] * 4 + ["bent"] * 12).model
    assert again.state_names == ("fair", "bent") and again.emission.probs[1, 0] > 0.99
    with pytest.raises(ValueError, match="2 different strings"):
        hf.HMM([0.5, 0.5], MODEL.transition, COIN, state_names=["a", "a"])


def test_a_list_of_models_scores_a_list_of_sequences():
    turned = hf.HMM([1.0], [[1.0]], hf.Categorical([[0.2, 0.8]], alphabet="TH"))
    plain = hf.HMM([1.0], [[1.0]], hf.Categorical([[0.3, 0.7]], alphabet="HT"))
    found = hf.log_likelihood([turned, plain, turned], ["HHT", "TT"])
    expected = np.log([[0.8 * 0.8 * 0.2, 0.04], [0.3 * 0.3 * 0.7, 0.49], [0.8 * 0.8 * 0.2, 0.04]])
    np.testing.assert_allclose(found, expected, rtol=1e-6)
