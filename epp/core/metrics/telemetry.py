"""The metrics of routing, under the Go picker's current names."""

import os
from collections.abc import Callable

from epp.api import IN_FLIGHT_LOAD, Endpoint

from .registry import Registry
from .requests import RequestMetrics

FAST = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)
PER_ENDPOINT = 20_000  # series; a departed endpoint's are dropped
_PLUGIN = ("extension_point", "plugin_name", "plugin_type")
_ATTEMPT = ("status", "target_model_name", "endpoint_name", "namespace", "port")
_REWRITE = ("model_rewrite_name", "model_name", "target_model")
_IN_FLIGHT = ("endpoint_name", "namespace", "producer_name", "fairness_id", "priority")


class Telemetry(Registry):
    """The registry, with the metrics that every routed request touches already declared."""

    def __init__(self, now: Callable[[], float]) -> None:
        super().__init__(now)
        self.requests = RequestMetrics(self)
        build = self.gauge("info", "The build that is running.", ("commit", "build_ref"))
        build.labels(os.environ.get("COMMIT_SHA", ""), os.environ.get("BUILD_REF", "")).set(1)
        text = "Time to filter, score and pick."
        self.scheduling_time = self.histogram("scheduler_e2e_duration_seconds", text, FAST).labels()
        text = "Scheduling attempts, by outcome and first pick."
        self.attempts = self.counter("scheduler_attempts_total", text, _ATTEMPT, PER_ENDPOINT)
        text = "Time spent in a plugin."
        self.plugin_time = self.histogram("plugin_duration_seconds", text, FAST, _PLUGIN)
        text = "Calls in which a plugin raised, timed out or returned something unusable."
        self.plugin_errors = self.counter("plugin_errors_total", text, _PLUGIN)
        text = "Requests whose model was chosen by a rewrite rule or the rewrite header."
        self.rewrites = self.counter("model_rewrite_decisions_total", text, _REWRITE)
        self.outcomes = self.counter(
            "request_outcomes_total",
            "How routed requests ended, by the endpoint that answered.",
            ("endpoint_name", "namespace", "outcome"),
            PER_ENDPOINT,
        )
        text = "Requests that this picker routed to an endpoint and that have not ended."
        self.in_flight = self.gauge("inflight_requests", text, _IN_FLIGHT, PER_ENDPOINT)


def attempt_labels(endpoint: Endpoint) -> tuple[str, ...]:
    return endpoint.pod or endpoint.name, endpoint.namespace, str(endpoint.port)


def in_flight_labels(endpoint: Endpoint, fairness_id: str, priority: str) -> tuple[str, ...]:
    # The core counts requests itself, under the name that the Go picker's queries expect.
    return endpoint.name, endpoint.namespace, IN_FLIGHT_LOAD.default_producer, fairness_id, priority
