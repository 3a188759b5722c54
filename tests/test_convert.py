"""hmmlearn's models as people build them by hand, and as its fit leaves them."""

import numpy as np
import pytest
from hmmlearn import hmm

import hmmfix as hf
from tests import reference

FULL = [[2.0, 0.5], [0.5, 1]]
COVARIANCES = {"diag": [[1.0, 2], [3, 4]], "spherical": [1.0, 3], "tied": FULL, "full": [FULL, np.eye(2)]}


@pytest.mark.parametrize("kind", COVARIANCES)
def test_a_gaussian_model_built_by_hand(kind):
    peer = hmm.GaussianHMM(2, kind)
    peer.startprob_, peer.transmat_ = [0.3, 0.7], [[0.9, 0.1], [0.2, 0.8]]
    peer.means_, peer.covars_ = np.array([[0.0, 1], [2, -1]]), COVARIANCES[kind]
    data = np.random.default_rng(0).normal(size=(20, 2))
    found = hf.log_likelihood(hf.from_hmmlearn(peer), data)
    reference.assert_log_likelihood(found, peer.score(data), 20)


def test_a_state_seen_only_last_or_never_may_go_anywhere():
    peer = hmm.CategoricalHMM(3, n_iter=1, init_params="")
    peer.startprob_, peer.emissionprob_ = np.array([1.0, 0, 0]), np.eye(3)
    peer.transmat_ = np.full((3, 3), 1 / 3)
    peer.n_features = 3
    peer.fit([[0], [0], [0], [1]])
    assert not peer.transmat_[1:].any()
    model = hf.from_hmmlearn(peer)
    np.testing.assert_allclose(model.transition, [[2 / 3, 1 / 3, 0], [1 / 3] * 3, [1 / 3] * 3], rtol=1e-6)
    np.testing.assert_allclose(model.emission.probs[2], 1 / 3, rtol=1e-6)
