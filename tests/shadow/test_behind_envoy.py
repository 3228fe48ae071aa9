"""A shadow behind a real Envoy, with a second picker as the router."""

import signal
import socket

import aiohttp
import pytest
import yaml
from playwright.async_api import async_playwright, expect

from tests.support.backend import USAGE, event, streamed
from tests.support.internals import UpFlags, UsageError, read_trace, run_command
from tests.support.plugins import config_text, entry
from tests.support.stack import Picker, Stack, chat, connection_manager, replace_file
from tests.support.store import SYNCED
from tests.support.waiting import program, until

RESULTS = "llm_d_epp_shadow_requests_total"
EVENTS = [event({"choices": [{"text": "x"}]})] * 3 + [event({"usage": USAGE})]


async def start(stack, capsys, *flags):
    """The router goes round robin. Envoy has what `epp shadow-filter` prints."""
    backends = [await stack.add_backend() for _ in range(2)]
    endpoints = f"--endpoints={','.join(b.address for b in backends)}"
    env = {"EPP_TRANSPORT": stack.transport}
    shadow = Picker(stack.directory, "--shadow", endpoints, *flags, env=env)
    stack.callback(shadow.kill)
    policy = f"--config-text={config_text('round-robin-picker')}"
    stack.picker = await stack.start_picker(endpoints, policy, f"--eds-file={stack.eds_file}")
    await shadow.started()
    run_command("shadow-filter", [f"--grpc-port={shadow.grpc_port}"])
    printed = yaml.safe_load(capsys.readouterr().out)

    def paste(config):
        connection_manager(config)["http_filters"][-1:-1] = printed["http_filters"]
        config["static_resources"]["clusters"] += printed["clusters"]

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
        shadow = await start(stack, capsys, f"--record-trace={trace}", *shared)
        replace_file(config, config.read_text() + "\n")
        shadow.process.send_signal(signal.SIGHUP)
        await until(lambda: "reloaded" in shadow.log)

        for conversation in range(3):  # each second turn goes to the wrong server
            for _ in range(2):
                await passes_whole(stack, f"{conversation} " * 4096)
                await shadow.idle()
        assert await shadow.metric(RESULTS) == 6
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
    async with Stack(tmp_path, full_duplex=True, transport="grpcio") as stack:
        shadow = await start(stack, capsys)
        await passes_whole(stack)
        await shadow.reaches(RESULTS, 1)

        shadow.process.send_signal(signal.SIGSTOP)
        for text in (None, "x" * (20 << 20), None):  # more than Envoy's default buffers hold
            await passes_whole(stack, text)
        assert max(len(seen.body) for seen in stack.seen) > 20 << 20
        assert not await envoy_paused(stack)
        shadow.process.send_signal(signal.SIGCONT)

        async def compares_again():
            await passes_whole(stack)
            return await shadow.metric(RESULTS) > 4

        await until(compares_again)
        await shadow.idle()

        dying = streamed(*EVENTS)

        async def kill_then_answer(request):
            shadow.kill()
            return await dying(request)

        stack.script(kill_then_answer)
        for _ in range(3):
            await passes_whole(stack)


async def envoy_paused(stack):
    """Whether it ever stopped reading a client or a server for the shadow's sake."""
    url = f"http://127.0.0.1:{stack.envoy.admin_port}/stats?filter=epp-shadow.*backed_up_total"
    async with aiohttp.request("GET", url) as reply:
        return int((await reply.text()).split()[-1]) > 0


def test_a_picker_that_must_route_cannot_be_a_shadow():
    with pytest.raises(UsageError, match="start a shadow with epp --shadow"):
        UpFlags.parse(["--shadow"])
