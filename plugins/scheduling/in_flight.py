"""Routing by what the picker itself has sent, which is never stale."""

from pydantic import field_validator

from epp.api import IN_FLIGHT_LOAD, Endpoints, Params, Request, Scorer

DEFAULT_TOKEN_THRESHOLD = 4_194_304


class ActiveRequestParams(Params):
    idle_threshold: int = 0
    """With at most this many requests, an endpoint scores 1."""
    max_busy_score: float = 1
    """The most that any other scores. A value outside 0..1 means 1."""
    in_flight_load_producer_name: str = ""
    """A producer that must exist. All of them count requests alike."""

    @field_validator("max_busy_score")
    @classmethod
    def _in_range(cls, value: float) -> float:
        return value if 0 <= value <= 1 else 1


class ActiveRequestScorer(Scorer):
    """Prefer the fewest requests in flight."""

    params: ActiveRequestParams

    def setup(self) -> None:
        self.host.reads(IN_FLIGHT_LOAD, self.params.in_flight_load_producer_name)

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        counts = [e.in_flight for e in endpoints]
        most, idle, top = (
            max(counts),
            max(0, self.params.idle_threshold),
            self.params.max_busy_score,
        )
        return [1.0 if count <= idle else top * (most - count) / most for count in counts]


class TokenLoadParams(Params):
    queue_threshold_tokens: int = DEFAULT_TOKEN_THRESHOLD
    """The load that scores 0. A value of 0 or less means the default."""
    in_flight_load_producer_name: str = ""
    """The producer to read. The default is inflight-load-producer."""

    @field_validator("queue_threshold_tokens")
    @classmethod
    def _positive(cls, value: int) -> int:
        return value if value > 0 else DEFAULT_TOKEN_THRESHOLD


class TokenLoadScorer(Scorer):
    """Prefer the fewest tokens in flight, counting what this request would add."""

    params: TokenLoadParams

    def setup(self) -> None:
        self._load = self.host.reads(IN_FLIGHT_LOAD, self.params.in_flight_load_producer_name)

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        load, limit = self._load.get(request), self.params.queue_threshold_tokens
        if load is None:
            return [1.0] * len(endpoints)
        return [max(0, 1 - (load.tokens.get(e, 0) + load.cost(e)) / limit) for e in endpoints]
