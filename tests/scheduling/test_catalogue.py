"""The scorers and filters that read labels, attributes and producers' data."""

from collections import Counter

import pytest
from pytest import approx

from epp.api import LATENCY, ConfigError, LatencyPrediction, Producer, Rejected
from tests.support.flights import Rig
from tests.support.plugins import endpoint, entry, make, pipeline, request

LONG = "x" * 4096  # 1024 tokens


def kept(plugin, endpoints, **fields):
    return "".join(e.name for e in plugin.filter(request(**fields), endpoints))


def labelled(key, *values):
    return [endpoint("abcdefg"[i], None if v is None else {key: v}) for i, v in enumerate(values)]


def measured(*values):
    endpoints = [endpoint(name) for name in "abcd"[: len(values)]]
    for e, value in zip(endpoints, values, strict=True):
        e.attributes = {} if value is None else {"core-metrics-extractor/gpu": value}
    return endpoints


def scores(flight):
    return list(flight.decision.runs[0].columns[0][2])


def survivors(flight):
    return "".join(e.name for e in flight.decision.runs[0].scored)


@pytest.mark.parametrize(
    ("threshold", "expected"), [(8, [0.5, 0.25, 0]), (0, [0.5, 31 / 64, 0.25])]
)
def test_load_aware(threshold, expected):
    endpoints = [endpoint(waiting=n) for n in (0, 4, 64)]
    assert make("load-aware-scorer", threshold=threshold).score(request(), endpoints) == expected


async def test_token_load_counts_the_request_itself():
    rig = Rig(entry("token-load-scorer", queueThresholdTokens=4096))
    await rig.send(LONG, to=rig.endpoints[0])
    assert scores(await rig.send(LONG)) == [0.5, 0.75]


async def test_no_hit_lru_rotates_cold_prompts_and_ignores_warm_ones():
    a, b, c = endpoints = [endpoint(name) for name in "abc"]
    rig = Rig("no-hit-lru-scorer", endpoints=endpoints)
    assert scores(await rig.send("1" + LONG)) == [1, 0.5, 0]
    assert scores(await rig.send("1" + LONG)) == [0.5] * 3
    assert scores(await rig.send("2" + LONG)) == [0, 1, 0.5]
    assert [(await rig.send(n + LONG)).response.endpoint for n in "345"] == [c, a, b]
    rig.set_pool([a, b])
    assert scores(await rig.send("6" + LONG)) == [1, 0]


async def test_no_hit_lru_ranks_only_the_candidates():
    a, b, c, d = endpoints = [endpoint(name) for name in "abcd"]
    labels = entry("label-selector-filter", matchLabels={"wanted": "yes"})
    a.labels = b.labels = c.labels = d.labels = {"wanted": "yes"}
    rig = Rig(labels, "no-hit-lru-scorer", endpoints=endpoints)
    assert [(await rig.send(n + LONG)).response.endpoint for n in "1234"] == endpoints
    a.labels = b.labels = {}
    assert scores(await rig.send("5" + LONG)) == [1, 0]


async def test_context_length():
    ranges = ("0-2048", "1024-1024", "2024-9000", None, "9-1", "long")
    endpoints = labelled("llm-d.ai/context-length-range", *ranges)
    flight = await Rig("context-length-aware", endpoints=endpoints).send(LONG)
    assert scores(flight) == approx([0.3 + 0.7 * (0.7 / 1.2048 + 0.15), 1, 0.15, 0.5, 0, 0])
    rig = Rig(entry("context-length-aware", enableFiltering=True), endpoints=endpoints)
    assert survivors(await rig.send(LONG)) == "abd"


@pytest.mark.parametrize(("sent", "expected"), [("x", [1, 0, 0]), ("", [0, 0, 0])])
def test_header_label_affinity(sent, expected):
    scorer = make("header-label-affinity-scorer", headerName="X-Slice", labelKey="s")
    assert (
        scorer.score(request(headers={"x-slice": sent}), labelled("s", "x", "", None)) == expected
    )


