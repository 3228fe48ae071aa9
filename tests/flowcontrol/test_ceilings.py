"""How full the pool may be for each priority to go on."""

import asyncio
from itertools import pairwise

import pytest

from epp.api import ConfigError
from tests.support.gate import Gate, virtual
from tests.support.plugins import endpoint, entry, make

HOLDBACK = "priority-holdback-policy"


@virtual
async def test_holdback_keeps_room_for_higher_priorities():
    policy = entry("priority-holdback-policy", minCeiling=0.5)
    gate = Gate(policy, slots=4, usageLimitPolicyPluginRef=policy["name"])
    for objective in ("low", "", "high"):
        for _ in range(5):
            await gate.send(objective, objective)
    assert gate.order == ["low", "low", "", "high"]


def test_ceilings():
    by_value = make("priority-holdback-policy", minCeiling=0.2, domain="value")
    assert [by_value.ceiling(p, [8, 6, 0]) for p in (8, 6, 0)] == pytest.approx([1, 0.8, 0.2])
    assert by_value.ceiling(0, [0]) == 1
    assert make("static-usage-limit-policy", threshold=0.7).ceiling(3, [3, 0]) == 0.7


@virtual
async def test_listed_ceilings_apply_and_an_unlisted_priority_is_reported(caplog):
    policy = entry(HOLDBACK, domain="explicit", ceilings={10: 0.75, -1: 0.25})
    gate = Gate(policy, slots=4, usageLimitPolicyPluginRef=HOLDBACK)
    for objective in ("low", "high", ""):
        for _ in range(3):
            await gate.send(objective, objective)
    assert gate.order == ["low", "high", "high"]
    await gate.finish(4)
    assert gate.order[3:] == ["high"]
    assert caplog.text.count("requests of priority 0 are never served") == 1


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({}, "minCeiling is required"),
        ({"minCeiling": 1.5}, "must not be above maxCeiling"),
        ({"minCeiling": 0.5, "ceilings": {0: 1}}, "needs domain: explicit"),
        ({"domain": "explicit", "ceilings": {}}, "needs ceilings"),
        ({"domain": "explicit", "ceilings": {0: 1}, "minCeiling": 0}, "takes no minCeiling"),
        ({"domain": "explicit", "ceilings": {1: 0.5, -1: 0.6}}, "that of a higher priority"),
        ({"domain": "explicit", "ceilings": {0: 80}}, "less than or equal to 1"),
    ],
)
def test_bad_ceilings_are_refused(parameters, message):
    with pytest.raises(ConfigError, match=message):
        make(HOLDBACK, **parameters)


@pytest.mark.parametrize(
    ("objective", "busy", "gap_ms"),
    [("low", 400, 0), ("low", 600, 2), ("", 600, 0), ("", 900, 9), ("high", 900, 0)],
)
@virtual
async def test_the_soft_ceiling_spaces_out_lower_priorities(objective, busy, gap_ms):
    policy = "soft-reflective-ceiling-policy"
    gate = Gate(policy, slots=1000, usageLimitPolicyPluginRef=policy)
    gate.set_pool([server := endpoint(in_flight=1000)])
    for number in range(4):
        await gate.send(number, objective)
    assert gate.order == []
    server.in_flight = busy
    await asyncio.sleep(0.4)
    times = [gate.flights[number].response.routed_at * 1000 for number in range(4)]
    assert [round(b - a) for a, b in pairwise(times)] == [gap_ms] * 3
