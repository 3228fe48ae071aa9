"""More than the picker can carry: chunks, large bodies, and a burst. About two minutes.

Usage: python -m bench.overload
"""

import asyncio
import json
import resource
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import aiohttp
import uvloop
from aiohttp import web

from tests.support.plugins import config_text, costly_chunks, entry
from tests.support.stack import Stack, chat

from .cost.load import Load, quantile, send
from .cost.paths import DUPLEX, Setup, megabytes
from .table import counted, head, row

# Two cores cannot overload the picker through Envoy, which gives out first. So each chunk is made
# to cost 200 µs, and 200 streams ask for twice what one core can do.
FLOOD = Load(4000, rate=50, chunks=200, gap_ms=20)
_CHUNK_SECONDS = 200e-6


@asynccontextmanager
async def health_checks(picker):
    """The seconds that each took."""
    times = []

    async def check():
        while True:
            began = perf_counter()
            await picker.serving()
            times.append(perf_counter() - began)
            await asyncio.sleep(0.2)

    checking = asyncio.create_task(check())
    try:
        yield times
    finally:
        checking.cancel()


async def chunks():
    async with Setup() as setup, Stack(Path(setup.enter_context(TemporaryDirectory()))) as stack:
        await setup.start_servers(FLOOD.endpoints)
        costly = costly_chunks(stack.directory, _CHUNK_SECONDS, "thread_time")
        (config := stack.directory / "config.yaml").write_text(costly)
        flags = f"--endpoints={','.join(setup.addresses)}", f"--config-file={config}"
        picker = await stack.start_picker(*flags, "--secure-serving=false")
        await setup.start_envoy(DUPLEX, picker.grpc_port)
        async with health_checks(picker) as checks:
            timings = await send(setup.port, FLOOD, 30)
        refused = await picker.metric("llm_d_epp_overload_rejections_total")
    row("Chunks", "Requests served", f"{timings.sent - timings.failed:,} of {timings.sent:,}")
    row("", "Refused for lack of CPU", f"{refused:,.0f}")
    for name, values in (
        ("A 4 s response", timings.last_bytes),
        ("Its first byte", timings.first_bytes),
        ("A refusal", timings.failures),
        ("A health check", checks),
    ):
        times = "; ".join(f"{quantile(values, share):.3f}" for share in (0.5, 0.99))
        row("", f"{name}, p50 and p99, s", times)


async def status_of(stack, body=None):
    try:
        return (await stack.send(body)).status
    except aiohttp.ClientError as error:
        return type(error).__name__


async def large_bodies(directory):
    async with Stack(directory) as stack:
        await stack.start("--max-buffered-size=128Mi")
        body = json.dumps(chat("x" * 20_000_000)).encode()
        # No health check is timed here: sending a gigabyte stalls this process's own loop.
        statuses = Counter(await asyncio.gather(*(status_of(stack, body) for _ in range(50))))
        peak = megabytes(stack.picker.process.pid)
    row("Bodies", "Answers", counted(statuses))
    row("", "The picker's peak MB", f"{peak:.0f}")


async def burst(directory):
    running = most = 0

    async def answer(_):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await asyncio.sleep(0.05)
        running -= 1
        return web.json_response({})

    async with Stack(directory) as stack:
        config = config_text(
            entry("concurrency-detector", maxConcurrency=16),
            featureGates=["flowControl"],
            flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}},
        )
        await stack.start(config=config)
        stack.script(answer)
        statuses = Counter(await asyncio.gather(*(status_of(stack) for _ in range(8000))))
        skipped = sum("x-gateway-destination-endpoint" not in seen.headers for seen in stack.seen)
    row("Burst", "Answers", counted(statuses))
    row("", "Requests that skipped the picker", skipped)
    row("", "Most that ran at once", most)


async def main():
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    head("Load", "Figure", "Result")
    await chunks()
    for scenario in (large_bodies, burst):
        with TemporaryDirectory() as directory:
            await scenario(Path(directory))


if __name__ == "__main__":
    uvloop.run(main())