@pytest.mark.parametrize(
    ("stage", "expected"), [("decode", "adeg"), ("prefill", "bdef"), ("encode", "cef")]
)
def test_role_filters(stage, expected):
    roles = ("decode", "prefill", "encode", "both", "encode-prefill-decode", "encode-prefill", None)
    assert kept(make(f"{stage}-filter"), labelled("llm-d.ai/role", *roles)) == expected


def selector(operator, *values):
    rule = {"key": "k", "operator": operator, "values": values}
    return entry("label-selector-filter", "f", matchExpressions=[rule])


@pytest.mark.parametrize(
    ("plugin", "expected"),
    [
        (entry("label-selector-filter", "f"), "abc"),
        (entry("label-selector-filter", "f", matchLabels={"k": "y"}), "b"),
        (selector("In", "x"), "a"),
        (selector("NotIn", "x"), "bc"),
        (selector("Exists"), "ab"),
        (selector("DoesNotExist"), "c"),
        (entry("by-label", "f", label="k", validValues=["y"]), "b"),
        (entry("by-label", "f", label="k", validValues=["y"], allowsNoLabel=True), "bc"),
    ],
)
def test_label_filters(plugin, expected):
    assert kept(pipeline(plugin).plugins["f"], labelled("k", "x", "y", None)) == expected


@pytest.mark.parametrize(
    ("better", "normalization", "values", "expected"),
    [
        ("lower", {}, [2, 4, 10, None], [1, 0.75, 0, 0]),
        ("higher", {"adaptiveRange": {}}, [2, 4, 10], [0, 0.25, 1]),
        ("higher", {}, [3, 3, None], [1, 1, 0]),
        ("lower", {"fixedRange": {"min": 0, "max": 8}}, [-1, 2, 10], [1, 0.75, 0]),
    ],
)
def test_attribute_scorer(better, normalization, values, expected):
    scorer = make(
        "endpoint-attribute-scorer",
        attributeKey="gpu",
        producer="core-metrics-extractor",
        algorithm={"type": f"linear_{better}_is_better", "normalization": normalization},
    )
    assert scorer.score(request(), measured(*values)) == expected


@pytest.mark.parametrize(
    ("operator", "value", "more", "expected"),
    [
        ("LessThan", 2, {}, "ad"),
        ("LessThanOrEqual", 2, {"onMissing": "Fail"}, "ab"),
        ("GreaterThan", 2, {}, "cd"),
        ("GreaterThanOrEqual", 2, {}, "bcd"),
        ("NotEqual", 2, {}, "acd"),
        ("Equal", 9, {"onMissing": "Fail"}, ""),
        ("Equal", 9, {"onMissing": "Fail", "fallbackOnEmpty": True}, "abcd"),
    ],
)
def test_attribute_filter(operator, value, more, expected):
    plugin = make(
        "endpoint-attribute-filter",
        attribute="gpu",
        producer="core-metrics-extractor",
        algorithm={"type": "threshold", "threshold": {"operator": operator, "value": value}},
        **more,
    )
    assert kept(plugin, measured(1, 2, 3, None)) == expected


def test_utilization_filter_needs_every_cap_to_hold():
    caps = {"active-requests": 1, "waiting-queue": 2, "kv-cache-utilization": 0.5}
    conditions = [{"metric": metric, "maxValue": cap} for metric, cap in caps.items()]
    busy = [endpoint("b", in_flight=2), endpoint("c", waiting=3), endpoint("d", kv_usage=0.6)]
    strict = make("utilization-filter", conditions=conditions)
    assert kept(strict, [endpoint("a", in_flight=1, waiting=2, kv_usage=0.5), *busy]) == "a"
    assert kept(strict, busy) == ""
    assert (
        kept(make("utilization-filter", conditions=conditions, fallbackOnEmpty=True), busy) == "bcd"
    )


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, "a"),
        ({"affinityThreshold": 0}, "ab"),
        ({"explorationProbability": 1}, "ab"),
        ({"peakPrefillThroughput": 1024, "maxTTFTPenaltyMs": 1000}, "a"),
        ({"peakPrefillThroughput": 1024, "maxTTFTPenaltyMs": 999}, "ab"),
        ({"peakPrefillThroughput": 1, "maxTTFTPenaltyMs": 0}, "a"),
    ],
)
async def test_prefix_affinity(parameters, expected):
    rig = Rig(entry("prefix-cache-affinity-filter", **parameters))
    await rig.send(LONG, to=rig.endpoints[0])
    assert survivors(await rig.send(LONG)) == expected
    assert survivors(await rig.send("cold" + LONG)) == "ab"


