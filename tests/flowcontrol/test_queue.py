"""Flow control on a clock that jumps."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp.api import ConfigError, Reading, RewriteRule
from tests.support.gate import ROLE, Gate, virtual
from tests.support.internals import run_in_virtual_time
from tests.support.plugins import endpoint, entry, pipeline

TTL = "x-llm-d-inference-ttl"


@virtual
async def test_the_room_on_a_draining_endpoint_does_not_count():
    gate, busy = Gate(), endpoint("busy", in_flight=1)
    gate.set_pool([busy, endpoint("idle", {"epp/draining": "true"})])
    assert gate.runner.queue.saturation()["effective"] == 1


@virtual
async def test_a_flood_of_low_priority_does_not_delay_high_priority_past_the_next_slot():
    gate = Gate(slots=2)
    for number in range(1000):
        await gate.send(number, "low")
    await gate.send("urgent", "high")
    assert gate.order == [0, 1]
    await gate.finish()
    assert gate.order == [0, 1, "urgent"]
    assert not any(ticket.request.prompts for ticket in gate.runner.queue.bands.tickets())


@virtual
async def test_a_producer_that_awaits_lets_no_extra_request_through(tmp_path, monkeypatch):
    (tmp_path / "dawdler.py").write_text(
        "import asyncio, epp.api\n"
        "class P(epp.api.Producer):\n"
        "    async def produce(self, request, endpoints): await asyncio.sleep(0.3)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    gate = Gate("dawdler:P", slots=3)
    for number in range(20):
        await gate.send(number)
    await asyncio.sleep(5)
    assert gate.order == [0, 1, 2]


@virtual
async def test_a_fresh_scrape_releases_a_few_and_not_the_whole_queue():
    gate = Gate(detector=entry("utilization-detector", metricsStalenessThreshold="1h"))
    pool = gate.runtime.pool
    pool.report(pool.endpoints[0], Reading(9, 1, 0.1))
    for number in range(30):
        await gate.send(number)
    assert gate.order == []
    pool.report(pool.endpoints[0], Reading(2, 1, 0.1))
    await asyncio.sleep(0.05)
    assert gate.order == [0, 1, 2]


@pytest.mark.parametrize(
    ("band", "expected"),
    [
        ({}, ["a1", "a2", "a3", "b1", "b2"]),
        ({"fairnessPolicyRef": "round-robin-fairness-policy"}, ["a1", "b1", "a2", "b2", "a3"]),
        ({"orderingPolicyRef": "edf-ordering-policy"}, ["a1", "a2", "a3", "b1", "b2"]),
        ({"orderingPolicyRef": "slo-deadline-ordering-policy"}, ["b2", "a3", "a2", "a1", "b1"]),
    ],
)
@virtual
async def test_policies_order_the_queue(band, expected):
    gate = Gate(*band.values(), defaultPriorityBand=band)
    await gate.send("first", flow="z")
    for name, slo in (("a1", "x"), ("a2", "900"), ("a3", "500"), ("b1", ""), ("b2", "20")):
        await gate.send(name, flow=name[0], **{"x-llm-d-slo-ttft-ms": slo})
    await gate.finish(5)
    assert gate.order[1:] == expected


@virtual
async def test_the_defaults_bound_count_bytes_and_time_and_a_departure_frees_a_place():
    gate = Gate()
    tasks = [await gate.send(number) for number in range(5002)]
    assert gate.refused == {5001: (429, "rejected-saturated")}
    tasks[7].cancel()
    await gate.send("next")
    assert "next" not in gate.refused
    assert gate.runner.queue.policy.band(0).max_bytes == 10**9
    await asyncio.sleep(60)
    assert Counter(gate.refused.values())[429, "rejected-ttl-expired"] == 5000
    assert gate.runner.queue.bands == {}


@pytest.mark.parametrize(
    "limits",
    [
        {"maxBytes": "1k"},
        {"maxRequests": 1},
        {"priorityBands": [{"priority": -1, "maxBytes": 1000}]},
        {"defaultNegativePriorityBand": {"maxRequests": "1"}},
    ],
)
@virtual
async def test_each_limit_applies(limits):
    gate = Gate(**limits)
    for number in range(3):
        await gate.send(number, "low", text="x" * 600)
    assert (gate.order, list(gate.refused)) == ([0], [2])


@virtual
async def test_requests_wait_for_an_empty_pool_under_its_own_limit():
    gate = Gate(slots=9, defaultRequestTTL="1s", noEndpointRequestTTL="1m")
    gate.set_pool([])
    await gate.send("early")
    await asyncio.sleep(30)
    await gate.send("late")
    await asyncio.sleep(31)
    gate.set_pool([endpoint()])
    await asyncio.sleep(0.001)
    assert (gate.order, gate.refused) == (["late"], {"early": (503, "rejected-no-endpoints")})


@pytest.mark.parametrize(
    ("band", "asked", "seconds"),
    [("10s", "1.5s", 1.5), ("10s", "1m", 10), ("0s", "1m30s", 90)]
    + [("10s", bad, 10) for bad in ("0s", "-1s", "5", "soon", "111s" * 15 + "x", "1ms" * 99)],
)
@virtual
async def test_a_client_may_shorten_its_wait(band, asked, seconds):
    gate = Gate(defaultRequestTTL=band)
    await gate.send("first")
    await gate.send("waits", **{TTL: asked})
    await asyncio.sleep(seconds - 0.1)
    assert gate.refused == {}
    await asyncio.sleep(0.2)
    assert gate.refused == {"waits": (429, "rejected-ttl-expired")}


@virtual
async def test_a_clients_limit_is_its_deadline_but_not_while_the_pool_is_empty():
    policy = "edf-ordering-policy"
    gate = Gate(policy, defaultPriorityBand={"orderingPolicyRef": policy})
    gate.set_pool([])
    await gate.send("first", **{TTL: "1s"})
    await asyncio.sleep(30)
    gate.set_pool([endpoint()])
    await asyncio.sleep(0.01)
    await gate.send("patient")
    await gate.send("hurried", **{TTL: "5s"})
    await gate.finish(2)
    assert gate.order == ["first", "hurried", "patient"]


@pytest.mark.parametrize(("gates", "told"), [(["flowControl"], ["0", "251"]), ([], [None, None])])
@virtual
async def test_the_response_says_how_long_the_request_waited(gates, told):
    gate = Gate(gates=gates)
    await gate.send("first")
    await gate.send("second")
    responses = [gate.flights["first"].response]
    await asyncio.sleep(0.2507)
    await gate.finish()
    responses.append(gate.flights["second"].response)
    assert [r.set_headers.get("x-llm-d-flow-queue-duration-ms") for r in responses] == told


@virtual
async def test_without_the_gate_only_sheddable_requests_are_refused():
    gate = Gate(gates=[])
    for name, objective in (("fits", "low"), ("shed", "low"), ("plain", ""), ("odd", "unknown")):
        await gate.send(name, objective)
    assert gate.order == ["fits", "plain", "odd"]
    assert gate.refused == {"shed": (429, "rejected-saturated")}


@virtual
async def test_each_stage_has_its_own_saturation():
    gate = Gate(slots=2)
    roles = {"prefill": 2, "decode": 0, "both": 1, "encode": 9}
    gate.set_pool([endpoint(role, {ROLE: role}, in_flight=n) for role, n in roles.items()])
    assert gate.runner.queue.saturation() == {"prefill": 0.75, "decode": 0.25, "effective": 0.75}


@virtual
async def test_tokens_in_flight_fill_the_pool():
    gate = Gate(
        detector=entry("concurrency-detector", concurrencyMode="tokens", maxTokenConcurrency=250)
    )
    for number in range(5):
        await gate.send(number, text="x" * 400)
    assert gate.order == [0, 1, 2]
    gate.running[0].respond({":status": "200"}, "", observed=True)
    gate.running[0].chunk(b"token")
    await asyncio.sleep(0.001)
    assert gate.order == [0, 1, 2, 3]


def test_bad_settings_are_all_listed():
    bands = [{"priority": 1, "orderingPolicyRef": "queue-scorer"}, {"priority": 1, "maxBytes": -1}]
    with pytest.raises(ConfigError) as caught:
        pipeline("queue-scorer", featureGates=["flowControl"], flowControl={"priorityBands": bands})
    keys = {
        problem.key.removeprefix("flowControl.priorityBands") for problem in caught.value.problems
    }
    assert keys == {"[0].orderingPolicyRef", "[1].priority", "[1].maxBytes"}


@virtual
async def test_rewrite_rules_by_precedence_and_weight():
    def rule(models, **targets):
        matches = [{"model": {"value": model}} for model in models]
        targets = [{"modelRewrite": name, "weight": weight} for name, weight in targets.items()]
        return RewriteRule.model_validate({"matches": matches, "targets": targets})

    gate = Gate(gates=[])
    rewrites = {
        "old": [rule([], fallback=None), rule(["m"], v1=9, v2=1, never=None)],
        "new": [rule(["m", "n"], x=None, y=None)],
    }
    gate.set_pool([endpoint()], rewrites=rewrites)
    for model in ["m"] * 500 + ["n"] * 100 + ["unknown"]:
        await gate.send(model, model=model, **{"x-llm-d-model-name-rewrite": "overridden"})
    drawn = Counter(flight.request.target_model for flight in gate.running)
    assert set(drawn) == {"v1", "v2", "x", "y", "fallback"}
    assert 25 < drawn["v2"] < 75
    assert 30 < drawn["x"] < 70


steps = st.tuples(
    st.sampled_from(["send", "send", "leave", "end", "wait", "flip"]), st.integers(0, 8)
)


@given(st.lists(steps, max_size=40))
def test_any_history_keeps_to_the_limit_and_leaves_nothing_behind(history):
    async def play():
        gate, tasks = Gate(slots=2, defaultRequestTTL="5s", maxRequests=6), []
        pool, queue = gate.runtime.pool, gate.runner.queue
        for action, number in history:
            if action == "send":
                tasks.append(await gate.send(len(tasks), ("low", "", "high")[number % 3]))
            elif action == "leave" and tasks:
                tasks[number % len(tasks)].cancel()
            elif action == "end" and gate.running:
                gate.running.pop().finish()  # with no pause, so that it races the next step
            elif action == "flip":
                gate.set_pool([] if pool.endpoints else [endpoint()])
            elif action == "wait":
                await asyncio.sleep(number + 0.01)
                assert not (queue.bands and any(e.in_flight < 2 for e in pool.endpoints))
            assert all(e.in_flight <= 2 for e in pool.endpoints)
        await asyncio.sleep(8)
        await gate.finish(len(gate.running))
        assert all(task.done() for task in tasks)
        gate.set_pool([endpoint("fresh")])
        assert (queue.bands, queue.saturation()["effective"]) == ({}, 0)

    run_in_virtual_time(play())
