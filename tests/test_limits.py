"""Input that is legal, or nearly, and far more costly than its size."""

import asyncio
import gzip
import json
import tracemalloc
from contextlib import contextmanager
from itertools import groupby

import msgspec
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from epp.api import ConfigError, Endpoint, PoolState
from epp.testing import make_plugin, make_request
from tests.requestcontrol.test_engine_tokens import RENDER, RENDERS, Fleet
from tests.support.backend import event, held, streamed
from tests.support.flights import Rig
from tests.support.internals import (
    LARGE_BODY,
    MAX_KEYS,
    NoTokens,
    Question,
    Vllm,
    get,
    parse_documents,
    with_field,
)
from tests.support.plugins import config_text, entry
from tests.support.stack import chat
from tests.support.waiting import until


def crowded(item=b"[]", more=b""):
    return b'{"prompt":[%b0] ,%b"model":"m","stream":true}' % ((item + b",") * 2_100_000, more)


def parsed(body):
    request = make_request(path="/v1/completions", body=body)
    make_plugin("openai-parser").parse(request)
    return request


@contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("item", [b"0", b"[]", b"{}", b'"ab"'])
def test_a_field_of_millions_of_values_is_not_built(item):
    body = crowded(item)
    parsed(b"{}")  # imports
    with allocating_under(4 * len(body)):
        request = parsed(body)
        rewritten = with_field(body, "model", "new")
    assert (request.model, request.stream, request.prompts) == ("m", True, [])
    assert rewritten == body.replace(b'"m"', b'"new"')


def test_such_a_body_is_not_refused_for_what_only_engines_take():
    assert parsed(crowded(more=b'"seed":NaN,')).prompts == []
    assert parsed(b"\xef\xbb\xbf" + crowded()).model == "m"


@pytest.mark.parametrize("prompt", [[7] * 1_100_000, "[{," * 1_000_000], ids=["ids", "text"])
def test_the_longest_real_prompts_are_read_whole(prompt):
    assert parsed(json.dumps({"prompt": prompt}).encode()).prompts == [[prompt]]


@pytest.mark.parametrize("value", [b'"\\ud83d"', b'"\\uDC00"', b"NaN", b"-Infinity"])
def test_such_a_body_is_rewritten_despite_what_only_engines_take(value):
    body = crowded(more=b'"a":[%b],' % value)
    assert with_field(body, "model", "new") == body.replace(b'"m"', b'"new"')


def test_msgspec_says_where_a_value_ends():
    """Rewriting a body relies on this text. Raise the bound on msgspec only if it still holds."""
    with pytest.raises(msgspec.DecodeError, match=r"trailing characters \(byte 8\)"):
        msgspec.json.decode(b'[1, 2] ,"next"', type=msgspec.Raw)


def test_a_no_break_space_is_named():
    with pytest.raises(ConfigError, match="line 2 has a no-break space"):
        parse_documents("a: 1\n'b':\xa02\nc: 3\n", "endpoints.yaml")


def test_a_quoted_output_limit_counts():
    assert parsed(b'{"max_tokens": "20"}').max_output_tokens == 20


VALUES = st.recursive(
    st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(["a", "é", "model"]), VALUES), st.sampled_from(["", " \n"]))
def test_passing_over_values_changes_only_the_field(document, space):
    def spell(fields):
        text = json.dumps(fields, ensure_ascii=False, separators=(f"{space},", ":"))
        return f"{text[:-1]}{space}}}".encode()

    rewritten = with_field(spell(document), "model", "new")
    assert json.loads(rewritten) == {**document, "model": "new"}
    if "model" in document:
        assert rewritten == spell({**document, "model": "new"})


def test_a_body_of_countless_keys_is_neither_rewritten_nor_tokenized():
    def body(keys):
        return b'{%b"model":"m"}' % (b'"a":0,' * (keys - 1))

    assert with_field(body(MAX_KEYS), "model", "new").endswith(b'"new"}')
    assert with_field(body(MAX_KEYS + 2), "model", "new") is None
    with pytest.raises(NoTokens):
        Question(make_request(body=body(300_000)), Vllm())


def test_aliases_of_a_long_text_are_counted_by_its_length():
    text = f"a: &a x:{'x' * 100_000}\nb: [{'*a,' * 1000}]"
    with allocating_under(20 << 20), pytest.raises(ConfigError, match="fewer YAML aliases"):
        parse_documents(text, "config.yaml")


async def test_answers_are_never_decompressed():
    packed = gzip.compress(json.dumps(RENDERS[RENDER]).encode())

    async def compressed(_):
        return web.Response(body=packed, headers={"content-encoding": "gzip"})

    async with Fleet() as fleet:
        server = await fleet.server(compressed)
        endpoint = Endpoint("a", server.host, server.port)
        assert await get(endpoint, "/v1/models", 1000) == (200, packed)
        assert await get(endpoint, "/v1/models", 10) == (200, b"")
        fleet.start(server)
        assert not (await fleet.tokens()).exact
        assert fleet.results["bad_reply"] == 1
        asked = {
            v for s in server.seen for k, v in s.headers.items() if k.lower() == "accept-encoding"
        }
        assert asked == {"identity"}


async def test_large_bodies_and_a_stalled_tokenizer_hold_up_nobody(stack):
    async with Fleet() as fleet:
        stalled = await fleet.server(held(asyncio.Event()))
        vllm = {"url": f"http://{stalled.address}", "timeout": "200ms"}
        await stack.start(
            config=config_text(entry("token-producer", vllm=vllm), "prefix-cache-scorer")
        )
        release = asyncio.Event()
        stack.script(streamed(event({"n": 1}), release, event({"n": 2})))
        other = stack.launch(chat(stream=True))
        bodies = [json.dumps(chat("x" * 20_000_000)).encode()] * 2
        bodies.append(b'{"model":"m","messages":[%b[]]}' % (b"[]," * 6_600_000))
        large = [stack.launch(body) for body in bodies]
        assert await stack.picker.serving()
        await until(lambda: len(stack.seen) == 4, timeout=60)
        release.set()
        assert (await other).body == event({"n": 1}) + event({"n": 2})
        assert {reply.status for reply in await asyncio.gather(*large)} == {200}
        assert set(bodies) < {seen.body for seen in stack.seen}
        await stack.picker.idle()


async def test_a_burst_of_large_bodies_is_shed_like_any_other():
    detector = {"saturationDetector": {"pluginRef": "concurrency-detector"}}
    rig = Rig(entry("concurrency-detector", maxConcurrency=1), flowControl=detector)
    rig.runtime.pool.update(PoolState(rig.endpoints, {"batch": -1}))
    sheddable = {"x-llm-d-inference-objective": "batch"}
    sent = (rig.send("x" * LARGE_BODY, headers=sheddable) for _ in range(5))
    results = await asyncio.gather(*sent, return_exceptions=True)
    assert [getattr(result, "status", 200) for result in results] == [200, 200, 429, 429, 429]


async def test_others_get_the_event_loop_between_the_steps_on_large_bodies(monkeypatch):
    rig, order = Rig("prefix-cache-scorer"), []
    pipeline = rig.runner.pipeline
    for step in (pipeline.parser_for("/v1/completions").parse, pipeline.producers[0]):
        monkeypatch.setattr(step, "method", lambda *_: order.append("step"))
    sending = asyncio.gather(*(rig.send("x" * LARGE_BODY) for _ in range(3)))
    while not sending.done():
        order.append("other")
        await asyncio.sleep(0)
    assert [len(list(run)) for name, run in groupby(order) if name == "step"] == [1] * 6
