"""Prometheus metrics whose number of series is bounded.

These only count. prometheus-client renders them when scraped, and an old name is derived then
too, so a request pays for one addition and no lock.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

MAX_LABEL_LENGTH = 200


class Series:
    """One combination of label values."""

    __slots__ = ("_bounds", "counts", "value")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.value = 0.0

    def add(self, amount: float = 1) -> None:
        self.value += amount

    def set(self, value: float) -> None:
        self.value = value

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.value += value


@dataclass(eq=False)
class Metric:
    """A family of series. Pass it to `Host.metric` to have it exported."""

    kind: Literal["counter", "gauge", "histogram"]
    name: str
    help: str
    label_names: Sequence[str] = ()
    buckets: Sequence[float] = ()
    old_name: str = ""
    """A second name to export it under."""
    old_labels: Mapping[str, str | None] = field(default_factory=dict)
    """Labels that have another name there, or None to be summed over."""
    max_series: int = 1000
    """Combinations past this many are counted together, with every label set to `other`."""
    series: dict[tuple[str, ...], Series] = field(init=False, default_factory=dict)
    """Internal, as are a series' attributes: use `labels` and a series' methods."""

    def labels(self, *values: str) -> Series:
        found = self.series.get(values)
        if found is not None:
            return found
        if len(values) != len(self.label_names):
            raise ValueError(f"{self.name} takes the labels {list(self.label_names)}")
        values = tuple(_clean(value) for value in values)
        if values not in self.series and len(self.series) >= self.max_series:
            values = ("other",) * len(values)
        return self.series.setdefault(values, Series(self.buckets))

    def forget(self, *values: str) -> None:
        """Drop a series, such as a departed endpoint's."""
        self.series.pop(tuple(_clean(value) for value in values), None)


def _clean(value: str) -> str:
    # JSON can spell a lone surrogate, which would make the whole page fail to encode.
    return value[:MAX_LABEL_LENGTH].encode(errors="replace").decode()
