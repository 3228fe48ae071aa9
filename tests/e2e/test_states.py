"""What scrapes, health checks and discovery say of an endpoint, through a real Envoy."""

import asyncio

import pytest
from aiohttp import web

from tests.support.backend import fixed, held, vllm_page
from tests.support.plugins import config_text, entry
from tests.support.stack import chat, replace_file
from tests.support.waiting import until

pytestmark = pytest.mark.one_transport

TURNS = "round-robin-picker"
LOADING = fixed(b'{"error":{"code":503,"message":"Loading model"}}', status=503)
ABSENT = fixed(b"", status=404)


async def status(stack):
    return (await stack.picker.get("/debug/state")).json()


async def states(stack):
    return {e["address"]: e["state"] for e in (await status(stack))["endpoints"]}


async def becomes(stack, backend, state):
    async def reached():
        return (await states(stack)).get(backend.address) == state

    await until(reached, what=f"{backend.name} to be {state}")


def sleep_page(awake):
    series = {"awake": awake, "weights_offloaded": 1 - awake, "discard_all": 0}
    line = 'vllm:engine_sleep_state{engine="0",model_name="m",sleep_state="%s"} %.1f\n'
    return vllm_page() + "".join(line % each for each in series.items())


async def test_a_server_is_served_once_it_has_loaded_and_checked_again_after_an_outage(stack):
    slow, bare, well = [await stack.add_backend(name) for name in ("slow", "bare", "well")]
    slow.health = slow.page = slow.handler = LOADING
    bare.health = bare.page = ABSENT
    await stack.start(config=config_text(TURNS))
    assert await stack.spread(6) == {"bare": 3, "well": 3}
    slow.reset()
    await becomes(stack, slow, "ready")
    assert (await stack.spread(6))["slow"] == 2

    await slow.stop()
    await becomes(stack, slow, "unreachable")  # with no request to tell
    slow.health = LOADING
    await slow.start()
    await becomes(stack, slow, "loading")
    assert await stack.spread(6) == {"bare": 3, "well": 3}
    slow.reset()
    await becomes(stack, slow, "ready")
    assert (bare.health_checks, well.health_checks) == (1, 1)


async def test_a_newcomer_waits_for_its_check_and_a_leaver_drains(stack):
    old, new, busy = [await stack.add_backend(name) for name in ("old", "new", "busy")]
    discovery, layer = stack.list_endpoints([old])
    await stack.start(config=config_text(discovery, TURNS, dataLayer=layer))
    new.health = LOADING
    stack.list_endpoints([old, new])
    await becomes(stack, new, "loading")
    assert await stack.spread(4) == {"old": 4}

    release = asyncio.Event()
    old.handler = held(release)
    busy.health = busy.page = held(asyncio.Event())
    sending = stack.launch()
    await until(lambda: len(old.seen) == 5)
    stack.list_endpoints([new, busy])
    await becomes(stack, old, "draining")
    await becomes(stack, busy, "ready")
    assert await stack.spread(4) == {"busy": 4}
    release.set()
    assert (await sending).status == 200
    await becomes(stack, old, None)


async def test_a_sleeping_server_gets_nothing_unless_sidelining_is_off(stack):
    await stack.start(config=config_text(TURNS))
    sleeper, other = stack.backends
    for awake, state, share in ((0, "asleep", 0), (1, "ready", 2), (0, "asleep", 0)):
        sleeper.page = sleep_page(awake)
        await becomes(stack, sleeper, state)
        assert (await stack.spread(4))[sleeper.name] == share
    await other.stop()
    await becomes(stack, other, "unreachable")
    replace_file(stack.config_file, config_text(TURNS, entry("endpoint-ejector", enabled=False)))
    await becomes(stack, sleeper, "ready")
    await stack.scraped(sleeper)
    assert set((await states(stack)).values()) == {"ready"}


async def test_a_dead_metrics_port_says_nothing_of_the_serving_port(stack):
    await stack.start(config=config_text(TURNS))
    served, dead = stack.backends
    await dead.stop()
    await becomes(stack, dead, "unreachable")
    source = entry("metrics-data-source", port=dead.port)
    replace_file(stack.config_file, config_text(TURNS, source))
    await until(lambda: f"of {served.address}: GET /metrics could not connect" in stack.picker.log)
    assert await states(stack) == {served.address: "ready", dead.address: "unreachable"}


async def test_an_idle_pool_with_frozen_gauges_serves(stack):
    backend = await stack.add_backend()
    backend.page, backend.frozen = vllm_page(waiting=30, running=8, kv=0.95), True
    extractor = entry("core-metrics-extractor", doubtAfter="500ms")
    await stack.start(backends=1, config=config_text(extractor, featureGates=["flowControl"]))
    await until(lambda: "are frozen" in stack.picker.log)
    assert await stack.spread(10) == {backend.name: 10}
    backend.page = vllm_page(waiting=31, running=8, kv=0.95)
    await until(lambda: "believed again" in stack.picker.log)


async def test_a_page_behind_a_redirect_and_a_key_is_read_and_the_key_stays_secret(stack):
    async def page(request):
        if request.headers.get("authorization") != "Bearer sesame-1":
            return web.Response(status=401)
        if not request.query:
            raise web.HTTPTemporaryRedirect("/metrics?all")
        return web.Response(text=vllm_page(waiting=3))

    (await stack.add_backend()).page = page
    config = config_text(entry("metrics-data-source", apiKeyEnv="SERVER_KEY"))
    await stack.start("-v=4", backends=1, config=config, env={"SERVER_KEY": "sesame-1"})
    await stack.picker.reaches("llm_d_epp_per_endpoint_queue_size", 3)
    assert "sesame" not in f"{await status(stack)}{stack.picker.log}"


async def test_discovery_alone_gets_the_default_policy_and_outlives_an_error_page(stack):
    backends = [await stack.add_backend() for _ in range(4)]
    discovery, layer = stack.list_endpoints(backends)
    await stack.start(config=config_text(discovery, dataLayer=layer))
    assert "the default policy is used" in stack.picker.log
    assert len(await stack.spread(8, chat("the same words " * 500))) == 1

    async def problem():
        return "".join(banner["text"] for banner in (await status(stack))["banners"])

    replace_file(stack.directory / "endpoints.json", '{"error":"forbidden"}')
    assert "the old list is in use" in await until(problem)
    await until(lambda: "has no key endpoints" in stack.picker.log)
    assert (len(await states(stack)), (await stack.send()).status) == (4, 200)
    stack.list_endpoints(backends[1:])
    await becomes(stack, backends[0], None)
    assert not await problem()
