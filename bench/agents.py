"""Prints the agents' tables of docs/benchmarks.md. The engines are simulated in all of them.

Usage: python bench/agents.py sessions AGENT_TRACE | open-loop CHAT_TRACE | live
"""

import asyncio
import sys
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import count
from math import ceil
from pathlib import Path
from random import Random

import aiohttp

from epp.cli.commands.simulate import POLICIES
from epp.cli.commands.up import UpFlags, running_gateway
from epp.config.load import load_config_file, load_config_text
from epp.server import app
from epp.sim.engine import EngineModel
from epp.sim.replay import replay
from epp.sim.scenario import Scenario
from epp.sim.search import highest_rate
from epp.sim.server import MODEL_NAME, running_server
from epp.sim.sessions import half_of
from epp.sim.trace import read_trace
from epp.sim.workloads import WORKLOADS, agents

SEED = 1  # tune with 0, and on the even sessions
TURNS = 8000
IMPATIENT = "agents, maxWait 30s"
COMPARED = ("upstream-default", "default", "agents")

# Small caches and short sessions, so that a minute shows a steady state.
LIVE_ENGINE, LIVE_REPLICAS, LIVE_SESSIONS = EngineModel(blocks=128), 2, 16
LIVE_WARM_UP, LIVE_SECONDS = 20, 50


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def run(name, scenario):
    if name == IMPATIENT:
        text = POLICIES["agents"].read_text() + "    parameters: {maxWait: 30s}\n"
        return replay(scenario, load_config_text(text, name))
    return replay(scenario, load_config_file(POLICIES[name]))


def sessions(trace_file):
    odd_sessions = half_of(read_trace(Path(trace_file)), 1)
    recorded = Scenario(odd_sessions, seed=SEED, max_pause=10, turns=TURNS)
    made_up = Scenario(agents(300, SEED), seed=SEED, turns=TURNS)
    heads = "Turns/s", "Hits", "Mean session, min", "p99 first token, s", "p99 hold, s"
    row("Sessions", "Policy", *heads)
    for title, scenario, running, names in (
        ("recorded", recorded, 64, (*COMPARED, IMPATIENT)),
        ("recorded", recorded, 96, COMPARED),
        ("made up", made_up, 128, COMPARED),
        ("recorded", recorded, 16, COMPARED[1:]),
        ("made up", made_up, 16, COMPARED[1:]),
    ):
        for name in names:
            r = run(name, replace(scenario, sessions=running))
            times = (f"{t:.1f}" for t in (r.session_mean_s / 60, r.ttft_p99_s, r.wait_p99_s))
            row(f"{running} {title}", name, f"{r.rate:.2f}", f"{r.hit_rate:.0%}", *times)


def open_loop(trace_file):
    chats = read_trace(Path(trace_file))
    traces = [("recorded chats", chats[len(chats) // 2 :], 9)]
    traces += [(title, make(4000, SEED), 36) for title, make in WORKLOADS.items()]
    row("Workload", "SLO rate of default", "Of agents", "Its p99 hold, s")
    for title, trace, start in traces:
        scenario = Scenario(trace, seed=SEED)
        plain, held = (
            highest_rate(lambda rate, n=name, s=scenario: run(n, replace(s, rate=rate)), start)
            for name in COMPARED[1:]
        )
        row(title, f"{plain.rate:.1f}", f"{held.rate:.1f}", f"{held.wait_p99_s:.1f}")


async def keep_a_session_running(client, place, turns):
    """Each starts at 10,000 tokens, 2,000 of them shared, and adds 500 a turn for 5 to 25 turns."""
    random, clock = Random(place), asyncio.get_running_loop().time
    await asyncio.sleep(place / 2)
    for session in count():
        prompt = "tool" * 2000 + f"{place} {session}".ljust(4 * 8000)
        for _ in range(random.randint(5, 25)):
            ask = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": 50, "stream": True}
            sent = clock()
            async with client.post("/v1/completions", json=ask) as response:
                await response.content.readany()
                first_token = clock() - sent
                await response.read()
            turns.append(first_token)
            prompt += "more" * 500
            await asyncio.sleep(random.expovariate(1 / 0.3))


async def through_envoy(flag):
    """Turns a second, the share of hits, and the p99 of the first token."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        servers = [await enter(running_server(LIVE_ENGINE)) for _ in range(LIVE_REPLICAS)]
        flags = [f"--endpoints={server.address}" for server in servers]
        settings = UpFlags.parse([*flags, "--port=0", flag])
        gateway = await enter(running_gateway(settings, app.stop_signal()))
        client = await enter(aiohttp.ClientSession(gateway.url, raise_for_status=True))

        def total(counter):
            return sum(getattr(server.engine.gauges, counter) for server in servers)

        turns = []
        async with asyncio.TaskGroup() as group:
            places = [
                group.create_task(keep_a_session_running(client, place, turns))
                for place in range(LIVE_SESSIONS)
            ]
            await asyncio.sleep(LIVE_WARM_UP)
            turns.clear()
            cached, asked = total("cached_tokens"), total("prompt_tokens")
            await asyncio.sleep(LIVE_SECONDS)
            for place in places:
                place.cancel()
        hits = (total("cached_tokens") - cached) / (total("prompt_tokens") - asked)
        return len(turns) / LIVE_SECONDS, hits, sorted(turns)[ceil(0.99 * len(turns)) - 1]


def live():
    row("Policy", "Turns/s", "Hits", "p99 first token, s")
    for name in COMPARED:
        flag = "--hold-sessions" if name == "agents" else f"--config-file={POLICIES[name]}"
        rate, hits, p99 = app.run(through_envoy(flag))
        row(name, f"{rate:.1f}", f"{hits:.0%}", f"{p99:.1f}")


if __name__ == "__main__":
    {"sessions": sessions, "open-loop": open_loop, "live": live}[sys.argv[1]](*sys.argv[2:])
