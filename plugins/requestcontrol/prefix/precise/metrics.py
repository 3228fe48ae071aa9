"""What the precise index exports."""

from typing import Any

from epp.api import Endpoint, Host, Metric

_LABELS = ("plugin_name", "plugin_type")
_REMOVED = "dedup_removed_hashes"
_LOOKUP_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1)


class IndexMetrics:
    """The metrics of one precise producer."""

    def __init__(self, host: Host, name: str) -> None:
        def add(kind: Any, suffix: str, text: str, *labels: str) -> Metric:
            buckets = _LOOKUP_BUCKETS if kind == "histogram" else ()
            return host.metric(Metric(kind, f"llm_d_epp_{suffix}", text, labels, buckets))

        self._own = name, host.type
        self.admissions, self.evictions, self.lookups, self.hits, self.best, self.latency = (
            add(kind, f"kv_cache_index_{suffix}", text).labels()
            for kind, suffix, text in (
                ("counter", "admissions_total", "Blocks that entered the index."),
                ("counter", "evictions_total", "Blocks that engines removed."),
                ("counter", "lookup_requests_total", "Requests looked up."),
                ("counter", "lookup_hits_total", "Blocks found, on the best endpoint."),
                ("counter", "max_pod_hit_count_total", "Blocks found, as in lookup_hits_total."),
                ("histogram", "lookup_latency_seconds", "Lookup time."),
            )
        )
        self.subscribers, self.unapplied, workers, self.suppressed, self.forwarded = (
            add(kind, f"kv_cache_events_{suffix}", text).labels()
            for kind, suffix, text in (
                ("gauge", "active_subscribers", "Sockets that wait for events."),
                ("gauge", "pool_queue_depth", "Messages read from a socket and not yet applied."),
                ("gauge", "pool_capacity", "Workers that apply events."),
                ("counter", f"{_REMOVED}_suppressed_total", "Removals that left another copy."),
                ("counter", f"{_REMOVED}_forwarded_total", "All other removals."),
            )
        )
        workers.set(1)  # the event loop
        self._messages = add(
            "counter", "kv_cache_events_messages_received_total", "Messages.", "pod_identifier"
        )
        size = add("gauge", "kv_cache_index_blocks", "Blocks in the index.", *_LABELS)
        self.size = size.labels(*self._own)
        self._batches, self._resets, self._fallbacks = (
            add("counter", f"{suffix}_total", text, *_LABELS, label)
            for suffix, label, text in (
                ("kv_cache_events_batches", "outcome", "Batches of events."),
                ("kv_cache_index_resets", "reason", "Caches forgotten."),
                ("prefix_indexer_fallbacks", "reason", "Picks that the approximate index served."),
            )
        )

    def message_from(self, endpoint: Endpoint) -> None:
        self._messages.labels(endpoint._full_name).add()

    def forget(self, endpoint: Endpoint) -> None:
        self._messages.forget(endpoint._full_name)

    def batch(self, outcome: str) -> None:
        self._batches.labels(*self._own, outcome).add()

    def reset(self, reason: str) -> None:
        self._resets.labels(*self._own, reason).add()

    def fallback(self, reason: str) -> None:
        self._fallbacks.labels(*self._own, reason).add()
