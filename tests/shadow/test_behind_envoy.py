"""A shadow behind a real Envoy, with a second picker as the router."""

import asyncio
import signal
import socket
from functools import partial

import aiohttp
import pytest
import yaml
from playwright.async_api import async_playwright, expect

from tests.support.backend import USAGE, event, streamed
from tests.support.certificates import Authority
from tests.support.internals import POOL_CLUSTER, UpFlags, UsageError, read_trace, run_command
from tests.support.plugins import config_text, entry
from tests.support.stack import Picker, Stack, chat, connection_manager
from tests.support.store import SYNCED
from tests.support.waiting import program, until

RESULTS = "llm_d_epp_shadow_requests_total"
PLAINTEXT = "--secure-serving=false"
EVENTS = [event({"choices": [{"text": "x"}]})] * 3 + [event({"usage": USAGE})]


async def start(stack, capsys, *flags, printing=()):
    """The router goes round robin. Envoy has what `epp shadow-filter` prints."""
    backends = [await stack.add_backend() for _ in range(2)]
    endpoints = f"--endpoints={','.join(b.address for b in backends)}"
    env = {"EPP_TRANSPORT": stack.transport}
    shadow = Picker(stack.directory, "--shadow", endpoints, *flags, env=env)
    stack.callback(shadow.kill)
    policy = f"--config-text={config_text('round-robin-picker')}"
    stack.picker = await stack.start_picker(endpoints, policy, f"--eds-file={stack.eds_file}")
    await shadow.started()
    run_command("shadow-filter", [f"--grpc-port={shadow.grpc_port}", *printing])
    printed = yaml.safe_load(capsys.readouterr().out)
    # Or on a busy machine, Envoy might drop a request that it has not yet sent.
    printed[0]["typed_config"]["deferred_close_timeout"] = "60s"

    def paste(config):
        connection_manager(config)["http_filters"][-1:-1] = printed

    await stack.start_envoy(stack.picker.grpc_port, paste)
    stack.script(streamed(*EVENTS, pause=0.005))
    return shadow


async def passes_whole(stack, text=None):
    reply = await stack.send(chat(text))
    assert (reply.status, reply.body) == (200, b"".join(EVENTS))
    return reply


async def test_it_reports_and_records_and_leaves_the_real_pickers_things_alone(tmp_path, capsys):
    trace, hosts, config = (tmp_path / name for name in ("trace.jsonl", "hosts", "shadow.yaml"))
    async with Stack(tmp_path) as stack:
        store = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        store.setblocking(False)
        syncer = entry("redis-state-syncer", url=f"redis://127.0.0.1:{store.getsockname()[1]}")
        config.write_text(config_text("prefix-cache-scorer", syncer, dataLayer=SYNCED))
        shared = f"--eds-file={hosts}", "--ha-enable-leader-election", f"--config-file={config}"
        shadow = await start(stack, capsys, PLAINTEXT, f"--record-trace={trace}", *shared)
        shadow.process.send_signal(signal.SIGHUP)
        await until(lambda: "reloaded" in shadow.log)

        for sent in range(6):  # each prompt comes twice, and then goes to the other server
            await passes_whole(stack, f"{sent // 2} " * 4096)
            await shadow.reaches(RESULTS, sent + 1)
        await shadow.idle()
        assert await shadow.metric(RESULTS, result="different") == 3
        found = (await shadow.get("/debug/state?match=shadow:different")).json()
        assert len(found["decisions"]) == 3
        assert found["shadow"]["cached_at_real_pick"] == 0
        assert found["shadow"]["cached_at_own_pick"] == found["shadow"]["prompt_tokens"] / 2 > 0
        assert (await stack.picker.get("/debug/state")).json()["shadow"] is None

        await until(lambda: trace.read_text().count("\n") == 6)
        first, second, *_ = read_trace(trace)
        assert first.output_length == USAGE["completion_tokens"]
        assert first.hash_ids == second.hash_ids

        assert not hosts.exists()
        with pytest.raises(BlockingIOError):
            store.accept()
        for part in ("--eds-file", "--ha-enable-leader-election", "redis-state-syncer"):
            assert f"{part} has no effect with --shadow" in shadow.log
        assert '"error"' not in shadow.log

        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=program("chromium"))
            page = await browser.new_page()
            await page.goto(f"http://127.0.0.1:{shadow.metrics_port}/debug/")
            for words in ("50% of 6 requests", "more prompt tokens", "not a measured gain"):
                await expect(page.locator("#shadow")).to_contain_text(words, timeout=30_000)
            await browser.close()


async def test_requests_pass_while_it_is_frozen_and_after_its_death(tmp_path, capsys):
    authority = Authority(tmp_path)
    for file, name in zip(authority.issue("127.0.0.1"), ("tls.crt", "tls.key"), strict=True):
        file.rename(tmp_path / name)
    async with Stack(tmp_path, full_duplex=True, transport="grpcio") as stack:
        verifying = [f"--ca-file={authority.file}"]
        shadow = await start(stack, capsys, f"--cert-path={tmp_path}", printing=verifying)

        async def compares_more_than(count):
            await passes_whole(stack)
            return await shadow.metric(RESULTS) > count

        # Envoy pauses in two ways: while it connects, and while the shadow does not read.
        for size in (200_000, 20 << 20):
            compared = await shadow.metric(RESULTS)
            shadow.process.send_signal(signal.SIGSTOP)
            for text in ("x" * size, None):
                await asyncio.wait_for(passes_whole(stack, text), 20)
            assert not await paused_a_response(stack)
            shadow.process.send_signal(signal.SIGCONT)
            await until(partial(compares_more_than, compared))
            await shadow.idle()

        dying = streamed(*EVENTS)

        async def kill_then_answer(request):
            shadow.kill()
            return await dying(request)

        stack.script(kill_then_answer)
        for _ in range(3):
            await passes_whole(stack)


async def paused_a_response(stack):
    """Whether Envoy ever stopped reading from a model server."""
    stat = f"cluster.{POOL_CLUSTER}.upstream_flow_control_paused_reading_total"
    url = f"http://127.0.0.1:{stack.envoy.admin_port}/stats?filter={stat}"
    async with aiohttp.request("GET", url) as reply:
        return int((await reply.text()).split()[-1]) > 0


def test_a_picker_that_must_route_cannot_be_a_shadow():
    with pytest.raises(UsageError, match="start a shadow with epp --shadow"):
        UpFlags.parse(["--shadow"])
