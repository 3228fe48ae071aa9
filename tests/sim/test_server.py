import asyncio
import json
from pathlib import Path

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.internals import MODEL_NAME, EngineModel, running_server

CAPTURES = Path(__file__).parents[3] / "shared/captures/vllm"
CHAT = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "word " * 100}]}

needs_captures = pytest.mark.skipif(not CAPTURES.is_dir(), reason="no captures of vLLM here")


@pytest.fixture
async def client():
    async with (
        running_server(EngineModel(block_tokens=16, blocks=4096)) as server,
        aiohttp.ClientSession(f"http://{server.address}") as session,
    ):
        yield session


def events(text):
    *chunks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def assert_shaped_like(ours, real):
    """Whatever we say, vLLM says too, in the same place and with the same type."""
    assert type(ours) is type(real)
    if isinstance(ours, dict):
        for key, value in ours.items():
            assert_shaped_like(value, real[key])
        needed = {"id", "object", "model", "choices", "usage", "error", "finish_reason"}
        assert needed & real.keys() <= ours.keys()
        assert ours.get("object") == real.get("object")
    elif isinstance(ours, list):
        assert bool(ours) == bool(real)
        for pair in zip(ours, real, strict=False):
            assert_shaped_like(*pair)


def samples(page):
    return {s.name: s for family in text_string_to_metric_families(page) for s in family.samples}


@needs_captures
@pytest.mark.parametrize(
    "name",
    [
        "chat-warm.json",
        "completions.json",
        "models.json",
        "error-unknown-model.json",
        "error-bad-json.json",
        "error-too-long.json",
        "chat-stream.sse",
        "chat-stream-usage.sse",
        "completions-stream-usage.sse",
    ],
)
async def test_replies_have_the_shape_of_vllms(client, name):
    exchange = json.loads((CAPTURES / "index.json").read_text())[name]
    body = exchange["request"]
    if isinstance(body, dict):
        body |= {} if "unknown-model" in name else {"model": MODEL_NAME}
        body |= {"prompt": [100] * 70_000} if "too-long" in name else {}
        body = json.dumps(body)
    reply = await client.request("POST" if body else "GET", exchange["path"], data=body)
    ours, real = await reply.text(), (CAPTURES / name).read_text()

    assert reply.status == exchange["status"]
    assert dict(exchange["response_headers"])["content-type"].startswith(reply.content_type)
    if name.endswith(".sse"):
        for position in (0, 1, -2, -1):
            assert_shaped_like(events(ours)[position], events(real)[position])
    else:
        assert_shaped_like(json.loads(ours), json.loads(real))


@needs_captures
async def test_metrics_have_vllms_names_and_labels(client):
    ours = samples(await (await client.get("/metrics")).text())
    real = samples((CAPTURES / "metrics-load.prom").read_text())
    assert ours["vllm:cache_config_info"].labels["num_gpu_blocks"] == "4096"
    for name, sample in ours.items():
        assert sample.labels.keys() <= real[name].labels.keys()


async def test_a_repeated_prompt_is_cached_unless_its_salt_differs(client):
    async def usage(**more):
        return (await (await client.post("/v1/chat/completions", json=CHAT | more)).json())["usage"]

    cold, warm, salted = await usage(), await usage(), await usage(cache_salt="other")
    cached = [each["prompt_tokens_details"]["cached_tokens"] for each in (cold, warm, salted)]
    assert cold["prompt_tokens"] == 127
    assert cached == [0, 112, 0]


async def test_a_stream_says_what_the_whole_reply_says(client):
    whole = await (await client.post("/v1/chat/completions", json=CHAT)).json()
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = CHAT | {"stream": True, "stream_options": options}
    *chunks, last = events(await (await client.post("/v1/chat/completions", json=body)).text())
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    assert text == whole["choices"][0]["message"]["content"]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(range(17))
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 143)


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b'{"prompt":""}', b'{"prompt":"\xff"}', b'{"prompt":"a","max_tokens":0}']
)
async def test_a_bad_request_gets_a_json_400(client, body):
    reply = await client.post("/v1/completions", data=body)
    assert reply.status == (await reply.json())["error"]["code"] == 400


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_the_engine(client, stream):
    async def until_running(count):
        async with asyncio.timeout(30):
            while True:
                page = samples(await (await client.get("/metrics")).text())
                if page["vllm:num_requests_running"].value == count:
                    return page["vllm:kv_cache_usage_perc"].value
                await asyncio.sleep(0.01)

    async def ask():
        body = CHAT | {"max_tokens": 60_000, "stream": stream}
        async with client.post("/v1/chat/completions", json=body) as reply:
            await reply.read()

    asking = asyncio.create_task(ask())
    assert await until_running(1) > 0
    asking.cancel()
    assert await until_running(0) == 0


async def test_a_server_is_slow_or_broken_on_request_until_it_is_repaired():
    clock, ask = asyncio.get_running_loop().time, {**CHAT, "max_tokens": 2}
    async with (
        running_server(EngineModel(step_seconds=0.01)) as server,
        aiohttp.ClientSession(f"http://{server.address}") as session,
    ):
        await session.post("/slow")
        began = clock()
        assert (await session.post("/v1/chat/completions", json=ask)).status == 200
        assert clock() - began > 0.09
        for action, status in ("/break", 500), ("/repair", 200):
            await session.post(action)
            assert (await session.post("/v1/chat/completions", json=ask)).status == status
            assert (await session.get("/health")).status == 200
        assert server.engine.model.speed == 1
