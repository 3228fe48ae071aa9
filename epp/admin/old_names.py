"""The names that GIE 1.5 and its kin gave to today's metrics. Each is exported under both."""

from collections.abc import Mapping
from typing import NamedTuple


class OldName(NamedTuple):
    name: str
    labels: Mapping[str, str | None]
    """Those that had another name, or None where it had no such label."""


_BY_MODEL = dict.fromkeys(("fairness_id", "priority"))
_ANY_PLUGIN = dict.fromkeys(("plugin_name", "plugin_type"))


def _prefixed(prefix: str, labels: Mapping[str, str | None], *names: str) -> dict[str, OldName]:
    """For names that differ only in their start."""
    return {name: OldName(prefix + name, labels) for name in names}


# By what follows llm_d_epp_ today.
_OLD_NAMES = {
    "request_total": OldName("inference_objective_request_total", {"fairness_id": None}),
    "request_running": OldName(
        "inference_objective_running_requests", {"target_model_name": None, **_BY_MODEL}
    ),
    **{
        name: OldName(f"inference_objective_{old}", _BY_MODEL)
        for name, old in (
            ("request_error_total", "request_error_total"),
            ("request_duration_seconds", "request_duration_seconds"),
            ("request_size_bytes", "request_sizes"),
            ("response_size_bytes", "response_sizes"),
            ("request_input_tokens", "input_tokens"),
            ("request_output_tokens", "output_tokens"),
            ("request_cached_tokens", "prompt_cached_tokens"),
            ("request_ntpot_seconds", "normalized_time_per_output_token_seconds"),
        )
    },
    **_prefixed(
        "inference_objective_",
        _ANY_PLUGIN,
        "request_predicted_ttft_seconds",
        "request_predicted_tpot_seconds",
        "inference_request_metric",
        "request_slo_violation_total",
    ),
    "ready_endpoints": OldName("inference_pool_ready_pods", {}),
    "per_endpoint_queue_size": OldName(
        "inference_pool_per_pod_queue_size", {"model_server_endpoint": "model_server_pod"}
    ),
    **_prefixed(
        "inference_pool_",
        {},
        "average_kv_cache_utilization",
        "average_queue_size",
        "average_running_requests",
    ),
    **_prefixed("inference_extension_", {"endpoint_name": "pod_name"}, "scheduler_attempts_total"),
    **_prefixed(
        "inference_extension_",
        {},
        "info",
        "scheduler_e2e_duration_seconds",
        "plugin_duration_seconds",
        "model_rewrite_decisions_total",
        "flow_control_request_queue_duration_seconds",
        "flow_control_request_enqueue_duration_seconds",
        "flow_control_dispatch_cycle_duration_seconds",
        "flow_control_queue_size",
        "flow_control_queue_bytes",
        "flow_control_pool_saturation",
    ),
    **_prefixed(
        "inference_extension_",
        _ANY_PLUGIN,
        "prefix_indexer_size",
        "prefix_indexer_hit_ratio",
        "prefix_indexer_hit_bytes",
    ),
    **_prefixed(
        "llm_d_inference_scheduler_",
        _ANY_PLUGIN,
        "disagg_decision_total",
        "pd_decision_total",
        "datalayer_poll_errors_total",
        "datalayer_extract_errors_total",
    ),
    **{
        f"kv_cache_index_{name}": OldName(f"kvcache_index_{name}", {})
        for name in (
            "admissions_total",
            "evictions_total",
            "lookup_requests_total",
            "lookup_hits_total",
            "max_pod_hit_count_total",
            "lookup_latency_seconds",
        )
    },
}
OLD_NAMES = {f"llm_d_epp_{name}": old for name, old in _OLD_NAMES.items()}
