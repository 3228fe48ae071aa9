"""The last minutes of traffic, so that the page's charts are full when it opens."""

import asyncio
from collections import deque
from collections.abc import Sequence

from epp.core.runtime import Runtime

from .explanation import Json

INTERVAL = 2.0
POINTS = 150
_MINUTE = round(60 / INTERVAL)


class History:
    """The points of the page's charts: rates and latencies, an interval each.

    They are differences of the metrics, so a request pays nothing for them.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.points: deque[Json] = deque(maxlen=POINTS)
        self._runtime = runtime
        self._errors = runtime.telemetry.requests.errors
        self._ttft = runtime.telemetry.requests.ttft
        self._samples = deque([self._totals()], maxlen=_MINUTE)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            self.sample()

    def sample(self) -> None:
        totals = self._totals()
        seconds, requests, errors, *counts = _growth(self._samples[-1], totals)
        self._samples.append(totals)
        rates = {"requests": requests / seconds, "errors": errors / seconds}
        self.points.append({"at": totals[0], **rates, **self._first_tokens(counts)})

    def first_tokens_of_last_minute(self) -> Json:
        _, _, _, *counts = _growth(self._samples[0], self._totals())
        return self._first_tokens(counts)

    def _first_tokens(self, counts: Sequence[float]) -> Json:
        bounds = self._ttft.buckets
        return {"median": _quantile(0.5, bounds, counts), "p95": _quantile(0.95, bounds, counts)}

    def _totals(self) -> list[float]:
        # The first bytes of an answer that is not streamed come at its end, so they do not count.
        rows = [s.counts for (*_, streaming), s in self._ttft.series.items() if streaming == "true"]
        counts = map(sum, zip([0] * (len(self._ttft.buckets) + 1), *rows, strict=True))
        errors = sum(s.value for s in self._errors.series.values())
        return [self._runtime.now(), self._runtime.decisions.count, errors, *counts]


def _growth(before: Sequence[float], after: Sequence[float]) -> list[float]:
    # A sum falls when a series expires.
    return [max(0, new - old) for old, new in zip(before, after, strict=True)]


def _quantile(share: float, bounds: Sequence[float], counts: Sequence[float]) -> float | None:
    """Interpolated within a bucket, as Prometheus does it."""
    rank = share * sum(counts)
    if not rank:
        return None
    for low, high, count in zip([0, *bounds], bounds, counts, strict=False):
        if rank <= count:
            return low + (high - low) * rank / count
        rank -= count
    return bounds[-1]
