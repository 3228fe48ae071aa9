"""The default policy's scorer. docs/routing.md explains the rule and how it was tuned."""

from itertools import repeat

from epp.api import Endpoints, Request, Scorer

from .model import Server, prefill_work
from .reader import ForecastReader

OWN_PREFILL = 0.5
OWN_WAIT = 16.0
DISCARD = 8.0
DISCARD_WHEN_IDLE = 8.0
CONTEXT = 4.0
_UNKNOWN = Server()


class LeastDelayScorer(ForecastReader, Scorer):
    """Prefer the endpoint where the request would wait least, and delay others least."""

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        forecast = self.forecast.get(request)
        if forecast is None:
            return [1 / (1 + e.in_flight) for e in endpoints]
        model, size, now = forecast.model, forecast.size, forecast.now
        rate, servers, typical_size = model.rate, model.servers, model.typical_size or size
        hits = list(map(forecast.matched.get, endpoints, repeat(0)))
        best = max(hits)
        # In units of work at the pool's usual speed. This loop is most of a decision's time.
        terms = {hit: (prefill_work(size, hit), DISCARD * (best - hit)) for hit in set(hits)}
        costs = []
        for e, hit in zip(endpoints, hits, strict=True):
            server, gauges, (work, discarded) = servers.get(e, _UNKNOWN), e.metrics, terms[hit]
            requests, context = float(e.in_flight), float(server.context)
            # What the engine holds beyond our own count came from elsewhere.
            if (held := gauges.waiting + gauges.running) > requests:
                requests, context = held, context + (held - requests) * typical_size
            cost = server.pace * ((requests + OWN_PREFILL) * work + CONTEXT * context)
            cost += (requests + DISCARD_WHEN_IDLE) * discarded
            if server.waiting:
                cost += (requests + OWN_WAIT) * server.wait(rate * server.pace, now) / rate
            costs.append(cost)
        least = min(costs)
        return [least / cost for cost in costs]
