"""token-producer asking engines for tokens."""

import asyncio
import inspect
import json
import ssl
import struct
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from aiohttp import web

from epp.api import TOKENS, ConfigError, Endpoint, Request
from tests.support.backend import Backend, fixed, held
from tests.support.certificates import Authority
from tests.support.flights import Rig
from tests.support.internals import Runtime, build_pipeline, engines, load_config_text, read_request
from tests.support.plugins import config_text, entry, make, pipeline, written
from tests.support.stack import CHAT, Stack, chat
from tests.support.waiting import until

CAPTURES = Path(__file__).parents[3] / "shared/captures/vllm"
RENDER, COMPLETIONS = f"{CHAT}/render", "/v1/completions"
IDS = [7, 8, 70000]
RENDERS = {RENDER: {"token_ids": IDS, "features": None}}
TOKENIZES = {"/tokenize": {"count": 3, "tokens": IDS}}


def routes(replies, otherwise=403):
    async def handle(request):
        reply = replies.get(request.path)
        return web.json_response(reply, status=200 if reply else otherwise)

    return handle


def ids(tokens):
    return [list(struct.unpack(f"<{len(p) // 4}I", p)) for p in tokens.prompts]


class Fleet(AsyncExitStack):
    async def server(self, handler, tls=None):
        backend = await Backend().start(tls)
        self.push_async_callback(backend.stop)
        backend.handler = handler
        return backend

    def start(self, *pool, **parameters):
        self.rig = Rig(
            entry("token-producer", **(parameters or {"vllm": {}})),
            "queue-scorer",
            endpoints=[Endpoint(f"e{b.port}", b.host, b.port) for b in pool],
        )
        self.push_async_callback(self.rig.runner.close)

    async def tokens(self, body=None, path=CHAT, headers=None):
        runner = self.rig.runner
        request = Request(headers or {}, json.dumps(body or chat()).encode(), path=path)
        read_request(request, runner.pipeline.parser_for(path), runner.pipeline, runner.runtime)
        await runner.pipeline.produce(request, self.rig.endpoints)
        assert not self.rig.counts("plugin_errors_total")
        return written(runner.pipeline.plugins["token-producer"], TOKENS, request)

    @property
    def results(self):
        return {labels[1]: n for labels, n in self.rig.counts("tokenizations_total").items()}


@pytest.fixture
async def fleet():
    async with Fleet() as made:
        yield made


def test_only_asking_an_engine_awaits():
    for parameters, awaits in (({}, False), ({"modelName": "m"}, True)):
        [step] = pipeline(entry("token-producer", **parameters), "random-picker").producers
        assert inspect.iscoroutinefunction(step.method) == awaits


@pytest.mark.skipif(not CAPTURES.exists(), reason="the captures are not here")
@pytest.mark.parametrize("name", ["chat-render", "tokenize-chat", "tokenize-prompt"])
async def test_a_real_engines_replies(fleet, name):
    asked = json.loads((CAPTURES / "index.json").read_text())[f"{name}.json"]
    reply = json.loads((CAPTURES / f"{name}.json").read_text())
    server = await fleet.server(routes({asked["path"]: reply}))
    fleet.start(server)
    found = await fleet.tokens(asked["request"], CHAT if "chat" in name else COMPLETIONS)
    assert (ids(found), found.exact) == ([reply.get("tokens") or reply["token_ids"]], True)
    assert json.loads(server.seen[-1].body) == asked["request"]


async def test_what_decides_the_tokens_is_passed_on_and_the_key_stays_in_the_pool(fleet):
    engine, renderer = [await fleet.server(routes(RENDERS)) for _ in range(2)]
    kept = chat(tools=[{"type": "function"}], chat_template_kwargs={"thinking": False})
    headers = {"authorization": "Bearer k", "x-llm-d-model-name-rewrite": "adapter"}
    for url in "", f"http://{renderer.address}/":
        fleet.start(engine, modelName="base", vllm={"url": url})
        found = await fleet.tokens({**kept, "stream": True}, headers=headers)
        assert (ids(found), found.exact, fleet.results) == ([IDS], True, {"ok": 1})
    (in_pool,), (outside,) = engine.seen, renderer.seen
    assert json.loads(in_pool.body) == {**kept, "model": "adapter"}
    assert json.loads(outside.body) == {**kept, "model": "base"}
    assert in_pool.headers["authorization"] == "Bearer k"
    assert "authorization" not in outside.headers


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"reasoning_effort": None}, None),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none", "enable_thinking": False}),
        ({"documents": [{}], "chat_template_kwargs": {"a": 1}}, {"a": 1, "documents": [{}]}),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            {"reasoning_effort": "low", "enable_thinking": False},
        ),
    ],
)
async def test_tokenize_gets_what_the_chat_route_gives_its_template(fleet, fields, arguments):
    server = await fleet.server(routes(TOKENIZES))
    fleet.start(server)
    assert ids(await fleet.tokens(chat(**fields))) == [IDS]
    assert json.loads(server.seen[-1].body).get("chat_template_kwargs") == arguments