@pytest.mark.parametrize(
    ("parameters", "outcomes"),
    [
        ({}, ["sticky", "no_match"]),
        ({"maxTTFTPenaltyMs": 1}, ["load_override", "no_match"]),
        ({"explorationProbability": 1}, ["exploration"] * 2),
    ],
)
async def test_prefix_affinity_counts_its_decisions(parameters, outcomes):
    rig = Rig(entry("prefix-cache-affinity-filter", "f", **parameters))
    await rig.send(LONG, to=rig.endpoints[0])
    await rig.send(LONG)
    await rig.send("cold" + LONG)
    counted = rig.counts("prefix_cache_affinity_filter_decisions_total")
    assert counted == Counter(("f", outcome) for outcome in ["not_applicable", *outcomes])


class Predictor(Producer):
    def setup(self):
        self.output = self.host.writes(LATENCY)

    def produce(self, request, endpoints):
        self.output.set(request, LatencyPrediction(lambda e: 3 if e.name == "a" else 1))


@pytest.mark.parametrize(("penalty", "expected"), [(2000, "a"), (1999, "ab")])
async def test_prefix_affinity_by_prediction(penalty, expected):
    affinity = entry(
        "prefix-cache-affinity-filter",
        ttftSource="latencyPredictor",
        latencyPredictionInfoProducerName="p",
        maxTTFTPenaltyMs=penalty,
    )
    rig = Rig(entry(f"{__name__}:Predictor", "p"), affinity)
    await rig.send(LONG, to=rig.endpoints[0])
    assert survivors(await rig.send(LONG)) == expected


def test_the_testing_filter_keeps_one_endpoint_of_each_named_host():
    endpoints = [endpoint("a"), endpoint("b")]
    plugin = make("header-based-testing-filter")
    for sent, expected in {
        "": "",
        "127.0.0.1": "a",
        f"x, {endpoints[1].address},127.0.0.1": "b",
    }.items():
        assert kept(plugin, endpoints, headers={"test-epp-endpoint-selection": sent}) == expected


async def test_the_header_handler_runs_the_named_profile():
    profiles = [{"name": name, "plugins": []} for name in ("decode", "other")]
    rig = Rig("header-profile-handler", schedulingProfiles=profiles)
    assert list((await rig.send()).request.picks) == ["decode"]
    for sent in ({"epp-profile": "other"}, {"x-llm-d-epp-profile": "other", "epp-profile": "no"}):
        assert list((await rig.send(headers=sent)).request.picks) == ["other"]
    with pytest.raises(Rejected, match="one of decode, other") as refusal:
        await rig.send(headers={"epp-profile": "nope"})
    assert refusal.value.status == 429
    sole = await Rig("header-profile-handler").send(headers={"epp-profile": "nope"})
    assert list(sole.request.picks) == ["default"]


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        (selector("In"), "In needs values"),
        (selector("Exists", "x"), "Exists takes no values"),
        (entry("by-label", label="k"), "list validValues"),
        (entry("prefix-cache-affinity-filter", peakPrefillThroughput=0), "must be above 0"),
        (entry("session-affinity-filter", profileName="x"), "no such profile"),
        (entry("session-id-producer"), "exactly one of headerName and cookieName"),
    ],
)
def test_bad_parameters_are_refused_with_the_cause(plugin, cause):
    with pytest.raises(ConfigError, match=cause):
        pipeline(plugin)
