"""A waiting request binds to a candidate with room, and holds up none that could go elsewhere."""

import asyncio
from typing import ClassVar

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp import api
from tests.support.gate import ROLE, Gate, virtual
from tests.support.internals import run_in_virtual_time
from tests.support.plugins import endpoint, entry


def profile(name, *plugins):
    return {"name": name, "plugins": [{"pluginRef": plugin} for plugin in plugins]}


def own(kind):
    return f"{__name__}:{kind.__name__}"


class ByModel(api.Plugin):
    screened = 0

    def screen(self, request, endpoints):
        ByModel.screened += 1
        return [e for e in endpoints if e.name.startswith(request.model)]


class PreferFirst(api.Filter):
    def filter(self, request, endpoints):
        return endpoints[:1]


class Tokenizer(api.Producer):
    calls: ClassVar = []

    def setup(self):
        self.tokens = self.host.writes(api.TOKENS)

    async def produce(self, request, endpoints):
        self.calls.append(request)
        await asyncio.sleep(0.0001)
        self.tokens.set(request, api.Tokens([request.prompts[0][0].encode()], exact=True))


@pytest.mark.parametrize("state", ["failing", "on trial"])
@pytest.mark.parametrize("filters", [(), ("concurrency-detector",)])
@virtual
async def test_the_room_on_an_ejected_endpoint_does_not_count(state, filters):
    gate, pool = (
        Gate(slots=2, profiles=[profile("default", *filters)]),
        [endpoint("a"), endpoint("b")],
    )
    gate.set_pool(pool)
    gate.runner.pipeline.plugins["max-score-picker"].host.set_health(pool[1], state, "test")
    for number in range(8):
        await gate.send(number)
    assert (gate.order, gate.refused) == ([0, 1], {})
    await gate.finish(6)
    assert [gate.pick(number) for number in gate.order] == ["a"] * 8
    assert gate.order == list(range(8))


@pytest.mark.parametrize("filters", [(), ("concurrency-detector",), (own(PreferFirst),)])
@virtual
async def test_a_request_goes_where_the_room_is_and_waits_for_its_subset(filters):
    gate = Gate(own(PreferFirst), profiles=[profile("default", *filters)])
    gate.set_pool(pool := [endpoint("a"), endpoint("b")])
    await gate.send("on a", subset=pool[:1])
    await gate.send("for a", subset=pool[:1])
    await gate.send("on b")
    for number in range(10):
        await gate.send(number, retries=1)
    for leaving in ["on b", *range(9)]:
        await gate.end(leaving)
    assert gate.order == ["on a", "on b", *range(10)]
    assert {gate.pick(number) for number in range(10)} == {"b"}
    assert gate.flights[0].request.target_endpoint == f"{pool[1].address},{pool[0].address}"
    await gate.end("on a")
    assert (gate.pick("for a"), gate.refused) == ("a", {})


@virtual
async def test_a_full_model_holds_up_no_other_whatever_their_priorities():
    gate = Gate(own(ByModel))
    gate.set_pool([endpoint("big"), endpoint("small")])
    for number in range(3):
        await gate.send(number, "high", model="big")
    await gate.send("other", "low", model="small")
    await gate.send("unknown", model="none")
    assert gate.order == [0, "other"]
    assert gate.refused == {"unknown": (503, "rejected-no-endpoints")}


@virtual
async def test_requests_that_waited_for_an_empty_pool_are_then_told_apart():
    gate = Gate(own(ByModel))
    gate.set_pool([])
    for name in ("big 1", "big 2", "small 1", "small 2"):
        await gate.send(name, model=name.split()[0])
    gate.set_pool(pool := [endpoint("big"), endpoint("small")])
    await asyncio.sleep(0.01)
    assert gate.order == ["big 1", "small 1"]
    gate.set_pool([*pool, endpoint("small too")])
    await asyncio.sleep(0.01)
    assert gate.order[2:] == ["small 2"]


@virtual
async def test_an_endpoint_that_recovers_is_offered_to_those_that_wait():
    gate, pool = Gate(), [endpoint("a"), endpoint("b")]
    gate.set_pool(pool)
    host = gate.runner.pipeline.plugins["max-score-picker"].host
    host.set_health(pool[1], "loading", "test")
    await gate.send("first")
    await gate.send("second")
    host.set_health(pool[1], "ready")
    await asyncio.sleep(1.3)
    assert gate.pick("second") == "b"


