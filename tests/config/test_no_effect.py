"""A plugin or a parameter that is accepted and does nothing is warned of."""

import pytest

from tests.support.plugins import entry, warnings_of

BURST, MEDIA = "burst-prefix-cache-producer", "mm-embeddings-cache-producer"
LOAD, PROGRAMS = "inflight-load-producer", "program-aware-fairness"
WITH_OUTPUT = entry(LOAD, addEstimatedOutputTokens=True)


@pytest.mark.parametrize(
    ("plugin", "in_vain", "reader"),
    [
        (
            BURST,
            "prefix-cache-scorer",
            entry("prefix-cache-scorer", prefixMatchInfoProducerName=BURST),
        ),
        (MEDIA, "queue-scorer", "mm-embeddings-cache-scorer"),
        ("outlen-bucket", LOAD, WITH_OUTPUT),
        (entry("outlen-bucket", "renamed"), "queue-scorer", WITH_OUTPUT),
    ],
)
def test_a_plugin_whose_data_nobody_reads(plugin, in_vain, reader):
    (warning,) = warnings_of(plugin, in_vain)
    assert " is not used; " in warning
    assert warnings_of(plugin, reader) == []


@pytest.mark.parametrize(
    ("kind", "key", "switch"),
    [
        (LOAD, "outputRatio", {"addEstimatedOutputTokens": True}),
        (LOAD, "maxEstimatedOutputTokens", {"addEstimatedOutputTokens": True}),
        (PROGRAMS, "turnPriorityTimeWeight", {"strategy": "turn-priority"}),
    ],
)
def test_a_parameter_that_needs_another(kind, key, switch):
    def is_warned_of(**more):
        warnings = warnings_of(entry(kind, **{key: 2}, **more))
        return any(f"{key} has no effect" in warning for warning in warnings)

    assert is_warned_of()
    assert not is_warned_of(**switch)
