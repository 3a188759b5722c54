# mypy: ignore-errors
"""What the kernels' steps are made of: the semirings' arithmetic, addresses, and emissions.

`K` is a `fused.Layout`. A program holds a tile of `K.rows` rows of one model, with the `K.states` states
padded to `K.width`. Arrays are `[models, rows, T, d]`, and offsets into them are 64 bits wide.
"""

import triton
import triton.language as tl


@triton.jit
def filled(value: tl.constexpr, dtype: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr = None):
    """As `tl.full`, which before Triton 3.7 takes no attribute of `K` in a shape."""
    if COLUMNS is None:
        return tl.full((ROWS,), value, dtype)
    else:
        return tl.full((ROWS, COLUMNS), value, dtype)


@triton.jit
def times(a, b, K: tl.constexpr):
    if K.sum == "plain":
        return a * b
    else:
        return a + b


@triton.jit
def inverse(values, K: tl.constexpr):
    """Return what to multiply by to divide by these, with 0 / 0 = 0."""
    if K.sum == "plain":
        return 1.0 / tl.where(values < K.tiny, 1.0, values)
    else:
        return tl.where(values == K.zero, 0.0, -values)


@triton.jit
def total(terms, K: tl.constexpr):
    if K.sum == "plain":
        return tl.sum(terms, 1)
    elif K.sum == "max":
        return tl.max(terms, 1)
    else:
        peak = tl.max(terms, 1)
        peak = tl.where(peak == K.zero, 0.0, peak)
        return peak + tl.log(tl.sum(tl.exp(terms - tl.expand_dims(peak, 1)), 1))


@triton.jit
def _halves(values):
    """Split float32 numbers into the 11 bits that a tensor core keeps, rounded, and the rest."""
    high = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, values - high


