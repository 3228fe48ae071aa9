import asyncio
from collections import Counter

import pytest

from epp.api import ConfigError
from tests.support.flights import Rig
from tests.support.plugins import endpoint, entry, make

BURST = "burst-prefix-cache-producer"
SCORER = entry("prefix-cache-scorer", prefixMatchInfoProducerName=BURST)


def rig_of(names="abc", **parameters):
    """Each letter of a prompt is one block."""
    producer = entry(BURST, **{"windowDurationMs": 20, "blockSizeTokens": 1, **parameters})
    return Rig(producer, SCORER, endpoints=[endpoint(name) for name in names])


def send(rig, prompt, **options):
    return asyncio.ensure_future(rig.send([ord(letter) for letter in prompt], **options))


def place_of(flight):
    """The endpoint that it has a full match on and went to, or a dash."""
    scores = list(flight.decision.runs[0].columns[0][2])
    if not any(scores):
        return "-"
    assert sum(scores) == flight.decision.runs[0].totals[scores.index(1)] == 1
    assert flight.decision.runs[0].scored[scores.index(1)] is flight.response.endpoint
    return flight.response.endpoint.name


async def places(rig, prompts):
    flights = await asyncio.gather(*(send(rig, prompt) for prompt in prompts.split()))
    assert not rig.counts("plugin_errors_total")
    return "".join(map(place_of, flights))


@pytest.mark.parametrize(
    ("parameters", "prompts", "expected"),
    [
        ({}, "x yy x yy z x", "baba-b"),
        ({"maxPerReplica": 2}, "x x x x x", "aabbc"),
        ({"maxPerReplica": 1}, "x x x x x", "abcab"),
        ({"maxPrefixTokensToMatch": 2}, "xy1 xy2 xz", "aa-"),
        ({}, "xy1 xy2", "--"),
        # Three prompts share a head, but an endpoint's fair share is two requests.
        ({"minColocateBlocks": 2}, "xy1 xy2 xy3 pq1 pq2 xz x", "aabcc--"),
        # The lone one joins the copies with which it shares the most.
        ({"minColocateBlocks": 1}, "xp1 xp1 xp1 xq1 xq1 xq2 z z z", "aaabbbccc"),
        # Past 32 blocks, where the chain's blocks have grown.
        ({"minColocateBlocks": 33}, " ".join("x" * 32 + e for e in ("p1", "p2", "q1")), "ab-"),
        ({"balanceBy": "requests"}, "wwww wwww x x x y y y z z", "aabbbcccaa"),
        ({"balanceBy": "tokens"}, "wwww wwww x x x y y y z z", "aabbbcccbb"),
    ],
)
async def test_placement(parameters, prompts, expected):
    assert await places(rig_of(**parameters), prompts) == expected


async def test_a_request_past_a_full_batch_does_not_wait():
    rig = rig_of(maxBatchSize=2, windowDurationMs=10_000)
    *held, excess = (send(rig, "x") for _ in range(3))
    assert place_of(await excess) == "-"
    assert [task.cancel() for task in held] == [True, True]


async def test_batches_share_nothing_and_begin_on_the_least_busy():
    rig = rig_of()
    assert [await places(rig, "x x") for _ in range(3)] == ["aa", "bb", "cc"]
    assert await places(rig, "x") == "-"


async def test_a_prompt_is_placed_among_its_own_candidates_and_with_its_own_model():
    rig = rig_of()
    _, b, c = rig.endpoints
    sent = [send(rig, "x", to=to, model=to.name) for to in (b, c, b, c)]
    assert Counter(map(place_of, await asyncio.gather(*sent))) == {"b": 2, "c": 2}


async def test_a_request_whose_client_left_holds_up_nobody():
    rig = rig_of()
    first, *others = (send(rig, "x") for _ in range(3))
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    first.cancel()
    assert [place_of(flight) for flight in await asyncio.gather(*others)] == ["a", "a"]


@pytest.mark.parametrize("key", ["maxPerReplica", "maxBatchSize", "windowDurationMs"])
def test_zero_is_no_limit_or_window(key):
    with pytest.raises(ConfigError, match=key):
        make(BURST, **{key: 0})
