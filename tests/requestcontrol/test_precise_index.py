"""Events, and the index they build, with no sockets."""

import asyncio
import json
import struct
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from epp.api import CacheTiers, Endpoint
from tests.support import flights
from tests.support.internals import (
    Directory,
    Index,
    IndexMetrics,
    Intake,
    Malformed,
    Runtime,
    decode_batch,
    decode_event,
)
from tests.support.kv_events import payload, removed, stored
from tests.support.plugins import endpoint, entry, kept, pipeline, request
from tests.support.waiting import until

CAPTURES = Path(__file__).parents[3] / "shared/captures/vllm"
TOKENS = list(range(100, 164))


class Engine:
    def __init__(self, unit=16, **indexer):
        kind, sizes = "precise-prefix-cache-producer", {"blockSizeTokens": unit}
        self.runtime = Runtime()
        self.pipeline = pipeline(
            entry(kind, tokenProcessorConfig=sizes, indexerConfig=indexer), runtime=self.runtime
        )
        self.plugin = plugin = self.pipeline.plugins[kind]
        self.endpoint, self.index = endpoint(), kept(self.runtime, Index)
        plugin.on_endpoint_added(self.endpoint)
        self.stream = self.index.stream(self.endpoint, 0)
        self.intake = Intake(
            self.index, plugin.params, plugin.host, IndexMetrics(plugin.host, kind)
        )

    async def send(self, *events, raw=None):
        raw = raw or payload(*events)
        await self.intake.receive(self.stream, self.stream.expected, raw, decode_batch(raw), None)

    def held(self, tokens=TOKENS, model="m", salt=""):
        prompt = struct.pack(f"<{len(tokens)}I", *tokens)
        weights = self.plugin.params.indexer_config.weights()
        held = self.index.look_up(prompt, model, salt)
        return self.index.weigh(held, weights).get(self.endpoint, 0)

    def tiers(self, tokens=TOKENS):
        held = self.index.look_up(struct.pack(f"<{len(tokens)}I", *tokens), "m", "")
        return self.index.tiers([held], self.endpoint) or CacheTiers()

    async def fallbacks(self):
        """Why a request that is routed here now is served by the approximate index."""
        asked = request(prompts=[[TOKENS]])
        await self.pipeline.produce(asked, [self.endpoint])
        self.plugin.on_routed(asked, SimpleNamespace(endpoint=self.endpoint))
        return [
            reason for *_, reason in flights.counts(self.runtime, "prefix_indexer_fallbacks_total")
        ]


@pytest.mark.skipif(not CAPTURES.exists(), reason="the captures are not here")
@pytest.mark.parametrize(
    ("name", "key"), [("", {}), ("-lora", {"model": "sql"}), ("-salt", {"salt": "tenant-a"})]
)
async def test_what_vllm_sent(name, key):
    engine, tokens = Engine(), []
    for line in (CAPTURES / f"kv-stored{name}.jsonl").read_text().splitlines():
        record = json.loads(line)
        tokens += record["decoded"][1][0]["token_ids"]
        await engine.send(raw=bytes.fromhex(record["frames_hex"][-1]))
    assert engine.held(tokens, **key) == 96
    assert engine.held(tokens) == (0 if key else 96)
    record = json.loads((CAPTURES / "kv-removed.jsonl").read_text())
    events = decode_batch(bytes.fromhex(record["frames_hex"][-1])).events
    assert [decode_event(raw).block_hashes for raw in events] == [
        event["block_hashes"] for event in record["decoded"][1]
    ]


@pytest.mark.parametrize(
    "event",
    [
        stored([1, 2**64 - 1], TOKENS),
        stored([b"a" * 32, b"b" * 32], TOKENS, novel_field=1),
        stored(list(range(-64, 0)), TOKENS),
        stored([1, 2], [(token, token + 1) for token in TOKENS]),
        ["BlockStored", [1, 2], None, TOKENS, 32, None],
        ["BlockStored", [1], None, TOKENS, 64, None, "GPU", None, [None], 0, None, 128, "LOCAL"],
    ],
)
async def test_encodings_and_block_sizes(event):
    engine = Engine()
    await engine.send({"type": "Novel"}, ["Novel", 1], event)
    assert engine.held() == 64
    await engine.send(["AllBlocksCleared"])
    assert engine.held() == 0


async def test_a_slower_tier_is_worth_less():
    engine = Engine()
    offloaded = {**stored([2], []), "medium": "CPU"}
    await engine.send(stored([1, 2], TOKENS), offloaded, removed(2, medium="GPU"))
    assert engine.held() == round(32 + 32 * 0.8)
    await engine.send(stored([2], TOKENS[32:], 1, medium="DISK"), ["BlockRemoved", [2], "CPU"])
    assert engine.held() == round(32 + 32 * 0.6)


async def test_a_reported_hit_is_not_a_second_copy():
    engine, prompt = Engine(), stored([1, 2], TOKENS)
    recomputed_last_block = stored([2], TOKENS[32:], 1)
    await engine.send(prompt, prompt, prompt, recomputed_last_block, removed(2))
    assert engine.held() == 64
    await engine.send(removed(2), removed(1))
    assert (engine.held(), engine.index.size) == (0, 0)


