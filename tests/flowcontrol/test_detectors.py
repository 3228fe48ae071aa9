"""What the saturation detectors read, and where they filter."""

import asyncio

import pytest

from epp.api import ConfigError, Reading
from tests.support.flights import Rig, counts
from tests.support.gate import ROLE, Gate, virtual
from tests.support.internals import Runtime, build_pipeline, effective_yaml, load_config_text
from tests.support.plugins import endpoint, entry, make, pipeline, request

V1 = "llm-d.ai/v1"
UTILIZATION = entry("utilization-detector", metricsStalenessThreshold="1h")
SLOTS = entry("concurrency-detector", "slots", maxConcurrency=4)


def test_detectors_as_filters():
    pool = [endpoint("a", waiting=5), endpoint("b", waiting=0, kv_usage=0.9, in_flight=2)]
    pool += [endpoint("c", waiting=4, kv_usage=0.7), endpoint("stale", in_flight=100)]
    utilization = make("utilization-detector", metricsStalenessThreshold="1h")
    for each in pool[:3]:
        each.scraped_at = utilization.host.now()
    assert utilization.filter(request(), pool) == [pool[2]]
    assert utilization.filter(request(), pool[:2]) == pool[:2]
    assert utilization.saturation(pool, []) == pytest.approx((1 + 1.125 + 0.875 + 1) / 4)
    for options, kept in ({}, pool[1:2]), ({"failOpen": False}, []):
        concurrency = make("concurrency-detector", maxConcurrency=2, **options)
        assert concurrency.filter(request(), pool[1:2]) == kept
    roomy = make("concurrency-detector", maxConcurrency=2, headroom=0.5)
    assert roomy.filter(request(), pool) == pool[:3]


@pytest.mark.parametrize(
    ("policy", "mixed", "all_stale"),
    [("in-flight", 0.3, 0.2), ("saturated", 0.7, 1), ("ignore", 0.4, 0)],
)
def test_what_a_stale_endpoint_counts_as(policy, mixed, all_stale):
    detector = make("utilization-detector", metricsStalenessThreshold="1h", stalenessPolicy=policy)
    fresh, stale = endpoint("fresh", waiting=2), endpoint("stale", in_flight=20)
    fresh.scraped_at = detector.host.now()
    assert detector.saturation([fresh, stale], []) == pytest.approx(mixed)
    assert detector.saturation([stale], []) == all_stale


@pytest.mark.parametrize(("producer", "sent"), [("load", 8), ("", 20), ("absent", 20)])
@virtual
async def test_with_a_producer_named_a_burst_counts_before_the_next_scrape(producer, sent):
    detector = entry(
        "utilization-detector", metricsStalenessThreshold="1h", inFlightLoadProducerName=producer
    )
    gate = Gate(entry("inflight-load-producer", "load"), detector=detector)
    pool = gate.runtime.pool
    pool.report(pool.endpoints[0], Reading(waiting=0, running=3, kv_usage=0.1))
    for number in range(20):
        await gate.send(number)
    assert len(gate.order) == sent


@pytest.mark.parametrize(
    ("version", "headroom", "other_queue", "picked"),
    [(V1, 0, 0, "other"), (V1, 100, 0, "best"), (V1, 0, 9, "best"), (f"{V1}alpha1", 0, 0, "best")],
)
async def test_under_v1_the_detector_filters_without_the_gate(
    version, headroom, other_queue, picked
):
    scorer = "kv-cache-utilization-scorer"
    rig = Rig(
        scorer,
        entry("utilization-detector", headroom=headroom),
        endpoints=[endpoint("best"), endpoint("other")],
        apiVersion=version,
        schedulingProfiles=[{"name": "p", "plugins": [{"pluginRef": scorer}]}],
    )
    rig.runtime.pool.report(rig.endpoints[0], Reading(5, 0, 0.1))
    rig.runtime.pool.report(rig.endpoints[1], Reading(other_queue, 0, 0.5))
    assert (await rig.send()).response.endpoint.name == picked


@pytest.mark.parametrize(
    ("plugins", "gates", "filters"),
    [
        (["low-queue-filter", "queue-scorer"], [], ["low-queue-filter", "utilization-detector"]),
        ([UTILIZATION, "queue-scorer"], [], ["utilization-detector"]),
        (["queue-scorer"], ["flowControl"], []),
        ([], [], []),
        (["least-delay-scorer"], [], []),
    ],
)
def test_it_filters_once_and_last_and_never_for_the_default_policy(plugins, gates, filters):
    built = pipeline(*plugins, apiVersion=V1, featureGates=gates)
    printed = build_pipeline(load_config_text(effective_yaml(built), "printed"), Runtime())
    for each in built, printed:
        assert [step.name for step in each.profiles["default"].filters] == filters


def highest_of(**more):
    return entry("max-saturation-detector", detectors=["slots", UTILIZATION["name"]], **more)


@virtual
async def test_the_highest_of_several_detectors_decides():
    gate = Gate(SLOTS, UTILIZATION, detector=highest_of())
    pool = gate.runtime.pool
    pool.report(pool.endpoints[0], Reading(0, 0, 0.9))
    for number in range(6):
        await gate.send(number)
    assert gate.order == []
    pool.report(pool.endpoints[0], Reading(0, 0, 0.1))
    await asyncio.sleep(0.05)
    assert gate.order == [0, 1, 2, 3]


@virtual
async def test_a_detector_may_judge_only_one_stage():
    stages = {"slots": ["decode"], UTILIZATION["name"]: ["prefill"]}
    gate = Gate(SLOTS, UTILIZATION, detector=highest_of(stages=stages))
    prefill = endpoint("p", {ROLE: "prefill"}, in_flight=8)
    decode = endpoint("d", {ROLE: "decode"}, in_flight=2)
    gate.set_pool([prefill, decode])
    gate.runtime.pool.report(prefill, Reading(1, 0, 0.0))
    gate.runtime.pool.report(decode, Reading(50, 0, 0.0))
    assert gate.runner.queue.saturation() == {"prefill": 0.2, "decode": 0.5, "effective": 0.5}
    assert counts(gate.runtime, "flow_control_detector_saturation") == {
        ("utilization-detector", "prefill"): 0.2,
        ("slots", "decode"): 0.5,
    }


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"detectors": []}, "at least 1 item"),
        ({"detectors": ["slots", "slots"]}, "lists a name twice"),
        ({"detectors": ["queue-scorer"]}, "not of the role SaturationDetector"),
        ({"detectors": ["max-saturation-detector"]}, "in a circle"),
        ({"detectors": ["slots"], "stages": {"other": ["decode"]}}, "list it in detectors"),
        ({"detectors": ["slots"], "stages": {"slots": ["encode"]}}, "'prefill' or 'decode'"),
    ],
)
def test_a_bad_list_of_detectors_is_refused(parameters, message):
    with pytest.raises(ConfigError, match=message):
        pipeline(SLOTS, "queue-scorer", entry("max-saturation-detector", **parameters))
