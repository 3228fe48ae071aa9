"""Who may call /debug, and the parts of the state that need made-up inputs."""

import asyncio
import json
from http import HTTPStatus

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from pydantic import SecretStr

from epp.api import Params, Plugin, PoolState, Reading, Rejected, Request
from tests.support.flights import Rig
from tests.support.gate import ROLE, Gate, disaggregated, virtual
from tests.support.internals import (
    History,
    ReloadState,
    Runtime,
    Status,
    application,
    decisions,
    effective_yaml,
    public_yaml,
)
from tests.support.plugins import endpoint, entry, pipeline, started_runner


async def reviewed(token, path):
    assert path == "/metrics"
    verdicts = {"good": HTTPStatus.OK, "denied": HTTPStatus.FORBIDDEN}
    return verdicts.get(token, HTTPStatus.UNAUTHORIZED)


@pytest.mark.parametrize(
    ("peer", "host", "authorize", "token", "debug", "metrics"),
    [
        ("127.0.0.1", "localhost:1", reviewed, "", 200, 401),
        ("::1", "[::1]:1", reviewed, "", 200, 401),
        ("::ffff:127.0.0.1", "127.0.0.1", None, "", 200, 200),
        ("127.0.0.1", "localhost.example", reviewed, "", 401, 401),
        ("127.0.0.1", "localhost.example", reviewed, "good", 200, 200),
        ("127.0.0.1", "[", None, "", 403, 200),
        ("192.0.2.1", "localhost", None, "good", 403, 200),
        ("::ffff:192.0.2.1", "localhost", reviewed, "", 401, 401),
        ("192.0.2.1", "localhost", reviewed, "denied", 403, 403),
        ("192.0.2.1", "epp.example", reviewed, "good", 200, 200),
    ],
)
async def test_who_is_answered(monkeypatch, peer, host, authorize, token, debug, metrics):
    monkeypatch.setattr(web.BaseRequest, "remote", peer)  # the socket stays on loopback
    runtime = Runtime()
    runner = started_runner(runtime, pipeline("queue-scorer", runtime=runtime))
    headers = {"host": host, "authorization": f"Bearer {token}", "x-forwarded-for": "127.0.0.1"}
    app = application(Status(runner, public_yaml, ReloadState()), authorize)
    async with TestClient(TestServer(app), headers=headers) as client:
        assert (await client.get("/metrics")).status == metrics
        paths = ["", "main.js", "decisions"]
        if debug != 200:
            paths += ["decisions/a", "state", "state/1"]
        for path in paths:
            reply = await client.get(f"/debug/{path}")
            assert reply.status == debug
            assert ("port-forward" in await reply.text()) == (debug == 403 and not authorize)
    await runner.close()


@pytest.mark.parametrize(
    ("peer", "headers", "status"),
    [
        ("127.0.0.1", {}, 200),
        ("::1", {"host": "localhost:1"}, 200),
        ("192.0.2.1", {"host": "localhost"}, 403),
        ("127.0.0.1", {"host": "site.example"}, 403),
        ("127.0.0.1", {"origin": "null"}, 403),
        ("127.0.0.1", {"sec-fetch-site": "same-origin"}, 403),
        ("127.0.0.1", {"x-forwarded-for": "192.0.2.1"}, 403),
    ],
)
async def test_who_may_drain_with_a_good_token(monkeypatch, peer, headers, status):
    monkeypatch.setattr(web.BaseRequest, "remote", peer)  # the socket stays on loopback
    runtime, a = Runtime(), endpoint("a")
    runtime.pool.update(PoolState([a]))
    runner = started_runner(runtime, pipeline("queue-scorer", runtime=runtime))
    app = application(Status(runner, public_yaml, ReloadState()), reviewed)
    headers = {"authorization": "Bearer good", **headers}
    async with TestClient(TestServer(app), headers=headers) as client:
        for method in ("GET", "POST", "OPTIONS"):  # all that a page can send without leave
            reply = await client.request(method, "/debug/drains/a")
            assert "access-control-allow-origin" not in reply.headers
        assert a.health.state == "ready"
        assert (await client.put("/debug/drains/a")).status == status
        assert (a.health.state == "draining") == (status == 200)
        runtime.pool.health.drain([a])
        assert (await client.delete("/debug/drains/a")).status == status
        assert (a.health.state == "ready") == (status == 200)
    await runner.close()


class VaultParams(Params):
    pin: SecretStr
    api_key: str
    mirrors: list[str]
    max_tokens: int = 7


class Vault(Plugin):
    """Holds secrets in every way that a plugin might."""

    params: VaultParams


def test_the_page_shows_no_secret_of_the_config():
    mirrors = ["https://me:hush@a.example/x", "https://b.example/?key=hush"]
    made = pipeline(entry(f"{__name__}:Vault", pin="hush", apiKey="hush", mirrors=mirrors))
    assert effective_yaml(made).count("hush") == 4
    shown = public_yaml(made)
    assert "hush" not in shown
    assert "a.example/x" in shown and "maxTokens: 7" in shown


def test_a_point_of_history_covers_only_its_own_interval():
    clock = [0.0]
    runtime = Runtime(now=lambda: clock[0])
    history, labels = History(runtime), ("m", "m", "f", "0")
    runtime.decisions.count = 10
    runtime.telemetry.requests.refused(Request(), 500)
    for seconds in [0.15] * 9 + [0.5]:
        runtime.telemetry.requests.first_token(labels, seconds, True)
    runtime.telemetry.requests.first_token(labels, 30, False)  # a whole answer
    for clock[0] in (2, 4):
        history.sample()
    busy, quiet = history.points
    assert busy == pytest.approx(
        {"at": 2, "requests": 5, "errors": 0.5, "median": 0.1 + 0.1 * 5 / 9, "p95": 0.5}
    )
    assert quiet == {"at": 4, "requests": 0, "errors": 0, "median": None, "p95": None}
    assert history.first_tokens_of_last_minute()["p95"] == pytest.approx(0.5)
    for clock[0] in range(6, 64, 2):
        history.sample()
    assert history.first_tokens_of_last_minute()["p95"] is None


