"""What was predicted, beside what happened."""

from typing import Literal

from epp.api import Endpoint, Metric, Plugin, Request

from .forecast import slo

_PLUGIN = ("plugin_name", "plugin_type")
_MODEL = ("model_name", "target_model_name")
_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 1, 2, 4, 8, 15, 30, 60, 120)
_MAX_SERIES = 200


class LatencyMetrics:
    def __init__(self, plugin: Plugin) -> None:
        self._own = plugin.name, plugin.host.type

        def add(
            kind: Literal["counter", "gauge", "histogram"], name: str, text: str, *labels: str
        ) -> Metric:
            buckets = _SECONDS if kind == "histogram" else ()
            return plugin.host.metric(
                Metric(
                    kind,
                    f"llm_d_epp_{name}",
                    text,
                    (*_PLUGIN, *_MODEL, *labels),
                    buckets,
                    max_series=_MAX_SERIES,
                )
            )

        self._predicted = {
            kind: add("histogram", f"request_predicted_{kind}_seconds", "What was predicted.")
            for kind in ("ttft", "tpot")
        }
        self._latest = add("gauge", "inference_request_metric", "The latest value.", "type")
        self._violations = add("counter", "request_slo_violation_total", "SLOs missed.", "type")
        self._error = plugin.host.metric(
            Metric(
                "histogram",
                "llm_d_epp_latency_prediction_error_seconds",
                "How far a prediction was from what happened, either way.",
                ("plugin_name", "type"),
                _SECONDS,
            )
        )
        self._pace = plugin.host.metric(
            Metric(
                "gauge",
                "llm_d_epp_endpoint_relative_speed",
                "An endpoint's learned prefill speed over the pool's.",
                ("plugin_name", "endpoint_name", "namespace"),
                max_series=20_000,
            )
        )

    def outcome(self, request: Request, kind: str, predicted: float, actual: float) -> None:
        labels = (*self._own, request.model, request.target_model)
        self._predicted[kind].labels(*labels).observe(predicted)
        self._error.labels(self._own[0], kind).observe(abs(predicted - actual))
        self._latest.labels(*labels, kind).set(actual)
        self._latest.labels(*labels, f"predicted_{kind}").set(predicted)
        if 0 < slo(request, kind) < actual:
            self._violations.labels(*labels, kind).add()

    def pace(self, endpoint: Endpoint, pace: float) -> None:
        self._pace.labels(self._own[0], endpoint.name, endpoint.namespace).set(1 / pace)

    def forget(self, endpoint: Endpoint) -> None:
        self._pace.forget(self._own[0], endpoint.name, endpoint.namespace)
