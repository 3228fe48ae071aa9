import json

import pytest

from epp.api import Picker, Plugin, ProfileHandler, Reading, Rejected, Request, Scorer, Scores
from tests.support.flights import Rig
from tests.support.internals import Flight, decisions, full
from tests.support.plugins import endpoint, entry


def latest(rig):
    return full(rig.runtime.decisions.recent[-1], rig.runtime.now())


async def test_a_decision_shows_what_was_known_then_and_no_secret():
    pool = [endpoint(name) for name in "abc"]
    rig = Rig(
        entry("low-queue-filter", threshold=5),
        "queue-scorer",
        "prefix-cache-scorer",
        endpoints=pool,
    )
    for each, waiting in zip(pool, (1, 3, 9), strict=True):
        rig.runtime.pool.report(each, Reading(waiting, 0, 0))
    rig.runtime.now.time += 0.25
    flight = await rig.send("my secret prompt", headers={"authorization": "Bearer secret"})
    rig.runtime.pool.report(pool[0], Reading(70, 0, 0))
    shown, (a, b, c) = latest(rig), (e.address for e in pool)
    assert (shown["pick"], shown["runner_up"], shown["outcome"]) == (a, b, "running")
    assert shown["candidates"][0].items() >= {"waiting": 1, "metrics_age_s": 0.25}.items()
    (profile,) = shown["profiles"]
    assert profile["filters"] == [{"name": "low-queue-filter", "dropped": [c]}]
    assert profile["scores"][0]["values"] == {"queue-scorer": 1, "prefix-cache-scorer": 0}
    scored = "It scored 1 against 0, most of all on queue-scorer."
    assert shown["summary"] == f"Sent to a rather than b. {scored}"
    assert "secret" not in json.dumps(shown, allow_nan=False)

    flight.respond({":status": "502"}, b, observed=False)
    flight.finish()
    assert (latest(rig)["outcome"], latest(rig)["status"]) == ("failed", 502)
    assert latest(rig)["summary"].endswith("a in vain, and failed over to b. The answer was 502.")
    assert (latest(rig)["server"], latest(rig)["passed_over"]) == ("b", ["a"])


@pytest.mark.parametrize(("kind", "first_token"), [("text/event-stream", 0.5), ("text/json", None)])
async def test_the_timeline_has_a_first_token_only_for_a_stream(kind, first_token):
    rig = Rig()
    clock = rig.runtime.now
    clock.time = 0.0
    flight = await rig.send(headers={"x-llm-d-inference-fairness-id": "acme"})
    clock.time = 0.25
    flight.respond({":status": "200", "content-type": kind}, "", observed=True)
    clock.time = 0.5
    flight.chunk(b"data")
    clock.time = 2.0
    flight.finish(complete=True)
    shown = latest(rig)
    times = {event["event"]: event["after_s"] for event in shown["timeline"]}
    assert times.pop("first token", None) == shown["first_token_s"] == first_token
    assert times == {"arrived": 0, "picked": 0, "response began": 0.25, "ended": 2}
    assert shown["tenant"] == "acme"


class NotD(Plugin):
    """Screens out the endpoint d."""

    def screen(self, request, endpoints):
        return [e for e in endpoints if e.name != "d"]


async def test_each_excluded_endpoint_has_the_reason_of_that_moment():
    a, b, c, d = pool = [endpoint(name) for name in "abcd"]
    rig = Rig(entry(f"{__name__}:NotD", name="not-d"), endpoints=pool)
    health = rig.runtime.pool.health
    health.report("test", c, "failing", "it answers 500")
    flight = Flight(rig.runner, Request({}, b'{"model":"m"}', path="/v1/completions"))
    flight.subset = [e.address for e in (a, c, d)]
    await flight.route()
    health.report("test", c, "ready")
    health.drain([b])
    assert latest(rig)["excluded"] == [
        {"why": "not in the proxy's subset hint", "names": ["b"]},
        {"why": "failing: it answers 500", "names": ["c"]},
        {"why": "screened out by not-d", "names": ["d"]},
    ]
    with pytest.raises(Rejected):
        await rig.send(to=b)
    assert {"why": "draining: epp drain asked for it", "names": ["b"]} in latest(rig)["excluded"]


