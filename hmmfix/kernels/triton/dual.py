# mypy: ignore-errors
"""N, its reverse rule and the backward equation as Triton kernels. `kernels/dual.py` has the letters.

N and its reverse run each sequence as blocks, whose length and run-up are in `cutting`. They store where
each block began and ended, for the caller to check that neighbours agree.
"""

import triton
import triton.language as tl

from hmmfix.kernels.triton.steps import (
    add_outer_products,
    filled,
    load,
    load_at,
    load_matrix,
    mix,
    model_and_program,
    no_sums,
    place,
    store,
    store_at,
    store_sums,
)


@triton.jit
def _is_idle(sizes, cutting):
    """Blocks of no length ask for nothing, so that the outputs keep what an earlier launch wrote."""
    models = tl.load(sizes)
    return (models == 0) | (tl.load(cutting + 2 * (tl.program_id(0) % tl.maximum(models, 1))) == 0)


@triton.jit
def _blocks(sizes, cutting, K: tl.constexpr):
    """Return the model, and for each block its row, its first step, its slot, and whether it exists."""
    model, program = model_and_program(sizes)
    rows, steps, slots = tl.load(sizes + 1), tl.load(sizes + 2), tl.load(sizes + 3)
    length, run_up = tl.load(cutting + 2 * model), tl.load(cutting + 2 * model + 1)
    pieces = (steps - 1) // length + 1
    block = program * K.rows + tl.arange(0, K.rows)
    row, piece = model * rows + tl.minimum(block // pieces, rows - 1), block % pieces
    # The grid has room for the shortest blocks, so with longer ones some programs are left over.
    stop = tl.where(program * K.rows < rows * pieces, length, -run_up)
    return model, row, piece * length, row * slots + piece, block < rows * pieces, steps, run_up, stop


@triton.jit
def _outcomes(seen, unseen, model, at, symbol, K: tl.constexpr, CERTAIN: tl.constexpr):
    """Return e and 1 - e."""
    if K.form == "table":
        entry = model * K.entries + symbol + 1
        return load(seen, entry, K), load(unseen, entry, K)
    else:
        e = load(seen, at, K)
        is_dominant = e > CERTAIN
        not_e = tl.where(is_dominant, tl.sum(tl.where(is_dominant, 0.0, e), 1)[:, None], 1.0 - e)
        return e, tl.where(tl.arange(0, K.width)[None, :] < K.states, not_e, 0.0)


@triton.jit
def _before(firsts, laters, row, at, t, K: tl.constexpr):
    """Point to the value before step t, given the first and those after each step."""
    return tl.where(t > 0, laters + (at - 1) * K.states, firsts + row * K.states)


@triton.jit
def _inverses(rho, e, not_e, LEAST: tl.constexpr):
    """Return 1 / p and 1 / q, each 0 where it is of no use, and whether the gain is defined."""
    p, q = tl.sum(rho * e, 1), tl.sum(rho * not_e, 1)
    is_impossible = tl.abs(p) < LEAST
    is_undefined = is_impossible | (tl.abs(q) < LEAST)
    return tl.where(is_impossible, 0.0, 1.0 / p), tl.where(is_undefined, 0.0, 1.0 / q), is_undefined


@triton.jit
def _gains(nu, e, not_e, over_p, over_q, is_undefined):
    nu_e, nu_not_e = tl.sum(nu * e, 1), tl.sum(nu * not_e, 1)
    gained = (1.0 - nu_e - tl.where(is_undefined, nu_not_e, 0.0)) * over_p
    return gained[:, None], (nu_not_e * over_q)[:, None]


@triton.jit
def apply_map(
    sizes, cutting, matrices, seen, unseen, symbols, starts, first_guesses, guesses, lengths,
    nus_out, begun_out, ended_out,
    K: tl.constexpr, CERTAIN: tl.constexpr, LEAST: tl.constexpr, CLIP: tl.constexpr,
):  # fmt: skip
    if _is_idle(sizes, cutting):
        return
    model, row, first, slot, is_block, steps, run_up, stop = _blocks(sizes, cutting, K)
    matrix = load_matrix(matrices, model, K, False)
    length, nu = tl.load(lengths + row), load(starts, row, K)
    symbol = tl.load(symbols + row * steps + tl.maximum(first - run_up, 0))
    for k in range(-run_up, stop):
        t = first + k
        within = tl.minimum(tl.maximum(t, 0), steps - 1)
        at, active = row * steps + within, (t >= 0) & (t < length)
        rho = load_at(_before(first_guesses, guesses, row, at, within, K), K)
        e, not_e = _outcomes(seen, unseen, model, at, symbol, K, CERTAIN)
        symbol = tl.load(symbols + row * steps + tl.minimum(tl.maximum(t + 1, 0), steps - 1))
        if CLIP:
            rho = tl.where(rho <= 0, 0.0, rho)
        over_p, over_q, is_undefined = _inverses(rho, e, not_e, LEAST)
        gained, lost = _gains(nu, e, not_e, over_p, over_q, is_undefined)
        moved = mix((nu + gained * rho) * e + (nu - lost * rho) * not_e, matrix, K)
        nu = tl.where(active[:, None], moved, nu)
        if k >= 0:
            store(nus_out, at, tl.where(active[:, None], nu, 0.0), is_block & (t < steps), K)
        if k == -1:
            store(begun_out, slot, nu, is_block, K)
    store(ended_out, slot, nu, is_block, K)


@triton.jit
def pull_back(
    sizes, cutting, matrices, seen, unseen, symbols, starts, first_guesses, guesses, lengths, nus, sources,
    by_first_out, by_guess_out, by_seen_out, by_unseen_out, mixed_out, duals_out, pairs_out,
    begun_out, ended_out,
    K: tl.constexpr, CERTAIN: tl.constexpr, LEAST: tl.constexpr, CLIP: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """N's reverse rule: the backward equation, up to a constant, with a source at each step.

    `by_seen` is the derivative by e with 1 - e moving against it, and `by_unseen` a block's sum of the
    derivatives by 1 - e. That by A is the sum of the pairs `mixed` and `duals`.
    """
    if _is_idle(sizes, cutting):
        return
    model, row, first, slot, is_block, steps, run_up, stop = _blocks(sizes, cutting, K)
    matrix = load_matrix(matrices, model, K, True)
    length = tl.load(lengths + row, is_block, 0)
    y = filled(0, nus.dtype.element_ty, K.rows, K.width)
    by_all_unseen, pairs = y, no_sums(y.dtype, K.width, K)
    symbol = tl.load(symbols + row * steps + tl.minimum(tl.maximum(first + stop - 1 + run_up, 0), steps - 1))
    for k in range(-run_up, stop):
        t = first + stop - 1 - k
        within = tl.minimum(t, steps - 1)
        at, active = row * steps + within, (t < length)[:, None]
        y = tl.where(active, y + load(sources, at, K), 0.0)
        nu = tl.where(active, load_at(_before(starts, nus, row, at, within, K), K), 0.0)
        rho = tl.where(active, load_at(_before(first_guesses, guesses, row, at, within, K), K), 0.0)
        e, not_e = _outcomes(seen, unseen, model, at, symbol, K, CERTAIN)
        is_observed = (symbol >= 0)[:, None]
        symbol = tl.load(symbols + row * steps + tl.minimum(tl.maximum(t - 1, 0), steps - 1))
        if CLIP:
            rho = tl.where(rho <= 0, 0.0, rho)
        g = mix(y, matrix, K)
        over_p, over_q, is_undefined = _inverses(rho, e, not_e, LEAST)
        gained, lost = _gains(nu, e, not_e, over_p, over_q, is_undefined)
        # The means of g under the guess, had the symbol been seen and had it not.
        if_seen, if_unseen = tl.sum(g * rho * e, 1) * over_p, tl.sum(g * rho * not_e, 1) * over_q
        of_seen, of_unseen = g - if_seen[:, None], g - if_unseen[:, None]
        of_rest = of_unseen - tl.where(is_undefined, if_seen, 0.0)[:, None]
        if k >= 0:
            wanted = is_block & (t < steps)
            with_seen, with_unseen = nu + gained * rho, nu - lost * rho
            by_guess = gained * e * of_seen - lost * not_e * of_unseen
            if CLIP:
                by_guess = tl.where(rho == 0, 0.0, by_guess)
            store_at(_before(by_first_out, by_guess_out, row, at, within, K), by_guess, wanted, K)
            store(by_seen_out, at, with_seen * of_seen - with_unseen * of_rest, wanted, K)
            if K.form == "table":
                by_all_unseen += tl.where(is_observed, with_unseen * of_rest, 0.0)
            mixed = with_seen * e + with_unseen * not_e
            if PAIRS:
                pairs = add_outer_products(pairs, mixed, y, K)
            else:
                store(mixed_out, at, mixed, wanted, K)
                store(duals_out, at, y, wanted, K)
        y = e * of_seen + not_e * of_rest
        if k == -1:
            store(begun_out, slot, y, is_block, K)
    store(ended_out, slot, y, is_block, K)
    store(by_unseen_out, slot, by_all_unseen, is_block, K)
    if PAIRS:
        store_sums(pairs_out, sizes, pairs, K.width, K)


@triton.jit
def solve_backward(
    sizes, matrices, seen, unseen, symbols, first_guesses, guesses, lengths, terminals,
    shapes_out, levels_out, controls_out, reached_out, last_levels_out,
    K: tl.constexpr, CERTAIN: tl.constexpr, LEAST: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The backward equation. Once y is constant it stays so, with no control, and the loop ends early."""
    if tl.load(sizes) == 0:
        return
    model, row, is_row, steps = place(sizes, K)
    matrix = load_matrix(matrices, model, K, True)
    length, is_state = tl.load(lengths + row), tl.arange(0, K.width)[None, :] < K.states
    shape = load(terminals, row, K)
    level = tl.max(tl.where(is_state, shape, float("-inf")), 1)
    shape = tl.where(is_state, shape - level[:, None], 0.0)
    # Each row counts back from its own end, so that all fade together.
    done, is_moving = 0, tl.max(length, 0) > 0
    while is_moving:
        for back in range(RUN):
            t = length - 1 - done - back
            at, active = row * steps + tl.maximum(t, 0), t >= 0
            rho = load_at(_before(first_guesses, guesses, row, at, t, K), K)
            e, not_e = _outcomes(seen, unseen, model, at, tl.load(symbols + at), K, CERTAIN)
            g = mix(shape, matrix, K)
            over_p, over_q, is_undefined = _inverses(rho, e, not_e, LEAST)
            gain = rho * (e * tl.where(is_undefined, 0.0, over_p)[:, None] - not_e * over_q[:, None])
            u = tl.sum(gain * g, 1) * -0.5
            y = tl.where(active[:, None], g + (e - not_e) * u[:, None], shape)
            largest = tl.max(tl.where(is_state, y, float("-inf")), 1)
            shape, level = tl.where(is_state, y - largest[:, None], 0.0), level + largest
            store(shapes_out, at, shape, is_row & active, K)
            tl.store(levels_out + at, level, is_row & active)
            tl.store(controls_out + at, u, is_row & active)
        done += RUN
        is_flat = tl.sum(tl.abs(shape), 1) < K.tiny
        is_moving = tl.max(tl.where(is_flat, 0, length - done), 0) > 0
    tl.store(reached_out + row, tl.maximum(length - done, 0), is_row)
    tl.store(last_levels_out + row, level, is_row)
