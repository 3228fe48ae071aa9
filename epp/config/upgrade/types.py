"""Plugin types that the Go picker has or had, and that are not installed under that name here."""

from .config import OldConfig
from .counterparts import OURS
from .precise import OLD_SCORER, PRODUCER
from .sections import STRICT_BANDS
from .thunder import HOLD, THUNDER

RENAMED = {
    "tokenizer": "token-producer",
    "kv-cache-scorer": "kv-cache-utilization-scorer",
    "by-label-selector": "label-selector-filter",
    "prefix-cache": "prefix-cache-scorer",
    "max-score": "max-score-picker",
    "single-profile": "single-profile-handler",
}
_SETS_HEADERS = "disagg-profile-handler sets the headers itself"
# With the reason why nothing is lost.
_DROPPED = {
    "disagg-headers-handler": _SETS_HEADERS,
    "prefill-header-handler": _SETS_HEADERS,
    "k8s-peer-discovery": "replicas do not look for each other",
    "session-state-producer": "no plugin reads its counts",
    STRICT_BANDS: "the highest band always goes first",
}

# With what comes closest, if anything does.
_MISSING = {
    "predicted-latency-scorer": "predicted-latency-producer with latency-scorer",
    "latency-observer-producer-hub": "predicted-latency-producer",
    "latency-observation-scorer-hub": "least-delay-scorer",
    "multicluster-approx-prefix-cache-producer": "approx-prefix-cache-producer",
    "multicluster-file-discovery": "file-discovery, which takes DNS names",
    "multicluster-kv-cache-utilization-scorer": "kv-cache-utilization-scorer",
    "multicluster-metrics-data-source": "metrics-data-source",
    "multicluster-metrics-extractor": "core-metrics-extractor with engineConfigs",
    "multicluster-prefix-cache-scorer": "prefix-cache-scorer",
    "multicluster-queue-scorer": "queue-scorer",
    "multicluster-session-affinity-filter": "session-affinity-filter",
    "vertexai-parser": "passthrough-parser, which routes by load alone",
    "sheddable-eviction-filter": "priority-holdback-policy",
    "priority-then-time-eviction-order-policy": "priority-holdback-policy",
    "k8s-notification-source": "",
}


def drop(config: OldConfig) -> None:
    for plugin in config.plugins(*_DROPPED):
        config.drop(plugin, _DROPPED[plugin.text("type")])


def rename(config: OldConfig) -> None:
    for plugin in config.plugins(*RENAMED):
        old = plugin.text("type")
        config.warn(plugin.where("type"), f"{old} is an old spelling; write {RENAMED[old]}")
        config.retype(plugin, RENAMED[old])


def becomes(kind: str) -> str | None:
    """What happens to an old type in a config."""
    if kind in _DROPPED:
        return f"{kind} is the Go picker's, and is dropped: {_DROPPED[kind]}"
    if ours := (OURS | {THUNDER: HOLD}).get(kind):
        return f"{kind} is the Go picker's, and becomes {ours}"
    if kind == OLD_SCORER:
        return f"{kind} is an old type, which becomes {PRODUCER} and prefix-cache-scorer"
    new = (RENAMED | {"pd-profile-handler": "disagg-profile-handler"}).get(kind)
    return f"{kind} is an old type, which becomes {new}" if new else None


def why_missing(kind: str) -> str | None:
    if kind not in _MISSING:
        return None
    advice = f"the closest is {_MISSING[kind]}" if _MISSING[kind] else "remove it"
    return f"{kind} is a plugin of the upstream Go picker that is not supported here; {advice}"
