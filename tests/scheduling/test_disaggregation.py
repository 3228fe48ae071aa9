from base64 import b64decode

import pytest

from epp.api import ConfigError, Reading, Rejected
from tests.support.flights import Rig
from tests.support.plugins import endpoint, entry

LONG = "x" * 4096  # 1024 tokens
ALWAYS = {"prefill": "always-disagg-pd-decider"}


def rig_of(*plugins, prefill="prefill", roles=("decode", "prefill"), **parameters):
    return Rig(
        "decode-filter",
        "prefill-filter",
        "always-disagg-pd-decider",
        *plugins,
        entry("disagg-profile-handler", **parameters),
        endpoints=[endpoint(role, {"llm-d.ai/role": role}) for role in roles],
        schedulingProfiles=[
            {"name": "decode", "plugins": [{"pluginRef": "decode-filter"}]},
            {"name": prefill, "plugins": [{"pluginRef": "prefill-filter"}]},
        ],
    )


def prefilled(flight):
    return "x-prefiller-host-port" in flight.request.set_headers


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, False),
        ({"nonCachedTokens": 1024}, True),
        ({"nonCachedTokens": 1025}, False),
        ({"nonCachedTokens": 1, "promptTokens": 1024}, True),
        ({"nonCachedTokens": 1, "promptTokens": 1025}, False),
    ],
)
async def test_the_prefix_decider_prefills_what_decode_lacks(parameters, expected):
    rig = rig_of(entry("prefix-based-pd-decider", "d", **parameters), deciders={"prefill": "d"})
    assert prefilled(await rig.send(LONG)) == expected
    assert not prefilled(await rig.send(LONG))


@pytest.mark.parametrize(
    ("parameters", "order"),
    [
        ({}, ["decode"]),
        ({"deciders": ALWAYS}, ["decode", "prefill"]),
        ({"stageOrder": "prefill-first"}, ["prefill", "decode"]),
    ],
)
async def test_stage_order(parameters, order):
    flight = await rig_of(**parameters).send()
    assert [run.name for run in flight.decision.runs] == order
    assert flight.response.endpoint.name == "decode"


async def test_a_failed_prefill_is_left_out():
    rig = rig_of(roles=["decode"], deciders=ALWAYS)
    assert not prefilled(await rig.send())
    assert [labels[2:] for labels in rig.counts("disagg_decision_total")] == [("m", "decode-only")]


@pytest.mark.parametrize("stages", [{"deciders": ALWAYS}, {"stageOrder": "prefill-first"}])
@pytest.mark.parametrize(
    ("role", "refusal"),
    [("encode", (503, "rejected-no-endpoints")), ("prefill", (429, "rejected-saturated"))],
)
async def test_a_required_prefill_is_refused_as_its_filter_says(stages, role, refusal):
    rig = Rig(
        "decode-filter",
        "prefill-filter",
        "low-queue-filter",
        "always-disagg-pd-decider",
        entry("disagg-profile-handler", requirePrefill=True, **stages),
        endpoints=[endpoint("decode"), endpoint("other", {"llm-d.ai/role": role})],
        schedulingProfiles=[
            {"name": "decode", "plugins": [{"pluginRef": "decode-filter"}]},
            {
                "name": "prefill",
                "plugins": [{"pluginRef": "prefill-filter"}, {"pluginRef": "low-queue-filter"}],
            },
        ],
    )
    rig.runtime.pool.report(rig.endpoints[1], Reading(waiting=999, running=0, kv_usage=0))
    with pytest.raises(Rejected) as refused:
        await rig.send()
    assert (refused.value.status, refused.value.reason) == refusal
    assert [e.in_flight for e in rig.endpoints] == [0, 0]


async def test_a_prefill_that_is_not_called_for_is_not_required():
    decider = entry("prefix-based-pd-decider", "d", nonCachedTokens=512)
    rig = rig_of(decider, roles=["decode"], deciders={"prefill": "d"}, requirePrefill=True)
    assert not prefilled(await rig.send("short"))


@pytest.mark.parametrize(
    ("parameters", "prompt", "status"),
    [
        ({"judgeIfAvailable": True}, "short and new", 200),
        ({"judgeIfAvailable": True}, LONG + "a little more", 200),
        ({"judgeIfAvailable": True}, LONG + "y" * 4096, 412),
        ({"judgeIfAvailable": True, "promptTokens": 4000}, LONG + "y" * 4096, 200),
        ({}, LONG + "y" * 4096, 200),
        ({}, "short and new", 412),
    ],
    ids=lambda value: str(value)[-20:],
)
async def test_the_prefix_decider_judges_if_available(parameters, prompt, status):
    decider = entry("prefix-based-pd-decider", nonCachedTokens=512, **parameters)
    rig = Rig(decider, endpoints=[endpoint()])
    await rig.send(LONG)
    answer = 200
    try:
        await rig.send(prompt, headers={"prefer": "if-available"})
    except Rejected as refusal:
        answer = refusal.status
    assert answer == status


async def test_the_prefix_decider_reads_the_producer_that_it_names():
    coarse = entry("approx-prefix-cache-producer", "coarse", blockSizeTokens=2048)
    decider = entry(
        "prefix-based-pd-decider", "d", nonCachedTokens=512, prefixMatchInfoProducerName="coarse"
    )
    rig = rig_of(coarse, "approx-prefix-cache-producer", decider, deciders={"prefill": "d"})
    await rig.send(LONG)
    assert prefilled(await rig.send(LONG + "a little more"))


async def test_a_prefill_profile_of_any_name_is_released_early_and_found_by_its_name():
    sessions = entry("session-affinity-scorer", profileName="p")
    rig = rig_of(sessions, prefill="p", profiles={"prefill": "p"}, deciders=ALWAYS)
    flight = await rig.send()
    assert b64decode(flight.response.set_headers["x-session-token"]) == b"default/prefill"
    assert [e.in_flight for e in rig.endpoints] == [1, 1]
    flight.respond({":status": "200"}, "", observed=False)
    assert [e.in_flight for e in rig.endpoints] == [1, 0]


async def test_primary_port_replaces_only_the_destination():
    rig = rig_of(deciders=ALWAYS, primaryPort=80)
    request = (await rig.send()).request
    assert request.target_endpoint == "127.0.0.1:80"
    assert request.set_headers["x-data-parallel-host-port"] == rig.endpoints[0].address
    assert request.set_headers["x-prefiller-host-port"] == rig.endpoints[1].address


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"profiles": {"decode": "d"}}, "profiles.decode is d, and there is no such profile"),
        ({"prefill": "p", "deciders": ALWAYS}, "profiles.prefill is prefill"),
        ({"deciders": {"encode": "always-disagg-pd-decider"}}, "profiles.encode is encode"),
        ({"deciders": {"prefill": "decode-filter"}}, "not of the role Decider"),
        ({"deciders": ALWAYS, "stageOrder": "prefill-first"}, "remove deciders.prefill"),
        ({"deciders": ALWAYS, "profiles": {"prefill": "decode"}}, "its own profile"),
    ],
)
async def test_bad_configs(parameters, cause):
    with pytest.raises(ConfigError, match=cause):
        rig_of(**parameters)
