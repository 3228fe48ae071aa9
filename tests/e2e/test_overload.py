"""A picker that is short of CPU or of memory, or frozen, through a real Envoy."""

import asyncio
import json
import signal
from collections import Counter

import aiohttp
from aiohttp import web

from tests.support.backend import SSE, held
from tests.support.plugins import config_text, costly_chunks, entry
from tests.support.stack import CHAT, chat
from tests.support.waiting import until

REASON = "x-llm-d-request-dropped-reason"
BUFFERED = "llm_d_epp_buffered_body_bytes"


def queueing(slots, **flow):
    return config_text(
        entry("concurrency-detector", maxConcurrency=slots),
        featureGates=["flowControl"],
        flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}, **flow},
    )


async def test_more_chunks_than_it_can_carry_cost_new_requests_and_no_running_stream(either_stack):
    stack, stop, sent = either_stack, asyncio.Event(), {}

    async def tokens(request):
        if not (name := request.headers.get("x-stream")):
            return web.json_response({})
        response, sent[name] = web.StreamResponse(headers=SSE), b""
        await response.prepare(request)
        await until(lambda: len(sent) == 24)  # or the last would be refused
        while not stop.is_set():
            sent[name] += (chunk := b"data: %d\n\n" % len(sent[name]))
            await response.write(chunk)
            await asyncio.sleep(0.06)
        return response

    async def refusal():
        reply = await stack.send()
        return reply.status != 200 and reply

    async def busy():
        return await stack.picker.metric("llm_d_epp_event_loop_busy_ratio") > 0.7

    async def served():
        return not await refusal()

    await stack.start(config=costly_chunks(stack.directory, 0.004, "monotonic"))
    stack.script(tokens)
    running = [stack.launch(chat(stream=True), headers={"x-stream": str(n)}) for n in range(24)]
    await until(busy)
    reply = await until(refusal, 60)
    assert (reply.status, reply.headers[REASON]) == (429, "rejected-overloaded")
    assert "short of CPU" in reply.json()["error"]["message"]
    assert await stack.picker.serving()
    assert await stack.picker.metric("llm_d_epp_overload_rejections_total", priority="0") >= 1
    stop.set()
    assert [(await task).body for task in running] == [sent[str(n)] for n in range(24)]
    await until(served)


async def test_stalled_uploads_time_out_and_give_their_room_back(stack):
    async def stall():
        reader, writer = await asyncio.open_connection("127.0.0.1", stack.envoy.port)
        stack.callback(writer.close)
        head = f"POST {CHAT} HTTP/1.1\r\nhost: t\r\ncontent-length: {size + 10}\r\n\r\n"
        writer.write(head.encode() + b" " * size)
        return reader

    size, stack.full_duplex = 1 << 18, True
    await stack.start("--max-buffered-size=1025Ki", "--upload-timeout=4s")
    readers = [await stall() for _ in range(4)]
    await stack.picker.reaches(BUFFERED, 4 * size)
    assert (await stack.send(chat("x" * 2000))).status == 429
    for reader in readers:
        assert await reader.readline() == b"HTTP/1.1 408 Request Timeout\r\n"
    await stack.picker.reaches(BUFFERED, 0)
    assert (await stack.send()).status == 200


async def test_large_bodies_past_the_budget_are_refused_and_none_skips_the_picker(stack):
    await stack.start("--max-buffered-size=8Mi", backends=1, config=queueing(1))
    stack.script(held(release := asyncio.Event()))
    stack.launch()
    await until(lambda: stack.seen)
    body = json.dumps(chat("x" * (3 << 20))).encode()
    tasks = [stack.launch(body) for _ in range(10)]
    await until(lambda: sum(task.done() for task in tasks) == 8)
    await stack.picker.reaches(BUFFERED, 2 * len(body))
    release.set()
    assert Counter(reply.status for reply in await asyncio.gather(*tasks)) == {200: 2, 429: 8}
    assert all("x-gateway-destination-endpoint" in seen.headers for seen in stack.seen)


async def test_a_waiting_request_outwaits_a_frozen_picker_by_its_ttl_and_a_margin(stack):
    await stack.start(backends=1, config=queueing(1, defaultRequestTTL="2s"))
    stack.script(held(asyncio.Event()))
    stack.launch(), stack.launch()
    stat = f"http://127.0.0.1:{stack.envoy.admin_port}/stats?filter=override_message_timeout_rec"

    async def extended():
        async with aiohttp.request("GET", stat) as reply:
            return ": 1" in await reply.text()

    await until(extended)
    stack.picker.process.send_signal(signal.SIGSTOP)
    await until(lambda: len(stack.seen) == 2, 60)  # and not in an hour
    assert "x-gateway-destination-endpoint" not in stack.seen[1].headers
