"""Two real llama.cpp servers behind `epp up`.

Set EPP_TEST_LLAMA_SERVER to the llama-server binary and EPP_TEST_GGUF to a small chat model.
"""

import asyncio
import os
import random
import subprocess
from contextlib import ExitStack, suppress

import aiohttp
import pytest
from aiohttp.test_utils import unused_port

from tests.cli.commands import epp

LLAMA_SERVER = os.environ.get("EPP_TEST_LLAMA_SERVER")
GGUF = os.environ.get("EPP_TEST_GGUF")
CONVERSATIONS = 6
WORDS = ("river", "stone", "cloud", "field", "light", "horse", "bread", "night")

pytestmark = [
    pytest.mark.skipif(
        not (LLAMA_SERVER and GGUF), reason="set EPP_TEST_LLAMA_SERVER and EPP_TEST_GGUF"
    ),
    pytest.mark.timeout(600),
]


@pytest.fixture
async def addresses():
    with ExitStack() as stack:
        yield [await start_server(stack) for _ in range(2)]


async def start_server(stack):
    port = unused_port()
    options = f"--host 127.0.0.1 --port {port} --metrics --offline -t 1 -np 2 -c 4096"
    command = [LLAMA_SERVER, "-m", GGUF, "--alias", "real", *options.split()]
    server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    stack.callback(server.kill)
    async with aiohttp.ClientSession(raise_for_status=True) as client:
        while server.poll() is None:
            with suppress(aiohttp.ClientError):
                await client.get(f"http://127.0.0.1:{port}/health")
                return f"127.0.0.1:{port}"
            await asyncio.sleep(0.2)
    pytest.fail(f"{command} exited with status {server.returncode}")


async def test_a_second_turn_returns_to_the_server_that_has_the_first(addresses):
    async with (
        epp("up", "--port=0", f"--endpoints={','.join(addresses)}") as command,
        aiohttp.ClientSession(raise_for_status=True) as client,
    ):
        url = (await command.says(r"Send requests to (\S+)"))[1]

        async def say(messages, text):
            messages.append({"role": "user", "content": text})
            body = {"model": "real", "messages": messages, "max_tokens": 8, "temperature": 0}
            reply = await (await client.post(f"{url}/v1/chat/completions", json=body)).json()
            messages.append(reply["choices"][0]["message"])
            return reply

        # By chance, all would find their cache one time in 64.
        for seed in range(CONVERSATIONS):
            messages = []
            story = " ".join(random.Random(seed).choices(WORDS, k=300))
            first = await say(messages, f"{story}\nWhich word came first?")
            second = await say(messages, "And which came last?")
            cached = [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in (first, second)]
            tokens = first["usage"]["prompt_tokens"]
            prefill = [round(r["timings"]["prompt_ms"]) for r in (first, second)]
            print(f"{tokens} tokens; cached {cached}; prefill ms {prefill}")
            assert cached[0] < 0.2 * tokens
            assert cached[1] > 0.9 * tokens
