# mypy: ignore-errors
"""The three recurrences as Triton programs, which keep the belief on chip for the whole loop.

Arrays are `[models, T, rows, D]`. A program runs `ROWS` rows of one model, with the states padded to
`WIDTH`. `SUM` names the semiring: "plain" for probabilities, "log" or "max" for their logarithms.
"""

import triton
import triton.language as tl


@triton.jit
def _zero(SUM: tl.constexpr):
    if SUM == "plain":
        return 0.0
    else:
        return float("-inf")


@triton.jit
def _times(a, b, SUM: tl.constexpr):
    if SUM == "plain":
        return a * b
    else:
        return a + b


@triton.jit
def _divide(a, b, SUM: tl.constexpr, TINY: tl.constexpr):
    if SUM == "plain":
        return a / tl.where(b < TINY, 1.0, b)
    else:
        return a - tl.where(b == float("-inf"), 0.0, b)


@triton.jit
def _total(terms, SUM: tl.constexpr):
    if SUM == "plain":
        return tl.sum(terms, 1)
    elif SUM == "max":
        return tl.max(terms, 1)
    else:
        peak = tl.max(terms, 1)
        peak = tl.where(peak == float("-inf"), 0.0, peak)
        return peak + tl.log(tl.sum(tl.exp(terms - tl.expand_dims(peak, 1)), 1))


@triton.jit
def _mix(beliefs, matrix, SUM: tl.constexpr):
    return _total(_times(beliefs[:, :, None], matrix, SUM), SUM)


@triton.jit
def _load_matrix(matrices, SUM: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr):
    row, column = tl.arange(0, WIDTH)[None, :, None], tl.arange(0, WIDTH)[None, None, :]
    return tl.load(matrices + (tl.program_id(1) * D + row) * D + column, (row < D) & (column < D), _zero(SUM))


@triton.jit
def _places(rows, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """Return the model's number, and this program's rows and cells within a step, each with its mask."""
    row, state = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    is_cell = (row < rows)[:, None] & (state < D)
    return tl.program_id(1).to(tl.int64), row, row < rows, row[:, None] * D + state, is_cell


@triton.jit
def forward(
    matrices, starts, likelihoods, stops, steps, rows, filtered_out, predicted_out, totals_out, bounds_out,
    peaks_out, SUM: tl.constexpr, TINY: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, AHEAD: tl.constexpr, BOUND: tl.constexpr, FRESH: tl.constexpr,
):  # fmt: skip
    """The sweep. If `BOUND` is not 0, the guard's bound starts there and is carried up to `stops`."""
    model, row, is_row, cell, is_cell = _places(rows, D, WIDTH, ROWS)
    matrix = _load_matrix(matrices, SUM, D, WIDTH)
    stop = tl.load(stops + model * rows + row, is_row, 0)[:, None]
    belief = tl.load(starts + model * rows * D + cell, is_cell, _zero(SUM))
    bound = tl.full((ROWS, WIDTH), BOUND, belief.dtype)
    peak = bound
    for t in tl.range(steps, num_stages=AHEAD):
        at = (model * steps + t) * rows
        likelihood = tl.load(likelihoods + at * D + cell, is_cell, 0.0)
        joint = _times(belief, likelihood, SUM)
        total = _total(joint, SUM)
        filtered = _divide(joint, total[:, None], SUM, TINY)
        belief = _mix(filtered, matrix, SUM)
        tl.store(filtered_out + at * D + cell, filtered, is_cell)
        tl.store(predicted_out + at * D + cell, belief, is_cell)
        tl.store(totals_out + at + row, total, is_row)
        if BOUND != 0:
            dropped = (bound * likelihood + FRESH) / total[:, None]
            bound = tl.where(t < stop, _mix(dropped, matrix, SUM) + FRESH, bound)
            peak = tl.where(t < stop, tl.maximum(peak, dropped, tl.PropagateNan.ALL), peak)
    tl.store(bounds_out + model * rows * D + cell, bound, is_cell)
    tl.store(peaks_out + model * rows * D + cell, peak, is_cell)


@triton.jit
def backward(
    transposes, following, filtered_in, predicted_in, last_steps, steps, rows, smoothed_out, ratios_out,
    SUM: tl.constexpr, TINY: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
):  # fmt: skip
    model, row, is_row, cell, is_cell = _places(rows, D, WIDTH, ROWS)
    matrix = _load_matrix(transposes, SUM, D, WIDTH)
    last_step = tl.load(last_steps + model * rows + row, is_row, -1)[:, None]
    smoothed = tl.load(following + model * rows * D + cell, is_cell, _zero(SUM))
    for back in tl.range(steps, num_stages=AHEAD):
        t = steps - 1 - back
        at = (model * steps + t) * rows
        filtered = tl.where(is_cell, tl.load(filtered_in + at * D + cell, is_cell, 0.0), _zero(SUM))
        ratio = _divide(smoothed, tl.load(predicted_in + at * D + cell, is_cell, 0.0), SUM, TINY)
        joint = tl.where(t == last_step, filtered, _times(filtered, _mix(ratio, matrix, SUM), SUM))
        smoothed = _divide(joint, _total(joint, SUM)[:, None], SUM, TINY)
        tl.store(smoothed_out + at * D + cell, smoothed, is_cell)
        tl.store(ratios_out + at * D + cell, ratio, is_cell)


@triton.jit
def trace_back(
    transposes, following, filtered_in, uniforms, lengths, steps, rows, states_out, SUM: tl.constexpr,
    TINY: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """Pick each state given the next: the best one in the semiring of maxima, and a draw in the others."""
    model, row, is_row, cell, is_cell = _places(rows, D, WIDTH, ROWS)
    states = tl.arange(0, WIDTH)[None, :]
    length = tl.load(lengths + model * rows + row, is_row, 0)
    state = tl.load(following + model * rows + row, is_row, -1)
    for back in tl.range(steps, num_stages=AHEAD):
        t = steps - 1 - back
        at = (model * steps + t) * rows
        filtered = tl.load(filtered_in + at * D + cell, is_cell, 0.0)
        later = state[:, None]
        into = tl.load(transposes + (model * D + later) * D + states, is_cell & (later >= 0), 0.0)
        scores = tl.where(is_cell, tl.where(later >= 0, _times(filtered, into, SUM), filtered), _zero(SUM))
        if SUM == "max":
            state = tl.argmax(scores, 1, tie_break_left=True)
        else:
            weights = _divide(scores, tl.max(scores, 1)[:, None], SUM, TINY)
            if SUM == "log":
                weights = tl.exp(weights)
            weights = weights.to(tl.float64)
            drawn = tl.load(uniforms + at + row, is_row, 0.0) * tl.sum(weights, 1)
            is_reached = (tl.cumsum(weights, 1) - weights <= drawn[:, None]) & (weights > 0)
            state = tl.max(tl.where(is_reached, states, 0), 1)
        state = tl.where(t < length, state, -1)
        tl.store(states_out + at + row, state, is_row)
