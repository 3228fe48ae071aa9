"""Routers in one process, on a real store."""

import asyncio
import subprocess

import pytest
from msgspec import msgpack

from epp.api import IN_FLIGHT_LOAD, ConfigError, Endpoint
from tests.support.flights import Rig
from tests.support.internals import (
    MAX_MESSAGE_BYTES,
    MAX_UNSENT,
    LatencyModel,
    effective_yaml,
    redis_syncer,
)
from tests.support.plugins import entry, kept, pipeline, request, written
from tests.support.store import SYNCED, Store
from tests.support.waiting import program, until

pytestmark = pytest.mark.one_transport

SYNCER = "redis-state-syncer"
LOAD, EVENTS = (f"epp:v1:{{default/epp}}:{stream}" for stream in ("load", "events"))
PROMPT = "confidential " * 400


@pytest.fixture
async def store(stack):
    return await Store(stack).start()


def servers():
    return [Endpoint(name, "127.0.0.1", port) for port, name in enumerate("ab", 1)]


def replica(stack, syncer, *plugins, endpoints=None, **sections):
    rig = Rig(
        syncer,
        "least-delay-scorer",
        *(plugins or ["inflight-load-producer"]),
        endpoints=endpoints or servers(),
        dataLayer=SYNCED,
        **sections,
    )

    async def tick():  # heartbeats need a clock that runs
        while True:
            await asyncio.sleep(0.05)
            rig.runtime.now.time += 0.05

    stack.callback(asyncio.create_task(tick()).cancel)
    stack.push_async_callback(rig.runner.close)
    return rig


def load(rig):
    """Requests, tokens, prefills and context on the first endpoint."""
    first, producer = rig.endpoints[0], rig.runner.pipeline.plugins["inflight-load-producer"]
    server = kept(rig.runtime, LatencyModel).servers[first]
    producer.produce(asked := request(), rig.endpoints)
    tokens = written(producer, IN_FLIGHT_LOAD, asked).tokens[first]
    return first.in_flight, tokens, server.waiting, server.context


def blocks(rig):
    return sum(rig.counts("prefix_indexer_size").values())


async def test_load_adds_up_and_goes_with_its_request_or_its_replica(stack, store):
    one, two = (replica(stack, store.plugin) for _ in range(2))
    first = await one.send("a" * 4000, to=one.endpoints[0], stream=True)
    alone = load(one)
    assert all(alone)
    await one.send("b" * 4000, to=one.endpoints[0], stream=True)
    own = await two.send("c" * 4000, to=two.endpoints[0], stream=True)
    await until(lambda: load(one) == load(two) == tuple(3 * n for n in alone))
    assert sum(two.counts("inflight_requests").values()) == 1
    assert sum(two.counts("inflight_tokens").values()) == alone[1]
    first.finish()
    await until(lambda: load(two) == tuple(2 * n for n in alone))
    await one.runner.close()
    await until(lambda: load(two) == alone, timeout=2.5)  # sooner than it would expire
    own.finish()
    assert load(two) == (0, 0, 0, 0)


async def test_tokens_can_stay_local(stack, store):
    local = entry("inflight-load-producer", syncCrossReplicaState=False)
    one, two = replica(stack, store.plugin), replica(stack, store.plugin, local)
    await one.send(PROMPT, to=one.endpoints[0])
    await until(lambda: load(two)[0])
    assert load(two)[1] == 0


async def test_a_queued_request_goes_when_a_peers_ends(stack, store):
    gated = {
        "featureGates": ["flowControl"],
        "flowControl": {"saturationDetector": {"pluginRef": "concurrency-detector"}},
    }
    limit = entry("concurrency-detector", maxConcurrency=1)
    one, two = (
        replica(stack, store.plugin, limit, endpoints=servers()[:1], **gated) for _ in range(2)
    )
    running = await one.send()
    await until(lambda: two.endpoints[0].in_flight)
    queued = asyncio.create_task(two.send())
    await until(lambda: two.runner.queue.bands)
    running.finish()
    await until(queued.done)
    assert queued.result().response


