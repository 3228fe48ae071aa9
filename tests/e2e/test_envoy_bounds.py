"""What Envoy itself bounds: its memory, slow clients, headers and bodies."""

import asyncio
import json
import signal
import socket
from contextlib import ExitStack, closing, suppress

import aiohttp
import h2.config
import h2.connection
import h2.events
import pytest
from aiohttp import web

from tests.support.backend import SSE, event, streamed
from tests.support.stack import CHAT, Stack, chat, connection_manager
from tests.support.waiting import until

pytestmark = pytest.mark.one_transport

MIB = 1 << 20
on_the_shared_stack = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture
async def lean(tmp_path):
    async with Stack(tmp_path) as stack:
        yield stack


def small_heap(config):
    [monitor] = config["overload_manager"]["resource_monitors"]
    monitor["typed_config"]["max_heap_size_bytes"] = 96 * MIB


async def heap(stack):
    async with aiohttp.request("GET", f"http://127.0.0.1:{stack.envoy.admin_port}/memory") as reply:
        return int((await reply.json())["allocated"])


async def http1(stack, headers=(), body=None, length=None):
    """The status and body of the answer. With a `length` beyond the body, the upload stalls."""
    body = body or json.dumps(chat()).encode()
    fields = [("host", "t"), ("content-length", length or len(body)), *headers]
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields)
    with socket.create_connection(("127.0.0.1", stack.envoy.port)) as client:
        client.setblocking(False)
        loop = asyncio.get_running_loop()
        with suppress(ConnectionError):  # Envoy stops reading what it has refused.
            await loop.sock_sendall(client, f"POST {CHAT} HTTP/1.1\r\n{lines}\r\n".encode() + body)
        answer = await loop.sock_recv(client, 1 << 16)
    return int(answer.split()[1]), answer.partition(b"\r\n\r\n")[2]


async def http2(stack, headers=(), body=None, end=True):
    """The status and body of the answer, or "reset"."""
    body = body or json.dumps(chat()).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", stack.envoy.port)
    client = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="ascii"))
    client.initiate_connection()
    start = {":method": "POST", ":scheme": "http", ":authority": "t", ":path": CHAT}
    client.send_headers(1, [*start.items(), *headers])
    status, answer, unsent = None, b"", memoryview(body)
    with closing(writer):
        while True:
            while unsent and (room := min(client.local_flow_control_window(1), 1 << 14)):
                client.send_data(1, bytes(unsent[:room]), end_stream=end and len(unsent) <= room)
                unsent = unsent[room:]
            writer.write(client.data_to_send())
            received = await reader.read(1 << 16)
            assert received, "the connection was closed"
            for happened in client.receive_data(received):
                match happened:
                    case h2.events.ResponseReceived():
                        status = int(dict(happened.headers)[":status"])
                    case h2.events.DataReceived():
                        answer += happened.data
                    case h2.events.StreamEnded():
                        return status, answer
                    case h2.events.StreamReset():
                        return "reset", b""


@on_the_shared_stack
@pytest.mark.parametrize("send", [http1, http2])
async def test_headers_are_served_up_to_a_limit_and_get_431_past_it(shared, send):
    def many(count):
        return [(f"x-{n}", "v") for n in range(count)]

    for headers in (many(95), many(100), [("x-long", "v" * 8000)] * 8):
        assert (await send(shared, headers))[0] == 200
        assert "x-gateway-destination-endpoint" in shared.seen[-1].headers
    for count in range(101, 112):
        assert (await send(shared, many(count)))[0] in (200, 431)
    past_parsing = [many(2000), [("x-long", "v" * 300_000)]] if send is http1 else []
    for headers in (many(112), many(995), [("x-long", "~" * 70_000)], *past_parsing):
        status, body = await send(shared, headers)
        assert (status, json.loads(body)["error"]["code"]) == (431, 431)


@on_the_shared_stack
@pytest.mark.parametrize("send", [http1, http2])
async def test_a_body_over_the_limit_gets_the_same_json_in_both_modes(shared, send):
    status, body = await send(shared, body=bytes(64 * MIB + 1))
    message = f"the body is over {64 * MIB} bytes; send a smaller one"
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": 413}
    assert (status, json.loads(body)) == (413, {"error": error})


