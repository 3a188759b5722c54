import numpy as np
import pytest

from hmmfix import probes


def test_scores_match_least_squares_on_the_held_out_half():
    random = np.random.default_rng(0)
    beliefs, tokens = random.dirichlet([1, 1, 1], (10, 6)), random.integers(2, size=(10, 6))
    noise = random.normal(size=(10, 6, 3, 20))
    hidden = (beliefs @ random.normal(size=(3, 20)))[:, :, None] + noise * np.array([[100], [0.5], [0]]) + 4
    found = probes.probe_beliefs(hidden, beliefs, tokens, untrained=noise)

    design, target = np.c_[hidden[:, :, 1].reshape(60, -1), np.ones(60)], beliefs.reshape(60, 3)
    residual = design[30:] @ np.linalg.lstsq(design[:30], target[:30])[0] - target[30:]
    assert found.r2_by_layer[1] == pytest.approx(1 - (residual**2).mean() / target[30:].var(0).mean())
    assert found.r2_by_layer[2] == pytest.approx(1)
    np.testing.assert_allclose(found.decoded, target[30:], atol=1e-9)
    # Twenty features of noise fit thirty points well, so only a held-out score is below zero.
    assert found.r2_by_layer[0] < 0
    assert found.r2_untrained_by_layer.max() < 0


def test_the_table_of_recent_tokens_finds_a_parity_that_the_linear_map_cannot():
    tokens = np.random.default_rng(0).integers(2, size=(60, 20))
    parity = tokens ^ np.pad(tokens[:, :-1], ((0, 0), (1, 0)))
    hidden = np.zeros((60, 20, 1, 1))
    two, one = (probes.probe_beliefs(hidden, np.eye(2)[parity], tokens, recent=count) for count in (2, 1))
    assert two.r2_recent_table == pytest.approx(1)
    assert max(two.r2_recent_linear, one.r2_recent_table) < 0.05


@pytest.mark.parametrize(("count", "message"), [(1, "at least 2 sequences"), (2, "never change")])
def test_a_score_that_would_mean_nothing_is_refused(count, message):
    with pytest.raises(ValueError, match=message):
        probes.probe_beliefs(np.ones((count, 3, 1, 2)), np.full((count, 3, 2), 0.5), np.ones((count, 3), int))
