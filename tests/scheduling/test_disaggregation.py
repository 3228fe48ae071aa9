from base64 import b64decode

import pytest

from epp.api import ConfigError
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
