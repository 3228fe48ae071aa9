"""Envoy's memory under `epp up`, when large bodies arrive at once and when clients stop reading.

Usage: python -m bench.envoy_memory [bodies] [readers]
"""

import asyncio
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web
from aiohttp.test_utils import TestServer

from .cost.paths import megabytes
from .table import counted, head, row

PATH, BODIES, BODY_BYTES, READERS = "/v1/completions", 50, 20_000_000, 40
MODES = {
    "lean": ["--response-sample-rate=0"],
    "lean, observed": ["--response-sample-rate=1"],
    "full duplex": ["--full-duplex"],
}


async def answer_slowly(request):
    async for _ in request.content.iter_any():
        pass
    await asyncio.sleep(2)
    return web.json_response({})


async def flood(request):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(2000):
        await response.write(b'data: {"text":"%b"}\n\n' % (b"x" * 60_000))
    return response


@asynccontextmanager
async def gateway(handler, *flags):
    """A client of `epp up` in front of one server, and Envoy's process id."""
    application = web.Application()
    application.router.add_post(PATH, handler)
    async with TestServer(application) as server:
        command = [sys.executable, "-m", "epp", "up", "--port=0", *flags]
        command.append(f"--endpoints=127.0.0.1:{server.port}")
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as up:
            try:
                url = (await asyncio.to_thread(up.stdout.readline)).split()[-1].decode()
                children = Path(f"/proc/{up.pid}/task/{up.pid}/children").read_text().split()
                async with aiohttp.ClientSession(url) as client:
                    yield client, int(children[0])
            finally:
                up.kill()


async def post(client, prompt_bytes):
    async def parts():
        yield b'{"model":"m","prompt":"'
        for _ in range(prompt_bytes // 100_000):
            yield b"x" * 100_000
        yield b'"}'

    try:
        async with client.post(PATH, data=parts()) as response:
            return response.status
    except aiohttp.ClientError:
        return "cut"


async def bodies():
    print(f"\n{BODIES} bodies of {BODY_BYTES // 10**6} MB at once, --max-buffered-size=128Mi")
    head("Mode", "Peak MB", "Answers", "The next request gets")
    for mode in ("lean", "full duplex"):
        flags = [*MODES[mode], "--max-buffered-size=128Mi"]
        async with gateway(answer_slowly, *flags) as (client, envoy):
            answers = await asyncio.gather(*(post(client, BODY_BYTES) for _ in range(BODIES)))
            peak = megabytes(envoy)
            row(mode, f"{peak:.0f}", counted(Counter(answers)), await post(client, BODY_BYTES))


async def readers():
    print(f"\n{READERS} clients that stop reading")
    head("Mode", "Peak MB", "MB for each client")
    for mode, flags in MODES.items():
        async with gateway(flood, *flags) as (client, envoy):
            before = megabytes(envoy, "VmRSS")
            asked = {"model": "m", "prompt": "Hi", "stream": True}
            unread = await asyncio.gather(*(client.post(PATH, json=asked) for _ in range(READERS)))
            await asyncio.sleep(6)
            peak = megabytes(envoy)
            row(mode, f"{peak:.0f}", f"{(peak - before) / len(unread):.1f}")


async def main():
    for measure in (bodies, readers):
        if measure.__name__ in sys.argv or len(sys.argv) == 1:
            await measure()


if __name__ == "__main__":
    uvloop.run(main())
