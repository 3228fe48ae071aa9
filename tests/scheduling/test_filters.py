import pytest

from epp.api import ConfigError
from tests.support.plugins import endpoint, entry, make, pipeline, request


@pytest.mark.parametrize(
    ("kind", "parameters", "gauge", "values", "kept"),
    [
        ("least-queue-filter", {}, "waiting", [0, 3, 4, 15], [0, 3]),
        ("least-queue-filter", {}, "waiting", [5, 5], [5, 5]),
        ("least-queue-filter", {}, "waiting", [9], [9]),
        ("least-kv-cache-filter", {}, "kv_usage", [1, 0.25, 0.3, 0], [0.25, 0]),
        ("least-kv-cache-filter", {}, "kv_usage", [0.9, 0.9], [0.9, 0.9]),
        ("low-queue-filter", {}, "waiting", [128, 129], [128]),
        ("low-queue-filter", {"threshold": 0}, "waiting", [1, 2], []),
    ],
)
def test_gauge_filters(kind, parameters, gauge, values, kept):
    left = make(kind, **parameters).filter(request(), [endpoint(**{gauge: v}) for v in values])
    assert [getattr(e.metrics, gauge) for e in left] == kept


def names(servers):
    return "".join(e.name for e in servers)


ADAPTERS = {
    "r": endpoint("r", running_adapters=frozenset("x"), max_adapters=4),
    "w": endpoint("w", waiting_adapters=frozenset("x"), max_adapters=1),
    "s": endpoint("s", running_adapters=frozenset("y"), max_adapters=2),
    "f": endpoint("f", running_adapters=frozenset("y"), max_adapters=1),
}


@pytest.mark.parametrize(
    ("threshold", "given", "kept"),
    [(1, "rwsf", "rw"), (0, "rwsf", "s"), (0, "rf", "r"), (1, "sf", "s"), (1, "f", "")],
)
def test_lora_groups(threshold, given, kept):
    lora = make("lora-affinity-filter", threshold=threshold)
    assert names(lora.filter(request(model="x"), [ADAPTERS[name] for name in given])) == kept


def test_lora_threshold_is_a_probability():
    lora, servers = make("lora-affinity-filter", threshold=0.8), list(ADAPTERS.values())
    kept = [names(lora.filter(request(model="x"), servers)) for _ in range(4000)]
    assert kept.count("s") / len(kept) == pytest.approx(0.2, abs=0.025)


NONE, LOW, KV = ({"pluginRef": name} for name in ("none", "low", "kv"))


def tree(**parameters):
    return pipeline(
        entry("decision-tree-filter", "tree", **parameters),  # before the filters it names
        entry("low-queue-filter", "none", threshold=0),
        entry("low-queue-filter", "low", threshold=2),
        entry("least-kv-cache-filter", "kv"),
        "queue-scorer",
    ).plugins["tree"]


@pytest.mark.parametrize(
    ("parameters", "kept"),
    [
        ({"current": LOW}, "ab"),
        ({"current": NONE}, ""),
        ({"current": LOW, "nextOnSuccess": KV}, "b"),
        ({"current": LOW, "nextOnFailure": KV}, "ab"),
        ({"current": NONE, "nextOnSuccess": KV}, ""),
        ({"current": NONE, "nextOnFailure": KV}, "c"),
        ({"current": LOW, "nextOnSuccessOrFailure": KV}, "b"),
        ({"current": NONE, "nextOnSuccessOrFailure": KV}, "c"),
        ({"current": NONE, "nextOnFailure": LOW, "nextOnSuccessOrFailure": KV}, "ab"),
        ({"current": {"decisionTree": {"current": LOW, "nextOnSuccess": NONE}}}, ""),
        ({"current": NONE, "nextOnFailure": {"decisionTree": {"current": LOW}}}, "ab"),
    ],
)
def test_decision_tree(parameters, kept):
    servers = [
        endpoint("a", waiting=1, kv_usage=0.9),
        endpoint("b", waiting=2, kv_usage=0.6),
        endpoint("c", waiting=9, kv_usage=0.0),
    ]
    assert names(tree(**parameters).filter(request(), servers)) == kept


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({}, "current: is required"),
        ({"current": {}}, "exactly one of pluginRef and decisionTree"),
        ({"current": {**LOW, "decisionTree": {"current": LOW}}}, "exactly one of"),
        ({"current": {"pluginRef": "lwo"}}, "no plugin is called lwo"),
        ({"current": {"pluginRef": "queue-scorer"}}, "not of the role Filter"),
        ({"current": {"pluginRef": "tree"}}, "tree -> tree"),
    ],
)
def test_bad_decision_tree(parameters, message):
    with pytest.raises(ConfigError, match=message):
        tree(**parameters)
