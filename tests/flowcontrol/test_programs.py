"""program-aware-fairness, through the queue."""

import asyncio
import json

import pytest

from tests.support.flights import counts
from tests.support.gate import Gate, virtual
from tests.support.plugins import entry

POLICY = "program-aware-fairness"
SERVICE, WAITS = "attained_service_tokens", "avg_wait_time_milliseconds"


def programs(ordering="fcfs-ordering-policy", **parameters):
    band = {"fairnessPolicyRef": POLICY, "orderingPolicyRef": ordering}
    return Gate(entry(POLICY, **parameters), ordering, defaultPriorityBand=band)


def gauge(gate, name):
    return {"".join(key): n for key, n in counts(gate.runtime, f"program_aware_{name}").items()}


async def serve(gate, flow, prompt=0, output=0, status="200"):
    await gate.send(flow, flow=flow)
    flight = gate.running.pop()
    flight.respond({":status": status}, "", observed=True)
    usage = {"usage": {"prompt_tokens": prompt, "completion_tokens": output}}
    flight.finish(True, [json.dumps(usage).encode()])


async def order_of(gate, *flows):
    """The order in which these flows are served, if they arrive in this one at a full pool."""
    await gate.send("occupant", flow="occupant")
    for flow in flows:
        await gate.send(flow, flow=flow)
    await gate.finish(len(flows) + 1)
    return gate.order[-len(flows) :]


@virtual
async def test_the_least_served_goes_first_and_output_counts_double():
    gate = programs(lasHalfLifeSeconds=0)
    await serve(gate, "writer", prompt=100, output=1000)
    await serve(gate, "reader", prompt=1200)
    await serve(gate, "refused", prompt=9000, status="400")
    assert gauge(gate, SERVICE) == {"writer": 2100, "reader": 1200}
    assert await order_of(gate, "writer", "reader", "new") == ["new", "reader", "writer"]


@pytest.mark.parametrize(("half_life", "first"), [(60, "old"), (0, "recent")])
@virtual
async def test_service_fades(half_life, first):
    gate = programs(lasHalfLifeSeconds=half_life)
    await serve(gate, "old", prompt=3000)
    await asyncio.sleep(120)
    await serve(gate, "recent", prompt=1000)
    assert (await order_of(gate, "recent", "old"))[0] == first


@pytest.mark.parametrize("ordering", ["fcfs-ordering-policy", "slo-deadline-ordering-policy"])
@virtual
async def test_waiting_counts_by_its_weight_under_any_ordering(ordering):
    gate = programs(ordering, lasWeightService=0.4, lasWeightHeadWait=0.6)
    await serve(gate, "heavy", prompt=3000)
    assert await order_of(gate, "heavy", "light") == ["heavy", "light"]


@virtual
async def test_a_stream_without_usage_is_not_free():
    gate = programs()
    await gate.send("quiet", flow="quiet", text="x" * 3972)  # 4,000 bytes in all
    flight = gate.flights["quiet"]
    assert flight.response.observe
    flight.respond({":status": "200", "content-type": "text/event-stream"}, "", observed=True)
    for _ in range(10):
        flight.chunk(b"data: {}")
    flight.finish(True)
    assert gauge(gate, SERVICE) == {"quiet": 1020}


@pytest.mark.parametrize(
    ("pause", "apart", "first"),
    [(100, 0, "deep"), (130, 0, "new"), (0, 25, "deep"), (0, 45, "new")],
)
@virtual
async def test_deep_sessions_go_first_until_they_pause_or_another_waits_long(pause, apart, first):
    gate = programs(strategy="turn-priority")
    for _ in range(2):
        await serve(gate, "deep")
    await asyncio.sleep(pause)
    await gate.send("occupant")
    await gate.send("new", flow="new")
    await asyncio.sleep(apart)
    await gate.send("deep", flow="deep")
    await gate.finish()
    assert gate.order[-1] == first


@virtual
async def test_waits_are_reported_and_only_idle_programs_are_forgotten():
    gate = programs(evictionTtlSeconds=100)
    await gate.send("a", flow="a")
    await gate.send("b", flow="b")
    await asyncio.sleep(2)
    await gate.finish()
    await asyncio.sleep(10)
    assert gauge(gate, WAITS) == {"b": pytest.approx(2001)}
    assert gauge(gate, "jains_fairness_index") == {"": pytest.approx(0.5)}
    assert list(gauge(gate, SERVICE)) == ["a"]
    await asyncio.sleep(100)
    assert (list(gauge(gate, WAITS)), gauge(gate, SERVICE)) == (["b"], {})


@virtual
async def test_the_programs_that_are_remembered_are_bounded(monkeypatch):
    gate = programs()
    module = type(gate.runner.pipeline.plugins[POLICY]).__module__
    monkeypatch.setattr(f"{module}.MAX_PROGRAMS", 2)
    for flow in "abac":
        await serve(gate, flow, prompt=10)
    assert gauge(gate, SERVICE).keys() == {"a", "c"}
