"""The Go picker's flow control plugins that are spellings of what is here."""

import pytest

from epp.api import ConfigError
from tests.support.flights import Rig
from tests.support.internals import Runtime, build_pipeline, load_config_text
from tests.support.plugins import config_text, entry, pipeline

STRICT = "strict-band-selection-policy"
GATE = ["flowControl"]
IN_EVERY_ROLE = {
    "featureGates": GATE,
    "flowControl": {
        "saturationDetector": {"pluginRef": "thunder"},
        "defaultPriorityBand": {"fairnessPolicyRef": "thunder"},
        "priorityBands": [{"priority": 5, "fairnessPolicyRef": "thunder"}],
    },
    "schedulingProfiles": [{"name": "p", "plugins": [{"pluginRef": "thunder", "weight": 3}]}],
}


def load(*plugins, **sections):
    loaded = load_config_text(config_text(*plugins, **sections), "test.yaml")
    return build_pipeline(loaded, Runtime()), sorted(loaded.report.warnings)


@pytest.mark.parametrize(("declared", "name"), [([], STRICT), ([entry(STRICT, "own")], "own")])
def test_strict_band_selection_is_what_the_queue_does_anyway(declared, name):
    flow = {"bandSelectionPolicyPluginRef": name}
    built, warnings = load(*declared, featureGates=GATE, flowControl=flow)
    assert (built.config, warnings) == (pipeline(featureGates=GATE).config, [])


def test_no_other_band_selection_is_taken():
    with pytest.raises(ConfigError, match=f"must name a {STRICT}"):
        pipeline("queue-scorer", flowControl={"bandSelectionPolicyPluginRef": "queue-scorer"})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (30, None, 0.85)),
        ({"headWaitStarvationMs": 1500, "idleLeaseSeconds": 0, "utilThreshold": 1}, (1.5, 0, 1)),
        ({"headWaitStarvationMs": 0, "idleLeaseSeconds": 7.5}, (3600, 7.5, 0.85)),
        ({"headWaitStarvationMs": 9e6, "idleLeaseSeconds": "7.50"}, (3600, 7.5, 0.85)),
    ],
)
def test_thunder_agent_becomes_holding_and_says_what_differs(given, expected):
    thunder = entry("thunder-agent", "thunder", capacityTokens=9, evictionTtlSeconds=60, **given)
    built, (becomes, capacity) = load("agent-identity", thunder, **IN_EVERY_ROLE)
    params = built.flow.hold.hold.plugin.params
    assert (params.max_wait, params.lease, params.fill_threshold) == expected
    assert "becomes session-hold-policy, which differs: it finds sessions" in becomes.message
    assert capacity.key.endswith("capacityTokens")
    assert "has no effect" in capacity.message


@pytest.mark.parametrize("bad", [{"idleLeaseSeconds": "30s"}, {"utilThreshold": 90}])
def test_its_bad_parameters_are_named_as_they_were_written(bad):
    with pytest.raises(ConfigError) as caught:
        pipeline(entry("thunder-agent", **bad))
    assert [problem.key for problem in caught.value.problems] == [
        f"plugins[0].parameters.{key}" for key in bad
    ]


async def test_it_still_keeps_sessions_in_place_and_never_finds_the_pool_full():
    rig = Rig(entry("agent-identity", "ids"), entry("thunder-agent", "thunder"), **IN_EVERY_ROLE)
    for each in rig.endpoints:
        each.in_flight = 500
    for each in rig.endpoints:
        session = {"session-id": f"on {each.name}"}
        await rig.send(to=each, headers=session)
        turns = [await rig.send(f"turn {number}", headers=session) for number in range(8)]
        assert {turn.response.endpoint for turn in turns} == {each}