async def answered(rig, to, status=200, served=None):
    flight = await rig.send(to=to)
    flight.respond({":status": str(status)}, served or to.address, observed=False)
    flight.finish(complete=True)


async def test_rates_and_banners_cover_the_last_minute_however_many_requests_it_had(monkeypatch):
    monkeypatch.setattr(decisions, "MAX_DECISIONS", 2)
    rig = Rig()
    status, (a, b) = Status(rig.runner, public_yaml, ReloadState()), rig.endpoints
    for _ in range(3):
        await answered(rig, a, 503)
    rig.runtime.now.time += 40
    await answered(rig, a, served=b.address)
    with pytest.raises(Rejected):
        await rig.send(to=endpoint("elsewhere"))

    state = await status.state("")
    rows = [(e["picks"], e["ended"], e["errors"], e["passed_over"]) for e in state["endpoints"]]
    assert rows == [(4, 3, 3, 1), (0, 1, 0, 0)]
    text = "4 of 5 requests failed or were refused in the last minute: 503 (4)."
    assert state["banners"] == [{"tone": "bad", "text": text}]

    rig.runtime.now.time += 25
    assert (await status.state(""))["overall"].items() >= {"ended": 2, "errors": 1}.items()
    rig.runtime.now.time += 40
    assert (await status.state(""))["banners"] == []


async def test_banners_tell_of_endpoints_that_are_down_and_clients_that_give_up():
    rig = Rig()
    status, (a, b) = Status(rig.runner, public_yaml, ReloadState()), rig.endpoints

    async def last_banner():
        return tuple((await status.state(""))["banners"][-1].values())

    flight = await rig.send()
    flight.ending.reported = "left waiting"
    flight.finish()
    assert (await last_banner())[1].startswith("1 of 1 clients left before any output")
    rig.runtime.pool.health.report("test", a, "unreachable")
    assert await last_banner() == ("warn", "1 of 2 endpoints is down: a.")
    rig.runtime.pool.health.drain([b])
    assert await last_banner() == ("bad", "No endpoint is ready: each is draining or unreachable.")
    rig.set_pool([])
    assert (await last_banner())[1].startswith("The pool has no endpoint")


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("1", ["1"]),
        ("vllm-1", ["1"]),
        ("vllm", ["11", "10", "1"]),
        ("server:VLLM-10", ["11", "10"]),
        ("acme", ["10", "1"]),
        ("acme failed", ["10"]),
        ("tenant:failed", []),
        ("status:500", ["10"]),
        ("id:0", []),
    ],
)
async def test_decisions_are_found(query, found):
    one, ten = pool = [endpoint("vllm-1"), endpoint("vllm-10")]
    rig = Rig(endpoints=pool)
    for name, to, tenant, code in [
        (1, one, "acme", 200),
        (10, ten, "acme", 500),
        (11, ten, "", 200),
    ]:
        flight = await rig.send(to=to, headers={"x-llm-d-inference-fairness-id": tenant})
        flight.decision.id = str(name)
        flight.respond({":status": str(code)}, "", observed=False)
        flight.finish(complete=True)
    state = await Status(rig.runner, public_yaml, ReloadState()).state(query)
    assert [d["id"] for d in state["decisions"]] == found


async def test_responses_that_never_finish_raise_a_banner_behind_any_gateway():
    rig = Rig()
    (await rig.send()).finish()
    (banner,) = (await Status(rig.runner, public_yaml, ReloadState()).state(""))["banners"]
    assert banner["text"].startswith("1 of 1 responses did not finish")


@virtual
async def test_a_queue_that_does_not_move_raises_a_banner_and_a_late_refusal_is_an_error():
    gate = Gate(defaultRequestTTL="0s")
    status = Status(gate.runner, public_yaml, ReloadState())
    await gate.send("hangs")
    waiting = await gate.send("waits")
    assert (await status.state(""))["banners"] == []
    await asyncio.sleep(70)
    (banner,) = (await status.state(""))["banners"]
    assert banner["text"] == "1 request waits in the picker, and none was sent in the last minute."

    # As a stream does when the proxy would wait no longer.
    waiting.cancel()
    await asyncio.wait([waiting])
    gate.flights["waits"].refuse(Rejected(429, "too late"))
    gate.flights["waits"].finish()
    state = await status.state("")
    assert (state["overall"]["ended"], state["overall"]["errors"]) == (1, 1)


@virtual
async def test_a_prefill_server_is_named_found_and_counted():
    gate = disaggregated()
    gate.set_pool([endpoint("p0", {ROLE: "prefill"}), endpoint("d0", {ROLE: "decode"})])
    await gate.send("long", text="x" * 4000)
    state = await Status(gate.runner, public_yaml, ReloadState()).state("server:p0")
    assert state["decisions"][0]["summary"].endswith("The profile prefill picked p0.")
    assert [e["picks"] for e in state["endpoints"]] == [1, 1]


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
async def test_a_gauge_that_is_no_number_never_reaches_a_page(bad):
    rig = Rig()
    with pytest.raises(ValueError, match="finite"):
        rig.runtime.pool.report(rig.endpoints[0], Reading(bad, 0, 0))
    await rig.send()
    json.dumps(await Status(rig.runner, public_yaml, ReloadState()).state(""), allow_nan=False)
