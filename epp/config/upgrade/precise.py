"""The precise prefix index, which was a scorer with a tokenizer of its own."""

from ..draft import Draft
from .config import OldConfig, name_of

PRODUCER = "precise-prefix-cache-producer"
OLD_SCORER = "precise-prefix-cache-scorer"
_SCORER, _APPROXIMATE = "prefix-cache-scorer", "approx-prefix-cache-producer"
_PRODUCER_NAME = "prefixMatchInfoProducerName"
_OWN_HASHES = "the index hashes tokens itself"
_IGNORED = {
    ("tokenProcessorConfig",): {"hashSeed": _OWN_HASHES, "hashAlgorithm": _OWN_HASHES},
    ("indexerConfig",): {"prefixStoreConfig": "the engines tokenize"},
    ("kvEventsConfig",): {
        "concurrency": "events are applied on the event loop",
        "tracing": "events get no spans",
        "engineType": "both engines' events are recognised",
    },
    ("kvEventsConfig", "podDiscoveryConfig"): {
        "podNamespace": "the pool's endpoints are followed",
        "snapshotSocketPort": "what an engine already holds is fetched from its replay socket",
    },
}


def upgrade(config: OldConfig) -> None:
    old = config.plugins(OLD_SCORER)
    for scorer in old:
        advice = f"write a {PRODUCER} and a {_SCORER}"
        config.warn(scorer.where("type"), f"{OLD_SCORER} is an old spelling; {advice}")
    for scorer in config.plugins(_SCORER):
        given = scorer.section("parameters")
        if given.text("mode") == "cache_tracking" and (mode := given.take("mode")):
            config.warn(mode.at, f"is an old spelling; declare a {PRODUCER}")
            old.append(scorer)
    for scorer in old:
        _split(config, scorer)
    unnamed = [
        s for s in config.plugins(_SCORER) if not s.section("parameters").text(_PRODUCER_NAME)
    ]
    if old and unnamed and not config.plugins(_APPROXIMATE):
        config.declare(_APPROXIMATE, unnamed[0].at)  # beside the old scorer, this one guessed
    for producer in config.plugins(PRODUCER):
        given = producer.section("parameters")
        _tokenizer(config, producer, given.section("indexerConfig"))
        _parameters(config, given)


def _split(config: OldConfig, scorer: Draft) -> None:
    name, given = name_of(scorer), scorer.take("parameters")
    config.retype(scorer, _SCORER)
    producer = config.declare(PRODUCER, scorer.at)
    if given:
        producer.put("parameters", *given)
    scorer.section("parameters").put(_PRODUCER_NAME, name_of(producer), scorer.at)
    for source in config.root.section("dataLayer").entries("sources"):
        for extractor in source.entries("extractors"):
            if extractor.text("pluginRef") == name:
                extractor.put("pluginRef", name_of(producer), extractor.where("pluginRef"))


def _tokenizer(config: OldConfig, producer: Draft, indexer: Draft) -> None:
    pool = indexer.take("tokenizersPoolConfig")
    if config.plugins("token-producer", "tokenizer") or config.named("token-producer"):
        if pool:
            config.warn(pool.at, "has no effect beside a token-producer; remove it")
        return
    at = pool.at if pool else producer.at
    given = config.declare("token-producer", at).section("parameters")
    given.put("vllm", Draft(at), at)
    if pool:
        config.warn(at, "is an old spelling, and the engines tokenize; declare a token-producer")
        if isinstance(pool.value, Draft) and (model := pool.value.take("modelName")):
            given.put("modelName", *model)


def _parameters(config: OldConfig, given: Draft) -> None:
    indexer = given.section("indexerConfig")
    if old := indexer.take("tokenProcessorConfig"):
        config.move(old, given, "tokenProcessorConfig", "it beside indexerConfig")
    processor = given.section("tokenProcessorConfig")
    if old := processor.take("blockSize"):
        config.move(old, processor, "blockSizeTokens")
    internals = indexer.read("kvBlockIndexConfig")
    if isinstance(internals, Draft):
        for key in list(internals):
            reason = "the index is in memory, bounded by maxBlocks, and always exports metrics"
            config.ignore(internals, key, reason)
        indexer.take("kvBlockIndexConfig")
    for path, keys in _IGNORED.items():
        section = given
        for step in path:
            section = section.section(step)
        for key, reason in keys.items():
            config.ignore(section, key, reason)
