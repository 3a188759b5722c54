"""Every tuned constant of fitting, with what it was tuned on. `benchmarks/fitting.py` measures them.

- Small: its `--check seeds`. Phage lambda, the earthquakes, vowels, the geyser and simulated returns.
- Text: its `--check characters`. The Federalist and Shakespeare, on the held-out tenths that it reports.
- Chromatin: its `--check chromatin`, on seeds from 20, which it does not report.
- Reasoned: chosen by an argument, and tuned on nothing.
"""

# Above this many states, matrix products take most of a pass and batch EM is slow. Text.
MANY_STATES = 28

# Work, in about multiply-adds of a transition. It is never counted by the clock, so that a seed gives the
# same model on any machine. Small, for a fit of a few seconds on two cores.
SEARCH_WORK = 5e10
POLISH_WORK = 1e11
# Past this many steps, the search's work grows as their square root, up to this factor. Chromatin.
LARGE_DATA, MOST_FOR_SIZE = 1 << 20, 3
PASSES_A_START = 40
PASSES_A_SEARCH = 1200  # The subset that starts are compared on allows this many,
LEAST_SEARCH_STEPS, SEARCH_STEPS_A_PARAMETER = 1 << 15, 30  # but has at least this many steps.
MOST_POLISH_PASSES = 6000
# What a step costs beside its d^2: for each state, each state and real column, and once. Timed on two cores.
WORK_A_STATE, WORK_A_COLUMN, WORK_A_STEP = 60, 100, 200
WORK_A_COORDINATE = 100  # Of the M-step. Reasoned: it only matters for a vocabulary as large as the data.

# The starts race in waves that end at these numbers. Each has this many cycles before the next joins it, and
# the first has at least the starts that this work affords. Sampled HMMs.
WAVES, WAVE_CYCLES, WAVE_WORK = (8, 24), 10, 1e9
# Once this many starts, and this share of them, have reached the best fit, no more are tried, and no
# variants. Sampled HMMs: where 4 of 8 agreed, 64 starts with variants did no better in any of 84.
ENOUGH_AGREE, SHARE_FOR_NO_WAVE, SHARE_FOR_NO_VARIANTS = 4, 1 / 3, 1 / 2
# Up to this many steps, a fit's passes gain less time than optimising their code would take. Timed.
BRIEF_FIT = 1 << 15
# Up to this many steps times states, Python takes longer than a pass of code that is not optimised. Timed.
TINY_PASS = 1 << 10
# Up to this many steps times states, a few passes take less time than compiling another program. Timed.
MODEST_PASS = 1 << 20

# The race. A start is dropped once this many times its recent gains would not bring it level. Small.
OPTIMISM = 30
RECENT_GAINS = 3
FINALISTS = 3
LATE_CYCLE = 30  # From here on, the race also ends once the finalists have converged on one fit.
RACE_CYCLES, VARIANT_CYCLES = 100, 40
SAME_FIT, SAME_FIT_PER_OBSERVATION = 0.01, 2e-6  # In nats. Reasoned, from float32's error in a total.

# Rows that repeat. Reasoned: scoring the distinct ones must be a small part of a tile's work.
MOST_DISTINCT_ROWS, LEAST_STEPS_TO_TABULATE, LEAST_REPEATS = 4096, 1 << 14, 8

# Split and merge. Small, and sampled HMMs.
GENERATIONS = 8
MOST_IDLE_GENERATIONS = 3  # On a subset of large data. Chromatin.
MOST_VARIANTS = 16  # Or, with more states, one for each merge and split.
LEAN_TO_VARIANTS = 0.5  # On large data a variant finds the best fit far more often than a start. Chromatin.
MERGES_SCORED_A_STATE, MERGES_TRIED = 2, 3  # Chromatin.
WORTHWHILE = (
    0.05  # A generation that gains fewer nats a parameter has only found another way to fit the noise.
)
REOPENED = 0.003  # The share of a state's moves that a variant spreads over all states.

# SQUAREM extrapolates no coordinate by more, so that a probability on its way to zero can return. Small.
LONGEST_LEAP = 3.0
# A Newton step that overshoots is halved at most this often; above this many parameters, a Hessian costs
# more than the gradient method. Reasoned.
MOST_HALVINGS = 10
MOST_FOR_NEWTON = 256

# Mini-batches. Text.
MINI_BATCH = 1 << 14
ROUNDS = 28
EARLY_SMOOTHING = 0.004
EARLY_HANDICAP = 1.1
TOO_FEW_TO_HANDICAP = 64  # At 32 states, handicaps merged states that a near-deterministic text needed apart.

# Descent. The casino and a sticky chain of 6 states.
DESCENT_UPDATES = 500
LEARNING_RATE = 0.15
LAYERS = 8

# Custom fits. Hamilton's and Filardo's models, on seeds from 100.
BFGS_STEPS = 5  # To a cycle of the race.
SCATTER = 0.1, 0.8  # The range of a start's distance from the guess, in each parameter's scale,
WIDEST_LOGIT = 2.0  # which is at most this where it has no units.
LONGEST_WHOLE = 2048  # Reasoned: up to here, one sweep costs less than two passes over windows.

