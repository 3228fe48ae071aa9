"""Each old spelling gives the config that today's gives, and says so."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp.api import ConfigError
from tests.support.internals import (
    API_VERSION,
    OLD_API_VERSION,
    Runtime,
    ServeFlags,
    build_pipeline,
    load_config_text,
)
from tests.support.plugins import config_text, endpoint

PRODUCER = "approx-prefix-cache-producer"
STAGES = "\nschedulingProfiles: [{name: prefill}, {name: decode}]"


def load(body, version=API_VERSION, argv=()):
    """The body starts on line 3. The warnings leave out that of the apiVersion."""
    text = f"apiVersion: {version}\nkind: EndpointPickerConfig\n{body}"
    loaded = load_config_text(text, "c.yaml", None, ServeFlags.parse(argv).plugin_flags())
    built = build_pipeline(loaded, Runtime())
    return built, [w for w in sorted(loaded.report.warnings) if w.key != "apiVersion"]


def errors(body, **options):
    with pytest.raises(ConfigError) as caught:
        load(body, **options)
    return caught.value.problems


def one(kind, parameters=""):
    return f"plugins: [{{type: {kind}, parameters: {{{parameters}}}}}]"


def indexed(parameters):
    return (
        f"plugins: [{{type: prefix-cache-scorer}}, {{type: {PRODUCER}, parameters: {parameters}}}]"
    )


def disagg(decider, parameters="{}", more=""):
    return (
        "plugins: [{type: disagg-profile-handler, name: pd-profile-handler,"
        f" parameters: {{deciders: {{prefill: {decider}}}, {more}}}}},"
        f" {{type: {decider}, parameters: {parameters}}}]{STAGES}"
    )


BY_PREFIX = "{type: prefix-based-pd-decider, parameters: {nonCachedTokens: 8}}"
DETECTOR = "flowControl: {saturationDetector: {pluginRef: utilization-detector}}\n"
FILE = one("file-discovery", "path: e.yaml") + "\n"
DISCOVERY = FILE + "dataLayer: {discovery: {pluginRef: file-discovery}}"
SYNCED = "\ndataLayer: {crossReplica: {syncerPluginRef: s}}"
SPELLINGS = [
    ("featureGates: [flowControl=T]", "featureGates: [flowControl]", []),
    ("featureGates: [flowControl, flowControl=0]", "", []),
    ("featureGates: [dataLayer, prepareDataPlugins=false]", "", ["[0]", "[1]"]),
    ("featureGates: [enableLegacyMetrics, haPopulateNonLeaderDatastore]", "", ["[0]", "[1]"]),
    (
        "parser: {pluginRef: passthrough-parser}",
        "requestHandler: {parsers: [{pluginRef: passthrough-parser}]}",
        ["parser"],
    ),
    (
        "requestHandler: {parser: {pluginRef: vllmhttp-parser}, unclaimedPaths: refuse}",
        "requestHandler: {parsers: [{pluginRef: vllmhttp-parser}, {pluginRef: openai-parser}],"
        " unclaimedPaths: refuse}",
        ["parser"],
    ),
    ("data: {injectDefaults: true}", "", ["data"]),
    ("data: {injectDefaults: false}\ndataLayer: {}", "", ["data"]),
    (
        "saturationDetector: {pluginRef: utilization-detector}\n" + one("utilization-detector"),
        DETECTOR + one("utilization-detector"),
        ["saturationDetector"],
    ),
    (
        "saturationDetector: {queueDepthThreshold: 9}",
        DETECTOR + one("utilization-detector", "queueDepthThreshold: 9"),
        ["saturationDetector"],
    ),
    (FILE + "dataLayer: {discovery: {endpoints: {pluginRef: file-discovery}}}", DISCOVERY, []),
    ("dataLayer: {discovery: {peers: {pluginRef: p}}}", "", ["peers"]),
    ("dataLayer: {peerDiscovery: {pluginRef: p}}", "", ["peerDiscovery"]),
    (
        one("k8s-peer-discovery", "selector: a=b, port: '9002', namespace: n")
        + "\ndataLayer: {discovery: {peers: {pluginRef: k8s-peer-discovery}}}",
        "",
        ["type", "peers"],
    ),
    (one("session-state-producer", "evictionTtlSeconds: 5"), "", ["type"]),
    (one("models-responder"), one("model-router, name: models-responder"), ["type"]),
    ("plugins: [{type: models-responder}, {type: model-router}]", one("model-router"), ["type"]),
    (
        one("redis-syncer, name: s", "stateTTL: 2s") + SYNCED,
        one("redis-state-syncer, name: s", "url: 'redis://localhost:6379/0'") + SYNCED,
        ["stateTTL", "type"],
    ),
    ("flowControl: {enableEviction: false}", "", []),
    (one("kv-cache-scorer"), one("kv-cache-utilization-scorer, name: kv-cache-scorer"), ["type"]),
    (one("by-label-selector, name: x"), one("label-selector-filter, name: x"), ["type"]),
    (
        one("active-request-scorer", "REQUESTtimeout: 2m"),
        one("active-request-scorer"),
        ["REQUESTtimeout"],
    ),
    (one("no-hit-lru-scorer", "prefixPluginName: x"), one("no-hit-lru-scorer"), ["Name"]),
    (one("queue-scorer", "depth: 1"), one("queue-scorer"), ["parameters"]),
    (
        one(PRODUCER, "blockSize: 128, blockSizeTokens: 16"),
        one(PRODUCER, "blockSizeTokens: 128"),
        ["blockSize"],
    ),
    (
        one(PRODUCER, "blockSize: 128, blockSizeTokens: 80"),
        one(PRODUCER, "blockSizeTokens: 80"),
        ["blockSize"],
    ),
    (
        one("prefix-cache-scorer", "hashBlockSize: 512"),
        indexed("{blockSizeTokens: 128}"),
        ["hashBlockSize"],
    ),
    (
        one("prefix-cache-scorer", "autoTune: false, maxPrefixBlocksToMatch: 9"),
        indexed("{autoTune: false, maxPrefixBlocksToMatch: 9, maxPrefixTokensToMatch: 0}"),
        ["autoTune", "maxPrefixBlocksToMatch"],
    ),
    (
        f"plugins: [{{type: prefix-cache-scorer, parameters: {{blockSize: 1}}}},"
        f" {{type: {PRODUCER}}}]",
        indexed("{}"),
        ["blockSize"],
    ),
    (
        "plugins: [{type: prefill-header-handler}]\n"
        "schedulingProfiles: [{name: default, plugins: [{pluginRef: prefill-header-handler}]}]",
        "",
        ["type"],
    ),
    (one("pd-profile-handler") + STAGES, disagg("always-disagg-pd-decider"), ["type"]),
    (
        one("pd-profile-handler", "threshold: 0, primaryPort: 8000") + STAGES,
        disagg("always-disagg-pd-decider", more="primaryPort: 8000"),
        ["type"],
    ),
    (
        one("pd-profile-handler", "threshold: 10, hashBlockSize: 5") + STAGES,
        disagg("prefix-based-pd-decider", "{nonCachedTokens: 3}"),
        ["hashBlockSize", "threshold", "type"],
    ),
    (
        f"plugins: [{{type: pd-profile-handler}}, {BY_PREFIX}]{STAGES}",
        disagg("prefix-based-pd-decider", "{nonCachedTokens: 8}"),
        ["type"],
    ),
    (
        "plugins: [{type: pd-profile-handler,"
        f" parameters: {{prefixMatchInfoProducerName: {PRODUCER}}}}}, {BY_PREFIX}]{STAGES}",
        disagg(
            "prefix-based-pd-decider",
            f"{{nonCachedTokens: 8, prefixMatchInfoProducerName: {PRODUCER}}}",
        ),
        ["ProducerName", "type"],
    ),
    (
        "plugins: [{type: disagg-profile-handler, name: pd-profile-handler, parameters:"
        f" {{decodeProfile: decode, deciderPluginName: prefix-based-pd-decider}}}}, {BY_PREFIX}]"
        + STAGES,
        disagg("prefix-based-pd-decider", "{nonCachedTokens: 8}"),
        ["deciderPluginName", "decodeProfile"],
    ),
]


@pytest.mark.parametrize(("old", "new", "warned"), SPELLINGS)
def test_an_old_spelling_means_what_the_new_one_does(old, new, warned):
    (built, warnings), (expected, none) = load(old), load(new)
    assert built.config == expected.config
    assert none == []
    assert len(warnings) == len(warned)
    for warning, key in zip(warnings, warned, strict=True):
        assert warning.key.endswith(key)
        assert warning.line >= 3


@pytest.mark.parametrize(
    ("body", "key", "message"),
    [
        ("featureGates: [flowcontrol]", "featureGates[0]", "did you mean flowControl?"),
        ("featureGates: [flowControl=maybe]", "featureGates[0]", "flowControl=true"),
        ("flowControl: {enableEviction: true}", "flowControl.enableEviction", "never aborted"),
        (
            one("multicluster-metrics-extractor"),
            "plugins[0].type",
            "not supported here; the closest is core-",
        ),
        (one("file-discovery", "path: '${DIR}/e'"), "plugins[0].parameters.path", "${DIR} is an"),
        (
            one("prefix-cache-scorer", "hashBlockSize: x"),
            "plugins[0].parameters.hashBlockSize",
            "bytes",
        ),
        (one("prefix-cache-scorer", "blockSize: x"), "plugins[0].parameters.blockSize", "integer"),
        (
            "saturationDetector: {queueDepthThreshold: x}",
            "saturationDetector.queueDepthThreshold",
            "'x'",
        ),
        (one("redis-syncer", "address: store"), "plugins[0].parameters.address", "HOST:PORT"),
        (one("latency-observer-producer-hub"), "plugins[0].type", "not supported here"),
        ("saturationDetector: {depth: 1}", "saturationDetector.depth", "unknown key"),
        ("parser: {pluginRef: opnai-parser}", "parser.pluginRef", "did you mean openai-parser?"),
        (
            one("disagg-profile-handler", "decodeProfile: d, profiles: {decode: decode}") + STAGES,
            "plugins[0].parameters.decodeProfile",
            "cannot be mixed",
        ),
    ],
)
def test_an_error_names_the_key_as_it_was_written(body, key, message):
    (found,) = errors(body)
    assert (found.line, found.key) == (3, key)
    assert message in found.message


def test_dropped_and_broken_entries_neither_shift_nor_hide_later_errors():
    found = errors(
        """\
