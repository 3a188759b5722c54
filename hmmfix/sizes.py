"""The few array sizes that get compiled."""


def round_up(size: int, steps_per_doubling: int = 1) -> int:
    """Round up to a grid with this many (1, 2 or 4) sizes between one power of two and the next."""
    unit = max(1, (1 << max(size - 1, 0).bit_length()) // (2 * steps_per_doubling))
    return max(1, -(-size // unit) * unit)


def padded_length(length: int, paths: int, states: int) -> int:
    """Round a length up: coarsely where compiling would cost more than the padding, finely elsewhere."""
    is_small = length * max(paths * states, 16) * max(states // 16, 1) < 1 << 20
    return round_up(max(length, 16), 1 if is_small else 4)
