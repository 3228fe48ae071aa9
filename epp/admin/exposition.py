"""Renders the metrics page with prometheus-client, without holding up requests."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from epp.api import Metric
from epp.core.telemetry import Telemetry

Rows = dict[tuple[str, ...], tuple[float, list[int]]]


class Exposition:
    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._one_at_a_time = asyncio.Lock()

    async def render(self) -> bytes:
        async with self._one_at_a_time:
            for sample in self._telemetry.samplers:
                sample()
            # Copied here, where nothing changes them, and formatted in a thread.
            copies = [
                (m, {labels: (s.value, s.counts[:]) for labels, s in m.series.items()})
                for m in self._telemetry.metrics.values()
            ]
            return await asyncio.to_thread(generate_latest, _Snapshot(copies))


class _Snapshot(Collector):
    def __init__(self, copies: Sequence[tuple[Metric, Rows]]) -> None:
        self._copies = copies

    def collect(self) -> Iterator[Family]:
        yield from PROCESS_COLLECTOR.collect()
        for metric, rows in self._copies:
            yield _family(metric, metric.name, metric.label_names, rows)
            if metric.old_name:
                names = [metric.old_labels.get(name, name) for name in metric.label_names]
                kept = [name for name in names if name]
                yield _family(metric, metric.old_name, kept, _summed(rows, names))


def _summed(rows: Rows, names: Sequence[str | None]) -> Rows:
    """Add up the rows that differ only in labels whose name is None."""
    merged: Rows = {}
    for labels, (value, counts) in rows.items():
        key = tuple(label for label, name in zip(labels, names, strict=True) if name)
        total, so_far = merged.get(key) or (0, [0] * len(counts))
        merged[key] = total + value, [a + b for a, b in zip(so_far, counts, strict=True)]
    return merged


def _family(metric: Metric, name: str, label_names: Sequence[str], rows: Rows) -> Family:
    if metric.kind == "counter":
        name = name.removesuffix("_total")
    family = Family(name, metric.help, metric.kind)
    bounds = [*map(floatToGoString, metric.buckets), "+Inf"]
    for values, (value, counts) in rows.items():
        labels = dict(zip(label_names, values, strict=True))
        if metric.kind != "histogram":
            family.add_sample(f"{name}_total" if metric.kind == "counter" else name, labels, value)
            continue
        for bound, count in zip(bounds, accumulate(counts), strict=True):
            family.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
        family.add_sample(f"{name}_count", labels, sum(counts))
        family.add_sample(f"{name}_sum", labels, value)
    return family
