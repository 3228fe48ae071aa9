"""A robust linear fit whose unknowns cannot be negative.

SciPy has one, but it and NumPy would add over 100 MB to every picker for six unknowns.
"""

from collections.abc import Mapping, Sequence

Row = tuple[Mapping[str, float], float]
"""How much of each unknown went into a measurement, and that measurement, which is positive."""

_OUTLIER = 0.02  # a larger relative miss counts by its size and not its square (Huber's loss)
_REWEIGHTINGS = 20
_SWEEPS = 200


def solve(rows: Sequence[Row]) -> dict[str, float]:
    """The unknowns that make the rows' relative misses least."""
    names = sorted({name for amounts, _ in rows for name in amounts})
    scaled = [[amounts.get(name, 0) / measured for name in names] for amounts, measured in rows]
    columns = list(zip(*scaled, strict=True))
    unknowns, weights = [0.0] * len(columns), [1.0] * len(rows)
    for _ in range(_REWEIGHTINGS):
        weighted = [[w * x for w, x in zip(weights, column, strict=True)] for column in columns]
        # The normal equations, solved for one unknown at a time.
        equations = [([_dot(own, other) for other in columns], sum(own)) for own in weighted]
        for _ in range(_SWEEPS):
            for index, (products, target) in enumerate(equations):
                if products[index]:
                    change = (target - _dot(products, unknowns)) / products[index]
                    unknowns[index] = max(0.0, unknowns[index] + change)
        weights = [_OUTLIER / max(_OUTLIER, abs(_dot(row, unknowns) - 1)) for row in scaled]
    return dict(zip(names, unknowns, strict=True))


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(a * b for a, b in zip(left, right, strict=True))
