"""Parameters that have moved or have no effect, and defaults that have changed."""

from ..draft import Draft
from .config import OldConfig

_BY_PRODUCER = "prefixMatchInfoProducerName chooses the matches"
_PREFIX_PLUGIN = {"prefixPluginType": _BY_PRODUCER, "prefixPluginName": _BY_PRODUCER}
_WHOLE_RESPONSES = "the model learns from whole responses"
_NO_ENCODER_CACHE = "the model does not use the encoder cache"
_IGNORED = {
    "active-request-scorer": {"requestTimeout": "a request counts until it ends"},
    "program-aware-fairness": {"lasDecayFactor": "lasHalfLifeSeconds sets the decay"},
    "no-hit-lru-scorer": _PREFIX_PLUGIN,
    "predicted-latency-producer": {
        "samplingMean": _WHOLE_RESPONSES,
        "maxDecodeTokenSamplesForPrediction": _WHOLE_RESPONSES,
        "contextTTL": "a request's state ends with it",
        "useEncoderCacheFeatures": _NO_ENCODER_CACHE,
        "encoderCacheMatchInfoProducerName": _NO_ENCODER_CACHE,
    },
    "disagg-profile-handler": _PREFIX_PLUGIN,
}
# For each type: the parameters that GIE 1.5 knew, and its defaults where they are not today's.
_OLD_DEFAULTS = {
    "prefix-cache-affinity-filter": (
        {"affinitythreshold", "explorationprobability", "maxttftpenaltyms"},
        {"explorationProbability": 0.01, "maxTTFTPenaltyMs": 5000},
    ),
}


def drop_sidecar(config: OldConfig) -> None:
    """The tokenizer on a Unix socket, whose work the engines do here."""
    for producer in config.plugins("token-producer"):
        given = producer.section("parameters")
        if old := given.take("udsTokenizerConfig"):
            given.offer("vllm", Draft(old.at), old.at)
            text = "names a sidecar that is not used: vllm gives the tokens; remove it"
            config.warn(old.at, text)


def move_session_header(config: OldConfig) -> None:
    for plugin in config.plugins("session-affinity-scorer", "session-affinity-filter"):
        given = plugin.section("parameters")
        # An empty name meant the default.
        if (old := given.take("headerName")) and old.value != "":
            section = "encodedEndpointHeaderConfig"
            config.move(old, given.section(section), "header", f"{section}.header")


def rename_cache_size(config: OldConfig) -> None:
    for producer in config.plugins("mm-embeddings-cache-producer"):
        given = producer.section("parameters")
        if old := given.take("cacheSizeInMB"):
            config.move(old, given, "cacheSizeInMBPerServer")


def drop_ignored(config: OldConfig) -> None:
    for plugin in config.plugins(*_IGNORED):
        for key, reason in _IGNORED[plugin.text("type")].items():
            config.ignore(plugin.section("parameters"), key, reason)


def keep_old_defaults(config: OldConfig) -> None:
    for plugin in config.plugins(*_OLD_DEFAULTS) if config.old_version else ():
        known, defaults = _OLD_DEFAULTS[plugin.text("type")]
        given = plugin.section("parameters")
        if any(key.lower() not in known for key in given):
            continue  # written for a later release, which still took the old apiVersion
        kept = [f"{k}: {v}" for k, v in defaults.items() if given.offer(k, v, plugin.at)]
        if kept:
            config.warn(plugin.at, f"takes the defaults of GIE 1.5; write {' and '.join(kept)}")
