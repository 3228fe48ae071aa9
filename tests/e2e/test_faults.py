"""Load and broken peers, through a real Envoy in both modes, with reloads throughout."""

import asyncio
import json
import os
import resource
import signal
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from tests.support.backend import SSE, USAGE, event, streamed
from tests.support.faults import bad_night
from tests.support.stack import CHAT, chat, ext_proc_filter
from tests.support.waiting import missing, until

BURST = 5000
OBSERVE_ALL = "--response-sample-rate=1"


def answer(n):
    return [event({"model": "m", "text": f"é {n}"}), event({"usage": USAGE}), b"data: [DONE]\n\n"]


def answering(release=None):
    """Each request has its own answer, so that a mix-up shows. `x-fault` spoils it."""

    async def handle(request):
        first, *rest = answer(request.headers["x-n"])
        when, _, how = request.headers.get("x-fault", "").partition(" ")
        if not when:
            return await streamed(first, *([release] if release else []), *rest)(request)
        if when != "at-once":
            await streamed(*([first, rest[0][:9]] if when == "mid-stream" else []))(request)
        if how == "reset":
            request.transport.abort()
        return await asyncio.Future()

    return handle


async def ask(stack, n, fault=""):
    """Whether the answer came whole. One that ends without an error must be the server's."""
    try:
        reply = await stack.send(chat(stream=True), headers={"x-n": str(n), "x-fault": fault})
    except aiohttp.ClientError:
        return "cut"
    # On a slow machine the picker may refuse part of a burst. An SDK would ask again.
    if reply.headers.get("x-llm-d-request-dropped-reason") == "rejected-overloaded":
        await asyncio.sleep(1)
        return await ask(stack, n, fault)
    if reply.status != 200:
        return reply.status
    assert reply.body == b"".join(answer(n))
    return "whole"


def launch(stack, times, fault=""):
    tasks = [asyncio.create_task(ask(stack, n, fault)) for n in range(times)]
    stack.callback(lambda: [task.cancel() for task in tasks])
    return tasks


async def outcomes(tasks):
    return Counter(await asyncio.wait_for(asyncio.gather(*tasks), 90))