async def test_a_new_replica_starts_warm_even_for_an_endpoint_it_finds_late(stack, store):
    old = replica(stack, store.plugin)
    await until(lambda: old.counts("sync_up"))
    prompts = [f"{n} {PROMPT}" for n in range(300)]
    for prompt in prompts:
        (await old.send(prompt, to=old.endpoints[1])).finish(complete=True)
    await old.runner.close()
    a, b = servers()
    new = replica(stack, store.plugin, endpoints=[a])
    await until(lambda: new.counts("sync_events_received_total") == {(): 300})
    new.set_pool([a, b])
    await until(lambda: blocks(new) == blocks(old))
    for prompt in prompts[::30]:
        flight = await new.send(prompt)
        assert flight.response.endpoint is b
        flight.finish(complete=True)


async def test_what_is_stored_is_bounded_and_holds_no_text(stack, store, monkeypatch):
    monkeypatch.setitem(redis_syncer.LIMITS, "events", (5, 60))
    rig = replica(stack, store.plugin)
    await until(lambda: rig.counts("sync_up"))
    for number in range(100):
        await rig.send(f"{number} {PROMPT}")
    await rig.runner.close()
    assert sorted(await store.client.keys()) == [EVENTS.encode(), LOAD.encode()]
    entries = [fields[b"m"] for _, fields in await store.client.xrange(EVENTS)]
    assert len(entries) == 5
    assert all(len(each) <= MAX_MESSAGE_BYTES and b"confid" not in each for each in entries)
    assert min([await store.client.ttl(key) for key in (LOAD, EVENTS)]) > 0


async def test_entries_that_cannot_be_read_are_skipped_and_counted(stack, store):
    address = servers()[0].address
    uneven = [["approx-prefix-cache-producer", address, [[1, 2], [64], 1000, 0]]]
    for message in (
        b"\xc1",
        msgpack.encode(["events/2", "newer", []]),
        msgpack.encode(["load/1", "x", {"requests": {address: [-1]}}]),
        msgpack.encode(["events/1", "x", uneven]),
    ):
        await store.client.xadd(EVENTS, {"m": message})
    one, two = (replica(stack, store.plugin) for _ in range(2))
    await one.send(PROMPT)
    await until(lambda: blocks(two) == blocks(one))
    assert two.counts("sync_dropped_total") == {("unreadable",): 3}
    assert [labels[0] for labels in two.counts("plugin_errors_total")] == ["PeerEvent"]


async def test_it_heals_after_a_wipe_though_entries_are_then_numbered_lower(stack, store):
    for key in (LOAD, EVENTS):
        await store.client.xadd(key, {"m": b""}, id=f"{1 << 50}-0")
    one, two = (replica(stack, store.plugin) for _ in range(2))
    await until(lambda: one.counts("sync_peers") and two.counts("sync_peers"))
    await store.client.flushall()
    for number, rig in enumerate((one, two)):
        await rig.send(f"{number} {PROMPT}", to=rig.endpoints[0])
    alone = blocks(one)
    await until(lambda: blocks(one) == blocks(two) == 2 * alone)
    await until(lambda: load(one)[0] == load(two)[0] == 2)


async def test_a_store_that_was_demoted_is_dialled_again(stack, store):
    async def connections():
        return (await store.client.info("stats"))["total_connections_received"]

    async def dialled_again():  # which is when a name would lead to the new primary
        return await connections() > before

    rig, primary = replica(stack, store.plugin), await Store(stack).start()
    await until(lambda: rig.counts("sync_up"))
    before = await connections()
    await store.client.replicaof("127.0.0.1", primary.port)
    await until(lambda: not rig.counts("sync_up"))
    await until(dialled_again)


async def test_a_stalled_store_holds_up_no_request_and_the_backlog_is_bounded(stack, store):
    rig = replica(stack, store.plugin)
    await until(lambda: rig.counts("sync_up"))
    await store.client.client_pause(60_000, all=False)
    await until(lambda: not rig.counts("sync_up"))
    for number in range(MAX_UNSENT + 10):
        (await rig.send(str(number))).finish()
    assert rig.counts("sync_dropped_total") == {("overflow",): 10}
    await store.client.client_unpause()
    await until(lambda: rig.counts("sync_up"))


