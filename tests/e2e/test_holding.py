"""--hold-sessions, through a real Envoy."""

import asyncio

from tests.support.backend import streamed, vllm_page
from tests.support.stack import chat
from tests.support.waiting import until

CACHE = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="2000"} 1.0\n'


async def test_a_held_request_is_served_and_explained(stack):
    backend = await stack.add_backend()
    backend.page = vllm_page() + CACHE
    await stack.start("--hold-sessions", backends=1)
    await stack.scraped()
    history = "tool" * 20_000
    for turn in range(3):
        await stack.send(chat(history + "more" * 100 * turn))
    answered = asyncio.Event()
    stack.script(streamed(answered, b"data: [DONE]\n\n"))
    running = stack.launch(chat(history + "more" * 300, stream=True))
    await until(lambda: len(stack.seen) == 4)

    cold = stack.launch(chat("else" * 15_000, stream=True), headers={"x-request-id": "cold"})
    await stack.picker.reaches("llm_d_epp_flow_control_queue_size", 1)
    assert len(stack.seen) == 4
    answered.set()
    assert [(await each).status for each in (running, cold)] == [200, 200]
    decision = (await stack.picker.get("/debug/decisions/cold")).json()
    assert "It waited for room in a cache for its 15,0" in decision["summary"]
