"""With no config, through a real Envoy."""

import asyncio
from collections import Counter

import pytest

from tests.support.backend import event, fixed, streamed, vllm_page
from tests.support.internals import read_trace
from tests.support.stack import chat, connection_manager
from tests.support.waiting import until

pytestmark = pytest.mark.one_transport

EJECTED = "llm_d_epp_endpoint_ejected"


async def test_a_shared_system_prompt_spreads_as_load_grows(either_stack):
    stack = await either_stack.start(backends=4)
    # Not an event stream, or this machine's jitter would be learned as the endpoints' speeds.
    stack.script(streamed(b"{", asyncio.Event(), headers={"content-type": "application/json"}))
    used = []
    for number in range(1, 81):
        stack.launch(chat("You are a helpful assistant. " * 300 + str(number), stream=True))
        await until(lambda number=number: len(stack.seen) == number)
        for backend in stack.backends:
            backend.page = vllm_page(running=len(backend.seen))
        used.append(sum(bool(backend.seen) for backend in stack.backends))
    assert (used[2], used[-1]) == (1, 4)
    assert max(len(backend.seen) for backend in stack.backends) <= 30


async def test_a_burst_spreads_evenly(stack):
    await stack.start(backends=8)
    stack.script(streamed(asyncio.Event()))
    for number in range(64):
        stack.launch(chat(f"{number:03} " + "long " * 2000, stream=True))
    await until(lambda: len(stack.seen) == 64)
    assert all(7 <= len(backend.seen) <= 9 for backend in stack.backends)


@pytest.mark.parametrize("fault", ["500", "refused"])
async def test_a_broken_endpoint_is_sidelined_and_probed_back_in(either_stack, fault):
    stack = await either_stack.start(backends=8)
    broken, *healthy = stack.backends
    for backend in healthy:
        backend.handler = streamed(b"data: 1\n\n", pause=0.02)
    if fault == "500":
        broken.handler = fixed(b"{}", status=500)
    else:
        await broken.stop()

    async def user():
        return [(await stack.send()).status for _ in range(50)]

    statuses = Counter(
        s for each in await asyncio.gather(*(user() for _ in range(8))) for s in each
    )
    assert statuses[200] >= (390 if fault == "500" else 400)
    attempts = "llm_d_epp_scheduler_attempts_total"
    assert await stack.picker.metric(attempts, endpoint_name=broken.address) <= 10
    assert await stack.picker.metric(EJECTED, endpoint_name=broken.address) == 1

    broken.reset()
    if fault == "refused":
        await broken.start()

    async def healed():
        await asyncio.gather(*(stack.send() for _ in range(8)))
        return await stack.picker.metric(EJECTED) == 0

    await until(healed, timeout=40)
    stack.script(fixed(b"{}", status=400))
    await stack.spread(40)
    assert await stack.picker.metric("llm_d_epp_ejections_total") == 1


async def test_a_dead_endpoint_is_sidelined_behind_a_proxy_that_does_not_retry(either_stack):
    def no_retries(config):
        host = connection_manager(config)["route_config"]["virtual_hosts"][0]
        del host["routes"][-1]["route"]["retry_policy"]

    stack = await either_stack.start(edit=no_retries)
    await stack.backends[0].stop()
    assert (await stack.spread(60))["b1"] >= 54
    assert await stack.picker.metric(EJECTED) == 1


async def test_a_recorded_trace_keeps_the_sharing_and_no_text(stack):
    path, opening = stack.directory / "trace.jsonl", "confidential " * 400
    await stack.start(f"--record-trace={path}", "--response-sample-rate=0")
    await stack.send(chat(opening))
    stack.script(streamed(*[event({"choices": []})] * 7, b"data: [DONE]\n\n"))
    await stack.send(chat(opening + "more " * 500, stream=True))
    await stack.send(chat(opening, cache_salt="other"))
    await stack.picker.idle()
    stack.picker.process.terminate()
    await stack.picker.exited()
    first, second, salted = read_trace(path)
    assert [r.output_length for r in (first, second)] == [5, 7]
    assert abs(first.input_length - len(opening) / 4) < 10
    assert second.hash_ids[:2] == first.hash_ids[:2] != salted.hash_ids[:2]
    assert "confidential" not in path.read_text()
