import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.api import ProfileHandler, Request
from tests.support.flights import Rig
from tests.support.internals import Flight
from tests.support.plugins import endpoint, entry

PRODUCER = "inflight-load-producer"
PROMPT = "word" * 128  # a token each
STREAM = {":status": "200", "content-type": "text/event-stream"}


def tokens(rig):
    return {labels[0]: value for labels, value in rig.counts("inflight_tokens").items()}


def requests(rig):
    counted = {e.name: e.in_flight for e in rig.endpoints if e.in_flight}
    assert {labels[0]: n for labels, n in rig.counts("inflight_requests").items()} == counted
    return counted


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.tuples(st.sampled_from(["chunk", "finish"]), st.integers(0, 3)), max_size=12))
def test_each_request_is_released_exactly_once(events):
    async def play():
        rig = Rig(PRODUCER, endpoints=[endpoint("a")])
        flights = [await rig.send(f"wrd{index}" * 10**index) for index in range(4)]
        prefilling, running = set(range(4)), set(range(4))
        for event, index in [*events, *(("finish", index) for index in range(4))]:
            flights[index].respond(STREAM, "", observed=True)
            prefilling.discard(index)
            if event == "chunk":
                flights[index].chunk(b"data: {}\n\n")
            else:
                flights[index].finish()
                running.discard(index)
            assert tokens(rig).get("a", 0) == sum(10**i for i in prefilling)
            assert requests(rig).get("a", 0) == len(running)

    asyncio.run(play())


async def test_a_burst_is_spread_because_picks_count_at_once():
    rig = Rig("active-request-scorer")
    await asyncio.gather(*(rig.send() for _ in range(20)))
    assert requests(rig) == {"a": 10, "b": 10}


async def test_only_the_first_pick_is_charged_whoever_answers():
    rig = Rig(PRODUCER, entry("random-picker", maxNumOfEndpoints=2))
    flight = await rig.send(PROMPT)
    first, second = flight.request.picks["default"]
    assert flight.request.target_endpoint == f"{first.address},{second.address}"
    flight.respond(STREAM, second.address, observed=True)
    assert (requests(rig), tokens(rig)) == ({first.name: 1}, {first.name: 128})
    flight.finish()
    assert (requests(rig), tokens(rig)) == ({}, {})


async def test_cached_tokens_cost_nothing():
    rig = Rig(PRODUCER, "prefix-cache-scorer", endpoints=[endpoint("a")])
    (await rig.send(PROMPT)).finish()
    await rig.send(PROMPT + "more" * 10)
    assert tokens(rig) == {"a": 10}


@pytest.mark.parametrize(
    ("parameters", "fields", "output"),
    [
        ({}, {}, 1000),
        ({"outputRatio": 0.5}, {}, 64),
        ({}, {"max_tokens": 20}, 20),
        ({}, {"max_tokens": -1}, 1000),
        ({"maxEstimatedOutputTokens": 7}, {"max_tokens": 20}, 7),
    ],
)
async def test_estimated_output_is_held_to_the_end(parameters, fields, output):
    rig = Rig(entry(PRODUCER, addEstimatedOutputTokens=True, **parameters))
    flight = await rig.send(PROMPT, to=rig.endpoints[0], **fields)
    flight.chunk(b"x")
    assert tokens(rig) == {"a": 128 + output}
    flight.finish()
    assert tokens(rig) == {}


TOOLS = {"tools": [{"type": "function", "function": {"name": "ls"}}]}


def template(**settings):
    return {"chat_template_kwargs": settings}


