"""What the scorers share."""

from collections.abc import Sequence


def lowest_first(values: Sequence[float]) -> list[float]:
    """1 for the lowest value and 0 for the highest. If all are equal, all get 1."""
    low, high = min(values), max(values)
    if low == high:
        return [1.0] * len(values)
    span = high - low
    return [(high - value) / span for value in values]
