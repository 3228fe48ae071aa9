"""Plugins that talk to sidecars and clients through headers, behind a real Envoy."""

import asyncio
from base64 import b64decode

import pytest

from tests.support.backend import streamed
from tests.support.plugins import config_text, entry
from tests.support.stack import chat
from tests.support.waiting import until

pytestmark = pytest.mark.one_transport

PREFILLER, ENCODERS = "x-prefiller-host-port", "x-encoder-hosts-ports"
STAGES = ("decode", "prefill", "encode")


async def start_stages(stack):
    for name in (*STAGES, "encode2"):
        await stack.add_backend(name, labels={"llm-d.ai/role": name.rstrip("2")})
    discovery, layer = stack.list_endpoints(stack.backends)
    config = config_text(
        discovery,
        *(f"{stage}-filter" for stage in STAGES),
        entry("max-score-picker", maxNumOfEndpoints=2),
        "inflight-load-producer",
        entry("prefix-based-pd-decider", "long", nonCachedTokens=100),
        entry("always-disagg-multimodal-decider", "media"),
        entry("disagg-profile-handler", deciders={"prefill": "long", "encode": "media"}),
        dataLayer=layer,
        schedulingProfiles=[{"name": s, "plugins": [{"pluginRef": f"{s}-filter"}]} for s in STAGES],
    )
    await stack.start("--response-sample-rate=0", config=config)
    return stack.backends


async def test_stage_headers_are_the_pickers_and_never_the_clients(either_stack):
    stack = either_stack
    decode, prefill, *encoders = await start_stages(stack)
    renamed = {name: name.replace("x-", "x-llm-d-", 1) for name in (PREFILLER, ENCODERS)}
    forged = dict.fromkeys((*renamed, *renamed.values()), decode.address)

    async def seen(content):
        assert (await stack.send(chat(content), headers=forged)).backend == "decode"
        got = decode.seen[-1].headers
        assert all(got.get(old) == got.get(new) for old, new in renamed.items())
        return {name: got[name] for name in renamed if name in got}

    assert await seen("short") == {}
    assert await seen("long " * 200) == {PREFILLER: prefill.address}
    assert await seen("long " * 200) == {}  # decode has it now
    headers = await seen([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}])
    assert headers[PREFILLER] == prefill.address
    assert set(headers[ENCODERS].split(",")) == {e.address for e in encoders}

    for prefix in "llm_d_epp", "llm_d_inference_scheduler":
        for name, decision, count in (
            ("disagg", "decode-only", 2),
            ("disagg", "encode-prefill-decode", 1),
            ("pd", "prefill-decode", 2),
        ):
            metric = f"{prefix}_{name}_decision_total"
            await stack.picker.reaches(metric, count, decision_type=decision, model_name="m")
    await stack.picker.idle()


async def test_prefill_load_is_released_while_decode_streams_on(either_stack):
    stack = either_stack
    decode, *_ = await start_stages(stack)
    first, last = asyncio.Event(), asyncio.Event()

    async def answer(request):
        await first.wait()
        return await streamed(b"data: {}\n\n", last)(request)

    decode.handler = answer
    reply = stack.launch(chat("long " * 200, stream=True))
    await until(lambda: decode.seen)
    await stack.picker.reaches("llm_d_epp_inflight_requests", 1, endpoint_name="prefill")
    first.set()
    await stack.picker.reaches("llm_d_epp_inflight_requests", 0, endpoint_name="prefill")
    await stack.picker.reaches("llm_d_epp_inflight_tokens", 0, endpoint_name="prefill")
    await stack.picker.reaches("llm_d_epp_inflight_requests", 1, endpoint_name="decode")
    last.set()
    assert (await reply).status == 200
    await stack.picker.idle()


async def test_data_parallel_requests_reach_the_primary_port(either_stack):
    stack = either_stack
    primary = await stack.add_backend("primary")
    stack.backends.remove(primary)  # it need not be an endpoint
    handler = entry("data-parallel-profile-handler", primaryPort=primary.port)
    await stack.start(config=config_text(handler, "header-based-testing-filter"))
    for picked in stack.backends * 3:
        reply = await stack.send(headers={"test-epp-endpoint-selection": picked.address})
        assert reply.backend == primary.name
        assert primary.seen[-1].headers["x-data-parallel-host-port"] == picked.address


async def test_a_session_token_leads_back_to_its_endpoint(either_stack):
    stack = await either_stack.start(backends=3, config=config_text("session-affinity-filter"))
    first = await stack.send()
    token = {"x-session-token": first.headers["x-session-token"]}
    assert b"/" in b64decode(token["x-session-token"])
    assert await stack.spread(12, headers=token) == {first.backend: 12}
    listing = await stack.send(path="/v1/models", method="GET", headers=token)
    assert listing.status == 200
    assert "x-session-token" not in listing.headers


async def test_the_conformance_pair_steers_and_reports(either_stack):
    config = config_text("header-based-testing-filter", "destination-endpoint-served-verifier")
    stack = await either_stack.start(config=config)
    for backend in stack.backends:
        reply = await stack.send(headers={"test-epp-endpoint-selection": backend.address})
        assert reply.backend == backend.name
        assert reply.headers["x-conformance-test-served-endpoint"] == backend.address
    assert (await stack.send()).status == 503
