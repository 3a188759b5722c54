"""Each verb in hmmfix and in its peers.

A contender gives a call to time, and a function that picks from its result what is compared: the first
sequence's values, which padding cannot touch.
"""

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import inference, parallel_inference
from hmmlearn import _hmmc, hmm

import hmmfix as hf
from hmmfix.backend import on_cpu

CORE_VERBS = ["log_likelihood", "filter", "predict", "smooth", "viterbi", "gradient", "em_step"]
OTHER_VERBS = ["sample", "sample_paths", "forecast", "predict_top", "stream", "counts"]
HORIZON, TOP, CHUNKS = 10, 2, 4
KEY = jax.random.key(0)


def nothing(_):
    """Random draws have no values to compare."""


def path_score(case, path):
    """Best paths can tie exactly, so their log-probabilities are compared, in float64."""
    model, path, obs = case.model, np.asarray(path), case.sequences[0]
    emitted = np.asarray(model.emission.log_prob(obs), np.float64)[np.arange(len(obs)), path]
    moved = np.asarray(model.log_transition, np.float64)[path[:-1], path[1:]]
    return float(model.log_initial[path[0]]) + emitted.sum() + moved.sum()


def _emission_summary(emission):
    return emission.means if isinstance(emission, hf.Gaussian) else emission.probs


def ours(verb, case):
    model, obs = case.model, case.obs

    def first(result):
        return result if len(case.sequences) == 1 else result[0]

    def stream():
        state = hf.stream(model)
        for chunk in np.array_split(obs, CHUNKS):
            state = state.update(chunk)
        return state.log_likelihood

    if verb == "gradient":
        padded, lengths = _padded(case)
        total = jax.jit(jax.grad(lambda p, *data: hf.log_likelihood(hf.from_unconstrained(p), *data).sum()))
        params = hf.to_unconstrained(model)
        if isinstance(obs, list):  # A constant list is bucketed by length, where an array would be padded.
            return lambda: jax.grad(lambda p: hf.log_likelihood(hf.from_unconstrained(p), obs).sum())(
                params
            ), (lambda found: found.transition)
        return lambda: total(params, padded, lengths), lambda found: found.transition
    return {
        "log_likelihood": (lambda: hf.log_likelihood(model, obs), first),
        "filter": (lambda: hf.filter(model, obs).filtered, first),
        "predict": (lambda: hf.predict(model, obs), first),
        "smooth": (lambda: hf.smooth(model, obs).smoothed, first),
        "viterbi": (
            lambda: hf.viterbi(model, obs).path,
            lambda found: path_score(case, first(found)),
        ),
        "em_step": (lambda: hf.em_step(model, obs), lambda found: _emission_summary(found[0].emission)),
        "sample": (lambda: hf.sample(KEY, model, len(case.sequences[0]), len(case.sequences)), nothing),
        "sample_paths": (lambda: hf.sample_paths(KEY, model, obs), nothing),
        "forecast": (lambda: hf.forecast(model, obs, HORIZON).states, first),
        "predict_top": (lambda: hf.predict_top(model, obs, TOP).probabilities, first),
        "stream": (stream, first),
        "counts": (lambda: hf.smooth(model, obs, counts=True).transition_counts, first),
    }[verb]


def _padded(case):
    steps = len(case.sequences[0])
    padded = np.stack([np.pad(sequence, (0, steps - len(sequence))) for sequence in case.sequences])
    return jnp.asarray(padded), jnp.asarray([len(sequence) for sequence in case.sequences])


