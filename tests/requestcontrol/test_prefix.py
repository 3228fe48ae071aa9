import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.api import Reading
from tests.support.flights import Rig
from tests.support.internals import Mirror, Sessions, growing_chain
from tests.support.plugins import endpoint, entry

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def chain(tokens, block_size=2):
    return growing_chain(struct.pack(f"<{len(tokens)}I", *tokens), 0, block_size, None)


def prefixes(tokens):
    """What a block of two tokens stands for, with no hashing."""
    return [tuple(tokens[: start + 2]) for start in range(0, len(tokens), 2)]


prompts = st.lists(st.integers(0, 1), max_size=9)
steps = st.tuples(st.sampled_from(["store"] * 5 + ["restart"]), st.integers(0, 2), prompts)


@quick
@given(st.lists(steps, max_size=30), st.integers(0, 20))
def test_the_mirror_agrees_with_a_list_for_each_endpoint(history, capacity):
    mirror, servers = Mirror(), [endpoint() for _ in range(3)]
    held = {e: [] for e in servers}
    for e in servers:
        mirror.track(e)
    for action, index, tokens in history:
        e = servers[index]
        if action == "restart":
            mirror.drop(e)
            del held[e]
            e = servers[index] = endpoint()
            mirror.track(e)
            held[e] = []
        else:
            mirror.store(e, chain(tokens), capacity)
            used = prefixes(tokens)[::-1]
            held[e] = [p for p in held[e] if p not in used] + used
            while sum(2 - len(p) % 2 for p in held[e]) > capacity:
                del held[e][0]
        for _, _, asked in history:
            lengths = {s: [len(p) for p in prefixes(asked) if p in held[s]] for s in servers}
            expected = {s: max(found) for s, found in lengths.items() if found}
            assert mirror.holders.match(chain(asked)) == expected
        assert len(mirror.holders) == len({p for blocks in held.values() for p in blocks})


@quick
@given(st.integers(1, 20_000), st.integers(0, 20_000))
def test_growing_blocks_lose_little_of_a_match(shared, tail):
    mirror, e = Mirror(), endpoint()
    mirror.track(e)
    mirror.store(e, chain([1] * shared + [2] * tail, 64), 10**6)
    matched = mirror.holders.match(chain([1] * shared + [3], 64)).get(e, 0)
    assert 0 <= shared - matched <= max(64, shared / 16)


def test_the_bound_holds_while_the_pool_grows():
    mirror = Mirror(max_blocks=60)
    for index in range(6):
        e = endpoint()
        mirror.track(e)
        for prompt in range(100):
            mirror.store(e, chain([index, prompt]), 10**6)
        assert len(mirror.holders) == 60


def test_a_departed_endpoint_leaves_nothing_and_takes_nothing():
    mirror, e = Mirror(), endpoint()
    mirror.track(e)
    mirror.store(e, chain([1, 2, 3]), 100, filler=5)
    mirror.drop(e)
    mirror.store(e, chain([4, 5]), 100)
    assert len(mirror.holders) == 0


def text(letter, tokens):
    return letter * 4 * tokens


def rig(endpoints=None, **parameters):
    producer = entry("approx-prefix-cache-producer", **parameters)
    return Rig(producer, "prefix-cache-scorer", endpoints=endpoints or [endpoint()])


async def cached(rig, prompt, **fields):
    """Send a prompt, and give the share of it that its pick was thought to have."""
    flight = await rig.send(prompt, **fields)
    flight.finish()
    return max(flight.decision.primary.totals)


async def test_a_conversation_stays_where_it_began():
    pool = rig([endpoint(name) for name in "abcdefgh"])
    turns = [await pool.send(text("a", 100 * turn)) for turn in range(1, 9)]
    assert len({flight.request.target_endpoint for flight in turns}) == 1