async def test_media_salts_and_other_groups_stay_apart():
    engine = Engine()
    window = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window"}
    image = {"group_idx": 1, "extra_keys": [None, [["digest", 0]]]}
    await engine.send(stored([1, 2], TOKENS, **window), stored([1, 2], TOKENS, **image))
    await engine.send(removed(1, group_idx=0), stored([3, 4], TOKENS, group_idx=1, cache_salt="s"))
    assert (engine.held(), engine.held(salt="s"), engine.held(salt="t")) == (32, 64, 0)


async def test_the_index_is_bounded_and_a_departed_endpoint_is_swept():
    engine = Engine(maxBlocks=3)
    await engine.send(stored([1, 2, 3, 4], TOKENS))
    assert (engine.index.size, engine.held()) == (3, 48)
    assert await engine.fallbacks() == ["incomplete"]
    engine.plugin.on_endpoint_removed(engine.endpoint)
    sweeper = asyncio.create_task(engine.index.sweep(lambda _: None))
    await until(lambda: engine.index.size == len(engine.index.holders) == 0)
    sweeper.cancel()


async def test_requests_get_turns_during_a_large_batch():
    engine, sizes = Engine(), set()
    task = asyncio.create_task(engine.send(stored(list(range(20_000)), [7] * 320_000)))
    while not task.done():
        sizes.add(engine.index.size)
        await asyncio.sleep(0)
    assert engine.index.size == 20_000
    assert len(sizes) > 5


@pytest.mark.parametrize(
    ("who", "rank", "name"),
    [
        ("10.0.0.1:8001", 1, "p-rank-1"),
        ("10.0.0.1:8000", 1, "p-rank-1"),
        ("10.0.0.1", 0, "p-rank-0"),
        ("p", 1, "p-rank-1"),
        ("q", 3, "q"),
        ("[fd00::1]:80", 0, "q"),
        ("fd00::1", 0, "q"),
        ("10.0.0.2", 0, None),
    ],
)
def test_a_topic_names_an_endpoint(who, rank, name):
    pool = [Endpoint(f"p-rank-{n}", "10.0.0.1", 8000 + n, pod="p") for n in (0, 1)]
    found = Directory([*pool, Endpoint("q", "fd00::1", 80)]).find(f"kv@{who}@m".encode(), rank)
    assert (found and found.name) == name


VALUES = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=6,
)
FIELDS = [*stored([1], [1]), "lora_id", "lora_name", "medium", "extra_keys", "cache_salt"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2), st.integers(0), st.binary())
def test_damaged_input_is_applied_or_refused(fields, at, noise):
    async def run():
        engine = Engine()
        whole = msgpack.encode([1.0, [stored([1, 2], TOKENS) | fields]])
        cut = at % len(whole)
        for raw in whole, whole[:cut] + noise + whole[cut + len(noise) :]:
            with suppress(Malformed):
                await engine.send(raw=raw)
        await engine.send({"type": "AllBlocksCleared"}, stored([1, 2], TOKENS))
        assert engine.held() == 64

    asyncio.run(run())


PATHS = st.lists(st.integers(0, 1), min_size=1, max_size=4).map(tuple)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.booleans(), PATHS, st.sampled_from(["GPU", "CPU"])), max_size=25),
    st.sampled_from([1, 10, 20]),
)
def test_the_index_agrees_with_a_naive_model(steps, unit):
    def name(path):
        return int("1" + "".join(map(str, path)), 2)

    def tokens(path):
        return [token for token in path for _ in range(10)]

    async def run():
        engine, counts, stride = Engine(unit), Counter(), -(-unit // 10)

        def reach(path, *media):
            ends = range(stride, len(path) + 1, stride)
            gaps = [n - stride for n in ends if not any(counts[path[:n], m] for m in media)]
            return 10 * min([*gaps, len(path) // stride * stride])

        for store, path, medium in steps:
            if store:
                prefixes = [path[: n + 1] for n in range(len(path))]
                if medium == "CPU" or not all(counts[prefix, medium] for prefix in prefixes):
                    counts.update((prefix, medium) for prefix in prefixes)
                await engine.send(stored(list(map(name, prefixes)), tokens(path), medium=medium))
            else:
                counts -= Counter([(path, medium)])
                await engine.send(removed(name(path), medium=medium))
            assert engine.index.size == len({path for path, _ in counts})
            for _, probe, _ in steps:
                fast, any_tier = reach(probe, "GPU"), reach(probe, "GPU", "CPU")
                assert engine.held(tokens(probe)) == round(fast + 0.8 * (any_tier - fast))
                assert engine.tiers(tokens(probe)) == CacheTiers(
                    fast, reach(probe, "CPU"), 0, any_tier
                )

    asyncio.run(run())


@pytest.mark.parametrize(
    ("weights", "expected"), [({}, 32 + 19), ({"storage": 0.25}, 32 + 8), ({"gpu": 0.5}, 16)]
)
async def test_a_slower_tier_that_the_weights_leave_out_counts_for_nothing(weights, expected):
    engine = Engine(kvCacheBackendConfigs=[{"name": n, "weight": w} for n, w in weights.items()])
    await engine.send(stored([1], TOKENS[:32]), stored([1, 2], TOKENS, medium="DISK"))
    assert engine.held() == expected
    assert engine.tiers() == CacheTiers(gpu=32, storage=64, anywhere=64)
