"""The precise producer on real ZeroMQ sockets."""

import json
from contextlib import AsyncExitStack

import pytest

from epp.api import Endpoint, Rejected
from tests.support.backend import USAGE, Backend, fixed
from tests.support.flights import Rig
from tests.support.internals import PodDiscovery, Ports, feed
from tests.support.kv_events import Publisher, free_port, removed, stored
from tests.support.plugins import entry, pipeline, started_runner
from tests.support.waiting import until

PRECISE = "precise-prefix-cache-producer"
PROMPT = list(range(129))
FIRST, SECOND = stored([1, 2], PROMPT[:64]), stored([3, 4], PROMPT[64:128], 2)


class Fleet(AsyncExitStack):
    """One engine, and a picker that follows it."""

    async def start(self, mode, replay=None, history=(), **parameters):
        self.backend = backend = await Backend().start()
        self.push_async_callback(backend.stop)
        address = f"tcp://127.0.0.1:{free_port()}" if mode == "bound" else None
        self.engine = engine = Publisher(f"kv@{backend.address}@m", address)
        self.callback(engine.close)
        for event in history:
            await engine.send(event, lost=True)
        ports = {"replaySocketPort": engine.replay_port} if replay == "configured" else {}
        if replay == "asked":
            said = {"replay_endpoint": f"tcp://*:{engine.replay_port}"}
            said["endpoint"] = address or f"tcp://*:{engine.port}"
            backend.handler = fixed(json.dumps({"0": said}).encode())
        elif not address:
            ports["socketPort"] = engine.port
        events = {"zmqEndpoint": address or "", "podDiscoveryConfig": ports}
        parameters.setdefault("speculativeIndexing", False)
        precise = entry(PRECISE, kvEventsConfig=events, **parameters)
        self.plugins = "token-producer", precise, "prefix-cache-scorer"
        self.rig = Rig(*self.plugins, endpoints=[Endpoint("a", backend.host, backend.port)])
        self.push_async_callback(lambda: self.rig.runner.close())
        await engine.subscribed()
        return self

    async def predicted(self, prompt=PROMPT):
        def total():
            return sum(self.rig.counts("prefix_indexer_hit_bytes").values()) / 4

        before = total()
        (await self.rig.send(prompt)).finish()
        return total() - before

    def counts(self, metric):
        return {labels[-1]: n for labels, n in self.rig.counts(f"{metric}_total").items()}

    async def holds(self, blocks):
        await until(lambda: sum(self.rig.counts("kv_cache_index_blocks").values()) == blocks)

    async def publish(self, *events):
        before = sum(self.counts("kv_cache_events_batches").values())
        await self.engine.send(*events)
        await until(lambda: sum(self.counts("kv_cache_events_batches").values()) > before)


@pytest.fixture
async def fleet():
    async with Fleet() as made:
        yield made


both_modes = pytest.mark.parametrize("mode", ["bound", "pods"])


@both_modes
@pytest.mark.parametrize("replay", ["configured", "asked"])
async def test_a_gap_is_replayed(fleet, mode, replay):
    await fleet.start(mode, replay)
    await fleet.publish(FIRST)
    await fleet.engine.send(SECOND, lost=True)
    await fleet.engine.send(removed(4))
    await fleet.holds(3)
    assert await fleet.predicted() == 96
    assert fleet.counts("kv_cache_index_resets") == fleet.counts("prefix_indexer_fallbacks") == {}


@both_modes
async def test_events_are_counted_as_the_go_picker_counts_them(fleet, mode):
    def counted(name):
        return fleet.rig.counts(f"kv_cache_events_{name}")

    await fleet.start(mode)
    await fleet.publish(FIRST, SECOND, SECOND)
    await fleet.publish(removed(4), removed(4), removed(2))
    assert counted("messages_received_total") == {("default/a",): 2}
    assert counted("dedup_removed_hashes_suppressed_total") == {(): 1}
    assert counted("dedup_removed_hashes_forwarded_total") == {(): 2}
    assert counted("active_subscribers") == {(): 1}
    await until(lambda: counted("pool_queue_depth") == {})
    fleet.rig.set_pool([])
    assert counted("messages_received_total") == {}
    await until(lambda: counted("active_subscribers") == ({(): 1} if mode == "bound" else {}))


