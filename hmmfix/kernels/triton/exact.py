# mypy: ignore-errors
"""The exact recurrences as Triton kernels, which keep the belief on chip for the whole loop.

`sizes` holds the number of models, and then the kernel's own sizes. With no model, a kernel does nothing.
"""

import triton
import triton.language as tl

from hmmfix.kernels.triton.steps import (
    add_outer_products,
    fetch,
    filled,
    inverse,
    likelihoods,
    load,
    load_matrix,
    mix,
    model_and_program,
    no_sums,
    place,
    score,
    store,
    store_sums,
    times,
    total,
)


@triton.jit
def _term(p, before, peak, symbol, K: tl.constexpr, LEAST: tl.constexpr, COARSE: tl.constexpr):
    """Return a step's term of the log-likelihood, or NaN where the semiring cannot vouch for it."""
    if K.sum == "plain":
        term = tl.log(p)
        if K.on_tensor_cores:  # They lose a little mass at each step, which is no fault of the observation.
            mass = tl.sum(before, 1)
            term = tl.where(p == mass, 0.0, term + (1.0 - mass))
        term = tl.where((p < LEAST) | (tl.abs(peak) > COARSE), float("nan"), term).to(tl.float64)
        if K.form == "normal":
            term += peak.to(tl.float64)
    else:
        term = tl.where(tl.abs(p) > COARSE, float("nan"), p).to(tl.float64)
    # A gap has probability exactly 1, but the best path through it still pays for its transitions.
    if K.sum != "max" and not K.on_tensor_cores:
        term = tl.where(symbol < 0, 0.0, term)
    return term


