"""Routing as endpoints and their metrics come and go, through a real Envoy."""

import asyncio
import socket

import pytest

from tests.support.backend import fixed, held, vllm_page
from tests.support.plugins import config_text, entry
from tests.support.stack import connection_manager
from tests.support.waiting import until

pytestmark = pytest.mark.one_transport

DESTINATION = "x-gateway-destination-endpoint"


def hint_from_header(config):
    """What a gateway does: put a subset hint in the metadata."""
    rule = {
        "header": "x-hint",
        "on_header_present": {
            "metadata_namespace": "envoy.lb.subset_hint",
            "key": f"{DESTINATION}-subset",
        },
    }
    kind = "type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config"
    hinter = {"name": "hint", "typed_config": {"@type": kind, "request_rules": [rule]}}
    connection_manager(config)["http_filters"].insert(0, hinter)


async def test_an_empty_pool_gives_503_and_a_flapping_endpoint_is_tracked(either_stack):
    stack = either_stack
    backend = await stack.add_backend()
    plugin, layer = stack.list_endpoints([])
    await stack.start(backends=1, config=config_text(plugin, dataLayer=layer))
    assert await stack.picker.serving("inference-extension")
    for method in ("GET", "POST"):
        reply = await stack.send(method=method)
        assert reply.status == 503
        assert reply.headers["x-llm-d-request-dropped-reason"] == "rejected-no-endpoints"

    for pause in (0, 0.01, 0.1, 0.3, 0.5):
        for listed in ([], [backend]):
            stack.list_endpoints(listed)
            await asyncio.sleep(pause)

    async def served():
        return (await stack.send()).status == 200

    await until(served)
    await stack.scraped()


async def test_ipv6_endpoints_and_subset_hints(either_stack):
    stack = either_stack
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6 loopback")
    six = await stack.add_backend("six", host="::1")
    await stack.start(backends=3, edit=hint_from_header)
    await stack.scraped(six)
    b1 = stack.backends[1]
    for method in ("POST", "GET"):
        for hint, expected in (
            (f"[0:0:0:0:0:0:0:1]:{six.port}", {"six"}),
            ("::1", {"six"}),
            (b1.address, {"b1"}),
            (f"{b1.address}, {six.address}", {"b1", "six"}),
        ):
            assert set(await stack.spread(20, headers={"x-hint": hint}, method=method)) == expected
    lists = {seen.headers[DESTINATION] for seen in six.seen}
    assert lists == {six.address, f"{six.address},{b1.address}"}
    assert (await stack.send(headers={"x-hint": "127.0.0.1:1"})).status == 503


async def test_a_list_of_endpoints_fails_over_in_order(either_stack):
    stack = either_stack
    (stack.directory / "witness.py").write_text(
        "from epp.api import Plugin\n"
        "class Witness(Plugin):\n"
        "    def on_response(self, request, response):\n"
        "        response.set_headers['seen'] = f'{response.endpoint.address} {response.served}'\n"
    )
    picker = entry("max-score-picker", maxNumOfEndpoints=3)
    no_sidelining = entry("endpoint-ejector", enabled=False)
    await stack.start(
        "--metrics-staleness-threshold=1h",
        backends=4,
        config=config_text("queue-scorer", picker, "witness:Witness", no_sidelining),
    )
    third, second, first, _ = stack.backends
    for backend, waiting in zip(stack.backends, (2, 1, 0, 3), strict=True):
        backend.page = vllm_page(waiting)
    await stack.scraped()
    assert await stack.spread(5) == {first.name: 5}
    await first.stop()

    release = asyncio.Event()
    second.handler = held(release)
    sending = stack.launch()
    await until(lambda: second.seen)
    assert (
        second.seen[0].headers[DESTINATION] == f"{first.address},{second.address},{third.address}"
    )
    in_flight = "llm_d_epp_inflight_requests"
    assert await stack.picker.metric(in_flight) == 1
    assert await stack.picker.metric(in_flight, endpoint_name=first.address) == 1
    release.set()
    assert (await sending).headers["seen"] == f"{first.address} {second.address}"


