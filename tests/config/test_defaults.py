import pytest

from tests.support.internals import Runtime, build_pipeline, load_config_text
from tests.support.plugins import config_text, entry, pipeline

PREFIX = "approx-prefix-cache-producer"


def refs(*names):
    return [{"pluginRef": name} for name in names]


def members(built):
    (profile,) = built.config.scheduling_profiles
    return {member.plugin_ref: member.weight for member in profile.plugins}


def producers(built):
    return [step.name for step in built.producers]


def sources(built):
    return {source.name: [e.name for e in extractors] for source, extractors in built.sources}


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "---\n"])
def test_an_empty_config_is_the_default_policy(text):
    built = build_pipeline(load_config_text(text, "empty"), Runtime())
    assert members(built) == {"least-delay-scorer": 1, "max-score-picker": 1}


def test_without_profiles_all_filters_scorers_and_pickers_make_one():
    built = pipeline("low-queue-filter", "queue-scorer", "random-picker", "token-producer")
    assert members(built) == {"low-queue-filter": 1, "queue-scorer": 1, "random-picker": 1}
    assert list(built.profiles) == ["default"]
    assert built.handler.name == "single-profile-handler"


@pytest.mark.parametrize(
    ("declared", "picker"), [([], "max-score-picker"), (["random-picker"], "random-picker")]
)
def test_a_profile_gets_a_picker(declared, picker):
    built = pipeline("queue-scorer", *declared, schedulingProfiles=[{"name": "p"}])
    assert members(built) == {picker: 1}


def test_with_no_scorer_and_no_picker_every_profile_gets_the_default_policy():
    default = build_pipeline(load_config_text("", "empty"), Runtime())
    assert members(pipeline()) == members(default)
    stages = [{"name": name, "plugins": refs(f"{name}-filter")} for name in ("prefill", "decode")]
    handler = entry("header-profile-handler")
    built = pipeline("prefill-filter", "decode-filter", handler, schedulingProfiles=stages)
    for profile in built.config.scheduling_profiles:
        listed = [member.plugin_ref for member in profile.plugins]
        assert listed == [f"{profile.name}-filter", *members(default)]
    producer = "predicted-latency-producer"
    assert built.plugins[producer].params == default.plugins[producer].params
    assert members(pipeline("random-picker")) == {"random-picker": 1}


@pytest.mark.parametrize(
    ("listed", "active"),
    [
        ([], ["openai-parser", "anthropic-parser", "vllmhttp-parser", "passthrough-parser"]),
        (["anthropic-parser", "sglanghttp-parser"], ["anthropic-parser", "sglanghttp-parser"]),
    ],
)
def test_listing_a_parser_activates_it_and_declaring_does_not(listed, active):
    built = pipeline("sglanghttp-parser", requestHandler={"parsers": refs(*listed)})
    assert [parser.plugin.name for parser in built.parsers] == active


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({}, {"metrics-data-source": ["core-metrics-extractor"]}),
        ({"sources": refs("metrics-data-source")}, {"metrics-data-source": []}),
        ({"sources": refs("own")}, {"own": [], "metrics-data-source": ["core-metrics-extractor"]}),
        ({"sources": refs("own"), "injectDefaults": False}, {"own": []}),
    ],
)
def test_the_metrics_source_is_injected_by_name(layer, expected):
    built = pipeline("metrics-data-source", entry("metrics-data-source", "own"), dataLayer=layer)
    assert sources(built) == expected


@pytest.mark.parametrize(
    ("plugins", "order"),
    [
        (["queue-scorer"], []),
        (["prefix-cache-scorer"], ["token-producer", PREFIX]),
        (["active-request-scorer"], ["token-producer", "inflight-load-producer"]),
        (
            ["inflight-load-producer", "prefix-cache-scorer"],
            ["token-producer", PREFIX, "inflight-load-producer"],
        ),
        (
            [entry("prefix-cache-scorer", prefixMatchInfoProducerName="own"), entry(PREFIX, "own")],
            ["token-producer", "own"],
        ),
    ],
)
def test_producers_are_added_and_run_before_their_readers(plugins, order):
    assert producers(pipeline(*plugins)) == order


def test_a_renamed_producer_serves_only_those_that_name_it():
    assert {"own", PREFIX} <= set(producers(pipeline(entry(PREFIX, "own"), "prefix-cache-scorer")))


def test_parameter_keys_match_in_any_case():
    built = pipeline(entry("random-picker", MAXnumofendpoints=3))
    assert built.plugins["random-picker"].params.max_num_of_endpoints == 3


def test_the_effective_config_builds_itself():
    first = pipeline("prefix-cache-scorer", "active-request-scorer").config
    loaded = load_config_text(first.model_dump_json(by_alias=True, exclude_none=True), "again")
    assert build_pipeline(loaded, Runtime()).config == first


@pytest.mark.parametrize(
    ("plugins", "sections", "warning"),
    [
        (["queue-scorer"], {"schedulingProfiles": [{"name": "p"}]}, "queue-scorer is not used"),
        (["round-robin-fairness-policy"], {}, "list it in flowControl"),
        ([entry("utilization-detector", inFlightLoadProducerName="x")], {}, "no plugin is called"),
        (["sglanghttp-parser"], {}, "list it in requestHandler.parsers"),
        ([], {"requestHandler": {"parsers": refs("openai-parser")}}, "the Go picker answers 400"),
        ([], {"requestHandler": {"unclaimedPaths": "refuse"}}, "takes every path"),
        ([], {"dataLayer": {"injectDefaults": False}}, "nothing is scraped"),
        ([], {"dataLayer": None}, "has no value"),
        (
            [],
            {"requestHandler": {"parsers": refs("passthrough-parser", "openai-parser")}},
            "has no effect after passthrough-parser",
        ),
        (
            ["random-picker"],
            {
                "schedulingProfiles": [
                    {"name": "p", "plugins": [{"pluginRef": "random-picker", "weight": 2}]}
                ]
            },
            "only scorers have weights",
        ),
    ],
)
def test_nothing_is_ignored_in_silence(plugins, sections, warning):
    loaded = load_config_text(config_text(*plugins, **sections), "test.yaml")
    build_pipeline(loaded, Runtime())
    (found,) = loaded.report.warnings
    assert warning in found.message
