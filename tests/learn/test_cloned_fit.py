"""Fitting cloned models, and the Kneser-Ney model that is their prior."""

import itertools
import time
from collections import Counter

import jax
import numpy as np
import pytest

import hmmfix as hf
from hmmfix.kernels import grouped
from hmmfix.learn import progress
from hmmfix.learn.cloned.kneser_ney import KneserNey, _discounts, levels
from hmmfix.learn.settings import Settings

WORDS = ["abc", "cba", "bbac", "caab", "acca"]


def babble(count, seed=0):
    """Words drawn evenly, so that the entropy is log(5) nats a word, and pairs of letters tell little."""
    return " ".join(np.random.default_rng(seed).choice(WORDS, count))


def loss(model, text):
    return -hf.log_likelihood(model, text) / len(text)


def trigram():
    text = np.random.default_rng(0).choice(4, 60, p=[0.6, 0.3, 0.1, 0])
    return text, KneserNey(text, 4, list(itertools.islice(levels(text), 3)))


def test_kneser_ney_equals_its_textbook_recursion():
    text, model = trigram()
    counts = {3: Counter(tuple(np.roll(text, -t)[:3]) for t in range(len(text)))}
    for length in (2, 1):
        counts[length] = Counter(gram[1:] for gram in counts[length + 1])

    def probability(gram):
        if not gram:
            return 1 / 4
        level = counts[len(gram)]
        taken = dict(zip(level, _discounts(np.array(list(level.values()))), strict=True))
        if not (siblings := [other for other in level if other[:-1] == gram[:-1]]):
            return probability(gram[1:])
        own = level[gram] - taken.get(gram, 0)
        return (own + sum(map(taken.get, siblings)) * probability(gram[1:])) / sum(map(level.get, siblings))

    new = np.random.default_rng(1).integers(4, size=200)
    expected = [probability(tuple(new[max(t - 2, 0) : t + 1])) for t in range(len(new))]
    np.testing.assert_allclose(model.probabilities(new), expected)


def test_kneser_ney_draws_follow_its_probabilities():
    model, rng, count = trigram()[1], np.random.default_rng(0), 200_000
    contexts, drawn = np.zeros(count, int), 0
    for _ in range(4):
        symbols, contexts = model.draw(rng, contexts)
        drawn = 4 * drawn + symbols
    texts = itertools.product(range(4), repeat=4)
    expected = count * np.array([model.probabilities(np.array(text)).prod() for text in texts])
    assert (abs(np.bincount(drawn, minlength=256) - expected) < 4.5 * np.sqrt(expected) + 1).all()


def test_a_fit_finds_the_words_and_scores_what_it_never_saw():
    text, held_out = babble(2000), babble(500, 1)
    fit = hf.fit(text, 41, structure="cloned", alphabet=" abcz", max_iterations=60)
    assert (fit.model.num_states, fit.num_observations) == (41, len(text))
    assert fit.log_likelihood == pytest.approx(hf.log_likelihood(fit.model, text))
    assert loss(fit.model, held_out) == pytest.approx(500 * np.log(5) / len(held_out), abs=0.02)
    assert np.isin(fit.model.emission.probs, (0, 1)).all()
    assert np.isfinite(loss(fit.model, "zz  aaaz" + held_out[8:]))


@pytest.mark.slow
def test_words_are_clustered_through_gaps_and_short_sequences():
    """Three kinds of word take turns, and each has 200 words."""
    rng = np.random.default_rng(0)
    lines = [[f"{'xyz'[t % 3]}{rng.integers(200)}" for t in range(rng.integers(1, 30))] for _ in range(3000)]
    damaged = [[None if rng.random() < 0.1 else word for word in line] for line in lines[:2500]]
    model = hf.fit(damaged, 40, structure="cloned", unknown="?").model
    each = -hf.log_likelihood(model, lines[2500:]).sum() / sum(map(len, lines[2500:]))
    assert each == pytest.approx(np.log(200), abs=0.08)
    assert np.isfinite(hf.log_likelihood(model, ["x1", "never seen", None, "x2"]))


@pytest.mark.slow
def test_an_interrupted_fit_resumes_to_the_same_end(tmp_path):
    def fit(**options):
        given = {"alphabet": " abcz", "max_iterations": 30, "validation": babble(50, 1)}
        return hf.fit(babble(2000), 41, structure="cloned", **given | options)

    def interrupt(description, done, total):
        if done == 7:
            raise KeyboardInterrupt

    path = tmp_path / "fit.safetensors"
    assert fit(checkpoint=path, progress=interrupt).status == "interrupted"
    resumed, straight = fit(checkpoint=path, progress=interrupt), fit()
    assert resumed.history == straight.history
    assert all(map(np.array_equal, *map(jax.tree.leaves, (resumed.model, straight.model)), strict=True))
    best = max(record.validation_log_likelihood for record in straight.history)
    assert hf.log_likelihood(straight.model, babble(50, 1)) == pytest.approx(best)
    with pytest.raises(ValueError, match="other data or with other settings"):
        fit(checkpoint=path, seed=1)


@pytest.mark.slow
def test_a_cloned_start_is_run_to_convergence():
    text = babble(300)
    rough = hf.fit(text, 12, structure="cloned", max_iterations=2)
    polished = hf.fit(text, 12, start=rough.model, max_iterations=20)
    assert polished.model.dynamics.fit_name() == "cloned"
    assert polished.log_likelihood > rough.log_likelihood + 10


@pytest.mark.parametrize(
    "option", [{"starts": 3}, {"method": "gradient"}, {"emission": "poisson"}, {"covariates": np.ones(4)}]
)
def test_an_option_that_cannot_apply_is_refused(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` cannot apply"):
        hf.fit("abab", 2, structure="cloned", **option)


def test_a_long_step_is_reported_while_it_runs(monkeypatch):
    monkeypatch.setattr(progress, "_LONGEST_SILENCE", 0.01)
    calls, deadline = [], time.monotonic() + 60
    with progress.reporting_steadily(Settings(2, progress=lambda *call: calls.append(call))) as settings:
        settings.progress("search", 3, 10)
        while sum(call[1:] == (3, 10) for call in calls) < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
    assert calls[-1][0].startswith("search (")


def test_the_accelerators_products_equal_the_cpus(monkeypatch):
    rng = np.random.default_rng(0)
    rows, blocks, which = (
        rng.random((30, 5), np.float32),
        rng.random((4, 5, 5), np.float32),
        rng.integers(4, size=30),
    )
    runs = jax.tree.map(jax.numpy.asarray, grouped.Runs.of(which))
    for is_cpu, (transposed, spec) in itertools.product(
        (True, False), enumerate(["ni,nij->nj", "nj,nij->ni"])
    ):
        monkeypatch.setattr(grouped, "on_cpu", lambda is_cpu=is_cpu: is_cpu)
        found = grouped.products(jax.numpy.asarray(rows), jax.numpy.asarray(blocks), runs, bool(transposed))
        np.testing.assert_allclose(found, np.einsum(spec, rows, blocks[which]), rtol=1e-5)
