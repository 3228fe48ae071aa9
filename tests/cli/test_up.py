import asyncio
import io
import os
import signal
import socket
import subprocess
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.cli.commands import EPP, epp, eventually, is_alive
from tests.support.internals import MODEL_NAME, EngineModel, process, running_server
from tests.support.kv_events import free_port
from tests.support.waiting import until

SERVING = r"Send requests to (\S+)"


@pytest.fixture
async def server():
    async with running_server(EngineModel()) as server:
        yield server


@pytest.fixture
def unused_port():
    """Bound, so that nobody else takes it, and refusing connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def up(*endpoints, flags=()):
    return epp("up", "--port=0", f"--endpoints={','.join(endpoints)}", *flags)


@pytest.mark.parametrize("flags", [[], ["--full-duplex", "--secure-serving"]])
async def test_requests_pass_the_picker_and_survive_a_dead_endpoint(server, unused_port, flags):
    async with (
        up(server.address, f"127.0.0.1:{unused_port}", flags=flags) as command,
        aiohttp.ClientSession() as client,
    ):
        url = (await command.says(SERVING))[1]
        assert url.startswith("http://127.0.0.1:")
        for n in range(10):
            body = {"model": MODEL_NAME, "prompt": f"prompt {n}", "max_tokens": 1}
            headers = {"x-request-id": f"mine-{n}"}
            reply = await client.post(f"{url}/v1/completions", json=body, headers=headers)
            assert (await reply.json())["id"] == f"cmpl-mine-{n}"

        # Lean mode serves even without a picker, so look for the picker's own record.
        metrics = await client.get((await command.says(r"Metrics are at (\S+)"))[1])
        assert f'model_name="{MODEL_NAME}"' in await metrics.text()

        children = command.children()
        command.interrupt()
        assert await command.status() == 0
        assert not any(map(is_alive, children.values()))


@pytest.mark.parametrize("flags", [[], ["--full-duplex"]])
@pytest.mark.parametrize("to_children_too", [False, True], ids=["alone", "as systemd"])
async def test_sigterm_lets_a_running_response_finish(flags, to_children_too):
    finish = asyncio.Event()

    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first\n")
        await finish.wait()
        await response.write(b"last\n")
        return response

    application = web.Application()
    application.router.add_post("/slow", answer)
    async with (
        TestServer(application) as slow,
        up(f"127.0.0.1:{slow.port}", flags=flags) as command,
        aiohttp.ClientSession() as client,
    ):
        url = (await command.says(SERVING))[1]
        reply = await client.post(f"{url}/slow", data=b"x")
        assert await reply.content.readline() == b"first\n"
        children = command.children().values()
        for pid in [*(children if to_children_too else []), command.process.pid]:
            os.kill(pid, signal.SIGTERM)
        with pytest.raises(aiohttp.ClientConnectionError):
            for _ in range(600):
                await client.get(url, headers={"connection": "close"})
                await asyncio.sleep(0.05)
        finish.set()
        assert await reply.content.read() == b"last\n"
        assert await command.status() == 0
        assert not any(map(is_alive, children))


async def test_envoy_ends_with_a_killed_up_though_its_watchdog_got_sigterm(server):
    async with up(server.address) as command:
        await command.says(SERVING)
        children = command.children()
        os.kill(children["sh"], signal.SIGTERM)
        command.process.kill()
        await eventually(lambda: not any(map(is_alive, children.values())))


async def test_a_large_body_is_kept_for_a_retry_but_a_slow_reader_gets_no_such_buffer(unused_port):
    written = 0

    async def measure(request):
        return web.json_response(sum([len(part) async for part in request.content.iter_any()]))

    async def flood(request):
        nonlocal written
        response = web.StreamResponse()
        await response.prepare(request)
        while written < 128 << 20:
            await response.write(bytes(1 << 16))
            written += 1 << 16
        return response

    application = web.Application()
    application.router.add_post("/measure", measure)
    application.router.add_get("/flood", flood)
    flags = ["--response-sample-rate=0"]
    async with (
        TestServer(application) as live,
        up(f"127.0.0.1:{live.port}", f"127.0.0.1:{unused_port}", flags=flags) as command,
        aiohttp.ClientSession() as client,
    ):
        url = (await command.says(SERVING))[1]
        for _ in range(2):
            reply = await client.post(f"{url}/measure", data=io.BytesIO(bytes(64 << 20)))
            assert await reply.json() == 64 << 20

        async with client.get(f"{url}/flood"):
            before = None
            while written != before:
                before = written
                await asyncio.sleep(0.3)
            assert 0 < written < 48 << 20


async def test_a_body_over_the_limit_is_refused_and_does_not_bypass_the_picker(server):
    async with (
        up(server.address, flags=["--max-body-size=1Mi"]) as command,
        aiohttp.ClientSession() as client,
    ):
        url = (await command.says(SERVING))[1]
        # Larger than the picker's gRPC limit too.
        reply = await client.post(f"{url}/v1/completions", data=io.BytesIO(bytes(20 << 20)))
        assert reply.status == 413
        assert f"over {1 << 20} bytes" in (await reply.json())["error"]["message"]
        assert (await client.get(f"{url}/v1/models")).status == 200


async def test_an_upload_that_stalls_in_lean_mode_gets_408(server):
    async def stalling():
        yield b"{"
        await asyncio.Future()

    async with (
        up(server.address, flags=["--upload-timeout=200ms"]) as command,
        aiohttp.ClientSession() as client,
    ):
        url = (await command.says(SERVING))[1]
        async with client.post(f"{url}/v1/completions", data=stalling()) as reply:
            assert (reply.status, (await reply.json())["error"]["code"]) == (408, 408)


async def test_it_says_so_when_envoy_dies(server):
    async with up(server.address) as command:
        await command.says(SERVING)
        os.kill(command.children()["envoy"], signal.SIGKILL)
        assert await command.status() == 1
        assert "Envoy died (killed by signal 9" in command.output


async def test_a_port_in_use_is_named(server):
    port = server.address.rpartition(":")[2]
    async with up(server.address, flags=[f"--port={port}"]) as command:
        assert await command.status() == 1
        assert f"{port}': Address already in use" in command.output


def test_without_the_extra_envoy_comes_from_path_or_is_reported_missing(monkeypatch, tmp_path):
    def not_installed(name):
        raise process.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(process.metadata, "distribution", not_installed)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(process.EnvoyError, match="`envoy` extra"):
        process.find_envoy()
    (tmp_path / "envoy").touch(mode=0o755)
    assert process.find_envoy() == tmp_path / "envoy"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
async def test_it_serves_with_streams_that_are_closed_or_full(server):
    port = free_port()
    command = [EPP, "up", f"--port={port}", f"--endpoints={server.address}"]
    with subprocess.Popen(["sh", "-c", 'exec "$@" <&- >/dev/full 2>&-', "sh", *command]) as running:

        async def answers():
            assert running.poll() is None
            with suppress(aiohttp.ClientError):
                async with aiohttp.request("GET", f"http://127.0.0.1:{port}/v1/models") as reply:
                    return reply.ok

        try:
            await until(answers)
            await until(lambda: os.readlink(f"/proc/{running.pid}/fd/1") == os.devnull)
            assert await answers()
        finally:
            running.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(running.wait) == 0