def dynamax(verb, case, parallel=False, options=None):
    """Its inference functions under jit and vmap, returning only what is compared."""
    # On a CPU, the parallel smoother is far slower than the sequential one.
    by_gradient = () if on_cpu() else ("smooth", "gradient", "em_step")
    if parallel and verb not in ("log_likelihood", "filter", "predict", *by_gradient):
        return None
    padded, lengths = _padded(case)
    is_ragged = len({len(sequence) for sequence in case.sequences}) > 1
    model, emission = case.model, case.model.emission
    if case.is_gaussian:
        shape = (jnp.asarray(emission.means, model.dtype), emission.covariances)
    else:
        shape = emission.probs if case.is_classic else [getattr(emission, n) for n in emission.constraints]
    tables = (model.initial, model.transition, shape)
    module = parallel_inference if parallel else inference
    hmm_filter = module.hmm_filter

    def inputs(tables, x, length):
        initial, transition, shape = tables
        if case.is_gaussian:
            logs = jax.scipy.stats.norm.logpdf(x[:, None], shape[0], jnp.sqrt(shape[1]))
        elif isinstance(emission, hf.Gamma):
            logs = jax.scipy.stats.gamma.logpdf(x[:, None], shape[0], scale=1 / shape[1])
        elif isinstance(emission, hf.NegativeBinomial):
            logs = jax.scipy.stats.nbinom.logpmf(x[:, None], shape[1], shape[1] / (shape[0] + shape[1]))
        else:
            logs = jnp.log(shape).T[x]
        return (
            initial,
            transition,
            jnp.where(jnp.arange(len(x))[:, None] < length, logs, 0) if is_ragged else logs,
        )

    def predict(tables, *data):
        return hmm_filter(*inputs(tables, *data)).filtered_probs @ (tables[1] @ tables[2])

    def forecast(tables, x, length):
        last = hmm_filter(*inputs(tables, x, length)).filtered_probs[length - 1]
        return jax.lax.scan(lambda belief, _: (belief @ tables[1],) * 2, last, length=HORIZON)[1]

    def statistics(tables, x, length):
        smoother = module.hmm_smoother if parallel else module.hmm_two_filter_smoother
        posterior = smoother(*inputs(tables, x, length))
        weights = posterior.smoothed_probs * (jnp.arange(len(x)) < length)[:, None]
        features = (
            jnp.stack([x**0, x, x**2], 1) if case.is_gaussian else jax.nn.one_hot(x, tables[2].shape[1])
        )
        return posterior.initial_probs, posterior.trans_probs, weights.T @ features

    def sample(tables, key, _):
        def step(state, key):
            emit, move = jax.random.split(key)
            if case.is_gaussian:
                x = tables[2][0][state] + jnp.sqrt(tables[2][1][state]) * jax.random.normal(emit)
            else:
                x = jax.random.categorical(emit, jnp.log(tables[2])[state])
            return jax.random.categorical(move, jnp.log(tables[1])[state]), (state, x)

        first = jax.random.categorical(key, jnp.log(tables[0]))
        return jax.lax.scan(step, first, jax.random.split(key, padded.shape[1]))[1]

    each = {
        "log_likelihood": lambda *a: hmm_filter(*inputs(*a)).marginal_loglik,
        "filter": lambda *a: hmm_filter(*inputs(*a)).filtered_probs,
        "predict": predict,
        "smooth": lambda *a: module.hmm_smoother(*inputs(*a)).smoothed_probs,
        "viterbi": lambda *a: inference.hmm_posterior_mode(*inputs(*a)),
        "em_step": statistics,
        "sample": sample,
        "sample_paths": lambda *a: inference.hmm_posterior_sample(KEY, *inputs(*a))[1],
        "forecast": forecast,
        "predict_top": lambda *a: jax.lax.top_k(predict(*a), TOP)[0],
        "counts": lambda *a: inference.hmm_smoother(*inputs(*a)).trans_probs,
    }[{"gradient": "log_likelihood", "stream": "log_likelihood"}.get(verb, verb)]

    def batched(tables, padded, lengths):
        if len(padded) == 1:
            return jax.tree.map(lambda result: result[None], each(tables, padded[0], lengths[0]))
        return jax.vmap(each, (None, 0, 0))(tables, padded, lengths)

    def gradient(tables, *data):
        def total(logits):
            shape = logits[2] if case.is_gaussian else jax.nn.softmax(logits[2])
            return batched((jax.nn.softmax(logits[0]), jax.nn.softmax(logits[1]), shape), *data).sum()

        return jax.grad(total)(
            (*map(jnp.log, tables[:2]), tables[2] if case.is_gaussian else jnp.log(tables[2]))
        )

    def em_step(*arguments):
        initial, moves, sums = (part.sum(0) for part in batched(*arguments))
        shape = sums[:, 1:] / sums[:, :1] if case.is_gaussian else sums / sums.sum(1, keepdims=True)
        return initial / initial.sum(), moves / moves.sum(1, keepdims=True), shape

    run = jax.jit({"gradient": gradient, "em_step": em_step}.get(verb, batched), compiler_options=options)
    data = jax.random.split(KEY, len(padded)) if verb == "sample" else padded
    pick = {
        "gradient": lambda found: found[1],
        "em_step": lambda found: found[2][:, 0] if case.is_gaussian else found[2],
        "viterbi": lambda found: path_score(case, found[0]),
        "sample": nothing,
        "sample_paths": nothing,
    }.get(verb, lambda found: found[0])
    return lambda: run(tables, data, lengths), pick