@both_modes
async def test_a_gap_without_replay_resets_and_the_guess_helps(fleet, mode):
    await fleet.start(mode)
    await fleet.publish(FIRST)
    await fleet.engine.send(removed(2), lost=True)
    await fleet.publish(SECOND)
    assert [await fleet.predicted(), await fleet.predicted()] == [0, 129]
    assert fleet.counts("kv_cache_index_resets") == {"gap": 1}
    assert fleet.counts("prefix_indexer_fallbacks") == {"incomplete": 2}


@both_modes
@pytest.mark.parametrize("unheard", [0, 3])
async def test_a_restart_is_noticed_even_if_the_numbers_have_caught_up(fleet, mode, unheard):
    await fleet.start(mode, "configured")
    await fleet.publish(FIRST, SECOND)
    fleet.engine.history.clear()
    for _ in range(unheard):
        await fleet.engine.send(lost=True)
    await fleet.engine.send(FIRST)
    await fleet.holds(2)
    assert await fleet.predicted() == 64
    assert fleet.counts("kv_cache_index_resets") == {"restart": 1}


async def test_a_new_picker_learns_what_an_idle_engine_holds(fleet):
    await fleet.start("pods", "asked", history=[FIRST, SECOND])
    await fleet.holds(4)
    assert [await fleet.predicted(), await fleet.predicted(PROMPT[:128])] == [128, 96]


@both_modes
async def test_a_reload_loses_nothing(fleet, mode):
    await fleet.start(mode)
    await fleet.publish(FIRST)
    rig = fleet.rig
    following = pipeline(*fleet.plugins, runtime=rig.runtime)
    await rig.runner.close()
    await fleet.engine.send(SECOND)
    rig.runner = started_runner(rig.runtime, following)
    await fleet.holds(4)
    assert await fleet.predicted() == 128


async def test_a_pick_counts_until_its_event_is_overdue(fleet):
    await fleet.start("bound", speculativeIndexing=True)
    await fleet.publish(stored([9], [5] * 32))
    assert [await fleet.predicted(), await fleet.predicted()] == [0, 128]
    fleet.rig.runtime.now.time += 3
    with pytest.raises(Rejected, match="not cached"):
        await fleet.rig.send(PROMPT, headers={"prefer": "if-available"})


async def test_without_events_or_tokens_it_guesses_and_says_why(fleet):
    await fleet.start("bound")
    await fleet.engine.send_frames(b"kv@", b"junk")
    fleet.engine.topic = b"kv@stranger@m"
    await fleet.engine.send(FIRST)
    wanted = {"malformed": 1, "unknown_endpoint": 1}
    await until(lambda: fleet.counts("kv_cache_events_batches") == wanted)
    for prompt, size in (PROMPT, 129), ("word" * 100, 100):
        assert [await fleet.predicted(prompt), await fleet.predicted(prompt)] == [0, size]
    assert fleet.counts("prefix_indexer_fallbacks") == {"no_events": 2, "no_tokens": 2}


async def test_predictions_are_scaled_to_the_engines_count():
    rig = Rig("prefix-cache-scorer")
    for usage in USAGE, USAGE, {"prompt_tokens": 11}:
        flight = await rig.send("word" * 200)
        flight.finish(True, [json.dumps({"usage": usage}).encode()])
    kinds = ("prompt", "predicted_cached", "reported_cached")
    totals = [sum(rig.counts(f"prefix_indexer_{k}_tokens_total").values()) for k in kinds]
    assert totals == [22, 11, 6]
    await rig.runner.close()


def test_readers_that_name_no_producer_get_the_only_one():
    built = pipeline(PRECISE, "no-hit-lru-scorer", "prefix-based-pd-decider")
    assert "approx-prefix-cache-producer" not in built.plugins
    assert built.plugins["token-producer"].params.vllm is not None


