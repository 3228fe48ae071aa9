import asyncio
import os

import pytest

from epp.api import ConfigError, WatchedFile
from tests.support.internals import watched
from tests.support.plugins import make


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(watched, "POLL_SECONDS", 0.01)
    return tmp_path / "endpoints.yaml"


def listing(*ports):
    return "endpoints:\n" + "".join(f"- {{address: 127.0.0.1, port: {p}}}\n" for p in ports)


def watch(path):
    return make("file-discovery", path=str(path), watchFile=True).discover()


async def ports(states):
    return [endpoint.port for endpoint in (await anext(states)).endpoints]


async def test_the_format(path, caplog):
    path.write_text("""
version: 1
endpoints:
- {address: "[0:0::1]", port: 8000, weight: 2, labels: {a: true, b: 1.10, c: 7, d: no, e: }}
- {name: b, address: old.test, port: 1, weight: 2, namespace: ns}
- {name: b, address: models.test, port: "8001", namespace: ns}
""")
    (state,) = [state async for state in make("file-discovery", path=str(path)).discover()]
    a, b = state.endpoints
    assert (a.name, a.namespace, a.address) == ("[::1]:8000", "default", "[::1]:8000")
    assert a.labels == {"a": "true", "b": "1.10", "c": "7", "d": "no", "e": ""}
    assert (b.name, b.namespace, b.address) == ("b", "ns", "models.test:8001")
    assert caplog.text.count("weight") == 1
    assert "'b' is repeated" in caplog.text


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (listing(1, 70000), r":3: endpoints\[1\].port"),
        (listing("true"), "port"),
        ("endpoints: [{address: 127.0.0.256, port: 1}]", "expected an IP address"),
        ("endpoints: [{address: 'a.test:80', port: 1}]", "no scheme or port"),
        ("version: 2", "version 1 only"),
        (None, "cannot be read"),
    ],
)
async def test_any_problem_stops_the_first_load(path, text, problem):
    if text:
        path.write_text(text)
    with pytest.raises(ConfigError, match=problem):
        await anext(watch(path))


@pytest.mark.parametrize(
    "text",
    [
        "{}",
        "version: 1",
        "note: x\nEndpoints: []",
        "note: x\nendpoints:",
        "note: x\nobjectives: []",
    ],
)
async def test_a_file_may_list_no_endpoints(path, text):
    path.write_text(text)
    assert await ports(watch(path)) == []


MISSPELT = listing(2).replace("endpoints", "endpionts")


@pytest.mark.parametrize(
    "bad",
    ["endpoints: [", listing(0), None, '{"error":"no"}', MISSPELT, f"{MISSPELT}objectives: []"],
)
async def test_a_bad_file_keeps_the_set_and_a_bad_entry_is_left_out(path, caplog, bad):
    path.write_text(listing(1))
    states = watch(path)
    assert await ports(states) == [1]
    pending = asyncio.create_task(ports(states))
    path.write_text(bad) if bad else path.unlink()
    while "keeping the endpoints" not in caplog.text:
        await asyncio.sleep(0.01)
    path.write_text(listing(2, 0))
    assert await pending == [2]
    assert "leaving out bad entries" in caplog.text
    path.write_text("")
    assert await ports(states) == []


async def test_a_bare_list_is_told_what_it_lacks(path):
    path.write_text("- {address: a, port: 1}")
    with pytest.raises(ConfigError, match="put the line endpoints: above it"):
        await anext(watch(path))


async def test_a_swapped_symlink_is_followed(path):
    def publish(port):
        target, link = path.with_name(f"v{port}"), path.with_name("next")
        target.write_text(listing(port))
        link.symlink_to(target)
        link.replace(path)

    states = watch(path)
    for port in 1, 2, 3:
        publish(port)
        assert await ports(states) == [port]


async def test_a_file_caught_half_written_is_not_taken(path, monkeypatch):
    path.write_text(listing(1))
    states = watch(path)
    assert await ports(states) == [1]
    writes = ["", listing(1), "", listing(2), listing(2, 3)]

    async def write_between_polls(_):
        if writes:
            path.write_text(writes.pop(0))

    monkeypatch.setattr(asyncio, "sleep", write_between_polls)
    assert await ports(states) == [2, 3]


async def test_a_file_that_its_writer_never_closes_is_followed(path):
    with path.open("w", buffering=1) as file:
        file.write(listing(1))
        states = watch(path)
        assert await ports(states) == [1]
        file.write(listing(2).partition("\n")[2])
        assert await ports(states) == [1, 2]


async def test_every_waiter_hears_of_a_change(path):
    path.write_text("one")
    file = WatchedFile(str(path))
    assert await file.text() == "one"
    waiters = [asyncio.create_task(file.changed()) for _ in range(2)]
    path.write_text("two")
    await asyncio.wait_for(asyncio.gather(*waiters), 20)
    assert await file.text() == "two"


async def test_a_pipe_is_read_once(path):
    reader, writer = os.pipe()
    os.write(writer, listing(1).encode())
    os.close(writer)
    states = watch(f"/dev/fd/{reader}")
    assert await ports(states) == [1]
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ports(states), 0.2)
    os.close(reader)