async def test_password_and_tls(stack, tmp_path, monkeypatch, caplog):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    request = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=store -addext subjectAltName=IP:127.0.0.1"
    )
    command = [program("openssl"), *request.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    options = ["--port", "0", "--tls-cert-file", cert, "--tls-key-file", key]
    options += ["--tls-auth-clients", "no", "--requirepass", "hunter/2"]
    store = await Store(stack, *options, port_option="--tls-port").start()
    place = f"127.0.0.1:{store.port}"
    monkeypatch.setenv("URL", f"rediss://{place}")
    monkeypatch.setenv("PASSWORD", "hunter/2")
    good = [
        replica(stack, entry(SYNCER, url=f"rediss://:hunter%2F2@{place}/0", caFile=cert)),
        replica(stack, entry(SYNCER, urlEnv="URL", passwordEnv="PASSWORD", caFile=cert)),
    ]
    bad = [
        replica(stack, entry(SYNCER, url=f"rediss://:hunter3@{place}", caFile=cert)),
        replica(stack, entry(SYNCER, urlEnv="URL", passwordEnv="PASSWORD")),
    ]
    await until(lambda: all(rig.counts("sync_peers") == {(): 1} for rig in good))
    await until(lambda: caplog.text.count("routes alone") >= 2)
    assert not any(rig.counts("sync_up") for rig in bad)
    built = [rig.runner.pipeline for rig in good + bad]
    shown = [effective_yaml(p) + repr(p.config) + repr(p.link.syncer.params) for p in built]
    assert "hunter" not in caplog.text + "".join(shown)


async def test_the_go_pickers_syncer_is_a_spelling_of_ours(stack, tmp_path):
    store = await Store(stack, "--requirepass", "hunter/2").start()
    (tmp_path / "password").write_text("hunter/2\n")
    place = {"address": f"127.0.0.1:{store.port}", "db": 3}
    rigs = [
        replica(stack, entry("redis-syncer", SYNCER, **place, **secret))
        for secret in ({"password": "hunter/2"}, {"passwordFile": str(tmp_path / "password")})
    ]
    rigs.append(replica(stack, entry(SYNCER, url=f"redis://:hunter%2F2@{place['address']}/3")))
    await until(lambda: all(rig.counts("sync_peers") == {(): 2} for rig in rigs))
    assert "hunter" not in effective_yaml(rigs[0].runner.pipeline)


@pytest.mark.parametrize(
    ("parameters", "said"),
    [
        ({}, "one of url and urlEnv"),
        ({"url": ["redis://:hunter2@store"]}, "valid string"),
        ({"url": "http://:hunter2@store"}, "expected a URL"),
        ({"url": "redis://user:hunter/2@store"}, "percent-encoded"),
        ({"url": "redis://store?password=hunter2"}, "expected a URL"),
        ({"url": "redis://store", "passwordEnv": "hunter2"}, "passwordEnv names is empty"),
        ({"url": "redis://store", "passwordFile": "hunter2"}, "passwordFile cannot be read"),
        ({"url": "redis://store", "passwordFile": "a", "passwordEnv": "b"}, "not both"),
        ({"url": "redis://:hunter2@store", "caFile": "ca.pem"}, "rediss://"),
        ({"url": "rediss://:hunter2@store", "caFile": "absent.pem"}, "readable PEM"),
    ],
)
def test_a_mistake_is_named_without_the_password(parameters, said):
    with pytest.raises(ConfigError) as caught:
        pipeline(entry(SYNCER, **parameters), dataLayer=SYNCED)
    assert said in str(caught.value)
    assert "hunter" not in str(caught.value)


def test_a_misplaced_url_is_quoted_without_its_password():
    with pytest.raises(ConfigError, match=r"got 'redis://\*\*\*@store'"):
        pipeline({"type": SYNCER, "parameters": "redis://:hunter2@store"})


def test_the_v1_spelling_means_the_same():
    syncer = entry(SYNCER, url="redis://store")
    nested = {"syncerPluginRef": SYNCER, "syncInterval": "1s", "publishTimeout": "2s"}
    flat = SYNCED | {"crossReplicaSyncInterval": "1s", "crossReplicaPublishTimeout": "2s"}
    built = pipeline(syncer, dataLayer={"crossReplica": nested})
    assert built.config == pipeline(syncer, dataLayer=flat).config
    with pytest.raises(ConfigError, match="did you mean syncInterval"):
        pipeline(syncer, dataLayer={"crossReplica": {"syncIntervals": "1s"}})