@pytest.mark.parametrize("status", [403, 404])
async def test_each_server_is_remembered_to_refuse_render(fleet, status):
    old, new = await fleet.server(routes(TOKENIZES, status)), await fleet.server(routes(RENDERS))
    fleet.start(old, new)
    for _ in range(20):
        assert ids(await fleet.tokens()) == [IDS]
    assert [seen.path for seen in old.seen].count(RENDER) == 1
    assert len(old.seen) > 2 < len(new.seen)


async def test_batches_sglangs_own_api_and_token_ids(fleet):
    server = await fleet.server(routes(TOKENIZES))
    fleet.start(server)
    assert ids(await fleet.tokens({"prompt": ["a", "b"]}, COMPLETIONS)) == [IDS, IDS]
    assert ids(await fleet.tokens({"prompt": [1, 2]}, COMPLETIONS)) == [[1, 2]]
    assert [json.loads(seen.body)["prompt"] for seen in server.seen] == [["a", "b"], "a", "b"]
    parsers = {"parsers": [{"pluginRef": "sglanghttp-parser"}]}
    fleet.rig = Rig(
        entry("token-producer", vllm={}),
        "sglanghttp-parser",
        endpoints=[Endpoint("a", server.host, server.port)],
        requestHandler=parsers,
    )
    fleet.push_async_callback(fleet.rig.runner.close)
    assert ids(await fleet.tokens({"text": "c"}, "/generate")) == [IDS]
    assert json.loads(server.seen[-1].body)["prompt"] == "c"


async def test_different_images_get_different_tokens(fleet):
    server = await fleet.server(None)
    fleet.start(server)
    found = []
    for digest in "ab":
        spans = {"image": [{"offset": 1, "length": 2}]}
        features = {"mm_hashes": {"image": [digest]}, "mm_placeholders": spans}
        server.handler = routes({RENDER: {"token_ids": [1, 9, 9, 2], "features": features}})
        tokens = await fleet.tokens(chat([{"type": "image_url", "image_url": {"url": digest}}]))
        assert (tokens.exact, list(tokens.media.values())) == (False, ["image"])
        found += ids(tokens)
    assert found[0] != found[1]
    assert found[0][::3] == found[1][::3] == [1, 2]


@pytest.mark.parametrize(
    ("handler", "reason"),
    [
        (fixed(b"", 500), "server_error"),
        (fixed(b"<html>"), "bad_reply"),
        (fixed(b'{"token_ids": []}'), "bad_reply"),
        (held(asyncio.Event()), "timeout"),
    ],
)
async def test_a_failing_server_is_paused_and_probed(fleet, handler, reason):
    server = await fleet.server(handler)
    fleet.start(server, vllm={"timeout": "500ms" if reason == "timeout" else "20s"})
    for _ in range(5):
        found = await fleet.tokens()
        assert found.count
        assert not found.exact
    assert fleet.results == {reason: 3, "paused": 2}
    server.handler = routes(RENDERS)
    fleet.rig.runtime.now.time += engines.PAUSE_SECONDS
    assert [(await fleet.tokens()).exact for _ in range(2)] == [True, True]


@pytest.mark.parametrize("status", [400, 401, 404])
async def test_one_clients_mistakes_cost_the_others_nothing(fleet, status):
    server = await fleet.server(fixed(b"{}", status))
    fleet.start(server)
    for _ in range(5):
        await fleet.tokens()
    server.handler = routes(RENDERS)
    await fleet.tokens()
    assert fleet.results == {"refused": 5, "ok": 1}


async def test_dead_and_ejected_endpoints_are_passed_over(fleet):
    ejected, dead, good = [await fleet.server(routes(RENDERS)) for _ in range(3)]
    await dead.stop()
    fleet.start(ejected, dead, good)
    fleet.rig.runtime.pool.health.report("test", fleet.rig.endpoints[0], "failing")
    for _ in range(12):
        await fleet.tokens()
    assert (fleet.results, len(good.seen)) == ({"ok": 12}, 12)


