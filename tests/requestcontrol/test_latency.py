import asyncio
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epp.api import PoolState, Reading, Rejected
from tests.support.flights import Rig
from tests.support.internals import LatencyModel, Line, Server, run_in_virtual_time
from tests.support.plugins import endpoint, entry

STREAM = {":status": "200", "content-type": "text/event-stream"}
PRODUCER = entry("predicted-latency-producer", streamingMode=True)
numbers = count()


def prompt(tokens):
    return str(next(numbers)).ljust(4 * tokens, ".")


def model_of(rig):
    return next(kept for kept in rig.runtime.kept.values() if isinstance(kept, LatencyModel))


async def serve(rig, to, tokens, seconds, status="200"):
    flight = await rig.send(prompt(tokens), to=to, stream=True)
    flight.respond({**STREAM, ":status": status}, "", observed=True)
    for pause in (seconds, 0.02, 0.02):
        rig.runtime.now.time += pause
        flight.chunk(b"token")
    flight.finish(complete=True)


def test_a_line_finds_its_base_and_slope():
    line = Line(1)
    for x in [10, 500, 90, 2000] * 20:
        line.learn(x, 0.03 + 2e-5 * x)
    assert (line.base, line.slope) == pytest.approx((0.03, 2e-5), rel=0.01)


@given(st.lists(st.tuples(st.floats(16, 1e7), st.floats(0, 1e4)), max_size=50))
def test_no_samples_can_make_the_model_useless(samples):
    model, server = LatencyModel(), Server()
    for work, seconds in samples:
        model.learn_first_token(server, work, seconds)
    assert 0 < model.rate * server.pace < float("inf")
    assert model.first_token.base >= 0


async def test_a_slow_endpoint_is_learned_and_quick_errors_teach_nothing():
    rig = Rig(PRODUCER, "least-delay-scorer")
    fast, slow = rig.endpoints
    for tokens in [500, 4000, 1500] * 30:
        await serve(rig, fast, tokens, tokens * 30e-6)
        await serve(rig, slow, tokens, tokens * 60e-6)
        await serve(rig, slow, tokens, 0.001, status="400")
    speeds = {labels[1]: v for labels, v in rig.counts("endpoint_relative_speed").items()}
    assert speeds["a"] / speeds["b"] == pytest.approx(2, rel=0.15)
    assert (await rig.send(prompt(1000))).response.endpoint is fast
    assert {labels[1] for labels in rig.counts("latency_prediction_error_seconds")} == {
        "ttft",
        "tpot",
    }


@pytest.mark.parametrize(
    ("headers", "observed", "released"),
    [(STREAM, True, False), (STREAM, False, True), ({":status": "200"}, True, True)],
)
def test_prefill_load_is_released_by_estimate_where_no_first_token_will_come(
    headers, observed, released
):
    async def play():
        rig = Rig(PRODUCER)
        flight = await rig.send(prompt(2000), stream=True)
        server = model_of(rig).servers[flight.response.endpoint]
        flight.respond(headers, "", observed)
        assert server.backlog > 2000
        await asyncio.sleep(5)
        assert (server.backlog == 0, server.context) == (released, 2000 + 512)
        flight.finish()
        assert (server.backlog, server.context, server.waiting) == (0, 0, 0)

    run_in_virtual_time(play())


async def test_the_default_rule_keeps_a_conversation_and_avoids_load_from_elsewhere():
    rig, text = Rig(PRODUCER, "least-delay-scorer"), prompt(3000)
    home = (await rig.send(text)).response.endpoint
    assert (await rig.send(text + "more")).response.endpoint is home
    (other,) = set(rig.endpoints) - {home}
    rig.runtime.pool.report(other, Reading(50, 20, 0.9))
    rig.runtime.pool.report(home, Reading(0, 2, 0.1))
    assert (await rig.send(prompt(3000))).response.endpoint is home


async def loaded_rig(*plugins, producer=PRODUCER):
    """Predicted first tokens: about 0, 0.2 and 0.4 s."""
    rig = Rig(producer, *plugins, endpoints=[endpoint(name) for name in "abc"])
    for each, tokens in zip(rig.endpoints, (1, 4000, 8000), strict=True):
        await rig.send(prompt(tokens), to=each, stream=True)
    return rig


def slos(ttft):
    return {"x-llm-d-slo-ttft-ms": str(ttft), "x-llm-d-slo-tpot-ms": "100"}


@pytest.mark.parametrize(
    ("strategy", "ttft", "scores"),
    [("least", 300, [0.01, 1, 0]), ("most", 300, [1, 0.01, 0]), ("most", "junk", [1, 0.53, 0.01])],
)
async def test_the_latency_scorer_ranks_the_best_group(strategy, ttft, scores):
    rig = await loaded_rig(entry("latency-scorer", headroomSelectionStrategy=strategy))
    flight = await rig.send("hi", headers=slos(ttft))
    assert flight.decision.runs[0].totals == pytest.approx(scores, abs=0.02)


async def test_without_predictions_the_latency_scorer_blends_the_gauges():
    producer = entry("predicted-latency-producer", predictInProduce=False)
    rig = Rig(producer, entry("latency-scorer", compositeKVWeight=2))
    for each, reading in zip(rig.endpoints, (Reading(0, 0, 0.5), Reading(4, 0, 0)), strict=True):
        rig.runtime.pool.report(each, reading)
    assert (await rig.send("hi")).decision.runs[0].totals == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("epsilon", "ttft", "kept"), [(0, 300, "ab"), (1, 300, "c"), (0, 0, "abc")]
)
async def test_the_tier_filter(epsilon, ttft, kept):
    rig = await loaded_rig(entry("slo-headroom-tier-filter", epsilonExploreNeg=epsilon))
    flight = await rig.send("hi", headers=slos(ttft))
    assert "".join(e.name for e in flight.decision.runs[0].scored) == kept


async def test_the_admitter_sheds_only_what_cannot_meet_its_slo():
    rig = await loaded_rig("latency-slo-admitter")
    rig.runtime.pool.update(PoolState(rig.endpoints, {"low": -1}))
    for each in rig.endpoints:
        rig.runtime.pool.report(each, Reading(0, 1, 0.3))
    low = {"x-llm-d-inference-objective": "low"}
    await rig.send("hi", headers=slos(0.1))
    await rig.send("hi", headers={**low, **slos(300)})
    with pytest.raises(Rejected, match="SLO") as refusal:
        await rig.send("hi", headers={**low, **slos(0.1)})
    assert refusal.value.status == 429
