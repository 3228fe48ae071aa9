"""Queueing, priorities and rewrite rules, through a real Envoy."""

import asyncio
import json

import grpc
from aiohttp import web

from tests.support.backend import fixed, held, streamed, vllm_page
from tests.support.internals import SERVICE, self_signed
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
    reply = await urgent
    assert reply.status == 200
    assert int(reply.headers["x-llm-d-flow-queue-duration-ms"]) > 0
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


async def test_sigterm_serves_the_running_the_queued_and_the_late(either_stack):
    stack, release = either_stack, asyncio.Event()
    key, certificate = self_signed()
    (stack.directory / "tls.key").write_bytes(key)
    (stack.directory / "tls.crt").write_bytes(certificate)
    flags = "--drain-timeout=4s", f"--cert-path={stack.directory}", "--enable-cert-reload"
    backend = await start_with_one_slot(stack, *flags)
    picker = stack.picker
    backend.handler = streamed(b"data: 1\n\n", release, b"data: 2\n\n")
    running = stack.launch()
    await until(lambda: backend.seen)
    queued = stack.launch()
    await picker.reaches(QUEUED, 1)
    trust, name = grpc.ssl_channel_credentials(certificate), ("grpc.default_authority", "localhost")
    channel = await stack.enter_async_context(
        grpc.aio.secure_channel(f"127.0.0.1:{picker.grpc_port}", trust, [name])
    )
    idle = channel.stream_stream(f"/{SERVICE}/Process")()
    await picker.reaches("llm_d_epp_extproc_streams_inflight", 3)

    picker.process.terminate()
    await until(lambda: "draining" in picker.log)
    assert not await picker.serving("readiness")
    assert await picker.serving("liveness")
    late = stack.launch()
    await picker.reaches(QUEUED, 2)
    release.set()
    for reply in await asyncio.gather(running, queued, late):
        assert (reply.status, reply.body) == (200, b"data: 1\n\ndata: 2\n\n")
    assert all("x-gateway-destination-endpoint" in seen.headers for seen in backend.seen)
    assert await picker.exited() == 0  # the idle stream does not hold it up
    assert await idle.code() == grpc.StatusCode.OK


async def test_a_drain_has_a_deadline_and_refuses_what_still_waits(either_stack):
    stack = either_stack
    backend = await start_with_one_slot(stack, "--drain-timeout=200ms", "--shutdown-timeout=1s")
    backend.handler = streamed(b"data: 1\n\n", asyncio.Event())
    stack.launch().add_done_callback(lambda task: task.cancelled() or task.exception())
    await until(lambda: backend.seen)
    queued = stack.launch()
    await stack.picker.reaches(QUEUED, 1)
    stack.picker.process.terminate()
    reply = await queued
    assert (reply.status, reply.headers[REASON]) == (503, "rejected-shutting-down")
    assert await stack.picker.exited() == 0


async def test_requests_wait_for_the_servers_in_use_and_go_where_the_room_is(stack):
    first, second, drained = [await stack.add_backend() for _ in range(3)]
    drained.labels = {"epp/draining": "true"}
    discovery, layer = stack.list_endpoints(stack.backends)
    config = config_text(
        discovery,
        entry("concurrency-detector", maxConcurrency=1),
        dataLayer=layer,
        featureGates=["flowControl"],
        flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}},
    )
    await stack.start(config=config)
    first.handler, second.handler = held(asyncio.Event()), held(release := asyncio.Event())
    for _ in range(8):
        stack.launch()
    await stack.picker.reaches(QUEUED, 6)
    release.set()
    await until(lambda: len(stack.seen) == 8)
    assert [len(backend.seen) for backend in stack.backends] == [1, 7, 0]