async def test_an_endpoint_without_metrics_is_not_favoured(either_stack):
    stack = await either_stack.start(
        backends=3, config=config_text("queue-scorer", "kv-cache-utilization-scorer")
    )
    a, b, c = stack.backends
    a.page, b.page = vllm_page(2, kv=0.4), vllm_page(4, kv=0.6)
    for page, complaint in (
        (fixed(b"", status=404), "404"),
        (vllm_page().replace("vllm:", "other:"), "vllm:num_requests_waiting"),
    ):
        c.page = page
        await stack.scraped()
        await stack.picker.reaches("llm_d_epp_ready_endpoints", 2)
        await stack.scraped()
        assert await stack.spread(10) == {a.name: 10}
        lines = stack.picker.log.split("\n")
        assert sum(c.address in line and complaint in line for line in lines) == 1
    assert "engineConfigs" in stack.picker.log
    assert await stack.picker.metric("llm_d_epp_datalayer_extract_errors_total") > 0


async def test_every_engine_of_a_pod_and_only_the_newest_adapters_count(either_stack):
    stack = await either_stack.start(config=config_text("queue-scorer", "lora-affinity-scorer"))
    a, b = stack.backends
    b.page = vllm_page(2) + vllm_page(2, engine=1)
    for engines in (
        [vllm_page(0), vllm_page(50, engine=1)],
        [vllm_page(50, engine=1), vllm_page()],
    ):
        a.page = "".join(engines)
        await stack.scraped()
        assert await stack.spread(8) == {b.name: 8}
    assert "lora" not in stack.picker.log

    def adapters(*series):
        template = 'vllm:lora_requests_info{max_lora="1",running_lora_adapters="%s"} %d\n'
        return vllm_page() + "".join(template % each for each in series)

    a.page = adapters(("", 1), ("m", 3), ("other", 2))
    b.page = adapters(("m", 1), ("other", 3), ("", 2))
    await stack.scraped()
    assert await stack.spread(8) == {a.name: 8}


async def test_hanging_scrapes_do_not_hold_up_the_rest(either_stack):
    stack, open_scrapes, most = either_stack, [], []

    async def hang(request):
        port = request.transport.get_extra_info("sockname")[1]
        open_scrapes.append(port)
        most.append(open_scrapes.count(port))
        try:
            await asyncio.sleep(60)
        finally:
            open_scrapes.remove(port)

    for _ in range(20):
        (await stack.add_backend()).page = hang
    await stack.start(backends=22, config=config_text("queue-scorer"))
    a, b = stack.backends[20:]
    for idle, busy in ((a, b), (b, a), (a, b)):
        idle.page, busy.page = vllm_page(0), vllm_page(9)
        await stack.scraped(a, b)
        assert await stack.spread(5) == {idle.name: 5}
    assert len(most) >= 20
    assert max(most) == 1


async def test_a_burst_spreads_while_metrics_are_frozen(either_stack):
    stack = await either_stack.start(backends=8, config=config_text("active-request-scorer"))
    release = asyncio.Event()
    stack.script(held(release))
    tasks = [stack.launch() for _ in range(64)]
    await until(lambda: len(stack.seen) == 64)
    assert [len(backend.seen) for backend in stack.backends] == [8] * 8
    release.set()
    await asyncio.gather(*tasks)


async def test_weighted_picks_follow_the_scores(stack):
    await stack.start(
        backends=3, config=config_text("kv-cache-utilization-scorer", "weighted-random-picker")
    )
    for backend, kv in zip(stack.backends, (0.25, 0.75, 1), strict=True):
        backend.page = vllm_page(kv=kv)
    await stack.scraped()
    counts = await stack.spread(400)
    assert 255 < counts["b0"] < 345  # 300, give or take five deviations
    assert counts["b2"] == 0