async def test_the_engines_stand_in_for_an_absent_sidecar(fleet, caplog):
    engine, sidecar = [await fleet.server(routes(RENDERS)) for _ in range(2)]
    await sidecar.stop()
    fleet.start(engine, vllm={"url": f"http://{sidecar.address}"})
    for _ in range(4):
        assert (await fleet.tokens()).exact
        fleet.rig.runtime.now.time += 3
    assert caplog.text.count("no tokenizer sidecar") == 1
    await sidecar.start()
    fleet.rig.runtime.now.time += engines.PAUSE_SECONDS
    await fleet.tokens()
    assert (len(engine.seen), len(sidecar.seen)) == (4, 1)


async def test_bounds_and_retirement(fleet, monkeypatch):
    monkeypatch.setattr(engines, "MAX_CALLS", 1)
    monkeypatch.setattr(engines, "MAX_REPLY_BYTES", 100)
    server = await fleet.server(routes({RENDER: {"token_ids": IDS * 100}}))
    fleet.start(server, vllm={"timeout": "30s"})
    await fleet.tokens()
    server.handler = held(asyncio.Event())
    waiting = asyncio.create_task(fleet.tokens())
    await until(lambda: len(server.seen) == 2)
    await fleet.tokens()
    await fleet.rig.runner.close()
    assert (await waiting).count
    assert (await fleet.tokens()).count
    assert fleet.results == {"too_large": 1, "busy": 1, "stopped": 2}


async def test_a_named_server_gets_the_key_once_it_asks_for_one(fleet):
    async def guarded(request):
        known = request.headers.get("authorization") == "Bearer k"
        return await (routes(RENDERS) if known else fixed(b"", 401))(request)

    server = await fleet.server(guarded)
    fleet.start(vllm={"url": f"http://{server.address}"})
    for key in "k", "k", "wrong":
        await fleet.tokens(headers={"authorization": f"Bearer {key}"})
    sent = [seen.headers.get("authorization") for seen in server.seen]
    assert sent == [None, "Bearer k", "Bearer k", "Bearer wrong"]
    assert fleet.results == {"ok": 2, "refused": 1}


