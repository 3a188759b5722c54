import numpy as np
import pytest

import hmmfix as hf
from hmmfix.dual import shortcuts
from tests import reference

LENGTHS = [9000, 8300, 700]


def example(kind):
    rng = np.random.default_rng(0)
    model = hf.HMM(*reference.random_parameters(rng, kind, 3, 4))
    # With no symbol to go by, a periodic chain keeps its phase for ever.
    obs = rng.integers(-1, 0 if kind == "periodic" else 4, (len(LENGTHS), max(LENGTHS)))
    return model, obs, rng.dirichlet(np.full(3, 5), obs.shape).astype(np.float32), rng.normal(size=3)


def both(model, obs, guess, terminal):
    mapped = hf.dual.apply_map(model, obs, guess, LENGTHS)
    return mapped, *hf.dual.solve_backward(model, obs, guess, terminal, LENGTHS)


@pytest.mark.parametrize(("kind", "forgets"), [("dense", True), ("periodic", False)])
def test_a_shortcut_is_taken_only_where_it_equals_the_sweep(kind, forgets, monkeypatch):
    given, taken = example(kind), []

    def watch(shortcut):
        return lambda *arguments: taken.append(found := shortcut(*arguments)) or found

    for name in ("map_in_blocks", "solve_recent"):
        monkeypatch.setattr(shortcuts, name, watch(getattr(shortcuts, name)))
    mapped, y, u = both(*given)
    assert [found is not None for found in taken] == [forgets] * 2

    monkeypatch.setattr(shortcuts, "can_take", lambda *_: False)
    swept = both(*given)
    np.testing.assert_allclose(mapped, swept[0], rtol=0, atol=2e-6)
    np.testing.assert_allclose(y, swept[1], rtol=1e-6)
    np.testing.assert_allclose(u, swept[2], rtol=1e-6)


def test_a_bad_value_in_the_far_past_is_named():
    model, obs, guess, terminal = example("dense")
    guess[1, 300, 0] = np.inf
    with pytest.raises(ValueError, match="sequence 1, position 300: beliefs holds inf"):
        hf.dual.solve_backward(model, obs, guess, terminal)
    obs[0, 5000] = 4
    with pytest.raises(ValueError, match="sequence 0, position 5000: the value is 4"):
        hf.dual.apply_map(model, obs, np.full_like(guess, 1 / 3))


def test_evidence_too_slight_to_show_at_a_join_still_adds_up():
    slight, obs = 2.0**-19, np.full(200_000, -1)
    model, obs[700::1024] = hf.HMM([0.5, 0.5], np.eye(2), [[0.5 + slight, 0.5 - slight], [0.5, 0.5]]), 0
    pi = hf.filter(model, obs).predicted
    assert pi[-1, 0] > 0.5001
    np.testing.assert_allclose(hf.dual.apply_map(model, obs, pi), pi, rtol=0, atol=2e-6)


def test_blocks_that_disagree_where_they_meet_are_not_joined():
    # This chain forgets, but too slowly for a run-up to lose its start.
    model, steps = hf.HMM([1, 0], [[0.995, 0.005], [0.005, 0.995]], np.full((2, 2), 0.5)), 9000
    mapped = hf.dual.apply_map(model, np.full(steps, -1), np.full((steps, 2), 0.5))
    np.testing.assert_allclose(mapped[:, 0], (1 + 0.99 ** np.arange(1, steps + 1)) / 2, rtol=0, atol=2e-5)