@triton.jit
def forward(
    sizes, matrices, tables, symbols, values, starts, lengths,
    totals_out, ends_out, lasts_out, bounds_out, peaks_out, filtered_out, predicted_out, terms_out,
    K: tl.constexpr, LEAST: tl.constexpr, COARSE: tl.constexpr, BOUND: tl.constexpr, FRESH: tl.constexpr,
    RESUMABLE: tl.constexpr, FILTERED: tl.constexpr, PREDICTED: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """The sweep. The underflow guard's bound starts at `BOUND`, unless that is 0."""
    if tl.load(sizes) == 0:
        return
    model, row, is_row, steps = place(sizes, K)
    matrix = load_matrix(matrices, model, K, False)
    length, first = tl.load(lengths + row), row * steps
    belief = load(starts, row, K)
    last, log_likelihood = belief, filled(0, tl.float64, K.rows)
    bound, harm = filled(BOUND, belief.dtype, K.rows, K.width), filled(0, belief.dtype, K.rows)

    symbol, x = fetch(symbols, values, first, K)
    scores = score(tables, values, model, first, symbol, x, K)
    next_symbol, x = fetch(symbols, values, first + tl.minimum(1, steps - 1), K)
    for t in range(steps):
        next_scores = score(tables, values, model, first + tl.minimum(t + 1, steps - 1), next_symbol, x, K)
        later_symbol, x = fetch(symbols, values, first + tl.minimum(t + 2, steps - 1), K)
        likelihood, peak = likelihoods(scores, K)
        joint = times(belief, likelihood, K)
        p, active = total(joint, K), t < length
        term = tl.where(active, _term(p, belief, peak, symbol, K, LEAST, COARSE), 0.0)
        log_likelihood += term
        filtered = times(joint, inverse(p, K)[:, None], K)
        if FILTERED:
            store(filtered_out, first + t, tl.where(active[:, None], filtered, K.zero), is_row, K)
        predicted = mix(filtered, matrix, K)
        if PREDICTED:
            store(predicted_out, first + t, tl.where(active[:, None], predicted, K.zero), is_row, K)
        if TERMS:
            tl.store(terms_out + first + t, term, is_row)
        if BOUND != 0:
            dropped = (bound * likelihood + FRESH) * (1.0 / p)[:, None]
            moved = mix(dropped, matrix, K) + FRESH
            worst = tl.maximum(harm, tl.sum(dropped, 1), tl.PropagateNan.ALL)
            bound = tl.where(active[:, None], moved, bound) if RESUMABLE else moved
            harm = tl.where(active, worst, harm) if RESUMABLE else worst
        if RESUMABLE:
            last = tl.where(active[:, None], filtered, last)
        belief = tl.where(active[:, None], predicted, belief) if RESUMABLE else predicted
        scores, symbol, next_symbol = next_scores, next_symbol, later_symbol

    tl.store(totals_out + row, log_likelihood, is_row)
    store(ends_out, row, belief, is_row, K)
    if RESUMABLE:
        store(lasts_out, row, last, is_row, K)
    if BOUND != 0:
        store(bounds_out, row, bound, is_row, K)
        tl.store(peaks_out + row, harm, is_row)


@triton.jit
def backward(
    sizes, matrices, tables, symbols, values, filtered_in, following, stops, last_steps, weights,
    firsts_out, smoothed_out, ratios_out, pairs_out,
    K: tl.constexpr, RATIOS: tl.constexpr, PAIRS: tl.constexpr, SYMBOLS: tl.constexpr,
):  # fmt: skip
    """Store the smoothed beliefs times each row's weight. `following` is the ratio past the last step.

    It carries the likelihood of the future, scaled at each step by the filter, so no prediction is read.
    With `PAIRS` it sums the weighted pairs; among plain probabilities they still lack the factor A.
    With a number of `SYMBOLS`, it stores only the sum of the smoothed beliefs for each.
    """
    if tl.load(sizes) == 0:
        return
    model, row, is_row, steps = place(sizes, K)
    matrix = load_matrix(matrices, model, K, True)
    stop, last_step, first = tl.load(stops + row, is_row, 0), tl.load(last_steps + row), row * steps
    weight, later = tl.load(weights + row)[:, None], load(following, row, K)
    later = tl.where((stop > 0)[:, None], later, K.zero)
    pairs = no_sums(later.dtype, K.width, K)
    by_symbol = no_sums(later.dtype, SYMBOLS, K) if SYMBOLS else 0

    symbol, x = fetch(symbols, values, first + steps - 1, K)
    for back in range(steps):
        t = steps - 1 - back
        # Both loads are on their way while the product runs.
        filtered, scores = (
            load(filtered_in, first + t, K),
            score(tables, values, model, first + t, symbol, x, K),
        )
        seen = symbol
        symbol, x = fetch(symbols, values, first + tl.maximum(t - 1, 0), K)
        evidence = tl.where((t == last_step)[:, None], K.one, mix(later, matrix, K))
        filtered = tl.where((t < stop)[:, None], filtered, K.zero)
        scale = inverse(total(times(filtered, evidence, K), K), K)[:, None]
        # Where the filter has ruled a state out, nothing bounds the evidence for it.
        is_possible = filtered >= K.tiny if K.sum == "plain" else filtered > K.zero
        evidence, ratio = tl.where(is_possible, times(evidence, scale, K), K.zero), times(later, scale, K)
        smoothed = filtered * evidence if K.sum == "plain" else tl.exp(filtered + evidence)
        if SYMBOLS:
            is_seen = (seen[:, None] == tl.arange(0, SYMBOLS)[None, :]).to(smoothed.dtype)
            by_symbol = add_outer_products(by_symbol, is_seen, smoothed * weight, K)
        else:
            store(smoothed_out, first + t, smoothed * weight, is_row, K)
        if t == 0:
            store(firsts_out, row, smoothed, is_row, K)
        if RATIOS:
            store(ratios_out, first + t, ratio, is_row, K)
        if PAIRS and K.sum == "plain":
            pairs = add_outer_products(pairs, ratio, filtered * weight, K)
        elif PAIRS:
            pairs += tl.exp(ratio[:, :, None] + matrix + filtered[:, None, :]) * weight[:, :, None]
        later = times(evidence, likelihoods(scores, K)[0], K)

    if PAIRS:
        store_sums(pairs_out, sizes, pairs, K.width, K)
    if SYMBOLS:
        store_sums(smoothed_out, sizes, by_symbol, SYMBOLS, K)


@triton.jit
def trace_back(
    sizes, transposes, following, filtered_in, uniforms, lengths, states_out,
    K: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """Pick each state given the next: the best one in the semiring of maxima, and a draw in the others."""
    if tl.load(sizes) == 0:
        return
    model, row, is_row, steps = place(sizes, K)
    states = tl.arange(0, K.width)[None, :]
    length, state = tl.load(lengths + row), tl.load(following + row)
    for back in tl.range(steps, num_stages=AHEAD):
        t = steps - 1 - back
        at = row * steps + t
        filtered = load(filtered_in, at, K)
        into = load(transposes, model * K.states + tl.maximum(state, 0), K)
        scores = tl.where((state >= 0)[:, None], times(filtered, into, K), filtered)
        if K.sum == "max":
            state = tl.argmax(scores, 1, tie_break_left=True)
        else:
            weights = times(scores, inverse(tl.max(scores, 1), K)[:, None], K)
            if K.sum == "log":
                weights = tl.exp(weights)
            weights = weights.to(tl.float64)
            drawn = tl.load(uniforms + at) * tl.sum(weights, 1)
            is_reached = (tl.cumsum(weights, 1) - weights <= drawn[:, None]) & (weights > 0)
            state = tl.max(tl.where(is_reached, states, 0), 1)
        # The minimum keeps the next load within the matrix even if the scores were NaN.
        state = tl.where(t < length, tl.minimum(state, K.states - 1), -1)
        tl.store(states_out + at, state, is_row)


@triton.jit
def sum_by_symbol(
    sizes, symbols, weights, sums_out,
    STATES: tl.constexpr, SYMBOLS: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Sum a run of rows of `weights[n, d]` by their symbols, for `WIDTH` of the states."""
    if tl.load(sizes) == 0:
        return
    model, program = model_and_program(sizes)
    count, run, runs = tl.load(sizes + 1), tl.load(sizes + 2), tl.load(sizes + 3)
    state, symbol = program // runs * WIDTH + tl.arange(0, WIDTH)[None, :], tl.arange(0, SYMBOLS)[:, None]
    sums = tl.zeros((SYMBOLS, WIDTH), tl.float32)
    for start in range(0, run, STEPS):
        step = (program % runs).to(tl.int64) * run + start + tl.arange(0, STEPS)
        at, is_step = model * count + step, step < count
        is_seen = (tl.load(symbols + at, is_step, -1)[None, :] == symbol).to(tl.float32)
        weight = tl.load(weights + at[:, None] * STATES + state, is_step[:, None] & (state < STATES), 0.0)
        sums += tl.dot(is_seen, weight, input_precision="tf32x3")
    tl.store(
        sums_out + ((model * runs + program % runs) * SYMBOLS + symbol) * STATES + state, sums, state < STATES
    )


@triton.jit
def max_product(
    sizes, beliefs, matrices, out,
    STATES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """One tile of `beliefs @ matrix` in the semiring of maxima, with the matrix padded to whole tiles."""
    if tl.load(sizes) == 0:
        return
    model, program = model_and_program(sizes)
    TILES: tl.constexpr = (STATES + WIDTH - 1) // WIDTH
    rows = tl.load(sizes + 1)
    row, column = program // TILES * ROWS + tl.arange(0, ROWS), program % TILES * WIDTH + tl.arange(0, WIDTH)
    own = beliefs + (model * rows + tl.minimum(row, rows - 1)[:, None]) * STATES
    entries = matrices + model * STATES * TILES * WIDTH + column[None, :]
    best = tl.full((ROWS, WIDTH), float("-inf"), out.dtype.element_ty)
    for state in tl.range(STATES, loop_unroll_factor=UNROLL):
        best = tl.maximum(best, tl.load(own + state) + tl.load(entries + state * (TILES * WIDTH)))
    cell = (model * rows + row[:, None]) * STATES + column[None, :]
    tl.store(out + cell, best, (row[:, None] < rows) & (column[None, :] < STATES))