@triton.jit
def _interleaved(tile, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Reorder each 8 columns as 0, 2, 4, 6, 1, 3, 5, 7.

    A thread gets neighbouring columns of a product, but must supply columns 4 apart of a factor. In this
    order they are the same ones, so no number moves between threads.
    """
    return tl.reshape(tl.permute(tl.reshape(tile, (ROWS, WIDTH // 8, 4, 2)), (0, 1, 3, 2)), (ROWS, WIDTH))


@triton.jit
def load_matrix(matrices, model, K: tl.constexpr, TRANSPOSED: tl.constexpr):
    """Return a model's matrix as `mix` takes it: whole, or as its diagonal and two halves of the rest."""
    row, column = tl.arange(0, K.width)[:, None], tl.arange(0, K.width)[None, :]
    if K.on_tensor_cores:
        row = row // 8 * 8 + row % 4 * 2 + row // 4 % 2  # As `_interleaved` orders the beliefs.
    matrices += model * K.states * K.states
    cell = column * K.states + row if TRANSPOSED else row * K.states + column
    matrix = tl.load(matrices + cell, (row < K.states) & (column < K.states), K.zero)
    if K.on_tensor_cores:
        high, low = _halves(tl.where(row == column, 0.0, matrix))
        return tl.load(matrices + column * (K.states + 1), column < K.states, 0.0), high, _halves(low)[0]
    else:
        return matrix[None, :, :]


@triton.jit
def mix(beliefs, matrix, K: tl.constexpr):
    """Return `beliefs @ matrix`. On the tensor cores it takes three products to keep float32's digits."""
    if K.on_tensor_cores:
        diagonal, matrix_high, matrix_low = matrix
        high, low = _halves(beliefs)
        high_factor = _interleaved(high, K.rows, K.width)
        sums = tl.dot(_interleaved(low, K.rows, K.width), matrix_high, input_precision="tf32")
        sums = tl.dot(high_factor, matrix_low, sums, input_precision="tf32")
        sums = tl.dot(high_factor, matrix_high, sums, input_precision="tf32")
        # They round their sums down. The diagonal stays out, or a sticky chain would add up that bias.
        return sums + (high + low) * diagonal
    else:
        return total(times(beliefs[:, :, None], matrix, K), K)


@triton.jit
def no_sums(dtype: tl.constexpr, HEIGHT: tl.constexpr, K: tl.constexpr):
    """Return zeros for `add_outer_products`. Off the tensor cores, each row has sums of its own."""
    if K.on_tensor_cores:
        return filled(0, dtype, HEIGHT, K.width)
    else:
        return filled(0, dtype, K.rows, HEIGHT)[:, :, None] + filled(0, dtype, K.width)[None, None, :]


@triton.jit
def add_outer_products(sums, a, b, K: tl.constexpr):
    if K.on_tensor_cores:
        return sums + tl.dot(tl.trans(a), b, input_precision="tf32x3")
    else:
        return sums + a[:, :, None] * b[:, None, :]


@triton.jit
def store_sums(out, sizes, sums, HEIGHT: tl.constexpr, K: tl.constexpr):
    """Store this program's share of `[models, programs, HEIGHT, width]`."""
    model, program = model_and_program(sizes)
    out += (model * (tl.num_programs(0) // tl.load(sizes)) + program) * HEIGHT * K.width
    cell = tl.arange(0, HEIGHT)[:, None] * K.width + tl.arange(0, K.width)[None, :]
    if K.on_tensor_cores:
        tl.store(out + cell, sums)
    else:
        tl.store(out + cell, tl.sum(sums, 0))


@triton.jit
def model_and_program(sizes):
    models = tl.load(sizes)
    return (tl.program_id(0) % models).to(tl.int64), tl.program_id(0) // models


@triton.jit
def place(sizes, K: tl.constexpr):
    """Return the model, the tile's rows, which of them exist, and the steps. The rest repeat the last."""
    model, program = model_and_program(sizes)
    rows, row = tl.load(sizes + 1), program * K.rows + tl.arange(0, K.rows)
    return model, model * rows + tl.minimum(row, rows - 1), row < rows, tl.load(sizes + 2)


@triton.jit
def load_at(rows, K: tl.constexpr):
    """Load a tile, given a pointer to each of its rows."""
    state = tl.arange(0, K.width)[None, :]
    if K.states == K.width:
        return tl.load(rows[:, None] + state)
    else:
        return tl.load(rows[:, None] + state, state < K.states, K.zero)


@triton.jit
def load(array, at, K: tl.constexpr):
    return load_at(array + at * K.states, K)


@triton.jit
def store_at(rows, tile, wanted, K: tl.constexpr):
    state = tl.arange(0, K.width)[None, :]
    if K.states == K.width:
        tl.store(rows[:, None] + state, tile, wanted[:, None])
    else:
        tl.store(rows[:, None] + state, tile, wanted[:, None] & (state < K.states))


@triton.jit
def store(array, at, tile, wanted, K: tl.constexpr):
    store_at(array + at * K.states, tile, wanted, K)


# An emission is scored in three stages, each a step ahead of the next, so that no load is waited for.


@triton.jit
def fetch(symbols, values, at, K: tl.constexpr):
    """Return a step's symbol, which is -1 in a gap, and the first of its real columns."""
    symbol = tl.load(symbols + at)
    if K.form == "normal":
        return symbol, tl.load(values + at * K.entries)
    else:
        return symbol, symbol


@triton.jit
def _normal_term(table, x, column, K: tl.constexpr):
    state = tl.arange(0, K.width)[None, :]
    cell, is_state = table + 4 * column * K.states + state, state < K.states
    mean, rest = tl.load(cell, is_state, 0.0), tl.load(cell + K.states, is_state, 0.0)
    scale, log_peak = tl.load(cell + 2 * K.states, is_state, 0.0), tl.load(cell + 3 * K.states, is_state, 0.0)
    distance = (x[:, None] - mean - rest).to(scale.dtype) * scale
    return tl.where((x == x)[:, None], log_peak - distance * distance, 0.0)


@triton.jit
def score(tables, values, model, at, symbol, x, K: tl.constexpr):
    """Return the likelihoods, or for a normal law their logarithms."""
    if K.form == "table":
        return load(tables + model * K.entries * K.states, symbol + 1, K)
    elif K.form == "normal":
        table = tables + model * 4 * K.entries * K.states
        logs = _normal_term(table, x, 0, K)
        for column in range(1, K.entries):
            logs += _normal_term(table, tl.load(values + at * K.entries + column), column, K)
        return tl.where(tl.arange(0, K.width)[None, :] < K.states, logs, float("-inf"))
    else:
        return load(values, at, K)


@triton.jit
def likelihoods(scores, K: tl.constexpr):
    """Return the likelihoods in the semiring's numbers, and the logarithm of a factor left out of them."""
    if K.form == "normal" and K.sum == "plain":
        peak = tl.max(scores, 1)
        return tl.exp(scores - tl.where(peak == float("-inf"), 0.0, peak)[:, None]), peak
    else:
        return scores, filled(0, scores.dtype, K.rows)
