"""Does memory level off? Unique prompts, churn and reloads, through Envoy.

Usage: python -m bench.soak [--full-duplex] [--seconds 1800]
"""

import argparse
import asyncio
import json
import os
import sys
from collections import Counter
from itertools import count
from random import Random
from time import perf_counter

import aiohttp
import uvloop

from .cost.paths import DUPLEX, LEAN, Setup, megabytes
from .table import head, row

RATE, PROMPT_BYTES = 80, 32_000  # enough requests to show a leak of 50 bytes each
SERVERS, LISTED, REPLACE_EVERY, RELOAD_EVERY = 64, 8, 60, 4
LEVEL = 0.01  # the growth that the last third of the run may show, as a share of the memory
COUNTS = ("inflight_requests", "inflight_tokens", "request_running", "extproc_streams_inflight")


def replace(path, document):
    path.with_suffix(".new").write_text(json.dumps(document))
    path.with_suffix(".new").replace(path)


class Soak(Setup):
    async def begin(self, path):
        await self.start_servers(SERVERS)
        self.config, self.listed = self.directory / "config.yaml", self.directory / "pool.json"
        self.outcomes = Counter()
        self.list_endpoints(0)
        self.configure(0)
        flags = [f"--config-file={self.config}", f"--eds-file={self.directory / 'eds.yaml'}"]
        await self.start_envoy(path, await self.start_picker(flags=flags))

    def list_endpoints(self, turn):
        """Half stay and fill their index. Of the rest, one a turn gives way to a new name."""
        stay = LISTED // 2
        numbers = [*range(stay), *range(stay + turn, LISTED + turn)]
        ports = [*self.ports[:stay], *self.ports[stay:] * (turn // stay + 1)]
        rows = [{"name": f"s{n}", "address": "127.0.0.1", "port": ports[n]} for n in numbers]
        replace(self.listed, {"endpoints": rows})

    def configure(self, turn):
        scorers = ("queue-scorer", "prefix-cache-scorer", "least-delay-scorer")
        watched = {"path": str(self.listed), "watchFile": True}
        members = [{"pluginRef": scorer, "weight": 1 + turn % 5} for scorer in scorers]
        config = {
            "apiVersion": "inference.networking.x-k8s.io/v1alpha1",
            "kind": "EndpointPickerConfig",
            "featureGates": ["flowControl"],
            "plugins": [
                {"type": "file-discovery", "parameters": watched},
                *({"type": scorer} for scorer in scorers),
            ],
            "schedulingProfiles": [{"name": "default", "plugins": members}],
            "dataLayer": {"discovery": {"pluginRef": "file-discovery"}},
        }
        replace(self.config, config)

    async def ask(self, client, n):
        prompt = Random(n).randbytes(PROMPT_BYTES // 2).hex()
        body = {"model": f"model-{n}", "stream": True, "max_tokens": 5, "seed": 50}
        headers = {"x-gateway-inference-fairness-id": f"tenant-{n}"}
        try:
            async with client.post(
                "/v1/completions", json={**body, "prompt": prompt}, headers=headers
            ) as reply:
                whole = b"[DONE]" in await reply.read()
                self.outcomes["whole" if whole else f"status {reply.status}"] += 1
        except (aiohttp.ClientError, TimeoutError) as error:
            self.outcomes[type(error).__name__] += 1

    async def traffic(self, seconds):
        async with (
            aiohttp.ClientSession(f"http://127.0.0.1:{self.port}") as client,
            asyncio.TaskGroup() as requests,
        ):
            started = perf_counter()
            for n in range(seconds * RATE):
                await asyncio.sleep(started + n / RATE - perf_counter())
                requests.create_task(self.ask(client, n))

    async def total(self, name):
        return sum(s.value for s in await self.metrics(name) if s.name == name)

    async def series(self):
        async with aiohttp.request("GET", f"http://127.0.0.1:{self.metrics_port}/metrics") as reply:
            return sum(not line.startswith(b"#") for line in (await reply.read()).splitlines())


async def every(seconds, change):
    for turn in count(1):
        await asyncio.sleep(seconds)
        change(turn)


async def main(path, seconds):
    async with Soak() as soak:
        await soak.begin(path)
        for period, change in (
            (REPLACE_EVERY / LISTED, soak.list_endpoints),
            (RELOAD_EVERY, soak.configure),
        ):
            soak.callback(asyncio.create_task(every(period, change)).cancel)
        traffic = asyncio.create_task(soak.traffic(seconds))
        pid, started, samples = soak.pids["picker"], perf_counter(), []
        print("second  requests  RSS MB  open files  series", flush=True)
        for step in range(1, 21):
            await asyncio.sleep(started + step * seconds / 20 - perf_counter())
            series, files = await soak.series(), len(os.listdir(f"/proc/{pid}/fd"))
            now, memory = perf_counter() - started, megabytes(pid, "VmRSS")
            samples.append(memory)
            done = soak.outcomes.total()
            print(f"{now:6.0f}  {done:8}  {memory:6.1f}  {files:10}  {series:6}", flush=True)
        await traffic
        await asyncio.sleep(2)
        left = {name: await soak.total(f"llm_d_epp_{name}") for name in COUNTS}
        reloads = await soak.total("llm_d_epp_config_reloads_total")
        # By peaks: memory dips whenever the allocator hands back the metrics page's buffers.
        growth = max(samples[-7:]) - max(samples[-14:-7])
        level = growth < LEVEL * memory
        print(f"responses: {dict(soak.outcomes)}; reloads: {reloads:.0f}")
        print("CPU seconds:", soak.cpu())
        print(f"memory {'levelled off' if level else 'STILL GROWS'}:", end=" ")
        print(f"{growth:+.1f} MB over the last third")
        print(f"counts are NOT zero: {left}" if any(left.values()) else "counts are zero")
        steps = 1, 5, 10, 15, 20
        head("Resident MB at minute", *(f"{step * seconds / 20 / 60:g}" for step in steps))
        row(path, *(f"{samples[step - 1]:.0f}" for step in steps))
        return not level or any(left.values()) or set(soak.outcomes) != {"whole"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.soak")
    parser.add_argument("--full-duplex", action="store_true")
    # The table of sessions is full after 50,000 requests, and last resizes at about 87,000.
    # The third of the run that is judged must come after that.
    parser.add_argument("--seconds", type=int, default=1800)
    options = parser.parse_args()
    sys.exit(uvloop.run(main(DUPLEX if options.full_duplex else LEAN, options.seconds)))
