"""Sparse chains, ends, silent states, shared emissions and durations, against their dense expansions."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy import stats

import hmmfix as hf
from tests import reference as ref
from tests.test_accuracy import check, every_verb

slow = pytest.mark.slow


def rows(values):
    return values / values.sum(-1, keepdims=True)


def awkward_matrix(rng, d):
    """A band, two hubs and scattered moves, so that every way of running a non-zero is used."""
    is_used = (rng.random((d, d)) < 2 / d) | np.eye(d, dtype=bool) | np.eye(d, k=1, dtype=bool)
    is_used[3] = is_used[:, 5] = True
    is_used[::9, 7] = True
    return rows(is_used * rng.uniform(0.1, 1, (d, d)))


def sparse_case(d=70, steps=60):
    rng = np.random.default_rng(d)
    initial, matrix, emission = (
        rng.dirichlet(np.ones(d)),
        awkward_matrix(rng, d),
        rng.dirichlet(np.ones(3), d),
    )
    model = hf.HMM(initial, scipy.sparse.csr_array(matrix), emission)
    return model, initial, matrix, emission, rng.integers(-1, 3, steps)


@pytest.mark.parametrize(
    "verbs", [every_verb, pytest.param(jax.jit(every_verb), marks=slow)], ids=["host", "jit"]
)
def test_a_sparse_chain_gives_the_dense_answers(verbs):
    model, initial, matrix, emission, obs = sparse_case()
    np.testing.assert_allclose(model.transition, matrix, rtol=1e-6)
    check(verbs(model, obs), initial, matrix, ref.symbol_logs(emission, obs))


@slow
@pytest.mark.parametrize(("d", "count"), [(70, 1), (20, 40)])
def test_the_other_verbs_of_a_sparse_chain_agree_with_the_dense_ones(d, count):
    model, initial, matrix, emission, obs = sparse_case(d, (count, 30))
    dense = hf.HMM(initial, matrix, emission)
    for verb in (
        lambda m: hf.predict(m, obs),
        lambda m: hf.smooth(m, obs, pairs=True).pairs,
        lambda m: hf.viterbi(m, obs).log_prob / 30,
        lambda m: hf.forecast(m, obs, 3).states,
        lambda m: hf.stream(m).update(obs[0, :9]).update(obs[0, 9:]).predicted,
        lambda m: hf.em_step(m, obs).model.transition,
        hf.stationary,
    ):
        ref.assert_probabilities(verb(model), verb(dense))


@slow
@pytest.mark.parametrize("kind", ["tiny", "periodic", "left_to_right", "identity"])
def test_sparse_chains_keep_the_accuracy_promise(kind):
    rng = np.random.default_rng(0)
    initial, matrix, emission = ref.random_parameters(rng, kind, 9, 4)
    obs = np.repeat(rng.integers(-1, 4, 3000), rng.choice([1, 1, 1, 600], 3000))[:3000]
    model = hf.HMM(initial, scipy.sparse.csr_array(matrix), emission)
    check(every_verb(model, obs), initial, matrix, ref.symbol_logs(emission, obs))
    ref.assert_probabilities(hf.stationary(model), hf.stationary(hf.HMM(initial, matrix, emission)))


@slow
def test_no_call_forms_the_matrix_of_a_large_chain(tmp_path):
    d, rng = 100_000, np.random.default_rng(0)
    targets = np.column_stack([rng.integers(d, size=(d, 2)), np.zeros(d, int)])
    matrix = scipy.sparse.csr_array(
        (np.full(3 * d, 1 / 3), (np.arange(d).repeat(3), targets.ravel())), (d, d)
    )
    emission = rng.dirichlet(np.ones(3), d)
    hf.save(tmp_path / "m.safetensors", hf.HMM(np.full(d, 1 / d), matrix, emission))
    model = hf.load(tmp_path / "m.safetensors")
    states, obs = map(np.asarray, hf.sample(0, model, 16))
    belief, total = np.full(d, 1 / d), 0
    for symbol in obs:
        total += np.log(belief @ emission[:, symbol])
        belief = rows(belief * emission[:, symbol]) @ matrix
    filtered = hf.filter(model, obs)
    ref.assert_log_likelihood(filtered.log_likelihood, total, 16)
    ref.assert_probabilities(filtered.predicted[-1], belief)
    for path in (states, hf.viterbi(model, obs).path, hf.sample_paths(0, model, obs)):
        assert (matrix[path[:-1], path[1:]] > 0).all()
    assert hf.log_likelihood(hf.em_step(model, obs).model, obs) > total
    shares = hf.stationary(model)
    ref.assert_probabilities(shares @ matrix, shares, 1e-7)
    assert len(repr(model)) < 2000


def profile_case():
    """Three emitting states, then four silent ones in a graph with two routes, and ends."""
    rng, is_used = np.random.default_rng(1), np.ones((7, 8), bool)
    is_used[3:, 3:7], is_used[0, 7], is_used[1, :2] = np.triu(np.ones((4, 4)), 1), False, False
    table, emission = rows(is_used * rng.uniform(0.1, 1, (7, 8))), rng.dirichlet(np.ones(3), 3)
    model = hf.HMM([0.5, 0.3, 0.2], hf.Sparse(table[:, :7], end=table[:, 7], silent=4), emission)
    return model, table, emission


def ended(table, emission, obs, best=False):
    """Enumerate the paths of emitting states, with the silent routes between them summed, or the best."""
    add = np.max if best else np.sum
    for via in range(3, 7):
        table = add([table, np.outer(table[:, via], table[via])], 0)
    moves, end = table[:3, :3], table[:3, 7]
    paths, joint = ref.enumerate_paths([0.5, 0.3, 0.2], moves, ref.symbol_logs(emission, obs))
    return SimpleNamespace(paths=paths, going_on=joint, joint=joint * end[paths[:, -1]], moves=moves, end=end)


def test_silent_states_and_ends_agree_with_enumeration():
    (model, table, emission), obs = profile_case(), [[0, 2, -1, 1, 1], [2, -1]]
    filtered, smoothed, best = every_verb(model, obs)
    for row, sequence in enumerate(obs):
        expected, peak = ended(table, emission, sequence), ended(table, emission, sequence, best=True)
        for found in (filtered, smoothed):
            assert found.log_likelihood[row] == pytest.approx(np.log(expected.joint.sum()), abs=1e-5)
        is_in = expected.paths[..., None] == np.arange(3)
        ref.assert_probabilities(smoothed.smoothed[row], np.tensordot(rows(expected.joint), is_in, 1))
        ref.assert_probabilities(filtered.filtered[row][-1], rows(expected.going_on) @ is_in[:, -1])
        counts = np.einsum("p,pti,ptj->ij", rows(expected.joint), is_in[:, :-1], is_in[:, 1:])
        ref.assert_probabilities(smoothed.transition_counts[row], counts)
        assert best.log_prob[row] == pytest.approx(np.log(peak.joint.max()), abs=1e-5)
        assert best.path[row].tolist() == peak.paths[peak.joint.argmax()].tolist()
    ref.assert_probabilities(model.transition, expected.moves)


@slow
def test_em_and_the_gradient_count_silent_moves_and_ends():
    (model, table, emission), obs = profile_case(), [[0, 2, -1, 1], [2]]

    def total(table):
        return sum(np.log(ended(table, emission, sequence).joint.sum()) for sequence in obs)

    # The derivative by the logarithm of a probability is that move's expected count.
    nudges = 1e-5 * np.eye(table.size).reshape(-1, *table.shape)
    counts = np.reshape([total(table * (1 + n)) - total(table * (1 - n)) for n in nudges], table.shape) / 2e-5
    stepped = hf.em_step(model, obs).model.dynamics
    ref.assert_probabilities(np.column_stack([stepped.to_scipy().toarray(), stepped.end]), rows(counts))
    slope = jax.grad(lambda p: hf.log_likelihood(hf.from_unconstrained(p), obs).sum())(
        hf.to_unconstrained(model)
    )
    found = np.concatenate([np.ravel(each) for each in slope.transition])
    expected = (counts - table * counts.sum(1, keepdims=True))[table > 0]
    ref.assert_probabilities(np.sort(found[found != 0]), np.sort(expected))


@slow
def test_samples_end_by_chance_and_a_fit_finds_how_often():
    model, table, emission = profile_case()
    states, obs = map(np.asarray, hf.sample(0, model, 60, 20_000))
    expected, lengths = ended(table, emission, [0]), (states >= 0).sum(1)
    assert ((obs >= 0) == (states >= 0)).all()
    for state in range(3):
        onward = np.bincount(states[:, 1:][states[:, :-1] == state] % 4)
        ref.assert_probabilities(rows(onward), [*expected.moves[state], expected.end[state]], 0.015)
    start = hf.HMM([1.0], hf.Sparse([[0.5]], end=[0.5]), [[1 / 3] * 3])
    assert hf.fit(obs, 1, lengths, start=start).model.dynamics.end[0] == pytest.approx(
        1 / lengths.mean(), 1e-4
    )


@slow
def test_an_ending_that_only_a_lost_state_allows_is_found():
    model = hf.HMM([0.5, 0.5], hf.Sparse([[1, 0], [0, 0.9]], end=[0, 0.1]), [[0.99, 0.01], [0.01, 0.99]])
    expected = np.log(0.5) + 400 * np.log(0.01) + 399 * np.log(0.9) + np.log(0.1)
    ref.assert_log_likelihood(hf.log_likelihood(model, [0] * 400), expected, 400)
    ref.assert_probabilities(hf.smooth(model, [0] * 400).smoothed[0], [0, 1])


def test_states_that_share_an_emission_pool_their_steps():
    groups, matrix, obs = [1, 0, 1], rows(np.eye(3) + 0.2), np.random.default_rng(0).normal(size=50)
    model = hf.HMM(np.ones(3) / 3, matrix, hf.SharedEmission(hf.Gaussian([-1.0, 1.0], [1.0, 1.0]), groups))
    expected = ref.forward_backward(np.ones(3) / 3, matrix, stats.norm.logpdf(obs[:, None], [1, -1, 1]))
    stepped, weights = hf.em_step(model, obs), expected.smoothed @ np.eye(2)[groups]
    ref.assert_log_likelihood(stepped.log_likelihood, expected.log_likelihood, 50)
    ref.assert_probabilities(stepped.model.emission.emission.means, obs @ weights / weights.sum(0))


JUMPS = np.array([[0, 0.7, 0.3], [0.5, 0, 0.5], [1, 0, 0]])
LAWS = np.array([[0.1, 0.2, 0.6, 0.1], [0.5, 0.5, 0, 0], [0, 0.3, 0.3, 0.4]])
START, EMITS = np.array([0.5, 0.3, 0.2]), np.array([[0.7, 0.3], [0.4, 0.6], [0.2, 0.8]])
SEMI_MARKOV = hf.HMM(START, hf.Durations(JUMPS, LAWS), EMITS)


def by_visits(obs, laws=LAWS):
    """Enumerate the paths, and score each as a list of visits of which the last may go on."""
    paths, joint = np.array(list(itertools.product(range(3), repeat=len(obs)))), []
    laws, logs = np.pad(laws, ((0, 0), (0, len(obs)))), ref.symbol_logs(EMITS, obs)
    for path in paths:
        states, lengths = np.array([(state, len(list(run))) for state, run in itertools.groupby(path)]).T
        of_visits = laws[states[:-1], lengths[:-1] - 1].prod() * laws[states[-1], lengths[-1] - 1 :].sum()
        emitted = np.exp(logs[np.arange(len(obs)), path].sum())
        joint.append(START[path[0]] * JUMPS[states[:-1], states[1:]].prod() * of_visits * emitted)
    return paths, np.array(joint), paths[..., None] == np.arange(3)


@pytest.mark.parametrize(
    "verbs", [every_verb, pytest.param(jax.jit(every_verb), marks=slow)], ids=["host", "jit"]
)
def test_durations_agree_with_enumeration(verbs):
    obs = np.array([0, 0, 1, -1, 1, 0])
    (paths, joint, is_in), (filtered, smoothed, best) = by_visits(obs), verbs(SEMI_MARKOV, obs)
    ref.assert_log_likelihood(filtered.log_likelihood, np.log(joint.sum()), 6)
    ref.assert_probabilities(smoothed.smoothed, np.tensordot(rows(joint), is_in, 1))
    counts = np.einsum("p,pti,ptj->ij", rows(joint), is_in[:, :-1], is_in[:, 1:])
    ref.assert_probabilities(smoothed.transition_counts, counts)
    assert best.path.tolist() == paths[joint.argmax()].tolist()
    ref.assert_log_likelihood(best.log_prob, np.log(joint.max()), 6)
    _, joint, is_in = by_visits([0, 0, 1, -1])
    ref.assert_probabilities(filtered.filtered[2], rows(joint) @ is_in[:, 2])
    ref.assert_probabilities(filtered.predicted[2], rows(joint) @ is_in[:, 3])


@slow
def test_durations_are_forecast_streamed_and_drawn():
    _, joint, is_in = by_visits([0, 0, 1, -1, -1, -1])
    expected, obs = np.tensordot(rows(joint), is_in, 1), [0, 0, 1]
    ref.assert_probabilities(hf.forecast(SEMI_MARKOV, obs, 3).states, expected[3:])
    ref.assert_probabilities(hf.predict(SEMI_MARKOV, obs)[-1], expected[3] @ EMITS)
    ref.assert_probabilities(hf.stream(SEMI_MARKOV).update(obs[:2]).update(obs[2:]).predicted, expected[3])
    drawn = (
        hf.sample_paths(0, SEMI_MARKOV, obs, draws=20_000),
        hf.sample(0, SEMI_MARKOV, 3, 20_000, prompt=obs)[0].T,
    )
    ref.assert_probabilities((np.vstack(drawn)[..., None] == np.arange(3)).mean(1), expected, 0.015)
    states = np.asarray(hf.sample(0, SEMI_MARKOV, 100_000).states)
    ref.assert_probabilities(np.bincount(states) / len(states), hf.stationary(SEMI_MARKOV), 0.01)


def test_negative_binomial_durations_are_scipys_and_may_be_narrower():
    wide = hf.NegativeBinomialDurations([[0, 1], [1, 0]], [7, 3], [10**0.5, 6**0.5])
    np.testing.assert_allclose(
        wide.probabilities(20), stats.nbinom.pmf(np.arange(20), [[9], [1]], [[0.6], [1 / 3]]), 1e-5
    )
    probs = hf.NegativeBinomialDurations([[0, 1], [1, 0]], [20, 3], [2, 0.7]).probabilities(60)
    means = probs @ np.arange(1, 61)
    np.testing.assert_allclose(
        [means, (probs @ np.arange(1, 61) ** 2 - means**2) ** 0.5], [[20, 3], [2, 0.7]], 1e-6
    )


@slow
def test_the_gradient_by_durations_matches_finite_differences():
    model = hf.HMM(START, hf.NegativeBinomialDurations(JUMPS, [3, 5, 4], [2.5, 1, 3], 24), EMITS)
    params, obs = hf.to_unconstrained(model), np.random.default_rng(0).integers(2, size=40)

    def total(params):
        return hf.log_likelihood(hf.from_unconstrained(params), obs)

    rng = np.random.default_rng(1)
    way = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype("f4"), params)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, jax.grad(total)(params), way)))
    up, down = (total(jax.tree.map(lambda p, w, h=h: p + h * w, params, way)) for h in (3e-3, -3e-3))
    assert slope == pytest.approx((up - down) / 6e-3, abs=5e-3)


def bell_shaped(rng, visits, apart):
    lengths = np.column_stack([rng.normal(20, 3, visits).round(), 1 + rng.negative_binomial(9, 0.5, visits)])
    states = np.tile([0, 1], visits).repeat(lengths.astype(int).ravel())
    return rng.normal(apart * states), lengths


@slow
@pytest.mark.parametrize(("durations", "apart"), [("negative-binomial", 1.5), ("free", 3)])
def test_a_fit_recovers_bell_shaped_durations_and_bic_prefers_it(durations, apart):
    """A free law needs clearer states, or its maximum takes a few outliers for visits of one step."""
    obs, lengths = bell_shaped(np.random.default_rng(0), 400, apart)
    fit = hf.fit(obs, 2, durations=durations)
    np.testing.assert_allclose(fit.model.dynamics.means, lengths.mean(0), rtol=0.05)
    np.testing.assert_allclose(fit.model.dynamics.deviations, lengths.std(0), rtol=0.15)
    assert fit.bic < hf.fit(obs, 2).bic
    assert fit.log_likelihood == pytest.approx(hf.log_likelihood(fit.model, obs), 1e-9)
    assert durations == "free" or fit.num_parameters == 1 + 4 + 4


@pytest.mark.parametrize("name", ["m.json", "m.safetensors"])
def test_each_structure_is_saved(name, tmp_path):
    shared = hf.SharedEmission(hf.Categorical(EMITS[:2], "ab"), [0, 1, 0])
    law = hf.NegativeBinomialDurations(JUMPS, [3, 5, 4], [2.5, 3, 3])
    for model in (profile_case()[0], SEMI_MARKOV, hf.HMM(START, law, shared)):
        hf.save(tmp_path / name, model)
        loaded = hf.load(tmp_path / name)
        assert jax.tree.structure(loaded) == jax.tree.structure(model)
        for found, expected in zip(*map(jax.tree.leaves, (loaded, model)), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-15)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: hf.Sparse(scipy.sparse.csr_array([[1, 0], [0, 0]])), r"sum of transition\[1\] is 0"),
        (lambda: hf.Sparse(scipy.sparse.csr_array([[1, 0], [-1, 2]])), r"transition\[1, 0\] is -1"),
        (lambda: hf.Sparse(np.eye(2), end=[0, 0.5]), r"transition and end\[1\] is 1.5"),
        (lambda: hf.Sparse(np.eye(3)[[1, 2, 1]], silent=2), "silent state 1 can be reached from itself"),
        (lambda: hf.SharedEmission(EMITS, [0, 3]), r"groups\[1\] is 3"),
        (lambda: hf.Durations([[0.5, 0.5], [1, 0]], [[1], [1]]), r"jumps\[0, 0\] is 0.5"),
        (lambda: hf.NegativeBinomialDurations(JUMPS, [3, 1, 3], [1, 1, 1]), r"means\[1\] is 1"),
        (lambda: hf.explain(SEMI_MARKOV, [0, 1]), "explicit durations"),
        (lambda: hf.stationary(profile_case()[0]), "end by chance"),
        (lambda: hf.fit([0, 1, 0], 2, durations="gamma"), "negative-binomial"),
        (lambda: hf.fit([0, 1, 0], 2, durations="free", stationary=True), "stationary"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