@pytest.mark.parametrize(
    ("kind", "more"),
    [("precise-prefix-cache-scorer", {}), ("prefix-cache-scorer", {"mode": "cache_tracking"})],
)
def test_the_old_scorer_becomes_a_producer_and_a_scorer(kind, more):
    indexer = {
        "tokenProcessorConfig": {"blockSize": 32, "hashSeed": "1"},
        "tokenizersPoolConfig": {"modelName": "m"},
    }
    old = entry(kind, "old", indexerConfig=indexer, **more)
    plugins = pipeline(old, entry("prefix-cache-scorer", "guessing")).plugins
    assert plugins["old"].params.prefix_match_info_producer_name == PRECISE
    assert plugins[PRECISE].params.token_processor_config.block_size_tokens == 32
    assert plugins["token-producer"].params.model_name == "m"
    assert "approx-prefix-cache-producer" in plugins


async def test_a_listed_adapter_does_not_pass_for_the_base_model(fleet):
    await fleet.start("bound")
    listed = [{"id": "base", "parent": None}, {"id": "m", "parent": "base"}]
    await fleet.publish(FIRST, SECOND)
    assert await fleet.predicted() == 128
    fleet.backend.handler = fixed(json.dumps({"data": listed}).encode())

    async def unmatched():
        return await fleet.predicted() == 0

    await until(unmatched, timeout=45)


@pytest.mark.parametrize("fields", [{"model": "m:x"}, {"lora_path": "x"}])
async def test_sglangs_adapter_matches_its_own_blocks_and_not_the_base_models(fleet, fields):
    await fleet.start("pods")
    await fleet.publish(FIRST, SECOND, stored([5, 6], PROMPT[:64], lora_name="x"))
    assert (await fleet.rig.send(PROMPT, **fields)).decision.matched_tokens == 64


async def test_the_events_of_another_owner_are_skipped(fleet):
    await fleet.start("pods")
    await fleet.publish(FIRST, {**SECOND, "ownership": "store"}, removed(1, ownership="store"))
    assert await fleet.predicted() == 64


async def test_sglangs_ranks_are_found_in_its_server_info():
    backend = await Backend().start()
    info = fixed(b'{"kv_events": {"endpoint_host": "*", "endpoint_port_base": 6000, "dp_size": 2}}')
    backend.handler = lambda r: (info if r.path == "/server_info" else fixed(b"", 404))(r)
    ports = Ports(Endpoint("a", backend.host, backend.port), PodDiscovery(), 0)
    await ports.ask()
    await backend.stop()
    assert ports.events() == {0: "tcp://127.0.0.1:6000", 1: "tcp://127.0.0.1:6001"}


async def test_a_prompt_whose_every_block_is_held_scores_one(fleet):
    await fleet.start("pods")
    await fleet.publish(FIRST, SECOND)
    ((_, _, scores),) = (await fleet.rig.send(PROMPT[:128])).decision.runs[0].columns
    assert scores == (1,)


async def test_an_endpoint_that_the_selector_leaves_out_is_not_followed(fleet, caplog, monkeypatch):
    monkeypatch.setattr(feed, "RELABEL", 0.05)
    await fleet.start("pods")
    await fleet.publish(FIRST, SECOND)
    ports = {"socketPort": fleet.engine.port, "snapshotSocketPort": 1}
    selecting = {"podDiscoveryConfig": {**ports, "podLabelSelector": "role=prefill"}}
    precise = entry(PRECISE, kvEventsConfig={**selecting, "tracing": True})
    await fleet.rig.runner.install(pipeline("token-producer", precise, runtime=fleet.rig.runtime))
    await fleet.holds(0)
    assert "no endpoint matches the podLabelSelector role=prefill" in caplog.text
    fleet.rig.endpoints[0].labels = {"role": "prefill"}
    fleet.rig.set_pool(fleet.rig.endpoints)  # no endpoint comes or goes
    await fleet.engine.subscribed()
    await fleet.publish(FIRST)
    await fleet.holds(2)
