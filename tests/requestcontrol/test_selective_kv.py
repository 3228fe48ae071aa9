"""What selective-kv-policy makes of a body."""

import json

import pytest

from epp.api import ConfigError, Reading, Request
from tests.requestcontrol.test_precise import FIRST, PROMPT, SECOND, Fleet
from tests.support.flights import Rig
from tests.support.internals import Flight
from tests.support.plugins import entry, make, pipeline

KIND = "selective-kv-policy"
BODY = b'{ "model" : "m",\n "prompt":"caf\\u00e9 \xc3\xa9", "top_p":1.00%b }'
BOTH = entry(KIND, loadPolicy="disable", offloadPolicy="disable")


async def forwarded(rig, body, path="/v1/completions"):
    flight = Flight(rig.runner, Request({}, body, path=path))
    await flight.route()
    assert flight.body.edited == (flight.body.data != body)
    return flight.body.data


async def test_only_its_own_values_change():
    given = b', "kv_transfer_params": {"max_load_tokens" : 99, "x":1e0}'
    edited = b', "kv_transfer_params": {"max_offload_tokens":0,"max_load_tokens" : 0, "x":1e0}'
    assert await forwarded(Rig(BOTH), BODY % given) == BODY % edited


@pytest.mark.parametrize("policy", ["load", "offload"])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses"])
async def test_the_object_is_added_if_need_be(policy, path):
    rig = Rig(entry(KIND, **{f"{policy}Policy": "disable"}))
    added = b'{ "kv_transfer_params":{"max_%b_tokens":0},' % policy.encode()
    assert await forwarded(rig, BODY % b"", path) == added + (BODY % b"")[2:]


@pytest.mark.parametrize(
    ("more", "path"),
    [(b"", "/v1/messages"), (b"", "/generate"), (b', "kv_transfer_params":[]', "/v1/completions")],
)
async def test_other_requests_are_left_alone(more, path):
    assert await forwarded(Rig(BOTH), BODY % more, path) == BODY % more


class Offloading(Fleet):
    """An engine that has the prompt's first 64 tokens on the GPU, and all 128 in host memory."""

    async def with_policy(self, **limits):
        await self.start("pods")
        policy = entry(KIND, loadPolicy="threshold", **limits)
        await self.rig.runner.install(pipeline(*self.plugins, policy, runtime=self.rig.runtime))

    async def fill(self):
        await self.publish(FIRST, *({**event, "medium": "CPU"} for event in (FIRST, SECOND)))

    async def limit(self):
        """What becomes of a client's limit of 7."""
        flight = await self.rig.send(PROMPT, kv_transfer_params={"max_load_tokens": 7})
        flight.finish()
        return json.loads(flight.body.data)["kv_transfer_params"].get("max_load_tokens")


@pytest.mark.parametrize(("least", "limit"), [(64, None), (65, 0)])
async def test_it_loads_if_a_slower_tier_adds_enough(least, limit):
    async with Offloading() as fleet:
        await fleet.with_policy(minExternalReusableTokens=least)
        assert await fleet.limit() == 7  # nothing is known of the tiers yet
        await fleet.fill()
        assert await fleet.limit() == limit


async def test_a_long_queue_stops_loading_until_it_has_halved():
    async with Offloading() as fleet:
        await fleet.with_policy(minExternalReusableTokens=1, maxWaitingRequests=8)
        await fleet.fill()
        runtime, limits = fleet.rig.runtime, []
        for waiting in 0, 12, 12, 3, 1, 12:  # smoothed: 0, 6, 9, 6, 3.5, 7.75
            runtime.now.time += 2
            runtime.pool.report(fleet.rig.endpoints[0], Reading(waiting=waiting))
            limits.append(await fleet.limit())
        assert limits == [None, None, 0, 0, None, None]


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({}, "it would change nothing"),
        ({"loadPolicy": "threshold"}, "needs a minExternalReusableTokens"),
        (
            {"loadPolicy": "threshold", "minExternalReusableTokens": 1},
            "no plugin is called precise",
        ),
    ],
)
def test_bad_parameters(parameters, cause):
    with pytest.raises(ConfigError, match=cause):
        make(KIND, **parameters)