def disaggregated(slots=1):
    decider = entry("prefix-based-pd-decider", nonCachedTokens=50)
    handler = entry("disagg-profile-handler", deciders={"prefill": decider["name"]})
    profiles = [profile("prefill", "prefill-filter"), profile("decode", "decode-filter")]
    return Gate("prefill-filter", "decode-filter", decider, handler, profiles=profiles, slots=slots)


@virtual
async def test_a_full_stage_holds_up_only_requests_that_need_it():
    gate = disaggregated()
    decoders = [endpoint(f"d{n}", {ROLE: "decode"}) for n in range(3)]
    gate.set_pool([endpoint("p", {ROLE: "prefill"}), *decoders])
    await gate.send("long 1", text="a" * 2000)
    await gate.send("long 2", text="b" * 2000)
    await gate.send("short", text="c")
    assert gate.order == ["long 1", "short"]
    await gate.end("long 1")
    picks = gate.flights["long 2"].request.picks
    assert (picks["prefill"][0].name, len(gate.flights["long 2"].decision.runs)) == ("p", 2)


@virtual
async def test_a_burst_does_not_wait_while_the_gauges_show_room():
    gate = Gate(detector=entry("utilization-detector", metricsStalenessThreshold="1h"))
    pool = gate.runtime.pool
    pool.report(pool.endpoints[0], api.Reading(0, 0, 0.0))
    await asyncio.gather(*(gate.send(number) for number in range(100)))
    assert len(gate.order) == 100


@virtual
async def test_a_request_is_tokenized_once_and_matched_again_when_it_binds():
    Tokenizer.calls.clear()
    tokenizer = {"type": own(Tokenizer), "name": "token-producer"}
    gate = Gate(
        tokenizer, "prefix-cache-scorer", profiles=[profile("default", "prefix-cache-scorer")]
    )
    for name, letter in (("first", "a"), ("opens", "b"), ("follows", "b")):
        await gate.send(name, text=letter * 4000)
    await gate.finish(2)
    assert len(Tokenizer.calls) == 3
    assert [flight.decision.matched_tokens for flight in gate.flights.values()] == [0, 0, 1000]


@pytest.mark.parametrize("balanced_stages", [False, True])
@virtual
async def test_a_dispatch_looks_at_a_few_requests_however_many_wait(balanced_stages):
    gate = disaggregated() if balanced_stages else Gate()
    gate.set_pool([endpoint(f"m{role}", {ROLE: role}) for role in ("prefill", "decode")])
    for number in range(500):
        await gate.send(number, text=f"{number}" * 500)

    def parses():
        series = gate.runtime.telemetry.plugin_time.series
        return sum(sum(s.counts) for labels, s in series.items() if labels[0] == "RequestParsing")

    for turn in range(30):
        if turn == 3:  # by now each request knows every stage that it needs
            before = parses()
        gate.running[0].respond({":status": "200"}, "", observed=False)  # prefill is over
        await asyncio.sleep(0.01)
        await gate.finish()
    assert len(gate.order) >= 30
    assert parses() - before < 40


steps = st.tuples(st.sampled_from(["send", "send", "leave", "end", "grow"]), st.integers(0, 62))


@given(st.lists(steps, max_size=30))
def test_no_request_waits_while_one_of_its_candidates_has_room(history):
    async def play():
        gate, tasks, subsets = Gate(defaultRequestTTL="0s"), {}, {}
        everyone = [endpoint(name) for name in "abcd"]
        gate.set_pool(pool := everyone[:1])
        for name, (action, number) in enumerate(history):
            if action == "send":
                subsets[name] = [e for i, e in enumerate(everyone) if (number % 15 + 1) >> i & 1]
                objective = ("low", "", "high")[number % 3]
                tasks[name] = await gate.send(name, objective, subset=subsets[name])
            elif action == "leave" and tasks:
                list(tasks.values())[number % len(tasks)].cancel()
            elif action == "end" and gate.running:
                gate.running.pop(number % len(gate.running)).finish()
            elif action == "grow":
                gate.set_pool(pool := everyone[: len(pool) + 1])
            await asyncio.sleep(1.3)
            assert all(e.in_flight <= 1 for e in pool)
            for waiting in (name for name, task in tasks.items() if not task.done()):
                assert all(e.in_flight for e in subsets[waiting] if e in pool)

    run_in_virtual_time(play())
