"""Works out what a file's times count."""

from collections.abc import Sequence

MILLISECONDS = {"s": 1000, "ms": 1, "us": 1e-3, "ns": 1e-6}
NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def likely_unit(times: Sequence[float], mooncake: bool) -> str:
    """The unit that makes them dates of our time, or else gives a believable rate.

    `mooncake` says that all else is in Mooncake's format, whose times are milliseconds.
    """
    for unit, scale in MILLISECONDS.items():
        if 1e12 <= min(times) * scale <= 4e12:  # from 2001 to 2096
            return unit
    gap, whole = mean_gap(times), all(time.is_integer() for time in times)
    # As milliseconds, these gaps would be more than 200, 100 and 10 requests a second.
    if mooncake:
        return "s" if gap < 5 and not whole else "ms"
    return "s" if gap < (10 if whole else 100) else "ms"


def mean_gap(times: Sequence[float]) -> float:
    return (max(times) - min(times)) / max(1, len(times) - 1)
