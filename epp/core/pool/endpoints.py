"""The endpoints there are, and what is known of their load."""

import ipaddress
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from math import isfinite

from epp.api import Endpoint, Endpoints, PoolState, Reading, Request
from epp.api.endpoint import Metrics

from .. import headers
from .health import HealthBoard
from .rewrites import Rewrites

# How many requests are taken to fill an endpoint that reports nothing better.
NOMINAL_CONCURRENCY = 100
Listener = Callable[[Endpoints, Endpoints], None]
_NOTHING = Reading()


class Pool:
    """The model servers that requests may go to, their load, and their objectives and rewrites."""

    def __init__(self, now: Callable[[], float], staleness: float) -> None:
        self.endpoints: Endpoints = ()
        """Replaced on a change, never edited, so a request can hold on to it."""
        self.health = HealthBoard(now)
        self.listeners: list[Listener] = [self.health.pool_changed]
        """Each is called with the added and the removed endpoints."""
        self.on_report: Callable[[], None] = lambda: None
        self.objectives: Mapping[str, int] = {}
        self.priorities = {0}
        self.rewrites = Rewrites({})
        self.scrape_delay = 0.0
        """How much longer than asked a round of scrapes takes. It does not count as staleness."""
        self._now = now
        self._staleness = staleness
        self._to_impute: set[Endpoint] = set()
        self._means: dict[str, list[float | None]] | None = None
        """Each gauge's, by base model. Those of the whole pool are under the empty name."""

    def update(self, state: PoolState) -> None:
        """Take a new state. An endpoint that is still there keeps its object and its metrics."""
        self.objectives, self.priorities = state.objectives, {0, *state.objectives.values()}
        self.rewrites = Rewrites(state.rewrites)
        before = {_identity(e): e for e in self.endpoints}
        after = {_identity(e): e for e in state.endpoints}
        added = [e for key, e in after.items() if key not in before]
        removed = [e for key, e in before.items() if key not in after]
        for key in before.keys() & after.keys():
            before[key].labels = after[key].labels
            before[key].attributes.update(after[key].attributes)
        if added or removed:
            self.endpoints = tuple(before.get(key, e) for key, e in after.items())
            self._to_impute.difference_update(removed)
            self._to_impute.update(added)
            self._means = None
        for listener in self.listeners:
            listener(added, removed)

    def report(self, endpoint: Endpoint, reading: Reading) -> bool:
        """Record a scrape of an endpoint that is in the pool, and say whether it gave any load."""
        waiting, running, kv_usage = _gauges(reading)  # first: it raises if given something else
        if not isfinite((waiting or 0) + (running or 0) + (kv_usage or 0)):
            raise ValueError("a reading's gauges must be finite numbers, or None")
        endpoint.reading = reading
        self._means = None
        gave_load = not (waiting is running is kv_usage is None)
        if gave_load:
            endpoint.scraped_at = self._now()
        if waiting is None or running is None or kv_usage is None:
            self._to_impute.add(endpoint)
        else:
            endpoint.metrics = Metrics(waiting, running, kv_usage)
            self._to_impute.discard(endpoint)
        self.on_report()
        return gave_load

    def priority_of(self, request: Request) -> int:
        return self.objectives.get(request.headers.get(headers.OBJECTIVE, ""), 0)

    def fresh_since(self, age: float) -> float:
        return self._now() - age - self.scrape_delay

    def is_fresh(self, endpoint: Endpoint) -> bool:
        return endpoint.scraped_at >= self.fresh_since(self._staleness)

    def fresh(self) -> list[Endpoint]:
        oldest = self.fresh_since(self._staleness)
        return [e for e in self.endpoints if e.scraped_at >= oldest]

    def mark_stale(self) -> None:
        oldest = self.fresh_since(self._staleness)
        self._to_impute.update(e for e in self.endpoints if e.scraped_at < oldest)
        self._means = None

    def impute_missing_metrics(self) -> None:
        """Make unknown load look neither idle nor saturated.

        A gauge that is missing or stale reads as the mean of its base model's endpoints. If none
        of them has that gauge, the endpoint's own count of requests stands in.
        """
        if not self._to_impute:
            return
        if self._means is None:
            self._means = _means_by_base_model(self.fresh())
        oldest = self.fresh_since(self._staleness)
        for e in self._to_impute:
            mean_waiting, mean_running, mean_kv = self._means.get(e.base_model, (None, None, None))
            own = e.reading if e.scraped_at >= oldest else _NOTHING
            e.metrics = Metrics(
                _first_known(own.waiting, mean_waiting, e.in_flight),
                _first_known(own.running, mean_running, e.in_flight),
                _first_known(own.kv_usage, mean_kv, min(1, e.in_flight / NOMINAL_CONCURRENCY)),
            )


def within(endpoints: Endpoints, subset: Iterable[str]) -> Endpoints:
    """Those that a list of `ip:port` and bare `ip` entries names."""
    wanted = {canonical(entry) for entry in subset}
    return [e for e in endpoints if e.address in wanted or e.host in wanted]


def canonical(address: str) -> str:
    """`ip` or `ip:port` as `Endpoint` spells it: IPv6 has many spellings."""
    if address.count(":") < 2:
        return address
    host, _, port = address.removeprefix("[").partition("]")
    try:
        host = ipaddress.IPv6Address(host).compressed
    except ValueError:
        return address
    return f"[{host}]{port}" if port else host


def _identity(endpoint: Endpoint) -> tuple[str, str, str]:
    return endpoint.namespace, endpoint.name, endpoint.address


def _gauges(reading: Reading) -> tuple[float | None, float | None, float | None]:
    return reading.waiting, reading.running, reading.kv_usage


def _means_by_base_model(endpoints: Endpoints) -> dict[str, list[float | None]]:
    rows = defaultdict[str, list[tuple[float | None, ...]]](list)
    for e in endpoints:
        for name in {"", e.base_model}:
            rows[name].append(_gauges(e.reading))
    return {name: list(map(_mean, zip(*own, strict=True))) for name, own in rows.items()}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _first_known(own: float | None, mean: float | None, counted: float) -> float:
    return own if own is not None else mean if mean is not None else counted
