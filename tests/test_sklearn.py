import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hmmfix as hf
from hmmfix.sklearn import HMMClassifier, HMMEstimator

RNG = np.random.default_rng(0)
REGIMES = np.cumsum(RNG.random(600) < 0.05) % 2
LEVELS = RNG.normal(size=(600, 2)) * [1, 100] + REGIMES[:, None] * [4, 400]


def texts(stay, count, letters="ab"):
    """Two classes that differ only in their order, so that no count of letters tells them apart."""
    flips = [np.cumsum(RNG.random(RNG.integers(30, 60)) > stay) % 2 for _ in range(count)]
    return ["".join(letters[i] for i in each) for each in flips]


TEXTS, CLASSES = texts(0.9, 20) + texts(0.2, 10), np.array(["calm"] * 20 + ["restless"] * 10)


def test_a_search_over_a_pipeline_finds_the_number_of_states():
    pipeline = make_pipeline(StandardScaler(), HMMEstimator(starts=4))
    search = GridSearchCV(pipeline, {"hmmestimator__num_states": [1, 2]}, cv=TimeSeriesSplit(2))
    assert search.fit(LEVELS).best_params_ == {"hmmestimator__num_states": 2}
    assert (search.predict(LEVELS) == REGIMES).mean() > 0.99


def test_lengths_part_the_rows_as_a_list_does():
    estimator, parts = HMMEstimator(starts=4).fit(LEVELS, lengths=[250, 350]), [LEVELS[:250], LEVELS[250:]]
    scores = hf.log_likelihood(estimator.model_, parts)
    assert estimator.result_.log_likelihood == pytest.approx(scores.sum())
    assert estimator.score(LEVELS, lengths=[250, 350]) == estimator.score(parts) == scores.sum()
    np.testing.assert_array_equal(estimator.score_samples(parts), scores)
    assert [len(path) for path in estimator.predict(parts)] == [250, 350]
    np.testing.assert_allclose(estimator.transform(parts)[0, 1], REGIMES[:250].mean(), atol=0.01)
    # A step's features do not depend on what follows it.
    np.testing.assert_allclose(estimator.transform(LEVELS)[:250], estimator.transform(parts[0]), atol=1e-6)
    assert pickle.loads(pickle.dumps(estimator)).score(parts) == scores.sum()


def test_the_classifier_follows_bayes_rule_and_takes_letters_that_it_never_saw():
    classifier = HMMClassifier(starts=4).fit([*TEXTS, "abababc"], [*CLASSES, "restless"])
    unseen = [*texts(0.9, 5), *texts(0.2, 5), "ab", "aaaaaaaaaazaaaaaaaabbbbbbbbbbbbbbb"]
    joint = [[hf.log_likelihood(model, list(text)) for model in classifier.models_] for text in unseen]
    expected = softmax(joint + np.log([20 / 31, 11 / 31]), 1)
    np.testing.assert_allclose(classifier.predict_proba(unseen), expected, atol=1e-5)
    assert classifier.predict(unseen[:10] + unseen[11:]).tolist() == ["calm"] * 5 + ["restless"] * 5 + [
        "calm"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        pd.Series,
        lambda given: [[ord(c) - 97 for c in text] for text in given],
        lambda given: np.array([[ord(c) - 97 for c in text[:30]] for text in given]),
        lambda given: np.array([[[ord(c) + RNG.normal() / 5] for c in text[:30]] for text in given]),
        lambda given: [pd.DataFrame({"x": [ord(c) + RNG.normal() / 5 for c in text]}) for text in given],
    ],
)
def test_the_classifier_cross_validates_on_each_form_of_sequences(form):
    assert (
        cross_val_score(HMMClassifier(starts=4), form(TEXTS), CLASSES, cv=2, error_score="raise").min() > 0.9
    )


@pytest.mark.slow
def test_an_estimator_feeds_the_next_step_of_a_pipeline():
    pipeline = make_pipeline(HMMEstimator(starts=4), LogisticRegression()).set_output(transform="pandas")
    frame = pd.DataFrame(LEVELS, columns=["a", "b"])
    assert pipeline.fit(frame, REGIMES).score(frame, REGIMES) > 0.98
    symbols = REGIMES[:, None]
    assert (HMMEstimator(starts=4).fit_predict(symbols) == REGIMES).mean() > 0.99


def test_clone_keeps_the_parameters_and_nothing_else():
    copy = clone(HMMClassifier(3, structure="left-to-right", prior=hf.Prior(sticky=2)))
    assert (copy.num_states, copy.structure, copy.prior.sticky) == (3, "left-to-right", 2)
    with pytest.raises(NotFittedError):
        copy.predict(TEXTS)
    with pytest.raises(ValueError, match="30 sequences, but y has 2"):
        copy.fit(TEXTS, [0, 1])
