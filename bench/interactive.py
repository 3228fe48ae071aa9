"""Tries docs/flow-control.md's recipe for protecting interactive traffic, one part at a time.

The config is read from that page. Envoy and the picker are real, and the model servers simulated.
It takes about two minutes.

Usage: python -m bench.interactive
"""

import asyncio
import re
from contextlib import AsyncExitStack, chdir
from itertools import count
from pathlib import Path
from random import Random
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import aiohttp
import yaml

from epp.cli.commands.up import UpFlags, running_gateway
from epp.server import app
from epp.sim.engine import EngineModel
from epp.sim.server import MODEL_NAME, running_server

from .table import head, row

PAGE = Path(__file__).parents[1] / "docs/flow-control.md"
SLOTS, BATCH_CLIENTS, INTERACTIVE_RATE = 16, 96, 4
WARM_UP, SECONDS = 5, 30


def recipe():
    """The page's config and its endpoints file."""
    section = PAGE.read_text().partition("## Protecting interactive traffic")[2]
    return map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", section, re.DOTALL)[:2])


def variants(whole, pool):
    discovery, detector, _ = whole["plugins"]
    bare = {key: whole[key] for key in ("apiVersion", "kind", "dataLayer")}
    flow = {k: v for k, v in whole["flowControl"].items() if k != "usageLimitPolicyPluginRef"}
    gated = whole | {"plugins": [discovery, detector], "flowControl": flow}
    yield "No priorities", bare | {"plugins": [discovery]}, {"endpoints": pool["endpoints"]}
    yield "The gate and the detector", gated, pool
    yield "Holdback too", whole, pool


class Traffic:
    """Batch clients that never pause, and interactive requests that come at random."""

    def __init__(self, session):
        self.session, self.random, self.numbers = session, Random(1), count()
        self.batch_done = 0

    def post(self, objective, prompt_tokens, **fields):
        prompt = str(next(self.numbers)).ljust(4 * prompt_tokens)
        body = {"model": MODEL_NAME, "prompt": prompt, **fields}
        headers = {"x-llm-d-inference-objective": objective}
        return self.session.post("/v1/completions", json=body, headers=headers)

    async def batch_client(self):
        while True:
            async with self.post("batch", 1000, max_tokens=self.random.randint(100, 400)) as reply:
                await reply.read()
            self.batch_done += 1

    async def first_token_seconds(self, delay):
        await asyncio.sleep(delay)
        clock = asyncio.get_running_loop().time
        sent = clock()
        async with self.post("interactive", 300, max_tokens=50, stream=True) as reply:
            await reply.content.readany()
            seconds = clock() - sent
            await reply.read()
        return seconds

    async def measure(self):
        """The interactive first tokens' times, and the batch requests that end each second."""
        delays = [self.random.uniform(0, SECONDS) for _ in range(SECONDS * INTERACTIVE_RATE)]
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(self.batch_client()) for _ in range(BATCH_CLIENTS)]
            await asyncio.sleep(WARM_UP)
            self.batch_done = 0
            interactive = asyncio.gather(*map(self.first_token_seconds, delays))
            await asyncio.sleep(SECONDS)
            rate = self.batch_done / SECONDS
            times = await interactive
            for client in clients:
                client.cancel()
        return times, rate


async def require_ok(reply):
    if not reply.ok:
        raise RuntimeError(f"{reply.status}: {await reply.text()}")


async def live(config, pool):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        for endpoint in pool["endpoints"]:
            server = await enter(running_server(EngineModel(max_running=SLOTS)))
            endpoint["address"], endpoint["port"] = server.address.split(":")
        Path("endpoints.yaml").write_text(yaml.dump(pool))
        Path("epp.yaml").write_text(yaml.dump(config))
        settings = UpFlags.parse(["--port=0", "--metrics-port=0", "--config-file=epp.yaml"])
        gateway = await enter(running_gateway(settings, app.stop_signal()))
        connector = aiohttp.TCPConnector(limit=0)
        session = await enter(
            aiohttp.ClientSession(gateway.url, connector=connector, raise_for_status=require_ok)
        )
        return await Traffic(session).measure()


if __name__ == "__main__":
    head("Settings", "Interactive TTFT p50, s", "p95", "Batch requests a second")
    with TemporaryDirectory() as directory, chdir(directory):
        for name, config, pool in variants(*recipe()):
            times, rate = app.run(live(config, pool))
            slow = quantiles(times, n=20)[-1]
            row(name, f"{median(times):.2f}", f"{slow:.2f}", f"{rate:.1f}")
