"""Routing by how full the KV cache is."""

from epp.api import Endpoints, Filter, Request, Scorer


class KvCacheScorer(Scorer):
    """Prefer the most free KV cache."""

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        return [1 - e.metrics.kv_usage for e in endpoints]


class LeastKvCacheFilter(Filter):
    """Of n endpoints, keep those whose KV use is in the lowest nth of the range."""

    def filter(self, request: Request, endpoints: Endpoints) -> Endpoints:
        usage = [e.metrics.kv_usage for e in endpoints]
        limit = min(usage) + (max(usage) - min(usage)) / len(endpoints)
        return [e for e in endpoints if e.metrics.kv_usage <= limit]
