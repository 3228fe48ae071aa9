"""Queueing, priorities and rewrite rules, through a real Envoy."""

import asyncio
import json

from aiohttp import web

from tests.support.backend import fixed, held, vllm_page
from tests.support.plugins import config_text, entry
from tests.support.waiting import until

QUEUED = "llm_d_epp_flow_control_queue_size"
REASON = "x-llm-d-request-dropped-reason"
OBJECTIVES = [{"name": "high", "priority": 10}, {"name": "low", "priority": -1}]


async def start_with_one_slot(stack, *flags, **flow):
    backend = await stack.add_backend()
    discovery, layer = stack.list_endpoints([backend], objectives=OBJECTIVES)
    config = config_text(
        discovery,
        entry("concurrency-detector", maxConcurrency=1),
        dataLayer=layer,
        featureGates=["flowControl"],
        flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}, **flow},
    )
    await stack.start(*flags, backends=1, config=config)
    return backend


async def test_high_priority_takes_the_next_slot_and_leavers_free_their_places(either_stack):
    stack, slots = either_stack, asyncio.Semaphore(0)
    backend = await start_with_one_slot(stack)

    async def answer(_):
        await slots.acquire()
        return web.json_response({})

    backend.handler = answer
    flood = [stack.launch(headers={"x-llm-d-inference-objective": "low"}) for _ in range(200)]
    await stack.picker.reaches(QUEUED, 199)
    urgent = stack.launch(headers={"x-gateway-inference-objective": "high"})
    await stack.picker.reaches("inference_extension_flow_control_queue_size", 1, priority="10")
    slots.release()
    await until(lambda: len(backend.seen) == 2)
    assert backend.seen[1].headers["x-gateway-inference-objective"] == "high"
    for task in flood:
        task.cancel()
    await stack.picker.reaches(QUEUED, 0)
    slots.release()
    assert (await urgent).status == 200
    await stack.picker.idle()
    assert len(backend.seen) == 2


async def test_overload_is_429_for_a_busy_pool_and_503_for_an_empty_one(either_stack):
    stack = either_stack
    backend = await start_with_one_slot(stack, maxRequests=1, defaultRequestTTL="1s")
    backend.handler = held(asyncio.Event())
    occupant = stack.launch()
    await until(lambda: backend.seen)

    async def outcomes():
        replies = await asyncio.gather(stack.send(), stack.send())
        return sorted((r.status, r.headers[REASON], "retry-after" in r.headers) for r in replies)

    assert await outcomes() == [
        (429, "rejected-saturated", True),
        (429, "rejected-ttl-expired", True),
    ]
    occupant.cancel()
    stack.list_endpoints([])
    await stack.picker.reaches("llm_d_epp_ready_endpoints", 0)
    assert await outcomes() == [(503, "rejected-no-endpoints", False)] * 2


async def test_slow_metrics_do_not_halt_a_healthy_pool(either_stack):
    async def slow_page(_):
        await asyncio.sleep(1)
        return web.Response(text=vllm_page())

    stack = either_stack
    (await stack.add_backend()).page = slow_page
    await stack.start(backends=1, config=config_text(featureGates=["flowControl"]))
    assert await stack.spread(50) == {"b0": 50}
    waits = "llm_d_epp_flow_control_request_queue_duration_seconds_bucket"
    assert await stack.picker.metric(waits, le="0.5") == 50
    await stack.picker.reaches("llm_d_epp_flow_control_stale_endpoints", 1)


async def test_a_catch_all_rule_gives_a_model_to_a_body_without_one(either_stack):
    stack = either_stack
    backend = await stack.add_backend()
    rewrites = [{"name": "all", "rules": [{"targets": [{"modelRewrite": "served"}]}]}]
    discovery, layer = stack.list_endpoints([backend], rewrites=rewrites, objectives=OBJECTIVES)
    config = config_text(discovery, dataLayer=layer, requestHandler={"propagatePriority": True})
    await stack.start(backends=1, config=config)
    backend.handler = fixed(b'{"model":"served"}')
    assert (await stack.send(b'{"messages": []}')).json() == {"model": "served"}
    assert backend.seen[0].body == b'{"priority":0,"model":"served","messages": []}'
    assert backend.seen[0].headers["content-length"] == str(len(backend.seen[0].body))

    reply = await stack.send(headers={"x-llm-d-inference-objective": "high"})
    assert reply.json() == {"model": "m"}
    assert json.loads(backend.seen[1].body)["priority"] == 10
    name = "llm_d_epp_model_rewrite_decisions_total"
    assert await stack.picker.metric(name, model_rewrite_name="all", target_model="served") == 2