def resident(picker):
    pages = Path(f"/proc/{picker.process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 3 * BURST:
        missing(f"a limit of {3 * BURST} open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 3 * BURST), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def test_a_burst_of_streams_is_routed_and_outlives_a_mass_departure(many_files, either_stack):
    burst = BURST if either_stack.transport == "nghttp2" else 2000  # grpcio would take minutes
    leaving = burst * 2 // 5

    def patient(config):
        # On a slow machine the burst may outlast the 10 s after which lean mode skips the picker.
        ext_proc_filter(config)["message_timeout"] = "90s"

    async with bad_night(either_stack, edit=patient) as stack:
        release = asyncio.Event()
        stack.script(answering(release))
        tasks = launch(stack, burst)
        await until(lambda: len(stack.seen) > burst or any(task.done() for task in tasks), 90)
        assert not Counter(task.result() for task in tasks if task.done())
        assert await stack.picker.metric("llm_d_epp_inflight_requests") == burst
        for task in tasks[:leaving]:
            task.cancel()
        await stack.picker.reaches("llm_d_epp_inflight_requests", burst - leaving)
        release.set()
        assert await outcomes(tasks[leaving:]) == {"whole": burst - leaving}
        assert all("x-gateway-destination-endpoint" in seen.headers for seen in stack.seen)


async def test_clients_that_leave_at_any_stage_disturb_nobody(either_stack):
    async def leave(n, share, fault, wait_for):
        body = json.dumps(chat("long " * 20_000, stream=True))
        head = f"POST {CHAT} HTTP/1.1\r\nhost: t\r\nx-n: {n}\r\nx-fault: {fault}\r\n"
        sent = f"{head}content-length: {len(body)}\r\n\r\n{body}".encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", stack.envoy.port)
        writer.write(sent[: int(len(sent) * share)])
        await (reader.readuntil(wait_for) if wait_for else asyncio.sleep(n * 0.01))
        writer.transport.abort()

    stages = [
        (0.0002, "", None),
        (0.5, "", None),
        (1, "", None),
        (1, "at-once hang", None),
        (1, "after-headers hang", b"\r\n\r\n"),
        (1, "mid-stream hang", b"data:"),
        (1, "", b"[DONE]"),
    ]
    async with bad_night(either_stack, "--response-sample-rate=0.5") as stack:
        stack.script(answering())
        staying = launch(stack, 50)
        await outcomes([leave(n, *stage) for n in range(20) for stage in stages])
        assert await outcomes(staying) == {"whole": 50}


async def test_a_slow_reader_holds_the_server_back(either_stack):
    chunk, chunks, written = event({"text": "x" * 65_000}), 4000, 0

    async def flood(request):
        nonlocal written
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        for _ in range(chunks):
            await response.write(chunk)
            written += len(chunk)
        return response

    async def stalled():
        earlier = written
        await asyncio.sleep(0.7)
        return written == earlier

    async with bad_night(either_stack, OBSERVE_ALL) as stack:
        stack.script(flood)
        before = resident(stack.picker)
        async with stack.client.post(CHAT, json=chat(stream=True)) as response:
            await until(stalled, 60)
            assert written < len(chunk) * chunks / 2
            assert resident(stack.picker) - before < len(chunk) * chunks / 4
            for _ in range(chunks):
                assert await response.content.readexactly(len(chunk)) == chunk
            assert await response.read() == b""


async def test_servers_that_reset_hang_or_die_cut_only_their_own_responses(either_stack):
    async with bad_night(either_stack, OBSERVE_ALL) as stack:
        (dying, living), release = stack.backends, asyncio.Event()
        stack.script(answering(release))
        healthy, hung = launch(stack, 20), launch(stack, 10, "mid-stream hang")
        await until(lambda: len(stack.seen) == 31)
        for when in ("after-headers", "mid-stream"):
            assert set(await outcomes(launch(stack, 10, f"{when} reset"))) <= {502, 503, "cut"}
        assert len(stack.seen) == 51  # none was generated twice
        assert set(await outcomes(launch(stack, 10, "at-once reset"))) <= {502, 503}
        assert 61 <= len(stack.seen) <= 71  # each went on to the other server, unless on trial

        lost = sum(seen.headers.get("x-fault") == "" for seen in dying.seen)
        await dying.stop()
        release.set()
        assert await outcomes(healthy) == {"cut": lost, "whole": 20 - lost}
        for task in hung:
            task.cancel()
        stack.list_endpoints([living])
        await stack.picker.reaches("llm_d_epp_ready_endpoints", 1)
        assert await outcomes(launch(stack, 10)) == {"whole": 10}


@pytest.mark.one_transport
async def test_fifty_endpoints_replaced_every_second(either_stack):
    async def traffic():
        for n in count():
            results[await ask(stack, n)] += 1
            await asyncio.sleep(0.02)

    async with bad_night(either_stack, OBSERVE_ALL) as stack:
        first, results, release = list(stack.backends), Counter(), asyncio.Event()
        stack.script(answering(release))
        outliving = launch(stack, 10)
        await until(lambda: len(stack.seen) == 11)
        pools = [[await stack.add_backend() for _ in range(50)] for _ in range(4)]
        stack.script(answering())
        senders = [asyncio.create_task(traffic()) for _ in range(4)]
        for pool in pools:
            stack.list_endpoints(pool)
            await until(lambda pool=pool: any(backend.seen for backend in pool))
            await asyncio.sleep(1)
        for sender in senders:
            sender.cancel()
            with suppress(asyncio.CancelledError):
                await sender
        release.set()
        assert set(results) == {"whole"}
        assert await outcomes(outliving) == {"whole": 10}
        stack.list_endpoints(first)


async def test_envoy_is_killed_and_started_again(either_stack):
    async with bad_night(either_stack, OBSERVE_ALL) as stack:
        stack.script(answering(asyncio.Event()))
        tasks = launch(stack, 50) + launch(stack, 50, "at-once hang")
        await stack.picker.reaches("llm_d_epp_inflight_requests", 100)
        os.kill(stack.envoy.pid, signal.SIGKILL)
        assert await outcomes(tasks) == {"cut": 100}
        await stack.picker.idle()
        await stack.start_envoy(stack.picker.grpc_port)
        stack.script(answering())
        assert await outcomes(launch(stack, 20)) == {"whole": 20}
        assert all("x-gateway-destination-endpoint" in seen.headers for seen in stack.seen)


async def test_a_crash_loses_the_part_of_a_model_name_that_was_held_back(stack):
    await stack.start()
    release, whole = asyncio.Event(), event({"model": "internal"})
    before, held, after = whole.partition(b'"inter')
    stack.script(streamed(whole + before + held, release, after + whole))
    rewrite = {"x-llm-d-model-name-rewrite": "internal"}
    async with stack.client.post(CHAT, json=chat(stream=True), headers=rewrite) as response:
        assert await response.content.readuntil(b"\n\n") == event({"model": "m"})
        assert await response.content.readexactly(len(before)) == before
        stack.picker.kill()
        release.set()
        assert await response.read() == after + whole
