"""Noticing that a model repeats itself."""

from collections.abc import Sequence

import numpy as np

# A few empty table rows repeat too, so a loop has to be long.
LOOP_TOKENS, LOOP_REPEATS, LONGEST_PERIOD = 256, 4, 512
_CHECK_EVERY = 32  # tokens


def _span(period: int) -> int:
    return max(LOOP_TOKENS, LOOP_REPEATS * period)


def has_loop(tokens: Sequence[int]) -> bool:
    ids = np.asarray(tokens)
    for period in range(1, min(LONGEST_PERIOD, len(ids) // LOOP_REPEATS) + 1):
        if b"\1" * (_span(period) - period) in (ids[period:] == ids[:-period]).tobytes():
            return True
    return False


def is_looping(tokens: list[int]) -> bool:
    """Whether they end in a loop. It is asked after every token of every page, so it mostly does not look."""
    if len(tokens) % _CHECK_EVERY or len(tokens) < LOOP_TOKENS:
        return False
    return any(
        tokens[-1] == tokens[-1 - period] and tokens[period - _span(period) :] == tokens[-_span(period) : -period]
        for period in range(1, min(LONGEST_PERIOD, len(tokens) // LOOP_REPEATS) + 1)
    )
