from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from epp import api


class ConcurrencyParams(api.Params):
    """The parameters of concurrency-detector."""

    concurrency_mode: Literal["requests", "tokens", "hybrid"] = "requests"
    """Which limit applies. With hybrid, whichever is nearer."""
    max_concurrency: PositiveInt = 100
    """The requests in flight at which an endpoint is full."""
    max_token_concurrency: PositiveInt = 1_000_000
    """The tokens in flight at which it is full."""
    headroom: NonNegativeFloat = 0
    """As a filter, how far past the limit an endpoint may be. 0.2 is a fifth."""
    fail_open: bool = True
    """As a filter, keep every endpoint if all are full. If false, the request then gets 429."""
    in_flight_load_producer_name: str = ""
    """The producer to read. The default is inflight-load-producer."""


class ConcurrencyDetector(api.SaturationDetector, api.Filter):
    """Judge saturation by what is in flight; as a filter, drop the full endpoints."""

    params: ConcurrencyParams
    by_load = True

    def setup(self) -> None:
        self._load = self.host.reads(api.IN_FLIGHT_LOAD, self.params.in_flight_load_producer_name)
        self._by_requests = self.params.concurrency_mode != "tokens"
        self._by_tokens = self.params.concurrency_mode != "requests"
        # Room is asked for before the producers run, so hold on to the producer's live counts.
        self._live = self.host.keep(list[Mapping[api.Endpoint, int]])

    def admit(self, request: api.Request, endpoints: api.Endpoints) -> None:
        if load := self._load.get(request):
            self._live[:] = [load.tokens]

    def saturation(self, endpoints: api.Endpoints, released: Sequence[api.Request]) -> float:
        size, params = len(endpoints), self.params
        more_requests = len(released) / size
        more_tokens = sum(len(request.body) for request in released) / 4 / size
        tokens = self._live[0] if self._live else {}
        total = sum(
            max(
                self._by_requests * (e.in_flight + more_requests) / params.max_concurrency,
                self._by_tokens * (tokens.get(e, 0) + more_tokens) / params.max_token_concurrency,
            )
            for e in endpoints
        )
        return round(total / size, 9)  # a pool that is exactly full must not read 0.999...

    def filter(self, request: api.Request, endpoints: api.Endpoints) -> api.Endpoints:
        params, kept = self.params, endpoints
        if self._by_requests:
            limit = int(params.max_concurrency * (1 + params.headroom))
            kept = [e for e in kept if e.in_flight < limit]
        if self._by_tokens and self._live:
            limit = int(params.max_token_concurrency * (1 + params.headroom))
            kept = [e for e in kept if self._live[0].get(e, 0) < limit]
        return endpoints if params.fail_open and not kept else kept
