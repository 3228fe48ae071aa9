"""The /debug routes and `epp explain`, on a running picker."""

import asyncio
import json
import re
import subprocess
from urllib.parse import quote

import aiohttp
import pytest
import pytest_asyncio

from tests.cli.commands import EPP
from tests.support.backend import fixed, vllm_page
from tests.support.plugins import config_text
from tests.support.stack import Stack, chat
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(tmp_path_factory):
    async with Stack(tmp_path_factory.mktemp("debug")) as made:
        await made.start("--response-sample-rate=1", config=config_text("queue-scorer"))
        made.backends[0].page = vllm_page(waiting=3)
        await made.scraped()
        yield made


async def explain(port, *arguments):
    command = [EPP, "explain", f"--url=http://127.0.0.1:{port}", *arguments]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)


async def test_the_list_is_newest_first_and_holds_no_prompt_or_credential(stack):
    for name in "abc":
        await stack.send(chat("hush"), headers={"x-request-id": name, "authorization": "hush"})
    listed = (await stack.picker.get("/debug/decisions?limit=2")).json()["decisions"]
    assert [d["id"] for d in listed] == ["c", "b"]
    for path in ("decisions", "decisions/c", "state"):
        reply = await stack.picker.get(f"/debug/{path}")
        assert reply.status == 200
        assert b"hush" not in reply.body


@pytest.mark.parametrize("limit", ["0", "-1", "2001", "many", "²", "9" * 5000], ids=lambda s: s[:4])
async def test_a_bad_limit_is_refused(stack, limit):
    reply = await stack.picker.get("/debug/decisions", params={"limit": limit})
    assert (reply.status, "from 1 to 2000" in reply.json()["error"]) == (400, True)


@pytest.mark.parametrize("name", ["a/b//c/", "50%2F?#&{x} y", "né", "x" * 300], ids=lambda s: s[:4])
async def test_any_id_is_found(stack, name):
    await stack.send(headers={"x-request-id": name})
    found = (await stack.picker.get(f"/debug/decisions/{quote(name, safe='')}")).json()
    assert found["id"] == name[:200]
    assert [c["waiting"] for c in found["candidates"]] == [3, 0]


async def test_explain_prints_a_table_and_a_sentence_and_no_control_character(stack):
    busy, idle = (backend.address for backend in stack.backends)
    await stack.send(chat(model="m\x1b[2J\n\x9b\u202e"), headers={"x-request-id": ".."})
    shown = (await explain(stack.picker.metrics_port, "..")).stdout
    assert r"m\x1b[2J\n\x9b\u202e" in shown
    assert shown.isascii()
    *_, first, second, _, sentence = shown.splitlines()
    assert re.search(r"\nTimeline  picked \S+ ms, response began \S+ ms, .*ended \S+ ms\n", shown)
    assert f"\nOutcome   answered, status 200, on {idle}\n" in shown
    assert (first.split()[:2], first.split()[-1]) == (["*", idle], "1.000")
    assert second.split()[:3] == [busy, "0", "3"]
    assert sentence.startswith(f"Sent to {idle} rather than {busy}. It scored 1 against 0")
    whole = await explain(stack.picker.metrics_port, "--json", "..")
    assert json.loads(whole.stdout)["runner_up"] == busy


async def test_explain_tells_a_refusal(stack):
    await stack.send(b"{", headers={"x-request-id": "broken"})
    assert "Refused with 400" in (await explain(stack.picker.metrics_port, "broken")).stdout


async def test_explain_names_the_mistake(stack):
    await stack.send()
    for port, arguments, words in [
        (stack.picker.metrics_port, ["unknown"], "not among the last"),
        (stack.picker.metrics_port, [], "give one request id"),
        (stack.picker.grpc_port, ["a"], "metrics port as --url"),
        (stack.backends[0].port, ["a"], "not as epp does"),
        ("port", ["a"], "--url: expected"),
    ]:
        result = await explain(port, *arguments)
        assert result.returncode == 1
        assert result.stderr.startswith("error: ") and words in result.stderr


async def test_explain_sends_its_token_and_tells_why_it_was_refused(stack):
    guarded = await stack.add_backend()
    guarded.handler = fixed(b"this account needs a ClusterRole", status=403)
    result = await explain(guarded.port, "--token=secret", "a")
    assert guarded.seen[0].headers["authorization"] == "Bearer secret"
    assert "answered 403: this account needs a ClusterRole" in result.stderr


async def test_the_state_has_hit_rates_and_history_from_before_it_was_asked_for(stack):
    await stack.send()

    async def charted():
        state = (await stack.picker.get("/debug/state")).json()
        return any(p["requests"] for p in state["history"]) and state

    busy, idle = (await until(charted))["endpoints"]
    assert (busy["waiting"], busy["picks"], busy["reported_hits"]) == (3, 0, None)
    assert idle["reported_hits"] == pytest.approx(3 / 11)


async def test_a_host_name_that_may_be_rebound_is_refused(stack):
    assert (await stack.picker.get("/debug/", headers={"host": "site.example"})).status == 403
    page = await stack.picker.get("/debug", headers={"host": "localhost:9090"})
    assert page.status == 200
    assert "default-src 'none'" in page.headers["content-security-policy"]


async def test_explain_names_the_endpoints_that_were_not_candidates(stack):
    port, busy = stack.picker.metrics_port, stack.backends[0].address
    drain = f"http://127.0.0.1:{port}/debug/drains/{busy}"
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.put(drain)
        await stack.send(headers={"x-request-id": "fewer"})
        await session.delete(drain)
    shown = (await explain(port, "fewer")).stdout
    assert f"Excluded  {busy}: draining: epp drain asked for it\n" in shown
