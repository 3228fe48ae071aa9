"""A waiting request binds to a candidate with room, and holds up none that could go elsewhere."""

import asyncio
from typing import ClassVar

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp import api
from tests.support.gate import ROLE, Gate, disaggregated, profile, virtual
from tests.support.internals import run_in_virtual_time
from tests.support.plugins import endpoint, entry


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


@virtual
async def test_a_queue_that_one_model_has_filled_refuses_none_that_need_not_wait():
    gate = Gate(own(ByModel), maxRequests=1)
    gate.set_pool([endpoint("big"), endpoint("small")])
    for name in ("big 1", "big 2", "big 3", "small 1", "small 2"):
        await gate.send(name, model=name.split()[0])
    assert gate.order == ["big 1", "small 1"]
    assert gate.refused == dict.fromkeys(["big 3", "small 2"], (429, "rejected-saturated"))


@virtual
async def test_a_new_endpoint_is_offered_past_a_request_that_cannot_use_it():
    gate, pool = Gate(), [endpoint("a"), endpoint("b")]
    gate.set_pool(pool[:1])
    await gate.send("first")
    await gate.send("only a", subset=pool[:1])
    await gate.send("either")
    gate.set_pool(pool)
    await asyncio.sleep(0.01)
    assert gate.order == ["first", "either"]


@pytest.mark.parametrize("state", ["loading", "on trial"])
@virtual
async def test_the_room_on_a_recovered_endpoint_goes_by_priority(state):
    gate, pool = Gate(), [endpoint("a"), endpoint("b")]
    gate.set_pool(pool)
    host = gate.runner.pipeline.plugins["max-score-picker"].host
    host.set_health(pool[1], state, "test")
    for number in range(4):
        await gate.send(number, "high")
    host.set_health(pool[1], "ready")
    await gate.send("low", "low")
    assert gate.order == [0, 1]
    await gate.end(1)
    assert gate.order == [0, 1, 2]


def taking_turns(*plugins, **more):
    policy = "round-robin-fairness-policy"
    return Gate(policy, *plugins, defaultPriorityBand={"fairnessPolicyRef": policy}, **more)


@virtual
async def test_flows_share_the_room_on_a_new_endpoint():
    gate, pool = taking_turns(slots=4), [endpoint("full", in_flight=4), endpoint("new")]
    gate.set_pool(pool[:1])
    for number, flow in enumerate("aaaaabb"):
        await gate.send(f"{flow}{number}", flow=flow)
    gate.set_pool(pool)
    await asyncio.sleep(0.01)
    assert sorted(name[0] for name in gate.order) == list("aabb")


@virtual
async def test_flows_take_turns_at_each_model():
    gate = taking_turns(own(ByModel))
    gate.set_pool([endpoint("big"), endpoint("small")])
    for model, flows in ("big", "aaaaabbbb"), ("small", "yyyyyzzzz"):
        for number, flow in enumerate(flows):
            await gate.send(f"{flow}{number}", flow=flow, model=model)
    await gate.finish(8)
    assert sorted(name[0] for name in gate.order[2:]) == list("aabbyyzz")


class Forgiving(api.ProfileHandler):
    def route(self, request, run):
        try:
            return run("decode")
        except Exception:
            raise api.Rejected(503, "no decoder") from None


@virtual
async def test_a_handler_that_catches_everything_does_not_end_a_wait():
    profiles = [profile("decode", "decode-filter")]
    gate = Gate(own(Forgiving), "decode-filter", profiles=profiles)
    gate.set_pool([endpoint(role, {ROLE: role}) for role in ("prefill", "decode")])
    for number in range(2):
        await gate.send(number)
    await gate.finish()
    assert (gate.order, gate.refused) == ([0, 1], {})


class EarlyWriter(api.Producer):
    found: ClassVar = []

    def setup(self):
        self.tenant = self.host.writes(api.Key("tenant", ""))

    def on_request(self, request):
        self.tenant.set(request, request.fairness_id)

    def produce(self, request, endpoints):
        pass

    def on_routed(self, request, response):
        self.found.append(self.tenant.get(request))


@virtual
async def test_data_shared_before_the_producers_ran_outlasts_a_wait():
    gate = Gate(own(EarlyWriter))
    for flow in "ab":
        await gate.send(flow, flow=flow)
    await gate.finish()
    assert EarlyWriter.found == ["a", "b"]


class Garbled(api.SaturationDetector, api.Filter):
    def saturation(self, endpoints, released):
        return endpoints[0].in_flight

    def filter(self, request, endpoints):
        return [[e] for e in endpoints]


@virtual
async def test_a_detector_whose_filter_is_broken_does_not_stop_the_queue():
    gate = Gate(detector={"type": own(Garbled), "name": "garbled"})
    for number in range(2):
        await gate.send(number)
    await gate.finish()
    assert gate.order == [0, 1]


class Stopwatch(api.Plugin):
    screened_at: ClassVar = []

    def screen(self, request, endpoints):
        self.screened_at.append(self.host.now())
        return endpoints


@pytest.mark.parametrize(("subsets", "looks"), [(True, 2), (False, 0)])
@virtual
async def test_large_bodies_that_wait_are_read_again_seldom_and_one_at_a_time(subsets, looks):
    gate = Gate(own(Stopwatch), "passthrough-parser")
    gate.set_pool(pool := [endpoint(name, in_flight=1) for name in "ab"])
    for each in pool:
        await gate.send(each.name, text="x" * (4 << 20), subset=[each] if subsets else None)
    await asyncio.sleep(0.5)
    Stopwatch.screened_at.clear()
    await asyncio.sleep(1.1)
    assert len(set(Stopwatch.screened_at)) == len(Stopwatch.screened_at) == looks


@pytest.mark.parametrize(
    ("endpoints", "size", "offers"), [(2, 0, 16), (1000, 0, 2), (2, 1 << 20, 4)]
)
@virtual
async def test_fewer_offers_are_made_in_one_go_if_each_is_dear(endpoints, size, offers):
    gate = Gate(own(ByModel))
    gate.set_pool(pool := [endpoint(f"m{n}", in_flight=1) for n in range(endpoints)])
    for number in range(17):
        await gate.send(number, text="x" * size)
    gate.set_pool([*pool, endpoint("of another model")])
    ByModel.screened = 0
    while not ByModel.screened:
        await asyncio.sleep(0)
    assert ByModel.screened == offers


class OnlyA(api.Filter):
    def filter(self, request, endpoints):
        return [e for e in endpoints if e.name == "a"]


@virtual
async def test_an_offer_that_fails_is_not_repeated_at_each_scrape():
    gate = Gate(own(ByModel), own(OnlyA), profiles=[profile("default", own(OnlyA))])
    gate.set_pool(pool := [endpoint("a", in_flight=1), endpoint("also")])
    await gate.send("waits", model="a")
    pool[0].in_flight, pool[1].in_flight, ByModel.screened = 0, 5, 0
    for _ in range(20):
        gate.runtime.pool.report(pool[0], api.Reading(0, 0, 0.0))
        await asyncio.sleep(0.02)
    assert ByModel.screened <= 2
    pool[1].in_flight = 0
    await asyncio.sleep(0.3)
    assert gate.order == ["waits"]
