"""Which pools an objective applies to."""

import pytest

from tests.support.internals import read_objective
from tests.support.kube import POOL_GROUP

GOLD = {"matchLabels": {"tier": "gold"}}
NOT_TIN = {"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["tin"]}]}


@pytest.mark.parametrize(
    ("spec", "labels", "applies"),
    [
        ({"poolRef": {"name": "pool"}}, None, True),
        ({"poolRefs": [{"name": "a"}, {"name": "pool", "group": POOL_GROUP}]}, None, True),
        ({"poolRefs": [{"name": "pool", "group": "example.com"}]}, {}, False),
        ({"poolRefs": [{"name": "pool", "kind": "Service"}]}, {}, False),
        ({"poolRefs": [{"name": "a"}], "poolSelector": GOLD}, {"tier": "gold"}, True),
        ({"poolRefs": [{"name": "pool"}], "poolSelector": GOLD}, {}, True),
        ({"poolSelector": GOLD | NOT_TIN}, {"tier": "silver"}, False),
        ({"poolSelector": NOT_TIN}, {}, True),
        ({"poolSelector": NOT_TIN}, None, False),
        ({}, {}, False),
    ],
)
def test_a_reference_or_a_selector_is_enough(spec, labels, applies):
    assert read_objective({"spec": spec}).applies_to("pool", POOL_GROUP, labels) == applies


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ({}, "poolSelector is empty"),
        (
            {"matchExpressions": [{"key": "a", "operator": "Is"}]},
            "poolSelector.+operator: expected",
        ),
    ],
)
def test_a_bad_selector_is_named(selector, message):
    with pytest.raises(ValueError, match=message):
        read_objective({"spec": {"poolSelector": selector}})