@pytest.mark.parametrize(
    ("fields", "share"),
    [
        ({"model": "m", "cache_salt": "s"}, 1),
        ({"model": "n", "cache_salt": "s"}, 0),
        ({"model": "m", "cache_salt": "t"}, 0),
        ({"model": "m"}, 0),
        ({"model": "ms"}, 0),
    ],
)
async def test_models_and_salts_share_nothing(fields, share):
    pool = rig()
    await cached(pool, text("a", 128), model="m", cache_salt="s")
    assert await cached(pool, text("a", 128), **fields) == share


async def test_each_prompt_of_a_list_is_matched_alone():
    pool = rig()
    await cached(pool, [text("a", 64), text("b", 192)])
    assert await cached(pool, [text("c", 64), text("b", 192)]) == 0.75
    assert await cached(pool, text("a", 64) + text("b", 192)) == 0.25


@pytest.mark.parametrize(
    ("parameters", "reported", "share"),
    [
        ({}, None, 192 / 256),
        ({}, 128, 0.5),
        ({"autoTune": False}, 128, 192 / 256),
        ({"blockSizeTokens": 100}, None, 200 / 256),
        ({"maxPrefixTokensToMatch": 128}, None, 1),
        ({"maxPrefixTokensToMatch": 0, "maxPrefixBlocksToMatch": 3}, None, 1),
        ({"maxPrefixTokensToMatch": 0, "maxPrefixBlocksToMatch": 0}, None, 192 / 256),
        ({"lruCapacityPerServer": 1}, None, 0.25),
    ],
)
async def test_block_size_and_limits(parameters, reported, share):
    pool = rig([endpoint(block_size=reported)], **parameters)
    await cached(pool, text("a", 256))
    assert await cached(pool, text("a", 230) + text("b", 26)) == share


async def test_the_engines_size_decides_what_is_forgotten():
    pool = rig([endpoint(block_size=16, block_count=12)])
    await cached(pool, text("a", 128))
    await cached(pool, text("b", 128))
    assert await cached(pool, text("a", 128)) == 0.5


async def test_output_takes_room_in_the_cache():
    pool = rig([endpoint(block_size=16, block_count=16)])
    await cached(pool, text("a", 128))
    flight = await pool.send(text("b", 64))
    flight.respond({":status": "200"}, "", observed=True)
    flight.finish(True, [b'{"usage": {"completion_tokens": 128}}'])
    assert await cached(pool, text("a", 128)) == 0.5


async def test_an_endpoint_that_comes_back_is_cold():
    pool = rig()
    await cached(pool, text("a", 128))
    pool.set_pool([])
    pool.set_pool(pool.endpoints)
    assert await cached(pool, text("a", 128)) == 0


async def answered(pool, prompt, **options):
    flight = await pool.send(prompt, **options)
    flight.respond({":status": "200"}, "", observed=False)
    flight.finish()


@quick
@given(st.lists(st.tuples(st.sampled_from("ppus"), prompts), max_size=30), st.integers(0, 12))
def test_pinned_blocks_stay_and_the_rest_fit(history, capacity):
    mirror, e, running = Mirror(), endpoint(), []
    mirror.track(e)
    for action, tokens in history:
        if action == "p":
            running.append((tokens, mirror.pin(e, [chain(tokens)], 1, capacity)))
        elif action == "s":
            mirror.store(e, chain(tokens), capacity)
        elif running:
            mirror.unpin(running.pop(len(tokens) % len(running))[1], capacity)
        pinned = {p for used, _ in running for p in prefixes(used)}
        size = sum(2 - len(p) % 2 for p in pinned)
        assert mirror.running(e) == (len(running), size + len(running))
        assert len(mirror.holders) <= len(pinned) + max(0, capacity - size)
        for used, _ in running:
            assert mirror.holders.match(chain(used)).get(e, 0) == len(used)


@pytest.mark.parametrize("status", [None, "200", "503"])
async def test_a_running_request_keeps_its_blocks_until_it_ends_in_any_way(status):
    pool = rig([endpoint(block_size=16, block_count=16)])
    running = await pool.send(text("a", 128))
    for letter in "bcd":
        await cached(pool, text(letter, 128))
    assert await cached(pool, text("a", 128)) == 1
    if status:
        running.respond({":status": status}, "", observed=False)
    running.finish()
    for letter in "bc":
        await cached(pool, text(letter, 128))
    assert await cached(pool, text("a", 128)) == 0


