"""The names that GIE 1.5 and its kin gave to today's metrics. Each is exported under both."""

from collections.abc import Mapping
from typing import NamedTuple

from epp.core.metrics.registry import PREFIX


class OldName(NamedTuple):
    """What a metric and its labels were called."""

    name: str
    labels: Mapping[str, str | None]
    """Those that had another name, or None where it had no such label."""


_BY_MODEL = dict.fromkeys(("fairness_id", "priority"))
_BY_CLIENTS_MODEL = {"target_model_name": None, **_BY_MODEL}
_ANY_PLUGIN = dict.fromkeys(("plugin_name", "plugin_type"))
_BY_POD = {"endpoint_name": "pod_name", "model_server_endpoint": "model_server_pod"}

# Each row: today's name after its prefix, the old name with * for that, and the old labels.
_ROWS: list[tuple[str, str, Mapping[str, str | None]]] = [
    ("request_total", "inference_objective_*", {"fairness_id": None}),
    ("request_running", "inference_objective_running_requests", _BY_CLIENTS_MODEL),
    ("request_error_total", "inference_objective_*", _BY_MODEL),
    ("request_duration_seconds", "inference_objective_*", _BY_MODEL),
    ("request_size_bytes", "inference_objective_request_sizes", _BY_MODEL),
    ("response_size_bytes", "inference_objective_response_sizes", _BY_MODEL),
    ("request_input_tokens", "inference_objective_input_tokens", _BY_MODEL),
    ("request_output_tokens", "inference_objective_output_tokens", _BY_MODEL),
    ("request_cached_tokens", "inference_objective_prompt_cached_tokens", _BY_MODEL),
    (
        "request_ntpot_seconds",
        "inference_objective_normalized_time_per_output_token_seconds",
        _BY_MODEL,
    ),
    ("request_predicted_ttft_seconds", "inference_objective_*", _ANY_PLUGIN),
    ("request_predicted_tpot_seconds", "inference_objective_*", _ANY_PLUGIN),
    ("inference_request_metric", "inference_objective_*", _ANY_PLUGIN),
    ("request_slo_violation_total", "inference_objective_*", _ANY_PLUGIN),
    ("ready_endpoints", "inference_pool_ready_pods", {}),
    ("per_endpoint_queue_size", "inference_pool_per_pod_queue_size", _BY_POD),
    ("average_kv_cache_utilization", "inference_pool_*", {}),
    ("average_queue_size", "inference_pool_*", {}),
    ("average_running_requests", "inference_pool_*", {}),
    ("info", "inference_extension_*", {}),
    ("scheduler_attempts_total", "inference_extension_*", _BY_POD),
    ("scheduler_e2e_duration_seconds", "inference_extension_*", {}),
    ("plugin_duration_seconds", "inference_extension_*", {}),
    ("model_rewrite_decisions_total", "inference_extension_*", {}),
    ("flow_control_request_queue_duration_seconds", "inference_extension_*", {}),
    ("flow_control_request_enqueue_duration_seconds", "inference_extension_*", {}),
    ("flow_control_dispatch_cycle_duration_seconds", "inference_extension_*", {}),
    ("flow_control_queue_size", "inference_extension_*", {}),
    ("flow_control_queue_bytes", "inference_extension_*", {}),
    ("flow_control_pool_saturation", "inference_extension_*", {}),
    ("prefix_indexer_size", "inference_extension_*", _ANY_PLUGIN),
    ("prefix_indexer_hit_ratio", "inference_extension_*", _ANY_PLUGIN),
    ("prefix_indexer_hit_bytes", "inference_extension_*", _ANY_PLUGIN),
    ("disagg_decision_total", "llm_d_inference_scheduler_*", _ANY_PLUGIN),
    ("pd_decision_total", "llm_d_inference_scheduler_*", _ANY_PLUGIN),
    ("datalayer_poll_errors_total", "llm_d_inference_scheduler_*", _ANY_PLUGIN),
    ("datalayer_extract_errors_total", "llm_d_inference_scheduler_*", _ANY_PLUGIN),
    ("kv_cache_index_admissions_total", "kvcache_index_admissions_total", {}),
    ("kv_cache_index_evictions_total", "kvcache_index_evictions_total", {}),
    ("kv_cache_index_lookup_requests_total", "kvcache_index_lookup_requests_total", {}),
    ("kv_cache_index_lookup_hits_total", "kvcache_index_lookup_hits_total", {}),
    ("kv_cache_index_max_pod_hit_count_total", "kvcache_index_max_pod_hit_count_total", {}),
    ("kv_cache_index_lookup_latency_seconds", "kvcache_index_lookup_latency_seconds", {}),
    *(
        (f"kv_cache_events_{name}", f"kvcache_kvevents_{name}", {})
        for name in (
            "dedup_removed_hashes_suppressed_total",
            "dedup_removed_hashes_forwarded_total",
        )
    ),
]
OLD_NAMES = {PREFIX + name: OldName(old.replace("*", name), labels) for name, old, labels in _ROWS}
