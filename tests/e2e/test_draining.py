"""Draining an endpoint, through a real Envoy."""

import asyncio
import json

import aiohttp
import pytest

from tests.support.backend import fixed, streamed, vllm_page
from tests.support.internals import UsageError, run_command
from tests.support.plugins import config_text
from tests.support.stack import replace_file
from tests.support.waiting import until

pytestmark = pytest.mark.one_transport


def drain(stack, *arguments):
    argv = [f"--url=127.0.0.1:{stack.picker.metrics_port}", *arguments]
    return asyncio.create_task(asyncio.to_thread(run_command, "drain", argv))


async def shown(stack, backend):
    endpoints = (await stack.picker.get("/debug/state")).json()["endpoints"]
    return next((e["state"], e["in_flight"]) for e in endpoints if e["name"] == backend.name)


async def envoy_lists(stack, *backends):
    async def listed():
        url = f"http://127.0.0.1:{stack.envoy.admin_port}/clusters"
        async with aiohttp.request("GET", url) as response:
            page = await response.text()
        return [b for b in stack.backends if f"pool::{b.address}::" in page] == list(backends)

    await until(listed)


async def test_a_drain_from_start_to_undo(stack, capsys):
    a, b = await stack.add_backend("a"), await stack.add_backend("b")
    discovery, layer = stack.list_endpoints([a, b])
    await stack.start(config=config_text(discovery, "round-robin-picker", dataLayer=layer))
    picker, release = stack.picker, asyncio.Event()
    stack.script(streamed(b"data: 1\n\n", release, b"data: 2\n\n"))
    running = [stack.launch(), stack.launch()]
    await until(lambda: a.seen and b.seen)
    a.reset(), b.reset()

    waiting = drain(stack, a.address, "--wait")
    await envoy_lists(stack, b)
    assert await shown(stack, a) == ("draining", 1)
    assert await stack.spread(4) == {"b": 4}
    b.handler = fixed(b"", status=503)
    assert (await stack.send()).status == 503  # with no failover
    b.reset()
    assert not waiting.done()
    release.set()
    assert await waiting == 0
    assert [(await each).body for each in running] == [b"data: 1\n\ndata: 2\n\n"] * 2
    said = capsys.readouterr()
    assert said.out == f"{a.address} is draining, with 1 request.\n{a.address} is empty.\n"
    assert said.err == ""

    await a.stop()
    replace_file(stack.config_file, config_text(discovery, "random-picker", dataLayer=layer))
    await until(lambda: "reloaded" in picker.log)
    await a.start()
    await stack.scraped()
    assert await shown(stack, a) == ("draining", 0)

    await drain(stack, "b")
    assert "no other endpoint" in capsys.readouterr().err
    await until(lambda: "no other endpoint" in picker.log)
    refusal = await stack.send()
    assert (refusal.status, b"draining" in refusal.body, a.seen) == (503, True, [])

    await drain(stack, f"localhost:{a.port}", "--undo")
    await envoy_lists(stack, a)
    assert await stack.spread(2) == {"a": 2}

    # The server's own count holds a wait up, and an undo ends it.
    b.page = vllm_page(running=1)
    await stack.scraped()
    waiting = drain(stack, "b", "--wait")
    await until(lambda: "with 1 request" in capsys.readouterr().out)
    await drain(stack, f"HTTPS://{b.address}/v1", "--undo")
    with pytest.raises(UsageError, match="no longer draining"):
        await waiting

    path = stack.directory / "endpoints.json"
    listing = json.loads(path.read_text())
    listing["endpoints"][0]["draining"] = True
    replace_file(path, json.dumps(listing))
    await envoy_lists(stack, b)
    with pytest.raises(UsageError, match="still draining: the endpoints file"):
        await drain(stack, "a", "--undo")
    with pytest.raises(UsageError, match=rf"which has {a.address} \(a\), {b.address} \(b\)"):
        await drain(stack, "c")

    picker.kill()
    assert await stack.spread(4) == {"b": 4}  # Envoy's round robin
