"""Finds the highest rate at which a policy meets the SLO."""

from collections.abc import Callable

from .results import SLO_SHARE, Result

_PRECISION = 1.01
_STRIDE = 1.3
_MAX_STRIDES = 30


def highest_rate(run: Callable[[float | None], Result], start: float | None) -> Result:
    """The result at that rate, to within 1%. If no rate will do, that of the lowest one tried."""
    result = run(start)
    rising = _passes(result)
    for _ in range(_MAX_STRIDES):
        before, result = result, run(result.rate * (_STRIDE if rising else 1 / _STRIDE))
        if _passes(result) != rising:
            break
    else:
        return result
    good, bad = (before, result) if rising else (result, before)
    while bad.rate / good.rate > _PRECISION:
        result = run((good.rate * bad.rate) ** 0.5)
        good, bad = (result, bad) if _passes(result) else (good, result)
    return good


def _passes(result: Result) -> bool:
    return result.slo_attainment >= SLO_SHARE
