from collections.abc import Sequence
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from epp import api

# How many requests are taken to fill an endpoint whose metrics are stale.
STALE_CONCURRENCY = 100


class UtilizationParams(api.Params):
    """The parameters of utilization-detector."""

    queue_depth_threshold: PositiveInt = 5
    """The queue at which an endpoint is full."""
    kv_cache_util_threshold: float = Field(default=0.8, gt=0, le=1)
    """The KV cache use at which it is full."""
    metrics_staleness_threshold: api.Duration = Field(default=0.2, gt=0)
    """Older metrics are stale."""
    staleness_policy: Literal["in-flight", "saturated", "ignore"] = "in-flight"
    """Whether a stale endpoint is full at 100 requests in flight, is full, or is left out."""
    in_flight_load_producer_name: str = ""
    """If one is named, requests in flight that a scrape does not show yet count as queued."""
    headroom: NonNegativeFloat = 0
    """As a filter, how far past the thresholds an endpoint may be. 0.2 is a fifth."""


class UtilizationDetector(api.SaturationDetector, api.Filter):
    """Judge saturation by the engines' queues and KV caches; as a filter, drop the full ones."""

    params: UtilizationParams
    lag = 0.1  # an engine's step, then a scrape

    def setup(self) -> None:
        text = "Endpoints that have no fresh metrics to judge their load by."
        name = "llm_d_epp_flow_control_stale_endpoints"
        gauge = self.host.metric(api.Metric("gauge", name, text, ("detector",)))
        self._stale = gauge.labels(self.name)
        self._counts_unseen = False
        if producer := self.params.in_flight_load_producer_name:
            try:
                self.host.reads(api.IN_FLIGHT_LOAD, producer, optional=True)
                self._counts_unseen = True
            except ValueError as error:
                self.host.log.warning("inFlightLoadProducerName has no effect: %s", error)

    def saturation(self, endpoints: api.Endpoints, released: Sequence[api.Request]) -> float:
        oldest = self.host.fresh_since(self.params.metrics_staleness_threshold)
        self._stale.set(sum(e.scraped_at < oldest for e in self.host.endpoints))
        coming = len(released) / len(endpoints)
        policy = self.params.staleness_policy
        if policy == "in-flight":
            loads = [self._load(e, oldest, coming) for e in endpoints]
        else:
            loads = [self._load(e, oldest, coming) for e in endpoints if e.scraped_at >= oldest]
        if policy == "saturated":
            loads += [1] * (len(endpoints) - len(loads))
        return sum(loads) / len(loads) if loads else 0

    def filter(self, request: api.Request, endpoints: api.Endpoints) -> api.Endpoints:
        oldest = self.host.fresh_since(self.params.metrics_staleness_threshold)
        limit = 1 + self.params.headroom
        return [e for e in endpoints if self._load(e, oldest, 0) < limit] or endpoints

    def _load(self, endpoint: api.Endpoint, oldest: float, coming: float) -> float:
        reading, params = endpoint.reading, self.params
        fresh = endpoint.scraped_at >= oldest
        if fresh and reading.waiting is not None:
            waiting = reading.waiting + coming
            if self._counts_unseen and reading.running is not None:
                waiting = max(waiting, endpoint.in_flight - reading.running)
            queue = waiting / params.queue_depth_threshold
        else:
            # A threshold far above that says the operator wants no such limit.
            queue = (endpoint.in_flight + coming) / max(
                STALE_CONCURRENCY, params.queue_depth_threshold
            )
        return max(queue, ((fresh and reading.kv_usage) or 0) / params.kv_cache_util_threshold)
