"""Several picker processes behind one Envoy, on a real store."""

import asyncio

import pytest
import yaml

from tests.support.backend import streamed
from tests.support.internals import (
    DEFAULT_FILE,
    EngineModel,
    Tally,
    chat_traffic,
    load_assignment,
    running_server,
)
from tests.support.plugins import config_text
from tests.support.stack import Stack, chat
from tests.support.store import SYNCED, Store
from tests.support.waiting import until

pytestmark = pytest.mark.one_transport

POLICY = yaml.safe_load(DEFAULT_FILE.read_text())["plugins"]
UP, PEERS, PEER_REQUESTS = (f"llm_d_epp_sync_{name}" for name in ("up", "peers", "peer_requests"))


async def fleet(stack, count, servers, store=None):
    """Envoy takes the pickers in turn, so a conversation's turns meet different ones."""
    config = stack.directory / "config.yaml"
    config.write_text(
        config_text(*POLICY, store.plugin, dataLayer=SYNCED) if store else config_text(*POLICY)
    )
    flags = [f"--config-file={config}", f"--eds-file={stack.eds_file}"]
    flags.append(f"--endpoints={','.join(server.address for server in servers)}")
    pickers = await asyncio.gather(*(stack.start_picker(*flags) for _ in range(count)))

    def use_all(envoy):
        cluster = envoy["static_resources"]["clusters"][1]
        addresses = [("127.0.0.1", picker.grpc_port) for picker in pickers]
        cluster["load_assignment"] = load_assignment(cluster["name"], addresses)

    await stack.start_envoy(pickers[0].grpc_port, use_all)
    if store:
        await all_reach(pickers, PEERS, count - 1)
    return pickers


async def all_reach(pickers, name, value):
    for picker in pickers:
        await picker.reaches(name, value)


async def hit_rate(directory, count, shared):
    directory.mkdir()
    async with Stack(directory) as stack:
        model = EngineModel(block_tokens=64, blocks=8000, speed=4)
        servers = [await stack.enter_async_context(running_server(model)) for _ in range(8)]
        pickers = await fleet(stack, count, servers, await Store(stack).start() if shared else None)
        tally = Tally()
        users = asyncio.create_task(chat_traffic(f"http://127.0.0.1:{stack.envoy.port}", 40, tally))
        stack.callback(users.cancel)
        await until(lambda: tally.answered >= 400, timeout=60)
        assert not tally.failures
        rate = tally.cached_tokens / tally.prompt_tokens
        users.cancel()
        await asyncio.wait([users])
        for picker in pickers:
            assert await picker.metric("llm_d_epp_scheduler_attempts_total") > 200 / count
        return rate


async def test_three_pickers_keep_the_hit_rate_of_one(tmp_path):
    one = await hit_rate(tmp_path / "one", 1, shared=False)
    shared = await hit_rate(tmp_path / "shared", 3, shared=True)
    unshared = await hit_rate(tmp_path / "unshared", 3, shared=False)
    print(f"hit rate: one picker {one:.3f}, three {shared:.3f}, three unshared {unshared:.3f}")
    assert unshared < 0.95 * one <= shared


async def test_killing_the_store_or_a_replica_under_load_leaks_no_count(stack):
    store, finish = await Store(stack).start(), asyncio.Event()
    pickers = await fleet(stack, 3, [await stack.add_backend() for _ in range(2)], store)
    stack.script(streamed(b"data: 1\n\n", finish))
    held = [stack.launch(chat(stream=True)) for _ in range(12)]
    await until(lambda: len(stack.seen) == 12)
    own = {picker: await picker.metric("llm_d_epp_inflight_requests") for picker in pickers}
    assert all(own.values())
    stack.script(streamed(b"data: 1\n\n", pause=0.01))

    async def counts_are_exact(live):
        for picker in live:
            await picker.reaches(PEER_REQUESTS, sum(own[p] for p in live if p is not picker))

    async def under_load(fault, noticed):
        statuses, stop = [], asyncio.Event()

        async def user():
            while not stop.is_set():
                statuses.append((await stack.send()).status)
                await asyncio.sleep(0.05)

        users = asyncio.gather(*(user() for _ in range(4)))
        stack.callback(users.cancel)
        await until(lambda: len(statuses) > 10)
        fault()
        await noticed
        stop.set()
        await users
        return set(statuses)

    await counts_are_exact(pickers)
    assert await under_load(store.kill, all_reach(pickers, PEERS, 0)) == {200}
    await all_reach(pickers, UP, 0)
    await all_reach(pickers, PEER_REQUESTS, 0)
    await store.start()
    await all_reach(pickers, UP, 1)
    await counts_are_exact(pickers)

    victim, *live = pickers
    await under_load(victim.kill, all_reach(live, PEERS, 1))
    await counts_are_exact(live)
    finish.set()
    assert {reply.status for reply in await asyncio.gather(*held)} == {200}
    await all_reach(live, PEER_REQUESTS, 0)
    for picker in live:
        await picker.idle()
