"""What the queue does with any hold policy."""

import asyncio

import pytest

from epp import api
from tests.support.gate import Gate, virtual
from tests.support.internals import brief, full
from tests.support.plugins import endpoint, pipeline


class OneAtATime(api.HoldPolicy):
    """Holds a request for the seconds in its header, while every endpoint is busy."""

    longest_hold = 100

    def hold(self, request, endpoints):
        seconds = request.headers.get("hold", "100")
        if seconds == "broken":
            return api.Hold(100, "ever", lambda _: 1 / 0)
        return api.Hold(
            float(seconds), "an idle server", lambda es: [e for e in es if not e.in_flight]
        )


POLICY = f"{__name__}:OneAtATime"


def explained(gate, name):
    return brief(gate.flights[name].decision, gate.runtime.now())["summary"]


@virtual
async def test_held_requests_go_by_priority_then_deadline_and_say_why():
    gate = Gate(POLICY, gates=[], slots=100)
    await gate.send("first")
    await gate.send("patient")
    await gate.send("hurried", hold="50")
    await gate.send("important", "high")
    await gate.send("not held", hold="0")
    await asyncio.sleep(7)
    await gate.finish(4)
    assert gate.order == ["first", "not held", "important", "hurried", "patient"]
    assert "held" not in explained(gate, "first")
    assert "after 7.00 s held" in explained(gate, "important")
    assert "It waited for an idle server." in explained(gate, "important")


@virtual
async def test_a_request_that_cannot_wait_still_prefers_room():
    gate = Gate(POLICY, gates=[])
    gate.set_pool([endpoint(name) for name in "abcdef"])
    for number in range(6):
        await gate.send(number, hold="0")
    assert sorted(map(gate.pick, range(6))) == list("abcdef")


@pytest.mark.parametrize("gates", [[], ["flowControl"]])
@virtual
async def test_a_hold_ends_in_time_and_neither_expires_nor_fills_the_queue(gates):
    gate = Gate(POLICY, gates=gates, slots=9, defaultRequestTTL="1s", maxRequests=1)
    for number in range(3):
        await gate.send(number, hold="1e9")
    await gate.send("not held", hold="0")
    assert gate.flights[1].longest_wait() >= 100
    await asyncio.sleep(99)
    assert gate.order == [0, "not held"]
    await asyncio.sleep(1.1)
    assert (gate.order[2:], gate.refused) == ([1, 2], {})
    assert "until its hold ended without any." in explained(gate, 1)


@virtual
async def test_after_its_hold_a_request_is_under_flow_control():
    gate = Gate(POLICY, defaultRequestTTL="10s")
    await gate.send("first")
    await gate.send("second", hold="30")
    await asyncio.sleep(39)
    assert (gate.order, gate.refused) == (["first"], {})
    await asyncio.sleep(2)
    assert gate.refused == {"second": (429, "rejected-ttl-expired")}
    assert "after 30.00 s held and 10.00 s in the queue" in explained(gate, "second")
    timeline = full(gate.flights["second"].decision, gate.runtime.now())["timeline"]
    events = [(each["event"], round(each["after_s"])) for each in timeline]
    assert events == [("arrived", 0), ("held", 0), ("hold ended", 30), ("refused", 40)]


@virtual
async def test_past_its_share_of_memory_nothing_more_is_held_and_a_departure_frees_it():
    gate = Gate(POLICY, gates=[], max_held_bytes=2500)
    tasks = [await gate.send(number, text="x" * 1000) for number in range(4)]
    assert gate.order == [0, 3]
    tasks[1].cancel()
    await asyncio.sleep(0)
    await gate.send(4, text="x" * 1000)
    await gate.finish(3)
    assert gate.order == [0, 3, 2, 4]
    assert gate.runner.queue.bands == {}


@pytest.mark.parametrize("cause", ["shutdown", "reload"])
@virtual
async def test_holds_end_with_the_picker_or_the_policy(cause):
    gate = Gate(POLICY, gates=[])
    for number in range(3):
        await gate.send(number)
    if cause == "shutdown":
        gate.runner.queue.stop_holding()
    else:
        await gate.runner.install(pipeline("max-score-picker", runtime=gate.runtime))
    await asyncio.sleep(0.001)
    await gate.send(3)
    assert gate.order == [0, 1, 2, 3]


@pytest.mark.parametrize("fault", ["broken", "no number"])
@virtual
async def test_a_policy_that_fails_holds_nothing(fault):
    gate = Gate(POLICY, gates=[])
    for number in range(2):
        await gate.send(number, hold=fault)
    assert gate.order == [0, 1]
    assert any(series.value for series in gate.runtime.telemetry.plugin_errors.series.values())


def test_two_policies_are_refused():
    with pytest.raises(api.ConfigError, match="both hold policies"):
        pipeline({"type": POLICY, "name": "a"}, {"type": POLICY, "name": "b"})