async def test_discovered_endpoints_take_turns_on_the_ports_of_their_rules(fleet):
    sidecar, decode, prefill, other = [await fleet.server(routes(RENDERS)) for _ in range(4)]
    rules = [
        {"selector": {"matchLabels": {"role": "decode"}}, "basePort": decode.port - 1},
        {
            "selector": {"matchExpressions": [{"key": "role", "operator": "Exists"}]},
            "basePort": prefill.port,
        },
    ]
    pool = [
        Endpoint("d-rank-1", sidecar.host, sidecar.port, labels={"role": "decode"}, pod="d"),
        Endpoint("p", prefill.host, prefill.port, labels={"role": "prefill"}),
        Endpoint("unmatched", other.host, other.port),
    ]
    producer = entry("token-producer", vllm={"endpointDiscovery": {"portRules": rules}})
    fleet.rig = Rig(producer, endpoints=pool)
    fleet.push_async_callback(fleet.rig.runner.close)
    for turn in range(1, 7):
        await fleet.tokens()
        assert (len(decode.seen), len(prefill.seen)) == ((turn + 1) // 2, turn // 2)
    assert sidecar.seen == other.seen == []


@pytest.mark.parametrize(
    ("status", "asked", "result"),
    [(408, 2, "overloaded"), (429, 2, "overloaded"), (503, 2, "server_error"), (400, 1, "refused")],
)
async def test_one_other_endpoint_is_asked_if_it_may_do_better(fleet, status, asked, result):
    servers = [await fleet.server(fixed(b"", status)) for _ in range(3)]
    fleet.start(*servers, vllm={"endpointDiscovery": {}})
    await fleet.tokens()
    assert [len(server.seen) for server in servers] == [1] * asked + [0] * (3 - asked)
    assert fleet.results == {result: 1}


async def test_an_attempts_timeout_leaves_time_for_another(fleet):
    stalled, good = await fleet.server(held(asyncio.Event())), await fleet.server(routes(RENDERS))
    discovery = {"attemptTimeout": "500ms", "loadBalancer": {"type": "round-robin"}}
    fleet.start(stalled, good, vllm={"timeout": "10m", "endpointDiscovery": discovery})
    assert ids(await fleet.tokens()) == [IDS]
    assert len(stalled.seen) == 1


async def test_media_never_get_less_time_than_text(fleet):
    fleet.start(await fleet.server(fixed(b"", 400)), vllm={"mmTimeout": "1ns"})
    await fleet.tokens(chat([{"type": "image_url", "image_url": {"url": "a"}}]))
    assert fleet.results == {"refused": 1}


async def test_tls_to_a_named_server_follows_its_files(fleet, tmp_path, monkeypatch):
    authority = Authority(tmp_path)
    tls = authority.serving("127.0.0.1")
    tls.load_verify_locations(authority.file)
    tls.verify_mode = ssl.CERT_REQUIRED
    url = f"https://{(await fleet.server(routes(RENDERS), tls)).address}"
    certificate, key = map(str, authority.issue("picker"))
    own = {"clientCertPath": certificate, "clientKeyPath": key}
    trust = {"caCertPath": str(authority.file)}
    for keys, result in [
        (own | trust, "ok"),
        (own | {"insecureSkipVerify": True}, "ok"),
        (own, "unreachable"),
        (trust, "unreachable"),
    ]:
        fleet.start(vllm={"url": url, **keys})
        await fleet.tokens()
        assert fleet.results == {result: 1}

    async def is_exact():
        fleet.rig.runtime.now.time += 60  # past any pause
        return (await fleet.tokens()).exact

    monkeypatch.setattr(engines, "CERTIFICATE_REFRESH_SECONDS", 0.05)
    trusted = Authority(tmp_path, "old").file
    fleet.start(vllm={"url": url, "caCertPath": str(trusted), **own})
    assert not await is_exact()
    trusted.write_bytes(authority.file.read_bytes())
    await until(is_exact)


LIMITS = {"max_tokens": 9, "max_completion_tokens": 9, "min_tokens": 5}


@pytest.mark.parametrize(
    ("keys", "fields", "changed"),
    [
        ({"prefillOnly": True}, {}, {"max_tokens": 1}),
        ({"prefillOnly": True}, LIMITS, dict(zip(LIMITS, (1, 1, 0), strict=True))),
        ({"prefillOnly": True}, {**LIMITS, "truncate_prompt_tokens": -1}, {}),
        ({"prefillOnly": True}, {"max_output_tokens": 9, "truncation": "auto"}, {}),
        (
            {"prefillOnly": True},
            {"max_output_tokens": 9, "truncation": "disabled", "truncate_prompt_tokens": None},
            {"max_output_tokens": 1, "max_tokens": 1},
        ),
        ({"omitMMKwargs": True}, LIMITS, {"return_mm_kwargs": False, "mm_payload": "none"}),
    ],
)
async def test_what_changes_in_the_render_copy(fleet, keys, fields, changed):
    server = await fleet.server(routes(RENDERS))
    fleet.start(server, vllm=keys)
    await fleet.tokens(body := chat(**fields))
    assert json.loads(server.seen[0].body) == body | changed


@pytest.mark.parametrize("api", ["messages", "responses"])
@pytest.mark.parametrize(
    ("mode", "has", "asked", "exact"),
    [
        ("auto", "own chat", "own own", True),
        ("auto", "chat", "own chat chat", False),
        ("auto", "tokenize", "own chat tokenize tokenize", False),
        ("native", "chat", "own own", False),
        ("legacy", "own chat", "chat chat", True),
    ],
)
async def test_render_modes(fleet, api, mode, has, asked, exact):
    paths = {"own": f"/v1/{api}/render", "chat": RENDER, "tokenize": "/tokenize"}
    reply = {"token_ids": IDS, "tokens": IDS}
    server = await fleet.server(routes({paths[name]: reply for name in has.split()}, 404))
    fleet.start(server, vllm={f"{api}RenderMode": mode})
    for _ in range(2):
        found = await fleet.tokens(chat(input="hello"), f"/v1/{api}")
    assert [seen.path for seen in server.seen] == [paths[name] for name in asked.split()]
    assert (ids(found) == [IDS], found.exact) == (mode != "native", exact)


SCHEMA = {"type": "object", "properties": {"z": {}, "a": {}}}
PICTURE = "data:image/png;base64,AAAA"
SAME_CONVERSATION = {
    "messages": {
        "system": [{"text": "x-anthropic-billing-header: 1"}, {"text": "Be brief."}],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "Look."},
                    {"type": "image", "source": {"media_type": "image/png", "data": "AAAA"}},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {"z": 1}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}],
            },
        ],
    },
    "responses": {
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
        "input": [
            {
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "Look."},
                    {"type": "input_image", "image_url": PICTURE},
                ],
            },
            {"type": "reasoning", "summary": [], "content": [{"text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"z": 1}'},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
        ],
    },
}