plugins:
- type: disagg-headers-handler
- name: untyped
- type: prefix-cache-scorer
  parameters:
    LRUCapacityPerServer: lots
- type: que-scorer
schedulingProfiles:
- name: p
  plugins:
  - pluginRef: disagg-headers-handler
  - pluginRef: untyped
  - weight: 2
  - pluginRef: absent
"""
    )
    assert [(problem.line, problem.key) for problem in found] == [
        (5, "plugins[1].type"),
        (8, "plugins[2].parameters.LRUCapacityPerServer"),
        (9, "plugins[3].type"),
        (15, "schedulingProfiles[0].plugins[2].pluginRef"),
        (16, "schedulingProfiles[0].plugins[3].pluginRef"),
    ]


def test_scorers_with_different_indexes_get_a_producer_each():
    scorer = "{type: prefix-cache-scorer, name: %s, parameters: {blockSize: %d}}"
    built, _ = load(f"plugins: [{scorer % ('a', 64)}, {scorer % ('b', 128)}, {scorer % ('c', 64)}]")
    names = [built.plugins[n].params.prefix_match_info_producer_name or PRODUCER for n in "abc"]
    assert [built.plugins[name].params.block_size_tokens for name in names] == [64, 128, 64]


@pytest.mark.parametrize(("version", "tokens"), [(OLD_API_VERSION, 0), (API_VERSION, 131_072)])
def test_a_cap_in_blocks_applies_where_it_did(version, tokens):
    built, (warning,) = load(one(PRODUCER, "maxPrefixBlocksToMatch: 9"), version)
    assert built.plugins[PRODUCER].params.max_prefix_tokens_to_match == tokens
    assert "maxPrefixTokensToMatch: 0" in warning.message


@pytest.mark.parametrize(("given", "penalty"), [("", 5000), ("peakPrefillThroughput: 9", 18000)])
def test_the_old_version_keeps_its_defaults_unless_it_has_later_parameters(given, penalty):
    built, _ = load(one("prefix-cache-affinity-filter", given), OLD_API_VERSION)
    parameters = {key.lower(): value for key, value in built.config.plugins[0].parameters.items()}
    assert parameters["maxttftpenaltyms"] == penalty


def test_the_old_version_adds_no_source_beside_a_renamed_one():
    body = one("metrics-data-source, name: mine") + "\ndataLayer: {sources: [{pluginRef: mine}]}"
    assert [source.name for source, _ in load(body, OLD_API_VERSION)[0].sources] == ["mine"]


def test_the_old_variable_turns_flow_control_on(monkeypatch):
    monkeypatch.setenv("ENABLE_EXPERIMENTAL_FLOW_CONTROL_LAYER", "true")
    built, (warning,) = load("")
    assert built.config.feature_gates == ["flowControl"]
    assert "ENABLE_EXPERIMENTAL" in str(warning)


def test_old_flags_say_what_to_scrape_and_read():
    argv = [
        "--model-server-metrics-path=/prometheus/metrics",
        "--model-server-metrics-port=9400",
        "--model-server-metrics-scheme=https",
        "--model-server-metrics-https-insecure-skip-verify=false",
        '--total-queued-requests-metric="jobs{state=waiting}"',
        "--kv-cache-usage-percentage-metric=full",
        '--lora-info-metric=""',
    ]
    built, warnings = load("", argv=argv)
    ((source, (extractor,)),) = built.sources
    params = source.params
    assert (params.scheme, params.port, params.path) == ("https", 9400, "/prometheus/metrics")
    assert not params.insecure_skip_verify
    page = b'jobs{state="done"} 1\njobs{state="waiting"} 7\nfull 0.5\n'
    reading = extractor.extract(endpoint(), page)
    assert (reading.waiting, reading.kv_usage) == (7, 0.5)
    assert {warning.key for warning in warnings} == {word.partition("=")[0] for word in argv}


def test_the_config_beats_an_old_flag_and_a_bad_flag_is_named():
    argv = ["--model-server-metrics-path=/flag"]
    built, (warning,) = load(one("metrics-data-source", "path: /file"), argv=argv)
    assert built.sources[0][0].params.path == "/file"
    assert "no effect" in warning.message
    (error,) = errors("", argv=["--cache-info-metric=a b"])
    assert str(error).startswith("--cache-info-metric: expected a metric's name")


def test_a_warning_in_setup_is_in_the_report(caplog):
    _, (warning,) = load(one("metrics-data-source", "caCertPath: ca.pem"))
    assert (warning.line, warning.key) == (3, "plugins[0]")
    assert "scheme: https" in warning.message
    assert not caplog.records


WORDS = (
    "pluginRef discovery endpoints threshold hashBlockSize deciders decodeProfile enableEviction"
)
ANYTHING = st.recursive(
    st.sampled_from([None, True, -1, 7, "", "²", "x"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS.split()), inner)
    ),
    max_leaves=6,
)


@given(
    st.sampled_from(["pd-profile-handler", "prefix-cache-scorer", "disagg-profile-handler"]),
    st.sampled_from(["featureGates", "data", "parser", "saturationDetector", "flowControl"]),
    ANYTHING,
    ANYTHING,
)
def test_old_keys_of_any_shape_build_or_name_a_line(kind, key, parameters, section):
    text = config_text({"type": kind, "parameters": parameters}, **{key: section})
    try:
        assert build_pipeline(load_config_text(text, "c.yaml"), Runtime()).profiles
    except ConfigError as error:
        assert error.problems
        assert all(problem.line for problem in error.problems)
