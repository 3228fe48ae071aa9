"""What the precise index exports."""

from collections.abc import Sequence

from epp.api import Host, Metric

_LABELS = ("plugin_name", "plugin_type")
_LOOKUP_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1)


class IndexMetrics:
    def __init__(self, host: Host, name: str) -> None:
        def upstream(suffix: str, text: str, buckets: Sequence[float] = ()) -> Metric:
            return host.metric(
                Metric(
                    "histogram" if buckets else "counter",
                    f"llm_d_epp_kv_cache_index_{suffix}",
                    text,
                    buckets=buckets,
                )
            )

        def counter(suffix: str, text: str, label: str) -> Metric:
            return host.metric(Metric("counter", f"llm_d_epp_{suffix}", text, (*_LABELS, label)))

        self._own = name, host.type
        self.admissions = upstream("admissions_total", "Blocks that entered the index.").labels()
        self.evictions = upstream("evictions_total", "Blocks that engines removed.").labels()
        self.lookups = upstream("lookup_requests_total", "Requests looked up.").labels()
        self.hits = upstream("lookup_hits_total", "Blocks found, on the best endpoint.").labels()
        self.best = upstream("max_pod_hit_count_total", "The same.").labels()
        self.latency = upstream("lookup_latency_seconds", "Lookup time.", _LOOKUP_BUCKETS).labels()
        self.size = host.metric(
            Metric("gauge", "llm_d_epp_kv_cache_index_blocks", "Blocks in the index.", _LABELS)
        ).labels(*self._own)
        self._batches = counter("kv_cache_events_batches_total", "Batches of events.", "outcome")
        self._resets = counter("kv_cache_index_resets_total", "Caches forgotten.", "reason")
        self._fallbacks = counter(
            "prefix_indexer_fallbacks_total", "Picks that the approximate index served.", "reason"
        )

    def batch(self, outcome: str) -> None:
        self._batches.labels(*self._own, outcome).add()

    def reset(self, reason: str) -> None:
        self._resets.labels(*self._own, reason).add()

    def fallback(self, reason: str) -> None:
        self._fallbacks.labels(*self._own, reason).add()
