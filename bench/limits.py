"""What large input costs, below each limit and past it. Run `python -m bench.limits`.

Each input is read in a process of its own, under a cap on memory and time. Then large bodies
go through Envoy while the tokenizer is stalled, and a stream and health checks are timed.
"""

import asyncio
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import msgspec

from epp.api import ConfigError, Rejected
from epp.core.json_field import with_field
from epp.extproc.usage import EventUsage
from epp.files.documents import decode, parse_documents
from epp.testing import make_plugin, make_request
from epp_plugins.datalayer.metrics.page import Family
from epp_plugins.requestcontrol.prefix.precise import events
from tests.support.backend import Backend, event, held, streamed
from tests.support.plugins import config_text, entry
from tests.support.stack import CHAT, Stack, chat

MEMORY_CAP, SECONDS_CAP = 2 << 30, 20
KB, MB = 1000, 1_000_000


def repeated(start: bytes, item: bytes, end: bytes, size: int) -> bytes:
    return start + item * (size // len(item)) + end


def prompt_of(item: bytes):
    return partial(repeated, b'{"prompt":[', item, b'0],"model":"m"}')


def kv_batch(size: int) -> bytes:
    stored = ["BlockStored", [1], None, [70_000] * (size // 5), 16]
    return msgspec.msgpack.encode([0.0, [stored]])


def read_body(body: bytes) -> None:
    PARSER.parse(make_request(path="/v1/completions", body=body))
    with_field(body, "model", "another")


def read_events(stream: bytes) -> None:
    usage = EventUsage("usage")
    for at in range(0, len(stream), 16_384):
        usage.feed(stream[at : at + 16_384])


def read_page(page: bytes) -> None:
    Family("m").update(page, thorough=True)


def read_kv(batch: bytes) -> None:
    events.packed_tokens(events.decode_event(events.decode_batch(batch).events[0]))


def read_yaml(text: bytes) -> None:
    parse_documents(decode(text, "file"), "file")


PARSER = make_plugin("openai-parser")
BODIES = (60 * KB, 600 * KB, 6 * MB, 60 * MB)
CASES = {
    "Body: text": (read_body, partial(repeated, b'{"prompt":"', b"x", b'","model":"m"}'), BODIES),
    "Body: token ids": (read_body, prompt_of(b"70000,"), BODIES),
    "Body: zeros": (read_body, prompt_of(b"0,"), (390 * KB, 3900 * KB, 60 * MB)),
    "Body: empty lists": (read_body, prompt_of(b"[],"), BODIES),
    "Body: keys": (read_body, partial(repeated, b"{", b'"a":0,', b'"model":"m"}'), BODIES),
    "Body: nesting": (read_body, partial(repeated, b'{"prompt":', b"[", b""), (60 * MB,)),
    "SSE line": (read_events, partial(repeated, b"data:", b"x", b"\n"), (100 * KB, MB, 60 * MB)),
    "Metrics page": (
        read_page,
        partial(repeated, b"", b'm{engine="0",model_name="m"} 1.0\n', b""),
        (30 * KB, 300 * KB, 16 * MB),
    ),
    "KV event": (read_kv, kv_batch, (MB, 10 * MB, 17 * MB)),
    "YAML": (read_yaml, partial(repeated, b"", b"- {a: 1}\n", b""), (80 * KB, 800 * KB, 1100 * KB)),
    "YAML aliases": (
        read_yaml,
        partial(repeated, b"a: &a x:%b\nb: [" % (b"x" * 500_000), b"*a,", b"]"),
        (300 * KB,),
    ),
}


def measure(name: str, size: int) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_CAP, SECONDS_CAP))
    read, make, _ = CASES[name]
    data, outcome, started = make(size), "", time.process_time()
    try:
        read(data)
    except (ConfigError, Rejected, events.Malformed) as error:
        outcome = f"refused: {error}"
    spent = (time.process_time() - started) * 1000
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{name:18} {len(data) / MB:6.2f} MB {spent:7.1f} ms {peak:4} MiB {outcome}", flush=True)


async def disturbance(stack: Stack, name: str, bodies: list[bytes]) -> None:
    arrivals, checks = [], []

    async def listen() -> None:
        async with stack.client.post(CHAT, json=chat(stream=True)) as response:
            async for _ in response.content.iter_any():
                arrivals.append(time.monotonic())

    async def check() -> None:
        while True:
            started = time.monotonic()
            await stack.picker.serving()
            checks.append(time.monotonic() - started)
            await asyncio.sleep(0.02)

    stack.script(streamed(*[event({"text": "a"})] * 6000, pause=0.01))
    tasks = [asyncio.create_task(listen()), asyncio.create_task(check())]
    await asyncio.sleep(1)
    stack.script(streamed(event({})))
    replies = await asyncio.gather(*map(stack.send, bodies))
    await asyncio.sleep(1)
    for task in tasks:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
    gap = max(later - earlier for earlier, later in pairwise(arrivals))
    print(
        f"{name:18} longest token gap {gap * 1000:4.0f} ms, slowest health check "
        f"{max(checks) * 1000:4.0f} ms, statuses {[reply.status for reply in replies]}"
    )


async def through_envoy() -> None:
    loads = {
        "Nothing else": [],
        "4 x 20 MB of text": [json.dumps(chat("x" * 20 * MB)).encode()] * 4,
        "4 x 20 MB of []": [repeated(b'{"model":"m","messages":[', b"[],", b"0]}", 20 * MB)] * 4,
    }
    with tempfile.TemporaryDirectory() as directory:
        # In full duplex every token passes through the picker.
        async with Stack(Path(directory), full_duplex=True) as stack:
            tokenizer = await Backend().start()
            stack.push_async_callback(tokenizer.stop)
            tokenizer.handler = held(asyncio.Event())
            vllm = {"url": f"http://{tokenizer.address}", "timeout": "200ms"}
            producer = entry("token-producer", vllm=vllm)
            await stack.start(config=config_text(producer, "prefix-cache-scorer"))
            for name, bodies in loads.items():
                await disturbance(stack, name, bodies)


def main() -> None:
    print("CPU time, and the peak memory of the whole process", flush=True)
    for name, (_, _, sizes) in CASES.items():
        for size in sizes:
            child = multiprocessing.get_context("fork").Process(target=measure, args=(name, size))
            child.start()
            child.join()
            if child.exitcode:
                sys.exit(f"{name} failed or went over a cap at {size} bytes")
    asyncio.run(through_envoy())


if __name__ == "__main__":
    main()
