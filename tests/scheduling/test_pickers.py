"""The generator is seeded, and the tolerance is over three standard deviations."""

from collections import Counter
from itertools import combinations, permutations

import pytest

from tests.support.flights import Rig
from tests.support.plugins import endpoint, entry, make, request

DRAWS = 6000


def shares(kind, scores, wanted=1, draws=DRAWS):
    """How often each order comes up, the endpoints being a, b, c and so on."""
    picker = make(f"{kind}-picker", maxNumOfEndpoints=wanted)
    servers, asked = [endpoint(name) for name in "abcdef"[: len(scores)]], request()
    seen = Counter(
        "".join(e.name for e in picker.pick(asked, servers, scores)) for _ in range(draws)
    )
    return {order: count / draws for order, count in seen.items()}


def evenly(*orders):
    return dict.fromkeys(orders, 1 / len(orders))


ANY_PAIR = evenly(*map("".join, permutations("abc", 2)))


@pytest.mark.parametrize(
    ("kind", "scores", "wanted", "expected"),
    [
        ("max-score", [1, 3, 2], 3, {"bca": 1}),
        ("max-score", [-2, -1], 1, {"b": 1}),
        ("max-score", [2, 2, 1.999, 2], 1, evenly("a", "b", "d")),
        ("max-score", [1, 5, 1, 0], 2, evenly("ba", "bc")),
        ("max-score", [0, 0, 0], 2, ANY_PAIR),
        ("random", [9, 0, 1], 1, evenly("a", "b", "c")),
        ("random", [9, 0, 1], 2, ANY_PAIR),
        ("weighted-random", [1, 3, 6], 1, {"a": 0.1, "b": 0.3, "c": 0.6}),
        ("weighted-random", [1e-9, 3e-9], 1, {"a": 0.25, "b": 0.75}),
        ("weighted-random", [0, 0.001, -1], 1, {"b": 1}),
        ("weighted-random", [0, 0.001, -1], 3, evenly("bac", "bca")),
        ("weighted-random", [0, 0, -1], 2, ANY_PAIR),
    ],
)
def test_distribution(kind, scores, wanted, expected):
    assert shares(kind, scores, wanted) == pytest.approx(expected, abs=0.022)


def test_weighted_draws_are_without_replacement():
    weight = {"a": 0.1, "b": 0.3, "c": 0.6}
    expected = {x + y: weight[x] * weight[y] / (1 - weight[x]) for x, y in permutations(weight, 2)}
    assert shares("weighted-random", [1, 3, 6], 2) == pytest.approx(expected, abs=0.022)


@pytest.mark.parametrize("kind", ["max-score", "random", "weighted-random"])
@pytest.mark.parametrize(("wanted", "count"), [(None, 1), (-1, 1), (0, 1), (2, 2), (9, 3)])
def test_max_num_of_endpoints(kind, wanted, count):
    orders = shares(kind, [1, 1, 0], wanted, draws=50)
    assert {(len(order), len(set(order))) for order in orders} == {(count, count)}


@pytest.mark.parametrize("roles", [("prefill", "prefill", "decode", "decode"), ("both", "both")])
async def test_round_robin_in_two_profiles_gives_each_its_turns(roles):
    servers = [endpoint(str(n), {"llm-d.ai/role": role}) for n, role in enumerate(roles)]
    stages = "prefill", "decode"
    rig = Rig(
        *("prefill-filter", "decode-filter", "round-robin-picker", "always-disagg-pd-decider"),
        entry("disagg-profile-handler", deciders={"prefill": "always-disagg-pd-decider"}),
        endpoints=servers,
        schedulingProfiles=[{"name": s, "plugins": [{"pluginRef": f"{s}-filter"}]} for s in stages],
    )
    picks = [(await rig.send()).request.picks for _ in range(8)]
    assert Counter(each["prefill"][0] for each in picks) == dict.fromkeys(servers[:2], 4)
    assert Counter(each["decode"][0] for each in picks) == dict.fromkeys(servers[-2:], 4)


def test_round_robin_keeps_a_sets_turns_among_ever_new_sets_which_also_spread():
    picker, asked = make("round-robin-picker"), request()
    steady, others = [endpoint("a"), endpoint("b")], [endpoint(str(n)) for n in range(21)]
    picked, places = Counter(), Counter()
    for passing in combinations(others, 3):  # 1,330 sets, which is more than it remembers
        picked[picker.pick(asked, steady, [0, 0])[0]] += 1
        places[passing.index(picker.pick(asked, passing, [0, 0, 0])[0])] += 1
    assert picked == dict.fromkeys(steady, 665)
    assert sorted(places.values()) == [443, 443, 444]
    assert len(picker._turns) == 1024
