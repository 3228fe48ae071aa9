"""Sends one workload through a real Envoy and picker, and through the simulator, for each policy.

The model servers are simulated in both. It takes about 50 s a policy.
"""

import asyncio
from contextlib import AsyncExitStack
from statistics import fmean

import aiohttp

from epp.cli.commands.simulate import POLICIES
from epp.cli.commands.up import UpFlags, running_gateway
from epp.config.load import load_config_file
from epp.server import app
from epp.sim.replay import replay
from epp.sim.results import WARM_UP
from epp.sim.scenario import Scenario
from epp.sim.server import MODEL_NAME, running_server
from epp.sim.trace import BLOCK_TOKENS
from epp.sim.workloads import multi_turn

SCENARIO = Scenario(multi_turn(800, seed=1), rate=18, replicas=4, observed_share=0.05)


async def first_token_seconds(session, delay, traced):
    await asyncio.sleep(delay)
    text = "".join(str(block).ljust(4 * BLOCK_TOKENS) for block in traced.hash_ids)
    prompt = (text + str(traced.timestamp)).ljust(4 * traced.input_length)
    ask = {
        "model": MODEL_NAME,
        "prompt": prompt,
        "max_tokens": traced.output_length,
        "stream": True,
    }
    clock = asyncio.get_running_loop().time
    sent = clock()
    async with session.post("/v1/completions", json=ask) as response:
        await response.content.readany()
        seconds = clock() - sent
        await response.read()
    return seconds


async def live(config):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        servers = [await enter(running_server(SCENARIO.engine)) for _ in range(SCENARIO.replicas)]
        flags = [f"--endpoints={server.address}" for server in servers]
        settings = UpFlags.parse([*flags, "--port=0", f"--config-file={config}"])
        gateway = await enter(running_gateway(settings, app.stop_signal()))
        connector = aiohttp.TCPConnector(limit=0)
        session = await enter(
            aiohttp.ClientSession(gateway.url, connector=connector, raise_for_status=True)
        )
        arrivals = zip(SCENARIO.arrivals(), SCENARIO.trace, strict=True)
        times = await asyncio.gather(*(first_token_seconds(session, *each) for each in arrivals))
    return fmean(times[int(len(times) * WARM_UP) :])


if __name__ == "__main__":
    print("| Policy | Mean TTFT in the simulator, ms | Through Envoy, ms |")
    for name in ("default", "lmetric", "upstream-default", "least-request", "round-robin"):
        simulated = replay(SCENARIO, load_config_file(POLICIES[name])).ttft_mean_s
        measured = app.run(live(POLICIES[name]))
        print(f"| {name} | {simulated * 1000:.0f} | {measured * 1000:.0f} |", flush=True)