@on_the_shared_stack
async def test_a_refusal_has_the_shape_of_the_api_that_was_called(shared):
    reply = await shared.send(bytes(64 * MIB + 1), path="/v1/messages?beta=true")
    assert (reply.status, reply.headers["content-type"]) == (413, "application/json")
    assert (reply.json()["type"], reply.json()["error"]["type"]) == ("error", "request_too_large")


@on_the_shared_stack
async def test_clients_that_stop_reading_take_little_room_and_stall_nobody(shared):
    readers, written = 120, 0  # more than Envoy's default connection window has room for

    async def flood(request):
        nonlocal written
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        while "x-flood" in request.headers:
            await response.write(event({"text": "x" * 60_000}))
            written += 1
            await asyncio.sleep(0)
        await response.write(b"data: [DONE]\n\n")
        return response

    async def stalled():
        earlier = written
        await asyncio.sleep(0.7)
        return written == earlier

    shared.script(flood)
    before, body = await heap(shared), json.dumps(chat(stream=True))
    head = f"POST {CHAT} HTTP/1.1\r\nhost: t\r\nx-flood: 1\r\ncontent-length: {len(body)}\r\n\r\n"
    with ExitStack() as clients:
        for _ in range(readers):
            client = clients.enter_context(socket.socket())
            # With small segments the kernel buffers little, so the stall comes soon.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
            client.connect(("127.0.0.1", shared.envoy.port))
            client.sendall(f"{head}{body}".encode())
        await until(lambda: len(shared.seen) == readers)
        await until(stalled, 60)
        assert await heap(shared) - before < readers * 3 * MIB
        assert (await asyncio.wait_for(shared.send(), 20)).body == b"data: [DONE]\n\n"


@pytest.mark.parametrize(("send", "refusal"), [(http1, 429), (http2, "reset")])
async def test_uploads_that_began_together_stop_at_the_bound_and_responses_go_on(
    lean, send, refusal
):
    await lean.start(edit=small_heap)
    finish = asyncio.Event()
    lean.script(streamed(b"first\n", finish, b"last\n"))
    running = lean.launch()
    await until(lambda: lean.seen)

    stalling = {"length": 21 * MIB} if send is http1 else {"end": False}
    body = bytes(20 * MIB)
    uploads = [asyncio.create_task(send(lean, body=body, **stalling)) for _ in range(12)]
    await until(lambda: sum(upload.done() for upload in uploads) >= 8)
    assert {upload.result()[0] for upload in uploads if upload.done()} <= {refusal, 429}
    finish.set()
    assert (await running).body == b"first\nlast\n"
    for upload in uploads:
        upload.cancel()

    async def recovered():
        return (await lean.send()).status == 200

    await until(recovered)


async def test_without_room_a_new_request_is_told_to_retry_and_a_drain_still_works(lean):
    def no_heap(config):
        [monitor] = config["overload_manager"]["resource_monitors"]
        monitor["typed_config"]["max_heap_size_bytes"] = 1

    async def refused():
        reply = await lean.send()
        return reply.status != 200 and reply

    await lean.start(edit=no_heap)
    reply = await until(refused)
    assert (reply.status, reply.json()["error"]["type"]) == (429, "rate_limit_error")
    assert reply.headers["retry-after"] == "1"
    assert reply.headers["x-llm-d-request-dropped-reason"] == "rejected-saturated"
    assert await http2(lean) == (429, reply.body)
    await lean.envoy.drain()
    with pytest.raises(ConnectionError):
        await http1(lean)


async def test_a_stalled_upload_gets_408_but_a_request_may_wait_longer_for_the_picker(lean):
    def impatient(config):
        assert connection_manager(config)["request_timeout"] == "120.000s"
        connection_manager(config)["request_timeout"] = "0.5s"

    await lean.start(edit=impatient)
    lean.picker.process.send_signal(signal.SIGSTOP)
    waiting = lean.launch()
    await asyncio.sleep(0.2)
    status, body = await http1(lean, length=MIB)
    assert (status, json.loads(body)["error"]["code"]) == (408, 408)
    lean.picker.process.send_signal(signal.SIGCONT)
    assert (await waiting).status == 200
