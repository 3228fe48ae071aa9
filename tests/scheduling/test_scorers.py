import pytest

from epp.api import ConfigError, PrefixMatch
from tests.support.plugins import endpoint, entry, make, pipeline, request


@pytest.mark.parametrize(
    ("kind", "gauge", "values", "scores"),
    [
        ("queue-scorer", "waiting", [2, 4, 10], [1, 0.75, 0]),
        ("queue-scorer", "waiting", [7, 7], [1, 1]),
        ("queue-scorer", "running", [0, 9], [1, 1]),
        ("running-requests-size-scorer", "running", [30, 10, 15], [0, 1, 0.75]),
        ("running-requests-size-scorer", "running", [3], [1]),
        ("kv-cache-utilization-scorer", "kv_usage", [0, 0.25, 1], [1, 0.75, 0]),
    ],
)
def test_gauge_scorers(kind, gauge, values, scores):
    assert make(kind).score(request(), [endpoint(**{gauge: v}) for v in values]) == scores


@pytest.mark.parametrize(
    ("running", "waiting", "slots", "score"),
    [
        ("x", "", 1, 1),
        ("y", "", 2, 0.8),
        ("", "x", 2, 0.8),
        ("y", "y", 2, 0.8),
        ("y", "x", 2, 0.6),
        ("y", "z", 2, 0),
        ("", "", 0, 0),
    ],
)
def test_lora_affinity(running, waiting, slots, score):
    server = endpoint(
        running_adapters=frozenset(running), waiting_adapters=frozenset(waiting), max_adapters=slots
    )
    asked = request(model="alias", target_model="x")
    assert make("lora-affinity-scorer").score(asked, [server]) == [score]


@pytest.mark.parametrize(
    ("parameters", "in_flight", "scores"),
    [
        ({}, [0, 1, 4], [1, 0.75, 0]),
        ({}, [0, 0], [1, 1]),
        ({}, [3, 3], [0, 0]),
        ({"idleThreshold": 2, "maxBusyScore": 0.5}, [2, 4, 8], [1, 0.25, 0]),
        ({"idleThreshold": -1}, [0, 0], [1, 1]),
        ({"maxBusyScore": 7}, [1, 2], [0.5, 0]),
    ],
)
def test_active_requests(parameters, in_flight, scores):
    servers = [endpoint(in_flight=n) for n in in_flight]
    assert make("active-request-scorer", **parameters).score(request(), servers) == scores


@pytest.mark.parametrize(
    ("parameters", "total", "scores"),
    [
        ({}, 400, [1, 0.25, 0]),
        ({}, 0, [0, 0, 0]),
        ({}, None, [0, 0, 0]),
        ({"matchLengthWeight": 1, "matchLengthScaleTokens": 800}, 400, [0.25, 1 / 64, 0]),
        ({"matchLengthWeight": 0.5, "matchLengthScaleTokens": 200}, 800, [0.75, 0.1875, 0]),
    ],
)
def test_prefix_cache(parameters, total, scores):
    built = pipeline(entry("prefix-cache-scorer", "scorer", **parameters))
    asked, servers = request(), [endpoint() for _ in range(3)]
    if total is not None:
        built.prefix_match.set(asked, PrefixMatch(total, {servers[0]: 400, servers[1]: 100}))
    assert built.plugins["scorer"].score(asked, servers) == scores


def test_a_length_weight_needs_a_scale():
    with pytest.raises(ConfigError, match="matchLengthScaleTokens must be above 0"):
        make("prefix-cache-scorer", matchLengthWeight=0.5, matchLengthScaleTokens=0)
