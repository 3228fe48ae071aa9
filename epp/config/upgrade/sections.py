"""Keys outside the plugins that have moved or gone."""

from pydantic import TypeAdapter, ValidationError

from epp.files.validation import suggest

from ..draft import Draft, Written
from .config import OldConfig, name_of

STRICT_BANDS = "strict-band-selection-policy"
_THRESHOLDS = ("queueDepthThreshold", "kvCacheUtilThreshold", "metricsStalenessThreshold")
_CROSS_REPLICA = {
    "syncerPluginRef": "crossReplicaSyncerPluginRef",
    "syncInterval": "crossReplicaSyncInterval",
    "publishTimeout": "crossReplicaPublishTimeout",
}
_NO_PEERS = "replicas do not look for each other"


def move(config: OldConfig) -> None:
    root = config.root
    if old := root.take("data"):
        config.move(old, root, "dataLayer")
    handler = root.section("requestHandler")
    for section in handler, root:
        if old := section.take("parser"):
            listed = Written(_parsers_of(config, old), old.at)
            config.move(listed, handler, "parsers", "requestHandler.parsers")
    if old := root.take("saturationDetector"):
        _detector(config, old)
    _discovery(config, root.section("dataLayer"))
    _cross_replica(config, root.section("dataLayer"))
    _eviction(config, root.section("flowControl"))
    _band_selection(config, root.section("flowControl"))
    if config.old_version:
        _injection(config, root.section("dataLayer"))
        _waiting(config, root.section("flowControl"))


def _parsers_of(config: OldConfig, old: Written) -> list[object]:
    """While a config had only one parser, vllmhttp-parser also read the OpenAI APIs."""
    name = old.value.text("pluginRef") if isinstance(old.value, Draft) else ""
    declared = config.named(name)
    if (declared.text("type") if declared else name) != "vllmhttp-parser":
        return [old.value]
    return [old.value, Draft(old.at, pluginRef="openai-parser")]


def _detector(config: OldConfig, old: Written) -> None:
    flow, section = config.root.section("flowControl"), old.value
    if isinstance(section, Draft) and not section.text("pluginRef"):
        inline = {key: found for key in _THRESHOLDS if (found := section.take(key))}
        if flow.offer("saturationDetector", section, old.at):
            detector = config.declare("utilization-detector", old.at)
            for key, found in inline.items():
                detector.section("parameters").put(key, *found)
            section.put("pluginRef", name_of(detector), old.at)
            config.warn(old.at, "is an old spelling; give these to a utilization-detector plugin")
            return
    config.move(old, flow, "saturationDetector", "flowControl.saturationDetector")


def _discovery(config: OldConfig, layer: Draft) -> None:
    config.ignore(layer, "peerDiscovery", _NO_PEERS)
    discovery = layer.read("discovery")
    if not isinstance(discovery, Draft) or not discovery:
        return
    config.ignore(discovery, "peers", _NO_PEERS)
    endpoints = discovery.take("endpoints")  # as llm-d.ai/v1 has it, so it gets no warning
    if not discovery:
        layer.take("discovery")
        if endpoints:
            layer.put("discovery", *endpoints)
    elif endpoints:
        config.error(endpoints.at, f"cannot stand beside {next(iter(discovery))}; keep one")


def _cross_replica(config: OldConfig, layer: Draft) -> None:
    """As llm-d.ai/v1 has it, so it gets no warning."""
    if old := layer.take("crossReplica"):
        if not isinstance(old.value, Draft):
            config.error(old.at, "expected keys and values")
            return
        for key, flat in _CROSS_REPLICA.items():
            if (found := old.value.take(key)) and not layer.offer(flat, *found):
                config.error(found.at, f"cannot stand beside {flat}; keep one")
        for key in old.value:
            config.error(old.value.where(key), f"unknown key; {suggest(key, _CROSS_REPLICA)}")
    if not layer.read(_CROSS_REPLICA["syncerPluginRef"]):
        for key in ("syncInterval", "publishTimeout"):
            config.ignore(layer, _CROSS_REPLICA[key], "no syncer is named")


def _eviction(config: OldConfig, flow: Draft) -> None:
    if not (old := flow.take("enableEviction")):
        return
    try:
        if TypeAdapter(bool).validate_python(old.value):
            config.error(
                old.at,
                "is not supported: a request that has been dispatched is never aborted; remove it, "
                "and keep room for high priorities with priority-holdback-policy",
            )
    except ValidationError:
        config.error(old.at, f"expected true or false (got {repr(old.value)[:80]})")


def _band_selection(config: OldConfig, flow: Draft) -> None:
    """The only such policy asks for what the queue always does, so it gets no warning."""
    declared = config.plugins(STRICT_BANDS)
    ref = flow.take("bandSelectionPolicyPluginRef")
    if ref and ref.value not in (STRICT_BANDS, *map(name_of, declared)):
        config.error(ref.at, f"must name a {STRICT_BANDS}: the highest band always goes first")
    for plugin in declared:
        if plugin.read("parameters"):
            config.ignore(plugin, "parameters", f"{STRICT_BANDS} takes none")
        config.root.drop("plugins", plugin)


def _injection(config: OldConfig, layer: Draft) -> None:
    """GIE 1.5 added no second metrics source beside a renamed one."""
    listed = {source.text("pluginRef") for source in layer.entries("sources")}
    renamed = listed & {name_of(source) for source in config.plugins("metrics-data-source")}
    if renamed and "metrics-data-source" not in listed:
        at = layer.where("sources")
        if layer.offer("injectDefaults", False, at):
            config.warn(at, "gets no default source, as in GIE 1.5; write injectDefaults: false")


def _waiting(config: OldConfig, flow: Draft) -> None:
    if config.root.read("featureGates") and flow.read("defaultRequestTTL") is None:
        config.warn(
            config.root.where("featureGates"),
            "requests wait 60s at most, where GIE 1.5 set no limit; "
            "set flowControl.defaultRequestTTL, to 0s for none",
        )
