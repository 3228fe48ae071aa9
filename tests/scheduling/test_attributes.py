"""Routing by labels, topology and pins, and what is stamped on the response."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from epp.api import ConfigError, Endpoint, Rejected, Response
from tests.support.flights import Rig
from tests.support.internals import read_pod
from tests.support.plugins import endpoint, entry, pipeline, request, warnings_of

PIN, PEER = "x-llm-d-pin-host-port", "x-llm-d-peer-topology"
GPUS = entry("label-producer", "labels", labels=[{"label": "gpu.product", "attributeKey": "gpu"}])
SHORT_LABELS = entry("topology-extractor", hostname="h", rack="r", zone="z", region="g")


def by_weight(producer="labels", key="gpu", **weights):
    parameters = {"attributeKey": key, "producer": producer, "weights": weights}
    return entry("endpoint-attribute-weight-scorer", "weights", **parameters)


def scores(flight, run=0):
    return list(flight.decision.runs[run].columns[0][2])


def stamped(flight, served=""):
    flight.respond({":status": "200"}, served, observed=False)
    return flight.response.set_headers


async def test_weights_follow_labels_and_an_unknown_value_gets_the_smallest(caplog):
    pool = [endpoint(gpu, {"gpu.product": gpu}) for gpu in ("H100", "A100", "L4", "T4")]
    rig = Rig(GPUS, by_weight(H100=8, A100=4, L4=2), endpoints=[*pool, endpoint("bare")])
    assert scores(await rig.send()) == [1, 0.5, 0.25, 0.25, 0.25]
    assert "bare has no label gpu.product" in caplog.text
    rig.set_pool([Endpoint(e.name, e.host, e.port, labels={"gpu.product": "A100"}) for e in pool])
    assert scores(await rig.send()) == [0.5] * 4


async def test_weights_read_what_an_extractor_stored():
    rig = Rig("models-data-extractor", by_weight("models-data-extractor", fast=2, slow=1))
    rig.endpoints[1].attributes["models-data-extractor/gpu"] = "fast"
    assert scores(await rig.send()) == [0.5, 1]


@pytest.mark.parametrize(("stamp", "expected"), [(True, {"x-slice": "b"}), (False, {})])
async def test_the_label_of_the_endpoint_that_answered_is_stamped(stamp, expected):
    a, b = pool = [endpoint(name, {"s": name}) for name in "ab"]
    parameters = {"headerName": "X-Slice", "labelKey": "s", "stampResponseHeader": stamp}
    rig = Rig(entry("header-label-affinity-scorer", **parameters), endpoints=pool)
    flight = await rig.send(headers={"x-slice": "a"})
    assert flight.response.endpoint is a
    assert stamped(flight, served=b.address) == expected


async def test_the_old_name_of_the_session_header_still_carries_the_token():
    old = entry("session-affinity-filter", headerName="x-mine")
    assert warnings_of(old) == ["is an old spelling; write encodedEndpointHeaderConfig.header"]
    rig = Rig(old)
    token = stamped(await rig.send(to=rig.endpoints[1]))["x-mine"]
    assert (await rig.send(headers={"x-mine": token})).decision.runs[0].scored == rig.endpoints[1:]


def pinnable():
    return [
        Endpoint("a", "127.0.0.1", 80),
        Endpoint("b", "127.0.0.1", 81),
        Endpoint("c", "::1", 80),
    ]


@pytest.mark.parametrize(
    ("pin", "expected"), [("127.0.0.1:81", "b"), ("[0:0::0001]:80", "c"), ("", "abc")]
)
async def test_a_pin_leaves_one_candidate(pin, expected):
    flight = await Rig("endpoint-pin-screener", endpoints=pinnable()).send(headers={PIN: pin})
    assert "".join(e.name for e in flight.decision.runs[0].scored) == expected


@pytest.mark.parametrize("pin", ["127.0.0.1:82", "127.0.0.1", "a:80", "127.0.0.1:" + "9" * 5000])
async def test_a_pin_that_names_no_endpoint_has_no_fallback(pin):
    with pytest.raises(Rejected, match=PIN) as refusal:
        await Rig("endpoint-pin-screener", endpoints=pinnable()).send(headers={PIN: pin})
    assert (refusal.value.status, refusal.value.reason) == (503, "rejected-no-endpoints")


async def test_a_pin_does_not_reach_past_the_subset_and_needs_its_plugin():
    pool, pin = pinnable(), {PIN: "127.0.0.1:81"}
    with pytest.raises(Rejected) as refusal:
        await Rig("endpoint-pin-screener", endpoints=pool).send(headers=pin, to=pool[0])
    assert refusal.value.reason == "rejected-no-endpoints"
    assert len((await Rig(endpoints=pool).send(headers=pin)).decision.runs[0].scored) == 3


def placed(name, place, role="prefill"):
    """`place` has a character for each of host, rack, zone and region. A dash is no label."""
    labels = {key: value for key, value in zip("hrzg", place, strict=True) if value != "-"}
    return endpoint(name, {**labels, "llm-d.ai/role": role})


def prefillers():
    places = {"host": "1---", "rack": "2111", "zone": "3211", "region": "---1", "far": "5432"}
    return [placed(name, place) for name, place in places.items()]


def disaggregated(plugin, pool, *more):
    return Rig(
        *("decode-filter", "prefill-filter", "always-disagg-pd-decider", SHORT_LABELS, plugin),
        entry("disagg-profile-handler", deciders={"prefill": "always-disagg-pd-decider"}),
        *more,
        endpoints=pool,
        schedulingProfiles=[
            {"name": "decode", "plugins": [{"pluginRef": "decode-filter"}]},
            {
                "name": "prefill",
                "plugins": [{"pluginRef": "prefill-filter"}, {"pluginRef": "near"}],
            },
        ],
    )


async def test_prefill_scores_by_the_nearest_level_that_it_shares_with_decode():
    pool = [placed("decode", "1111", "decode"), *prefillers()]
    stamp = entry("topology-stamp-handler", profileName="prefill")
    flight = await disaggregated(entry("topology-affinity-scorer", "near"), pool, stamp).send()
    assert scores(flight, run=1) == [1, 0.2, 0.05, 0.02, 0]
    assert stamped(flight, served=pool[0].address) == {PEER: "host=1"}


@pytest.mark.parametrize(
    ("decode", "level", "kept"),
    [("1111", "host", 1), ("1111", "zone", 3), ("9999", "region", 5), ("----", "host", 5)],
)
async def test_the_filter_keeps_those_near_enough_or_else_all(decode, level, kept):
    pool = [placed("decode", decode, "decode"), *prefillers()]
    near = entry("topology-affinity-filter", "near", minAffinity=level)
    flight = await disaggregated(near, pool, "active-request-scorer").send()
    assert flight.decision.runs[1].scored == pool[1 : 1 + kept]


async def test_one_picker_stamps_the_place_and_another_reads_it_if_told_to():
    labels = {"topology.kubernetes.io/zone": "east", "topology.kubernetes.io/rack": "a,b"}
    status = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
    document = {"metadata": {"labels": labels}, "spec": {"hostname": "node12"}, "status": status}
    (pod,) = read_pod(document).endpoints("p", "llm", (80,))
    first = Rig("topology-extractor", "topology-stamp-handler", endpoints=[pod])
    header = stamped(await first.send())
    assert header == {PEER: "host=node12,zone=east"}

    pool = [endpoint("far"), endpoint("near", labels)]
    for name, expected in {PEER.upper(): [0, 0.05], "": [0, 0]}.items():
        scorer = entry("topology-affinity-scorer", peerTopologyHeader=name)
        second = Rig("topology-extractor", scorer, endpoints=pool)
        assert scores(await second.send(headers=header)) == expected


@pytest.fixture(scope="module")
def coordinated():
    scorer = entry("topology-affinity-scorer", peerTopologyHeader=PEER)
    return pipeline(SHORT_LABELS, "topology-stamp-handler", scorer).plugins


@settings(max_examples=40)
@given(st.dictionaries(st.sampled_from("hrzg"), st.text("ab,=", max_size=3)), st.text("host=,"))
def test_a_stamp_is_read_back_among_any_noise(coordinated, labels, noise):
    assume("host" not in noise)
    server, bare = endpoint("a", labels), endpoint("b")
    response = Response(server)
    coordinated["topology-stamp-handler"].on_response(request(), response)
    asked = request(headers={PEER: f"{noise},{response.set_headers.get(PEER, '')}"})
    levels = zip("hrzg", (1, 0.2, 0.05, 0.02), strict=True)
    best = next((score for key, score in levels if labels.get(key, "").isalpha()), 0)
    assert coordinated["topology-affinity-scorer"].score(asked, [server, bare]) == [best, 0]


@pytest.mark.parametrize(
    "plugins",
    [
        [by_weight(a=1)],
        [GPUS, by_weight(key="other", a=1)],
        ["topology-affinity-scorer"],
        [SHORT_LABELS, entry("topology-stamp-handler", topologyProducerName="other")],
    ],
)
def test_a_missing_producer_is_a_warning(plugins):
    (warning,) = warnings_of(*plugins)
    assert "has no effect" in warning


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        (
            entry("label-producer", labels=[{"label": k, "attributeKey": "x"} for k in "ab"]),
            "twice",
        ),
        (by_weight(a=0), "weights.a"),
        (by_weight(), "weights"),
        (entry("topology-affinity-filter", peerTopologyHeader="x-other"), PEER),
        (entry("topology-stamp-handler", profileName="x"), "no such profile"),
    ],
)
def test_bad_parameters_are_refused_with_the_cause(plugin, cause):
    with pytest.raises(ConfigError, match=cause):
        pipeline(plugin)
