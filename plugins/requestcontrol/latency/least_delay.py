"""The default policy's scorer. docs/routing.md explains the rule and how it was tuned."""

from itertools import repeat

from epp.api import Endpoints, Request, Scorer, Scores

from .delays import CONTEXT, OWN_WAIT, Delays, prompt_costs
from .forecast import ForecastReader
from .model import Server

_UNKNOWN = Server()


class LeastDelayScorer(ForecastReader, Scorer):
    """Prefer the endpoint where the request would wait least, and delay others least."""

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        forecast = self.forecast.get(request)
        if forecast is None:
            return [1 / (1 + e.in_flight) for e in endpoints]
        model, size, now = forecast.model, forecast.size, forecast.now
        servers, usual = model.servers, model.of(endpoints[0])
        typical_size = usual.typical_size or size
        matched, best = forecast.matched, max(map(forecast.matched.get, endpoints, repeat(0)))
        # This loop is most of a decision's time, so it sums the terms of `Delays` in line.
        by_hit = {hit: prompt_costs(size, hit, best) for hit in {0, *matched.values()}}
        costs, inputs = [], list[float]()
        for e in endpoints:
            server, gauges, hit = servers.get(e, _UNKNOWN), e.metrics, matched.get(e, 0)
            for_each, own, discarded = by_hit[hit]
            requests: float = e.in_flight
            context: float = server.context
            pace, ahead = server.pace, 0.0
            # What the engine holds beyond our own count came from elsewhere.
            if (held := gauges.waiting + gauges.running) > requests:
                requests, context = held, context + (held - requests) * typical_size
            # On a slow server each token of context costs more, and stays longer.
            cost = for_each * requests + pace * (own + CONTEXT * pace * context) + discarded
            if server.waiting:
                rate = model.of(e).rate
                ahead = server.wait(rate * pace, now) / rate
                cost += (requests + OWN_WAIT) * ahead
            costs.append(cost)
            inputs += hit, requests, context, ahead, pace
        least, delays = min(costs), Delays(size, best, usual.rate, tuple(inputs))
        return Scores([least / cost for cost in costs], delays.terms, delays.reason)
