"""Each cache holds 16,000 tokens, and a session's context is about 5,000."""

import pytest

from epp.api import Reading, Rejected, Usage
from tests.support.flights import Rig
from tests.support.internals import Flight, ReloadState, Status, public_yaml
from tests.support.plugins import entry, pipeline, request

KIND = "thrashing-detector"
TURNS = "round-robin-picker"
POLICIES = [
    (),
    ("prefix-cache-scorer",),
    (entry("precise-prefix-cache-producer"), "prefix-cache-scorer"),
    (TURNS,),
    ("active-request-scorer",),
]


class Sessions(Rig):
    def __init__(self, *plugins):
        super().__init__(*plugins)
        self.prompts = {}
        for each in self.endpoints:
            self.runtime.pool.report(each, Reading(0, 0, 0, 16, 1000))

    async def turn(self, name, *, to=0, cached=None, start=5000):
        """`cached` is the share of the prompt that the engine reports, if it does."""
        prompt = self.prompts[name] = self.prompts.get(name, f"{name:4}" * start) + "more" * 50
        flight = Flight(self.runner, request(prompt, arrived=self.runtime.now()))
        flight.subset = [self.endpoints[to].address]
        await flight.route()
        flight.respond({":status": "200"}, "", observed=cached is not None)
        if cached is not None:
            flight.response.usage = Usage(4000, 10, round(4000 * cached))
        flight.finish(complete=True)

    async def rounds(self, sessions, turns):
        for _ in range(turns):
            for name in range(sessions):
                await self.turn(name)

    def found(self):
        return {where: n for (where,), n in self.counts("returning_turns_total").items()}

    async def notice(self):
        state = await Status(self.runner, public_yaml, ReloadState()).state("")
        return "".join(banner["text"] for banner in state["banners"] if "thrash" in banner["text"])


@pytest.mark.parametrize("policy", POLICIES)
async def test_it_tells_thrashing_from_a_cache_that_holds_everything(policy):
    calm, crowded = Sessions(*policy), Sessions(*policy)
    await calm.rounds(2, 12)
    assert (calm.found(), await calm.notice()) == ({"cached": 22}, "")
    await crowded.rounds(5, 6)
    assert crowded.found() == {"evicted": 25}
    assert "100%" in await crowded.notice()
    assert "--hold-sessions" in await crowded.notice()
    crowded.runtime.now.time += 301
    assert not await crowded.notice()
    assert not crowded.counts("plugin_errors_total")


async def test_a_prefix_that_is_elsewhere_idle_short_or_on_a_departed_server_is_not_evicted():
    rig = Sessions(TURNS)
    await rig.turn("idle")
    rig.runtime.now.time += 61
    await rig.turn("tiny", start=1500)
    await rig.turn("left", to=1)
    await rig.turn("move", to=1)
    await rig.turn("move")
    await rig.rounds(5, 1)
    rig.set_pool(rig.endpoints[:1])
    for name in ("idle", "tiny", "left"):
        await rig.turn(name)
    assert rig.found() == {"elsewhere": 1}


async def test_the_engines_report_overrules_the_index_once_the_engine_is_seen_to_cache():
    rig = Sessions(TURNS)
    await rig.turn("one", cached=0)
    await rig.turn("one", cached=0)
    assert not rig.found()
    await rig.rounds(5, 1)
    await rig.turn("one", cached=0.9)  # as from a cache in CPU memory
    assert rig.found() == {"cached": 1}
    await rig.turn("one", cached=0.1)
    assert rig.found() == {"cached": 1, "evicted": 1}


async def test_the_private_index_is_hidden_from_routing_and_outlives_a_reload():
    rig = Sessions(TURNS)
    await rig.turn("one")
    await rig.runner.install(pipeline(TURNS, runtime=rig.runtime))
    await rig.turn("one")
    assert rig.found() == {"cached": 1}
    assert not any("producer" in name for name in rig.runner.pipeline.plugins)
    with pytest.raises(Rejected, match="not cached"):
        await rig.send(rig.prompts["one"], to=rig.endpoints[0], headers={"prefer": "if-available"})


async def test_it_can_be_turned_off():
    rig = Sessions(TURNS, entry(KIND, enabled=False))
    await rig.rounds(5, 6)
    assert not await rig.notice()
    assert "llm_d_epp_returning_turns_total" not in rig.runtime.telemetry.metrics
    assert not rig.counts("plugin_errors_total")