@pytest.mark.parametrize("api", SAME_CONVERSATION)
async def test_a_conversation_is_translated_to_chat(fleet, api):
    server = await fleet.server(routes(RENDERS))
    fleet.start(server, vllm={f"{api}RenderMode": "legacy"})
    await fleet.tokens({"model": "m", **SAME_CONVERSATION[api]}, f"/v1/{api}")
    sent = json.loads(server.seen[0].body)
    image = {"type": "image_url", "image_url": {"url": PICTURE}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"z": 1}'}}
    assert sent["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Look."}, image]},
        {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    assert json.dumps(sent["tools"]) == json.dumps([tool])  # a template keeps the keys' order


@pytest.mark.parametrize(
    "fields",
    [
        {"input": "a", "previous_response_id": "r"},
        {"input": "a", "tools": [{"type": "web_search"}]},
        {"input": [{"type": "item_reference", "id": "i"}]},
        {"input": ["a"]},
        {"input": "," * 100_001},
    ],
)
async def test_what_cannot_be_translated_is_estimated(fleet, fields):
    server = await fleet.server(routes(RENDERS))
    fleet.start(server, vllm={"responsesRenderMode": "legacy"})
    assert (await fleet.tokens(fields, "/v1/responses")).count
    assert (server.seen, fleet.results) == ([], {"unsupported": 1})


@pytest.mark.parametrize(
    ("vllm", "said"),
    [
        ({"url": "http://a", "endpointDiscovery": {}}, "keep one"),
        ({"insecureSkipVerify": True, "endpointDiscovery": {}}, "TLS keys are for url"),
        ({"url": "https://a", "clientKeyPath": "k"}, "set both or neither"),
        ({"url": "https://a", "caCertPath": "absent.pem"}, "cannot load caCertPath"),
        ({"endpointDiscovery": {"loadBalancer": {"type": "random"}}}, "round-robin"),
    ],
)
def test_keys_that_do_not_fit(vllm, said):
    with pytest.raises(ConfigError, match=said):
        make("token-producer", vllm=vllm)


@pytest.mark.parametrize(
    "vllm",
    [
        {"endpointDiscovery": {"discoverModelLimits": True}},
        {"url": "http://a", "insecureSkipVerify": True},
        {"url": "https://a", "insecureSkipVerify": True, "caCertPath": "ca.pem"},
    ],
)
def test_keys_without_effect_say_so(vllm):
    loaded = load_config_text(config_text(entry("token-producer", vllm=vllm)), "epp.yaml")
    build_pipeline(loaded, Runtime())
    assert "no effect" in str(loaded.report.warnings)


@pytest.mark.parametrize("url", ["render:8000", "http://", "http://a:port", "unix:///socket"])
def test_a_bad_url_is_a_config_error(url):
    with pytest.raises(ConfigError, match="url"):
        make("token-producer", vllm={"url": url})


def test_the_old_sidecar_settings_mean_the_engines():
    old = entry("tokenizer", udsTokenizerConfig={"socketFile": "/run/tokenizer.socket"})
    said = str(load_config_text(config_text(old), "old.yaml").report.warnings)
    assert "write token-producer" in said
    assert "names a sidecar" in said
    assert pipeline(old).plugins["tokenizer"].params.vllm.url == ""


async def test_a_stalled_tokenizer_fails_no_request(tmp_path):
    async with Stack(tmp_path) as stack, Fleet() as fleet:
        stalled = await fleet.server(held(asyncio.Event()))
        vllm = {"url": f"http://{stalled.address}", "timeout": "200ms"}
        config = config_text(entry("token-producer", vllm=vllm), "prefix-cache-scorer")
        await stack.start(config=config)
        body = chat("a long shared prefix " * 50)
        replies = [await stack.send(body) for _ in range(6)]
        assert {(reply.status, reply.backend) for reply in replies} == {(200, replies[0].backend)}
        assert {seen.body for seen in stack.seen} == {json.dumps(body).encode()}
        assert await stack.picker.metric("llm_d_epp_tokenizations_total", result="timeout") >= 3
        assert await stack.picker.metric("llm_d_epp_tokenizations_total", result="paused") >= 1
        await stack.picker.idle()
