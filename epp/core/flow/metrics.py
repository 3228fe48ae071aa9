"""Flow control's metrics."""

from collections.abc import Mapping

from ..metrics.names import UNNAMED, Labels
from ..metrics.telemetry import FAST, Telemetry
from .bands import Bands
from .policy import FlowPolicy

_WAITS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_JOIN = ("fairness_id", "priority", "outcome")
_STAGE = ("inference_pool", "stage")
_BAND = ("priority", "inference_pool")
_FLOW = ("model_name", "target_model_name", "fairness_id", *_BAND)


class FlowMetrics:
    """The queue's metrics: its waits, its size and the pool's saturation."""

    def __init__(self, telemetry: Telemetry, pool_name: str) -> None:
        self._pool = pool_name
        counter, gauge, histogram = telemetry.counter, telemetry.gauge, telemetry.histogram
        text, labels = "Time queued.", (*_FLOW, "outcome")
        self._wait = histogram("flow_control_request_queue_duration_seconds", text, _WAITS, labels)
        text = "Time to accept or refuse a request."
        self._join = histogram("flow_control_request_enqueue_duration_seconds", text, FAST, _JOIN)
        text = "Time to choose who goes."
        self.cycle = histogram("flow_control_dispatch_cycle_duration_seconds", text, FAST).labels()
        self._size = gauge("flow_control_queue_size", "Requests waiting.", _FLOW)
        self._bytes = gauge("flow_control_queue_bytes", "The size of their bodies.", _FLOW)
        self._saturation = gauge("flow_control_pool_saturation", "1 is full.", _STAGE)
        self._ends = counter("flow_control_requests_total", "How waits ended.", ("outcome", *_BAND))
        self._use = {
            (scope, unit): gauge(
                f"flow_control_{scope}capacity_utilization_{unit}", "Share of a limit.", labels
            )
            for scope, labels in (("", _BAND), ("global_", ("inference_pool",)))
            for unit in ("requests", "bytes")
        }

    def enqueued(self, labels: Labels, outcome: str, seconds: float) -> None:
        self._join.labels(*labels[2:], outcome).observe(seconds)

    def ended(self, labels: Labels, outcome: str, waited: float) -> None:
        self._wait.labels(*labels, self._pool, outcome).observe(waited)
        self._ends.labels(outcome, labels[3], self._pool).add()
        self._show(labels)

    def _show(self, labels: Labels) -> None:
        """An autoscaler must read 0 from an empty queue. To it, a missing series is an error."""
        self._size.labels(*labels, self._pool)
        self._bytes.labels(*labels, self._pool)

    def sample_saturation(self, stages: Mapping[str, float]) -> None:
        self._saturation.series.clear()
        for stage, value in stages.items():
            self._saturation.labels(self._pool, stage).set(value)

    def sample_queue(self, policy: FlowPolicy, bands: Bands) -> None:
        if policy.queues:
            self._show(UNNAMED)
        for metric in (self._size, self._bytes, *self._use.values()):
            for series in metric.series.values():
                series.set(0)
        for ticket in bands.tickets():
            self._size.labels(*ticket.labels, self._pool).add()
            self._bytes.labels(*ticket.labels, self._pool).add(ticket.size)
        for priority in bands if policy.queues else ():
            limits, (count, size) = policy.band(priority), bands.size(priority, held=False)
            for unit, used, own_limit, global_limit in (
                ("requests", count, limits.max_requests, policy.settings.max_requests),
                ("bytes", size, limits.max_bytes, policy.settings.max_bytes),
            ):
                self._use["", unit].labels(str(priority), self._pool).set(used / own_limit)
                if global_limit:
                    self._use["global_", unit].labels(self._pool).add(used / global_limit)
