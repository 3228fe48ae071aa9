import pytest

from epp.api import Plugin, Rejected
from tests.support.flights import Rig
from tests.support.plugins import endpoint, entry, make, request


@pytest.mark.parametrize(
    ("priority", "gauges", "parameters", "share"),
    [
        (0, {"waiting": 99}, {}, 0),
        (-1, {}, {}, 0),
        (-1, {"waiting": 2}, {}, 300 * 0.2**5),
        (-1, {"kv_usage": 0.8}, {"k": 1, "power": 1}, 0.5),
        (-1, {"waiting": 99}, {"power": 1000}, 1),
    ],
)
def test_the_share_refused(priority, gauges, parameters, share):
    admitter, refusals = make("probabilistic-admitter", **parameters), []
    for _ in range(2000):
        try:
            admitter.admit(request(priority=priority), [endpoint(**gauges), endpoint()])
        except Rejected as error:
            refusals.append((error.status, error.reason))
    assert len(refusals) / 2000 == pytest.approx(share, rel=0.2)
    assert set(refusals) <= {(429, "rejected-saturated")}


@pytest.mark.parametrize(
    ("headers", "flow"),
    [
        ({}, "default-flow"),
        ({"x-session-affinity": "", "session_id": "a"}, "a"),
        ({"session_id": "a", "x-mine": "b"}, "b"),
        ({"x-mine": "b", "x-llm-d-inference-fairness-id": "c"}, "c"),
    ],
)
async def test_agent_identity(headers, flow):
    rig = Rig(entry("agent-identity", additionalSessionHeaders=["X-Mine"]))
    assert (await rig.send(headers=headers)).request.fairness_id == flow


class Quota(Plugin):
    def admit(self, request, endpoints):
        raise Rejected(403, "the quota is spent", "rejected-quota")


async def test_an_admitter_keeps_its_status_and_its_reason():
    with pytest.raises(Rejected) as refused:
        await Rig(f"{__name__}:Quota").send()
    assert (refused.value.status, refused.value.reason) == (403, "rejected-quota")
