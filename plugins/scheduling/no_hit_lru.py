"""Spreading the prompts that nobody has cached."""

from typing import Annotated

from epp.api import PREFIX_MATCH, Endpoint, Endpoints, Params, Request, Response, Scorer, Slot

from .defaults import positive_or


class NoHitLruParams(Params):
    """The parameters of no-hit-lru-scorer."""

    lru_size: Annotated[int, positive_or(1024)] = 1024
    """How many endpoints to remember. A value of 0 or less means 1024."""
    prefix_match_info_producer_name: str = ""
    """The producer to read. The default is approx-prefix-cache-producer."""


class NoHitLruScorer(Scorer):
    """Send a prompt that nobody has cached to the endpoint that got one longest ago."""

    params: NoHitLruParams

    def setup(self) -> None:
        self._match = self.host.reads(PREFIX_MATCH, self.params.prefix_match_info_producer_name)
        self._used = self.host.keep(dict[Endpoint, None])  # oldest first
        self._cold = Slot[bool]()

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        match = self._match.get(request)
        cold = not (match and any(match.matched.get(e) for e in endpoints))
        self._cold.set(request, cold)
        if not cold:
            return [0.5] * len(endpoints)
        if len(endpoints) == 1:
            return [1.0]
        # Only candidates are ranked, or those of another profile or model would push them all to 0.
        candidates = set(endpoints)
        order = [e for e in endpoints if e not in self._used]
        order += [e for e in self._used if e in candidates]
        ranks = {e: rank for rank, e in enumerate(order)}
        return [1 - ranks[e] / (len(endpoints) - 1) for e in endpoints]

    def on_routed(self, request: Request, response: Response) -> None:
        if not self._cold.pop(request):
            return
        for endpoint in (response.endpoint, *request.picks.get("prefill", ())[:1]):
            self._used.pop(endpoint, None)
            self._used[endpoint] = None
        while len(self._used) > self.params.lru_size:
            del self._used[next(iter(self._used))]

    def on_endpoint_removed(self, endpoint: Endpoint) -> None:
        self._used.pop(endpoint, None)
