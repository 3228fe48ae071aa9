"""session-hold-policy, through the core. Caches hold 100,000 tokens, so claims may reach 85,000."""

import asyncio
import json

import pytest

from epp.api import Reading, Request
from tests.support.flights import Rig
from tests.support.internals import Flight
from tests.support.plugins import endpoint, entry, pipeline

KIND = "session-hold-policy"


def text(letter, tokens):
    return letter * 4 * tokens


class Pool(Rig):
    def __init__(self, *plugins, names="a", kv_usage=0.0, sections=None, **parameters):
        endpoints = [endpoint(name) for name in names]
        super().__init__(entry(KIND, **parameters), *plugins, endpoints=endpoints, **sections or {})
        self.policy = self.runner.pipeline.plugins[KIND]
        for e in endpoints:
            self.runtime.pool.report(e, Reading(0, 0, kv_usage, 16, 6250))

    async def start(self, prompt, to=None):
        """Its flight, which has a `response` unless it is held."""
        body = json.dumps({"model": "m", "prompt": prompt}).encode()
        request = Request({}, body, path="/v1/completions", arrived=self.runtime.now())
        flight = Flight(self.runner, request)
        flight.subset = [to.address] if to else None
        flight.routing = asyncio.create_task(flight.route())
        await asyncio.sleep(0)
        return flight

    async def answer(self, flight, status="200"):
        flight.respond({":status": status}, "", observed=False)
        flight.finish()
        await self.settle()

    async def settle(self):
        self.runner.queue.wake()
        for _ in range(3):
            await asyncio.sleep(0)

    async def loop(self, letter, tokens, pause=0, to=None):
        """A session's turns, of which the last is left running."""
        for _ in range(3):
            await self.answer(await self.start(text(letter, tokens), to))
            self.runtime.now.time += pause
        return await self.start(text(letter, tokens), to)

    def claimed(self):
        return sum(claims for (claims,) in self.policy.share_load().values())


async def test_a_cold_prompt_waits_for_the_end_of_a_lease():
    pool = Pool(lease="10s")
    await pool.start("keeps the endpoint busy")
    session = await pool.loop("a", 60_000)
    cold = await pool.start(text("b", 30_000))
    await pool.answer(session)
    pool.runtime.now.time += 9
    assert pool.claimed() > 60_000
    assert not cold.response
    pool.runtime.now.time += 2
    await asyncio.wait_for(cold.routing, 10)
    assert cold.decision.waited == 11
    assert cold.decision.held_for == "room in a cache for its 30,000 tokens"


@pytest.mark.parametrize(
    ("prompt", "goes"),
    [
        (text("a", 90_000), True),
        (text("b", 8192), True),
        (text("b", 8193), False),
        (text("a", 20_000) + text("b", 20_000), False),
    ],
    ids=["warm", "short", "long", "half cached"],
)
async def test_what_passes_a_full_cache(prompt, goes):
    pool = Pool()
    await pool.loop("a", 84_000)
    assert bool((await pool.start(prompt)).response) == goes


async def test_shared_blocks_are_claimed_once():
    pool = Pool()
    await pool.loop("a", 60_000)
    assert (await pool.start(text("a", 32_768) + text("b", 20_000))).response
    assert pool.claimed() == 60_000 + 20_000 + 2 * 512


async def test_a_cold_prompt_goes_where_the_room_is():
    pool = Pool(names="ab")
    full, busy = pool.endpoints
    for number in range(9):
        await pool.start(text(str(number), 5000), to=busy)
    await pool.answer(await pool.loop("a", 70_000, to=full))
    await pool.start("keeps the endpoint busy", to=full)
    assert (await pool.start(text("b", 20_000))).response.endpoint is busy


async def test_an_idle_endpoint_takes_anything():
    pool = Pool()
    await pool.answer(await pool.loop("a", 60_000))
    assert (await pool.start(text("b", 95_000))).response


@pytest.mark.parametrize(("options", "pause"), [({"kv_usage": None}, 0), ({}, 61)])
async def test_nothing_is_held_without_a_gauge_or_without_loops(options, pause):
    pool = Pool(**options)
    await pool.loop("a", 80_000, pause)
    assert (await pool.start(text("b", 30_000))).response
    assert not pool.counts("session_hold_active")


async def test_nothing_is_held_with_a_prefill_stage():
    profiles = [{"name": name, "plugins": []} for name in ("prefill", "decode")]
    pool = Pool("disagg-profile-handler", sections={"schedulingProfiles": profiles})
    await pool.loop("a", 80_000)
    assert (await pool.start(text("b", 30_000))).response


async def test_a_hold_ends_without_room():
    pool = Pool(maxWait="10ms")
    await pool.loop("a", 80_000)
    cold = await pool.start(text("b", 30_000))
    assert not cold.response
    pool.runtime.now.time += 0.01
    await cold.routing
    assert cold.response
    assert cold.decision.hold_ran_out


async def test_a_short_first_prompt_goes_before_a_long_one():
    pool = Pool(lease="0")
    await pool.start("keeps the endpoint busy")
    session = await pool.loop("a", 80_000)
    long, short = await pool.start(text("b", 70_000)), await pool.start(text("c", 20_000))
    await pool.answer(session)
    assert short.response
    assert not long.response


@pytest.mark.parametrize("status", [None, "503"])
async def test_a_turn_that_is_not_answered_leaves_no_claim(status):
    pool = Pool()
    session = await pool.loop("a", 60_000)
    assert pool.claimed() == 60_512
    if status:
        await pool.answer(session, status)
    session.finish()
    assert pool.claimed() == 0


async def test_claims_outlast_a_reload_but_not_their_endpoint():
    pool = Pool()
    session = await pool.loop("a", 60_000)
    reloaded = pipeline(KIND, runtime=pool.runtime).plugins[KIND]
    assert reloaded.share_load() == {pool.endpoints[0]: (60_512,)}
    assert list(pool.counts("session_hold_capacity_tokens").values()) == [100_000]
    pool.set_pool([])
    pool.set_pool(pool.endpoints)
    await pool.answer(session)
    assert pool.claimed() == 0
    assert not pool.counts("session_hold_claimed_tokens")
    assert not pool.counts("plugin_errors_total")


async def test_other_replicas_claims_count():
    pool = Pool()
    await pool.loop("a", 30_000)
    pool.policy.on_peer_load({pool.endpoints[0]: [40_000]})
    cold = await pool.start(text("b", 30_000))
    assert not cold.response
    pool.policy.on_peer_load({})
    await pool.settle()
    assert cold.response


async def test_a_stated_size_can_include_a_slower_tier():
    larger = entry("approx-prefix-cache-producer", autoTune=False, lruCapacityPerServer=4000)
    pool = Pool(larger)
    await pool.loop("a", 80_000)
    assert (await pool.start(text("b", 80_000))).response
    assert not (await pool.start(text("c", 80_000))).response


def test_the_one_line_gets_the_default_policy():
    def plugins(built):
        return {p.type: p.parameters for p in built.config.plugins if p.type != KIND}

    assert plugins(pipeline(KIND)) == plugins(pipeline())
