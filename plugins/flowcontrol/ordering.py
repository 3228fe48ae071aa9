"""The order of the requests within a flow."""

from math import inf

from epp.api import OrderingPolicy, Request


class FirstComeFirstServed(OrderingPolicy):
    """Serve in order of arrival."""

    def rank(self, request: Request, queued_at: float, expires_at: float) -> float:
        return queued_at


class EarliestDeadline(OrderingPolicy):
    """Serve first the request whose wait expires first."""

    def rank(self, request: Request, queued_at: float, expires_at: float) -> float:
        return expires_at


class SloDeadline(OrderingPolicy):
    """Serve first the request whose first token is due first, by x-llm-d-slo-ttft-ms."""

    def rank(self, request: Request, queued_at: float, expires_at: float) -> float:
        allowed = request.headers.get("x-llm-d-slo-ttft-ms", "").strip()
        return request.arrived + float(allowed) / 1000 if allowed.isdecimal() else inf