def dynamax_parallel(verb, case):
    """Its associative scan holds a d x d matrix a step, so it is tried where that is under 2 GB."""
    is_worth_trying = len(case.sequences) == 1 and case.steps * case.model.num_states**2 * 4 < 2e9
    return dynamax(verb, case, parallel=True) if is_worth_trying else None


def dynamax_with_library(uses, fewest_states=1):
    """The same program with XLA's CPU library kept to these uses, which can be far faster."""

    def contender(verb, case):
        if not on_cpu() or case.model.num_states < fewest_states:
            return None
        return dynamax(verb, case, options={"xla_cpu_experimental_ynn_fusion_type": uses})

    return contender


def hmmlearn(verb, case):
    """Its public calls with `implementation="scaling"`; for the filter, which it hides, its compiled core."""
    if not case.is_classic:
        return None
    model, emission = case.model, case.model.emission

    def rows(table):
        table = np.asarray(table, np.float64)
        return table / table.sum(-1, keepdims=True)

    def make():
        options = {"implementation": "scaling", "n_iter": 1, "init_params": ""}
        if case.is_gaussian:
            peer = hmm.GaussianHMM(model.num_states, covars_prior=0, **options)
            peer.n_features, peer.means_ = 1, emission.means[:, None]
            peer.covars_ = np.asarray(emission.covariances, np.float64)[:, None]
        else:
            peer = hmm.CategoricalHMM(model.num_states, n_features=emission.num_symbols, **options)
            peer.emissionprob_ = probs
        peer.startprob_, peer.transmat_ = initial, transition
        return peer

    initial, transition = rows(model.initial), rows(model.transition)
    probs = None if case.is_gaussian else rows(emission.probs)
    peer, lengths = make(), [len(sequence) for sequence in case.sequences]
    data = np.concatenate(case.sequences)[:, None]

    def filtered():
        likelihoods = (peer._compute_likelihood(sequence[:, None]) for sequence in case.sequences)
        return [_hmmc.forward_scaling(initial, transition, likelihood)[1] for likelihood in likelihoods]

    score = (lambda: peer.score(data, lengths), lambda _: peer.score(data[: lengths[0]]))
    return {
        "log_likelihood": score,
        "stream": score,
        "filter": (filtered, lambda found: found[0]),
        "predict": (lambda: [part @ (transition @ probs) for part in filtered()], lambda found: found[0]),
        "smooth": (lambda: peer.predict_proba(data, lengths), lambda found: found[: lengths[0]]),
        "viterbi": (
            lambda: peer.predict(data, lengths),
            lambda path: path_score(case, path[: lengths[0]]),
        ),
        "em_step": (
            lambda: make().fit(data, lengths),
            lambda fitted: fitted.means_[:, 0] if case.is_gaussian else fitted.emissionprob_,
        ),
        "sample": (lambda: peer.sample(len(data)), nothing),
    }.get(verb)


PEERS = {"dynamax": dynamax, "dynamax parallel": dynamax_parallel, "hmmlearn": hmmlearn}
# These differ from a peer only in how they are compiled, so they are timed and not checked again.
VARIANTS = {
    "dynamax products": dynamax_with_library("LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),
    "dynamax no library": dynamax_with_library("", fewest_states=16),
}