@pytest.mark.parametrize(
    ("api", "fields", "output"),
    [
        ("chat/completions", {}, 1000),
        ("chat/completions", template(enable_thinking=True) | TOOLS, 4096),
        ("chat/completions", template(enable_thinking=True) | {"max_tokens": 3000}, 3000),
        ("chat/completions", template(enable_thinking=True) | {"max_tokens": 1999}, 1000),
        ("chat/completions", template(enable_thinking=False, thinking_budget=5000), 1000),
        ("chat/completions", template(reasoning_budget=4001), 4096),
        ("chat/completions", template(thinking_budget=4000), 1000),
        ("chat/completions", template(thinking={"type": "enabled"}), 4096),
        ("chat/completions", TOOLS, 100),
        ("chat/completions", TOOLS | {"tool_choice": "none"}, 1000),
        ("chat/completions", {"tools": [], "tool_choice": [], **template(thinking=3)}, 1000),
        ("chat/completions", {"tool_choice": {"type": "function"}}, 100),
        ("chat/completions", {"continue_final_message": True}, 100),
        ("chat/completions", {"max_tokens": 499}, 100),
        ("chat/completions", {"max_tokens": 500}, 500),
        ("responses", TOOLS | {"reasoning": {"effort": "low"}}, 4096),
        ("responses", TOOLS | {"reasoning": {"effort": "none"}}, 100),
        ("messages", TOOLS, 1000),
        ("messages", TOOLS | {"tool_choice": {"type": "any"}}, 100),
    ],
)
async def test_outlen_bucket_guesses_the_output_from_the_request(api, fields, output):
    producers = entry(PRODUCER, "whole", addEstimatedOutputTokens=True), entry(PRODUCER, "prompt")
    rig = Rig(*producers, entry("outlen-bucket", "renamed"), endpoints=[endpoint("a")])
    body = json.dumps({"model": "m", **fields}).encode()
    flight = Flight(rig.runner, Request(body=body, path=f"/v1/{api}"))
    await flight.route()
    counted = {labels[2]: value for labels, value in rig.counts("inflight_tokens").items()}
    assert counted["whole"] - counted.get("prompt", 0) == output


async def test_an_unseen_first_token_is_guessed():
    rig = Rig(PRODUCER, endpoints=[endpoint("a")])
    flight = await rig.send(PROMPT)
    flight.respond(STREAM, "", observed=False)
    assert tokens(rig) == {"a": 128}
    async with asyncio.timeout(10):
        while tokens(rig):
            await asyncio.sleep(0.005)
    assert requests(rig) == {"a": 1}
    flight.finish()
    assert (requests(rig), tokens(rig)) == ({}, {})


async def test_a_late_end_does_not_touch_the_endpoints_successor():
    rig = Rig(PRODUCER, endpoints=[endpoint("a")])
    early = await rig.send(PROMPT)
    rig.endpoints = [endpoint("a")]
    rig.set_pool(rig.endpoints)
    await rig.send("word")
    early.finish()
    assert (requests(rig), tokens(rig)) == ({"a": 1}, {"a": 1})


class PrefillThenDecode(ProfileHandler):
    def route(self, request, run):
        run("prefill")
        return run("decode")


async def test_prefill_counts_the_prompt_until_the_first_token_and_decode_the_output():
    rig = Rig(
        entry(PRODUCER, addEstimatedOutputTokens=True, maxEstimatedOutputTokens=50),
        f"{__name__}:PrefillThenDecode",
        "queue-scorer",
        endpoints=[endpoint("a"), endpoint("b")],
        schedulingProfiles=[
            {"name": name, "plugins": [{"pluginRef": "queue-scorer", "weight": weight}]}
            for name, weight in (("prefill", 1), ("decode", -1))
        ],
    )
    rig.runtime.pool.report(rig.endpoints[0], endpoint(waiting=0).reading)
    rig.runtime.pool.report(rig.endpoints[1], endpoint(waiting=5).reading)
    flight = await rig.send(PROMPT)
    assert (requests(rig), tokens(rig)) == ({"a": 1, "b": 1}, {"a": 128, "b": 50})
    flight.chunk(b"x")
    assert (requests(rig), tokens(rig)) == ({"b": 1}, {"b": 50})
