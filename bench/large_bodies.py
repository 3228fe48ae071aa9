"""How long large bodies hold up another client's stream, while the tokenizer never answers.

Usage: python -m bench.large_bodies
"""

import asyncio
import json
import socket
from base64 import b64encode
from http.client import HTTPConnection
from itertools import pairwise
from random import Random
from statistics import median
from time import perf_counter

import aiohttp
import grpc
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc

from .cost.paths import ALONE, DUPLEX, LEAN, Setup, free_port
from .table import head, row

PATH, SIZE, AT_ONCE, ROUNDS = "/v1/completions", 20_000_000, 4, 5
_IMAGE = b"data:image/png;base64," + b64encode(Random(0).randbytes(SIZE * 3 // 4))
PROMPTS = {
    "None": b"",
    "Text": b'"%b"' % (b"word, and more. " * (SIZE // 16)),
    "An image": b'[{"type":"image_url","image_url":{"url":"%b"}}]' % _IMAGE,
    "Empty lists": b"[%b0]" % (b"[]," * (SIZE // 3)),
}


def post(port, body):
    """In a thread, so that sending does not delay the client that is timed."""
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", PATH, body)
    reply = connection.getresponse()
    assert reply.status == 200 and b"[DONE]" in reply.read()
    connection.close()


async def disturb(setup, health, body):
    """The longest gap between tokens that are 10 ms apart, and the slowest health check."""
    arrivals, checks = [], [0.0]

    async def listen():
        asked = {"model": "m", "stream": True, "max_tokens": 6000, "seed": 10, "prompt": "Hi"}
        url = f"http://127.0.0.1:{setup.port}{PATH}"
        async with aiohttp.request("POST", url, json=asked) as response:
            async for _ in response.content.iter_any():
                arrivals.append(perf_counter())

    async def check():
        while health:
            started = perf_counter()
            await health.Check(health_pb2.HealthCheckRequest())
            checks.append(perf_counter() - started)
            await asyncio.sleep(0.02)

    tasks = [asyncio.create_task(listen()), asyncio.create_task(check())]
    await asyncio.sleep(0.5)
    await asyncio.gather(
        *(asyncio.to_thread(post, setup.port, body) for _ in range(AT_ONCE if body else 0))
    )
    await asyncio.sleep(0.5)
    for task in tasks:
        task.cancel()
    return max(later - earlier for earlier, later in pairwise(arrivals)), max(checks)


async def start(setup, path, tokenizer_port):
    """Gives the picker's health service, if there is a picker."""
    await setup.start_servers(2)
    if path == ALONE:
        return await setup.start_envoy(path, 1)
    vllm = {"url": f"http://127.0.0.1:{tokenizer_port}", "timeout": "200ms", "mmTimeout": "200ms"}
    plugins = [
        {"type": "token-producer", "parameters": {"vllm": vllm}},
        {"type": "least-delay-scorer"},
    ]
    config = {"apiVersion": "llm-d.ai/v1", "kind": "EndpointPickerConfig", "plugins": plugins}
    port = free_port()
    flags = [f"--endpoints={','.join(setup.addresses)}", f"--config-text={json.dumps(config)}"]
    flags += [f"--grpc-health-port={port}", "--response-sample-rate=0"]
    await setup.start_envoy(path, await setup.start_picker(flags=flags))
    channel = await setup.enter_async_context(grpc.aio.insecure_channel(f"127.0.0.1:{port}"))
    return health_pb2_grpc.HealthStub(channel)


async def main():
    print(f"{AT_ONCE} bodies of {SIZE // 10**6} MB; ms, as the median of {ROUNDS} rounds")
    head("Path", *PROMPTS)
    for path in (ALONE, LEAN, DUPLEX):
        async with Setup() as setup:
            silent = setup.enter_context(socket.create_server(("127.0.0.1", 0)))
            health = await start(setup, path, silent.getsockname()[1])
            cells = []
            for prompt in PROMPTS.values():
                body = prompt and b'{"model":"m","max_tokens":2,"seed":1,"prompt":%b}' % prompt
                rounds = [await disturb(setup, health, body) for _ in range(ROUNDS)]
                gap, slowest = (median(column) * 1000 for column in zip(*rounds, strict=True))
                cells.append(f"{gap:.0f} ({slowest:.0f})" if health else f"{gap:.0f}")
            row(path, *cells)


if __name__ == "__main__":
    uvloop.run(main())
