"""What one bad server of 8 costs 16 clients, and how soon it is back. About five minutes.

Usage: python -m bench.failures [--llama-server PATH --gguf MODEL]
"""

import argparse
import asyncio
import logging
import subprocess
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from time import monotonic

import uvloop

from tests.support.backend import vllm_page
from tests.support.failing import FAULTS, ask, crowd, working
from tests.support.stack import Stack, chat
from tests.support.waiting import until

from .cost.paths import free_port
from .table import head, row

SERVERS, CLIENTS, REQUESTS = 8, 16, 1000
OUTAGE = 45  # seconds, by when the wait between trials is at its longest
REFUSES, ASLEEP = "refuses connections", "is asleep"
_ASLEEP = 'vllm:engine_sleep_state{engine="0",model_name="m",sleep_state="awake"} 0.0\n'
_loaded = asyncio.Lock()  # one pool at a time is under load, while the others wait for a repair


@asynccontextmanager
async def warm_pool(full_duplex):
    with TemporaryDirectory() as directory:
        async with Stack(Path(directory), full_duplex) as stack:
            await stack.start(backends=SERVERS)
            stack.script(working())
            await crowd(stack, 200, CLIENTS)
            yield stack


async def is_ready(stack, address):
    return await stack.picker.metric(
        "llm_d_epp_endpoint_state", endpoint_name=address, state="ready"
    )


async def light_traffic(stack):
    while True:
        await asyncio.gather(ask(stack, patience=1), asyncio.sleep(1))


async def one_fault(fault, full_duplex):
    """The requests that failed, and the seconds from the repair to full service."""
    await _loaded.acquire()
    async with warm_pool(full_duplex) as stack:
        bad, broken_at = stack.backends[0], monotonic()
        if fault == REFUSES:
            await bad.stop()
        elif fault == ASLEEP:
            bad.handler, bad.page = FAULTS["sends headers and no token"](), vllm_page() + _ASLEEP
        else:
            bad.handler = FAULTS[fault]()
        failed = (await crowd(stack, REQUESTS, CLIENTS, patience=lambda: 1))[None]
        _loaded.release()
        stack.callback(asyncio.create_task(light_traffic(stack)).cancel)
        await asyncio.sleep(broken_at + OUTAGE - monotonic())
        if fault == REFUSES:
            await bad.start()
        bad.handler, bad.page, repaired_at = working(), vllm_page(), monotonic()
        while not await is_ready(stack, bad.address) and monotonic() < repaired_at + 120:
            await asyncio.sleep(0.5)
        return failed, f"{monotonic() - repaired_at:.0f}"


async def impatient_clients(full_duplex):
    draw = Random(1).random
    async with warm_pool(full_duplex) as stack:
        await crowd(stack, REQUESTS, CLIENTS, lambda: 0.1 * draw() if draw() < 0.5 else 10)
        return f"{await stack.picker.metric('llm_d_epp_ejections_total'):.0f}"


async def real_server(program, model):
    """It joins while it loads its model, serves, and is killed with requests on it."""
    port, statuses = free_port(), Counter()
    options = f"--host 127.0.0.1 --port {port} --metrics --offline -t 1 -np 2 -c 4096".split()
    with TemporaryDirectory() as directory:
        async with Stack(Path(directory)) as stack:
            for _ in range(SERVERS - 1):
                (await stack.add_backend()).handler = working()
            addresses = [*(b.address for b in stack.backends), real := f"127.0.0.1:{port}"]
            flags = f"--endpoints={','.join(addresses)}", f"--eds-file={stack.eds_file}"
            stack.picker = await stack.start_picker(*flags)
            await stack.start_envoy(stack.picker.grpc_port)

            async def client():
                while True:
                    reply = await stack.send(chat(max_tokens=4))
                    statuses[phase, reply.status, "fake" if reply.backend else "llama.cpp"] += 1

            phase = "loading"
            for _ in range(CLIENTS):
                stack.callback(asyncio.create_task(client()).cancel)
            server = stack.enter_context(
                subprocess.Popen([program, "-m", model, *options], stderr=subprocess.DEVNULL)
            )
            stack.callback(server.kill)
            await until(lambda: is_ready(stack, real), 120)
            phase = "serving"
            await until(lambda: statuses[phase, 200, "llama.cpp"] >= 5, 120)
            in_flight = "llm_d_epp_inflight_requests"
            held = await until(lambda: stack.picker.metric(in_flight, endpoint_name=real))
            phase = "killed"
            server.kill()
            await asyncio.sleep(5)
    print(f"\nA real llama.cpp, killed with {held:.0f} requests on it")
    head("Phase", "Status", "Answered by", "Requests")
    for key, number in statuses.items():
        row(*key, number)


async def main(options):
    head("The server", "Failed, lean", "Back after, s", "Failed, full duplex", "Back after, s")
    faults = options.only or [*FAULTS, REFUSES, ASLEEP]
    runs = [asyncio.gather(one_fault(fault, False), one_fault(fault, True)) for fault in faults]
    for fault, run in zip(faults, runs, strict=True):
        lean, full_duplex = await run
        row(fault.capitalize(), *lean, *full_duplex)
    ejected = [await impatient_clients(full_duplex) for full_duplex in (False, True)]
    print("\nEjections while clients cancel half: {} lean, {} in full duplex".format(*ejected))
    if options.llama_server:
        await real_server(options.llama_server, options.gguf)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.failures")
    parser.add_argument("--only", nargs="+", choices=[*FAULTS, REFUSES, ASLEEP])
    parser.add_argument("--llama-server", help="the path of llama.cpp's server")
    parser.add_argument("--gguf", help="a small chat model for it")
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # of clients that have left
    uvloop.run(main(parser.parse_args()))
