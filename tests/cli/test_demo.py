import asyncio
import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.cli.commands import EPP, epp, eventually, is_alive
from tests.support.internals import run_command
from tests.support.kv_events import free_port


async def test_the_demo_shows_cache_hits_and_its_curl_line_works():
    async with epp("demo") as demo:
        curl = (await demo.says(r"curl .*"))[0]
        reply = await asyncio.to_thread(subprocess.check_output, curl, shell=True, timeout=60)
        assert json.loads(reply)["choices"][0]["message"]["content"]
        explain = (await demo.says(r".* explain hello\n"))[0]
        why = await asyncio.to_thread(subprocess.check_output, explain, shell=True, timeout=60)
        assert b"Sent to " in why
        assert await asyncio.to_thread(run_command, "probe", []) == 0
        await demo.says(r"status page is at http://127.0.0.1:\d+/debug/")

        await demo.says(r"s: ([6-9]\d|\d{3,}) requests")
        children = demo.children()
        demo.interrupt()
        assert await demo.status() == 0
        assert "envoy" in children
        assert not any(map(is_alive, children.values()))

        summary = demo.output.partition("Summary")[2]
        assert ", 0 failed" in summary
        assert "\x1b" not in demo.output
        spread = re.search(r"(\d+) / (\d+) \(simulated\), (\d+) / (\d+) \(simulated-code", summary)
        assert all(map(int, spread.groups()))
        # Chance alone would find half of them.
        cached, turns = map(int, re.search(r"(\d+) of (\d+) found", summary).groups())
        assert cached > turns * 0.7


async def test_a_server_that_is_broken_is_ejected_and_comes_back_once_repaired():
    port = free_port()
    async with epp("demo", "--servers=3", "--users=60", f"--metrics-port={port}") as demo:
        await demo.says(rf"status page is at http://127.0.0.1:{port}/debug/")
        for action, state in ("break", "failing"), ("repair", "ready"):
            curl, address = (await demo.says(rf"(curl -X POST http://(\S+)/{action}.*)")).groups()
            await asyncio.to_thread(subprocess.check_output, curl, shell=True, timeout=60)
            await demo.says(f"Picker: {address} is {state}")
        demo.interrupt()
        assert await demo.status() == 0
        assert "x HTTP 500" in demo.output.partition("Summary")[2]


def test_on_a_terminal_it_draws_a_table_until_its_duration_is_over():
    screen, terminal = pty.openpty()
    command = [EPP, "demo", "--duration=1s", "--full-duplex"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as demo:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # Linux reports the end of a terminal as an error.
            while chunk := os.read(screen, 65536):
                shown += chunk
    os.close(screen)
    assert demo.returncode == 0, shown
    assert shown.count(b"Cache hits") > 1
    assert re.search(rb"\d +simulated-code +ready ", shown)
    assert b"Summary" in shown


async def test_with_one_server_there_is_one_model():
    async with epp("demo", "--servers=1", "--users=4") as demo:
        await demo.says(r"s: [1-9]\d* requests")
        demo.interrupt()
        assert await demo.status() == 0
        assert ", 0 failed" in demo.output.partition("Summary")[2]
        assert "simulated-code" not in demo.output


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
async def test_no_process_outlives_the_demo(number, status):
    async with epp("demo") as demo:
        await demo.says("Ctrl-C")
        children = demo.children()
        assert "envoy" in children
        demo.process.send_signal(number)
        assert await demo.status() == status
        await eventually(lambda: not any(map(is_alive, children.values())))