async def test_a_pin_does_not_outlive_its_endpoint():
    pool = rig([endpoint(block_size=16, block_count=16)])
    before = await pool.send(text("a", 128))
    pool.set_pool([])
    pool.set_pool(pool.endpoints)
    after = await pool.send(text("a", 128))
    assert max(after.decision.primary.totals) == 0
    before.finish()
    for letter in "bcd":
        await cached(pool, text(letter, 128))
    assert await cached(pool, text("a", 128)) == 1
    assert not pool.counts("plugin_errors_total")


@pytest.mark.parametrize(
    ("stated", "gauges", "parameters", "size"),
    [
        (20_000, {}, {}, 40_000),
        (80_000, {}, {}, 40_000),
        (80_000, {"running": 2}, {}, 80_000),
        (80_000, {"waiting": 1}, {}, 80_000),
        (80_000, {"kv_usage": None}, {}, 80_000),
        (80_000, {}, {"autoTune": False, "lruCapacityPerServer": 1000}, 64_000),
    ],
)
async def test_a_caches_size_is_learned_from_a_gauge_of_our_own_requests(
    stated, gauges, parameters, size
):
    pool = rig(**parameters)
    (e,) = pool.endpoints
    half_full = {"waiting": 0, "running": 1, "kv_usage": 0.5, **gauges}
    pool.runtime.pool.report(e, Reading(**half_full, block_size=16, block_count=stated // 16))
    for _ in range(30):
        await answered(pool, text("a", 19_488))
    producer = pool.runner.pipeline.plugins["approx-prefix-cache-producer"]
    assert producer.capacity(e).tokens == pytest.approx(size, rel=0.02)


def test_a_session_is_known_by_a_prompt_that_extends_its_last():
    sessions, e = Sessions(limit=2), endpoint()
    first = [1] * 9
    sessions.record(chain(first), e, 5.0, None)
    turn = sessions.previous(chain(first + [2] * 6))
    assert (turn.endpoint, turn.tokens, turn.ended_at) == (e, 8, 5.0)
    assert sessions.previous(chain(first + [2] * 20)) is None
    assert sessions.previous(chain([1] * 7 + [2] * 3)) is None
    sessions.record(chain(first + [2] * 6), e, 6.0, turn)
    assert sessions.previous(chain([*first, 3])) is None
    assert sessions.previous(chain(first + [2] * 8)).ended_at == 6.0
    for other in (3, 4):
        sessions.record(chain([other] * 9), e, 7.0, None)
    assert sessions.previous(chain(first + [2] * 8)) is None


async def test_after_a_failover_the_pin_is_freed_and_the_answerer_has_the_prompt():
    pool = rig([endpoint(name, block_size=16, block_count=16) for name in "ab"])
    flight = await pool.send(text("a", 128))
    first = flight.response.endpoint
    (other,) = (e for e in pool.endpoints if e is not first)
    flight.respond({":status": "200"}, other.address, observed=False)
    flight.finish()
    for letter in "bc":
        await cached(pool, text(letter, 128), to=first)
    assert await cached(pool, text("a", 128), to=first) == 0
    assert await cached(pool, text("a", 128), to=other) == 1


@pytest.mark.parametrize(("unit", "matched"), [("128", 384), ("None", 0)])
async def test_vllms_match_unit_is_preferred_to_its_block_size(unit, matched):
    rig = Rig("prefix-cache-scorer")
    info = f'vllm:cache_config_info{{block_size="1024",prefix_match_unit="{unit}"}} 1\n'
    extractor = rig.runner.pipeline.plugins["core-metrics-extractor"]
    first = rig.endpoints[0]
    first.reading = extractor.extract(first, f"vllm:num_requests_waiting 0\n{info}".encode())
    await rig.send([1] * 1000, to=first)
    assert (await rig.send([1] * 500 + [2] * 500, to=first)).decision.matched_tokens == matched