class Explained(Scorer):
    """Prefers the first endpoint, and counts how often it is asked why."""

    asked = 0

    def score(self, request, endpoints):
        divisor = int(request.headers["divisor"])

        def terms(place):
            self.asked += 1
            return {"distance, km": place / divisor}

        return Scores([1, 0], terms, lambda pick, other: f"It is {other / divisor:g} km nearer.")


async def test_a_scorer_explains_itself_only_when_asked_and_its_faults_are_contained():
    rig = Rig(entry(f"{__name__}:Explained", name="near"))
    await rig.send(headers={"divisor": "2"})
    assert rig.runner.pipeline.plugins["near"].asked == 0
    terms = [score["terms"]["near"] for score in latest(rig)["profiles"][0]["scores"]]
    assert terms == [{"distance, km": 0}, {"distance, km": 0.5}]
    assert latest(rig)["summary"] == "Sent to a rather than b. It is 0.5 km nearer."

    await rig.send(headers={"divisor": "0"})
    assert "failed to give its reason: ZeroDivisionError" in latest(rig)["summary"]
    assert "its terms failed: ZeroDivisionError" in json.dumps(latest(rig)["profiles"])


async def test_a_refusal_is_recorded_once():
    rig = Rig(entry("label-selector-filter", matchLabels={"gpu": "big"}))
    with pytest.raises(Rejected):
        await rig.send()
    assert rig.runtime.decisions.count == 1
    assert latest(rig)["summary"].startswith("Refused with 503: no endpoint passes the filter")
    assert len(latest(rig)["profiles"][0]["filters"][0]["dropped"]) == 2


@pytest.mark.parametrize(
    ("limit", "value", "kept"), [("MAX_DECISIONS", 3, 3), ("MAX_CELLS", 45, 2)]
)
async def test_the_ring_is_bounded(monkeypatch, limit, value, kept):
    monkeypatch.setattr(decisions, limit, value)
    rig = Rig()
    for _ in range(9):
        await rig.send()
    assert len(rig.runtime.decisions.recent) == kept


class Unscheduled(ProfileHandler):
    """Takes the last endpoint, and runs no profile."""

    def route(self, request, run):
        return self.host.endpoints[-1:]


class Contrary(Picker):
    """Lists the endpoints from the worst to the best."""

    def pick(self, request, endpoints, scores):
        return [e for _, e in sorted(zip(scores, endpoints, strict=True), key=lambda p: p[0])]


class Broken(Scorer):
    """Always fails."""

    def score(self, request, endpoints):
        raise KeyError


@pytest.mark.parametrize(
    ("plugins", "said"),
    [
        ([f"{__name__}:Unscheduled"], "Sent to c by the profile handler's choice."),
        (
            [f"{__name__}:Contrary", "queue-scorer"],
            "Sent to c rather than a. The picker drew it, though it scored 0 against 1.",
        ),
        ([entry(f"{__name__}:Broken", name="mine")], "The scorer mine failed, so it had no say."),
    ],
)
async def test_the_summary_is_true_of_unusual_plugins(plugins, said):
    rig = Rig(*plugins, endpoints=[endpoint(name) for name in "abc"])
    for waiting, each in enumerate(rig.endpoints):
        rig.runtime.pool.report(each, Reading(waiting, 0, 0))
    await rig.send()
    assert latest(rig)["summary"].endswith(said)


async def test_an_endpoint_that_was_gone_round_was_not_dropped_by_a_filter():
    rig = Rig("queue-scorer")
    rig.runtime.pool.health.report("test", rig.endpoints[0], "on trial")
    rig.runner.pipeline.hooks.screen.clear()  # or the ejector would make this request its trial
    await rig.send()
    assert latest(rig)["summary"] == "Sent to b because the others were on trial."


async def test_a_request_that_is_refused_unread_has_its_tenant():
    rig = Rig()
    flight = Flight(rig.runner, Request({"x-llm-d-inference-fairness-id": "acme"}))
    flight.refuse(Rejected(413, "too large"))
    assert latest(rig)["tenant"] == "acme"


async def test_a_fault_of_the_picker_is_not_put_down_to_the_client(monkeypatch):
    rig = Rig()
    monkeypatch.setattr(rig.runner.pipeline, "schedule", None)
    with pytest.raises(TypeError):
        await rig.send()
    assert (latest(rig)["status"], latest(rig)["outcome"]) == (500, "refused")