# A regression with up to this many parameters is checked for flat directions. Reasoned: each costs two
# passes, and a search makes hundreds.
MOST_TO_CHECK = 64

# Steps with a worse held-out loss that end a phase. Reasoned.
PATIENCE_OF_EM, PATIENCE_OF_MINI_BATCHES, PATIENCE_OF_LBFGS = 4, 10, 2

# Starts. Small, and text for the contexts.
START_STEPS = 2048
SYMBOL_FEATURES = 16
CONTEXT_SYMBOLS = 48
CLONES_LEFT_TO_EM = 4  # With this many states a class, EM finds better uses for them than two symbols do.
JITTER = 0.003  # States that were guessed alike would stay alike for ever.

# In units of the data's squared spread. Reasoned: float64 moments resolve little less.
VARIANCE_FLOOR = 1e-10

# Up to this many steps, compiling outweighs padding, so fits of all sizes share a few tiles. Timed.
SMALL_DATA, SMALL_TILE = 1 << 14, 32
STEPS_A_CALL = 1 << 13  # Over all its candidates. With fewer, Python takes as long as the call. Timed.
MANY_SEQUENCES, SHORT_WINDOW = 8, 64  # Small fits.

# Reasoned: Python takes a third or more of a small fit, and runs in one thread at a time.
MOST_FITS_AT_ONCE = 4

# For one model a class. Reasoned: two of each kind of start, which variants then improve on.
STARTS_FOR_EACH_GROUP = 8

# Sizes that bound memory. Reasoned.
SAMPLE_NUMBERS = 1 << 20
STEPS_AT_ONCE = 1 << 16


def window_length(states: int) -> int:
    """Text: short windows make a mini-batch of many states more varied."""
    return 512 if states <= MANY_STATES else 64


def tile_steps(states: int) -> int:
    """Timed on two cores. With many states a tile is also the first mini-batch, whose noise helps. Text."""
    if states > MANY_STATES:
        return 2048 if states <= 128 else 4096
    return 32768


def smoothing(states: int, observations: int) -> tuple[float, float]:
    """Return the counts that are shared out over each row of the chain and of the emissions.

    They keep every outcome possible, and cost at most as many nats. With many states, held-out data meets
    many unseen transitions, so each gets 0.015 of a count, but in all at most 0.2% of the data. Text.
    """
    more = min(0.015 * states, 0.002 * observations / states) if states > MANY_STATES else 0
    return 1e-6 + more, 1e-4 + more


def epochs(states: int) -> float:
    """Return how many passes over the data stepwise EM makes. Text."""
    return min(max(states / 8, 12), 40)


# Cloned models. Ninth: fitted to parts of Shakespeare's first eight tenths, and scored on the ninth.
# Symbols to learn from, for each state and at least; and the bounds on the updates that take them in. Timed
# on two cores, for 4,096 states in under a minute.
CLONED_SYMBOLS_A_STATE, CLONED_LEAST_SYMBOLS, CLONED_UPDATES = 2048, 1 << 22, (80, 200)
CLONED_STREAMS = 4096  # At most; a mini-batch is a few steps of each stream. Timed on two cores.
CLONED_STEPS, CLONED_LOOKAHEAD = 24, 4
CLONED_BATCHES_A_PASS = 8  # A short text gets fewer streams.
# A mini-batch's weight in the running counts falls from the first to that of an average over a few passes.
CLONED_FIRST_WEIGHT, CLONED_MOST_WEIGHT, CLONED_MEMORY = 2.0, 0.7, 1.5
DRAWN_A_MOVE = 1.0  # The prior's worth in symbols, for each move from a state to the clones of one group.
MOST_DRAWN = 0.7  # The largest share of a mini-batch that is drawn from the prior.
CLONED_HANDICAP, LAST_HANDICAP = 1.0, 0.5  # Its spread at first; and at last, times the share that is drawn.
MOVE_SMOOTHING, CLUSTER_SMOOTHING = 0.5, 15.0  # The counts that a clone borrows from its group.
CLONE_EXPONENT, WIDTH_SHARE = 0.5, 0.65  # Reasoned, and the width timed on two cores.

# Cloned models. Reasoned.
LEAST_MOVE = 1e-10  # Above 1e-11, the engine needs no guard against underflow.
LEAST_PAIR_COUNT = 4  # A rarer pair of groups gets no block of its own,
LEAST_CONTEXT_COUNT = 4  # and a rarer context is not told from a shorter one.
MOST_OWN_GROUPS = 256  # A larger alphabet is clustered,
ALONE_SHARE = 0.4  # and this share of its groups hold one common symbol each.
DISTINCT_GRAMS = 0.42  # The prior's order is the least at which this share of the n-grams are distinct,
ORDERS = (3, 12)  # within these bounds.
UNSEEN_COUNT = 0.02  # Added to each symbol and, on average, to each pair of groups.
UNKNOWN_SHARE = 0.7  # Of the symbols seen once, this share stands in for those never seen.
CLONED_SAMPLE = 1 << 22  # The most symbols that the start and the prior look at, which bounds their memory.
