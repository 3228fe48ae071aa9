"""A shadow's streams, in process: what it counts, and that it never answers."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.api import Plugin, PoolState, Producer, Reading
from tests.support.extproc import Proxy, body, headers, service_of, trailers
from tests.support.flights import Rig
from tests.support.internals import BodyBudget, ShadowTally, brief, overload
from tests.support.plugins import endpoint, entry

DESTINATION = "x-gateway-destination-endpoint"
LONG = "word " * 1024  # 1,280 tokens
IDLE = Reading(waiting=0, running=0, kv_usage=0)
BUSY = Reading(waiting=100, running=100, kv_usage=1)


@pytest.fixture(autouse=True)
def never_short_of_cpu(monkeypatch):
    """Or on a slow machine a request would be decided in a later turn of the event loop."""
    monkeypatch.setattr(overload, "SLICE", 60)


class Shadow(Rig):
    def __init__(self, *plugins, budget=None, **options):
        super().__init__(*plugins, **options)
        self.runtime.shadow = ShadowTally(self.runtime.telemetry, self.runtime.now)
        self.service = service_of(self.runner, budget=budget)

    def tell(self, *messages, call=None):
        call = call or Proxy(self.service, room=0)  # any reply fails
        for message in messages:
            message.observability_mode = True
        call.say(*messages)
        return call

    def see(self, *picks, prompt="hello", sent=(), answered=True):
        """A request that the real picker sent to these."""
        data = json.dumps({"model": "m", "prompt": prompt}).encode()
        call = self.tell(
            opening(*picks, **dict(sent)), body(data[:9], end=False), body(data[9:], end=True)
        )
        return self.tell(*answer(), call=call) if answered else call

    def counted(self, name):
        return {key[0]: value for key, value in self.counts(f"shadow_{name}_total").items()}

    @property
    def last(self):
        return brief(self.runtime.decisions.recent[-1], self.runtime.now())

    def is_idle(self):
        loaded = any(e.in_flight for e in self.endpoints) or self.counts("inflight_requests")
        return not (loaded or self.service.streams or self.service.budget.buffered_bytes)


def opening(*picks, end=False, **more):
    listed = ",".join(e.address for e in picks)
    return headers({":path": "/v1/completions", DESTINATION: listed, **more}, end=end)


def answer(served=None):
    head = headers({":status": "200"}, "response_headers")
    if served:
        head.metadata_context.filter_metadata["envoy.lb"][f"{DESTINATION}-served"] = served.address
    return head, body(b"{}", "response_body")


class TriesTheLast(Plugin):
    def screen(self, request, endpoints):
        request.trial = endpoints[-1]
        return endpoints


class Slow(Producer):
    async def produce(self, request, endpoints):
        await asyncio.sleep(0)


async def test_the_real_pick_is_learned_and_its_own_is_only_compared():
    shadow = Shadow("prefix-cache-scorer")
    a, b = shadow.endpoints
    shadow.see(a, prompt=LONG)
    shadow.see(b, prompt=LONG)
    assert shadow.counted("requests")["different"] == 1
    assert shadow.counted("cached_tokens") == {"shadow": 1280}
    assert shadow.last["pick"] == b.address
    assert shadow.last["summary"] == (
        f"The real picker sent it to {b.address}. This shadow would have picked a different "
        f"endpoint, {a.address}, where it expected 1280 more tokens cached."
    )
    for _ in range(20):  # both have it now
        shadow.see(b, prompt=LONG)
    assert shadow.counted("requests").keys() == {"same", "tied", "different"}
    assert shadow.counted("requests")["different"] == 1
    assert shadow.counted("cached_tokens") == {"shadow": 21 * 1280, "real": 20 * 1280}
    assert shadow.counts("shadow_prompt_tokens_total") == {(): 22 * 1280}


async def test_load_is_on_the_real_pick_until_the_response_ends():
    shadow = Shadow("token-load-scorer", "queue-scorer")
    a, b = shadow.endpoints
    shadow.runtime.pool.report(a, IDLE)
    shadow.runtime.pool.report(b, BUSY)
    call = shadow.see(b, a, prompt=LONG, answered=False)
    assert shadow.counted("requests") == {"different": 1}
    assert (a.in_flight, b.in_flight) == (0, 1)
    assert [labels[0] for labels in shadow.counts("inflight_tokens")] == ["b"]
    shadow.tell(*answer(), call=call)
    assert call.status == "OK" and shadow.is_idle()


async def test_after_a_failover_the_prompt_is_filed_under_the_endpoint_that_answered():
    shadow = Shadow("prefix-cache-scorer", endpoints=[endpoint(name) for name in "abc"])
    a, b, _ = shadow.endpoints
    shadow.tell(*answer(served=b), call=shadow.see(a, b, prompt=LONG, answered=False))
    assert shadow.last["passed_over"] == ["a"]
    shadow.see(b, prompt=LONG)
    assert shadow.counted("cached_tokens")["real"] == 1280


async def test_metadata_wins_over_the_header_and_a_rank_over_both():
    shadow = Shadow("queue-scorer")
    a, b = shadow.endpoints
    for sent, expected in (({}, b), ({"x-data-parallel-host-port": a.address}, a)):
        first = opening(a, end=True, **sent)
        first.metadata_context.filter_metadata["envoy.lb"][DESTINATION] = b.address
        shadow.tell(first)
        assert shadow.last["pick"] == expected.address
    assert shadow.counted("requests") == {}  # they had no body


async def test_with_two_stages_both_real_picks_are_charged_and_compared():
    roles = {"d": "decode", "p1": "prefill", "p2": "prefill"}
    pool = [endpoint(name, {"llm-d.ai/role": role}) for name, role in roles.items()]
    profiles = [
        {"name": role, "plugins": [{"pluginRef": f"{role}-filter"}, {"pluginRef": "cache"}]}
        for role in ("decode", "prefill")
    ]
    shadow = Shadow(
        *("decode-filter", "prefill-filter", entry("prefix-cache-scorer", "cache")),
        entry("disagg-profile-handler", stageOrder="prefill-first"),
        endpoints=pool,
        schedulingProfiles=profiles,
    )
    d, p1, p2 = pool
    shadow.see(d, prompt=LONG, sent={"x-prefiller-host-port": p1.address})
    shadow.see(d, prompt=LONG, sent={"x-llm-d-prefiller-host-port": p2.address}, answered=False)
    assert [e.in_flight for e in pool] == [1, 0, 1]
    assert f"prefill on {p1.address}, where it expected 1280 more" in shadow.last["summary"]


async def test_what_it_would_refuse_is_still_counted_and_learned():
    shadow = Shadow("prefix-cache-scorer", endpoints=[endpoint("b")])
    (b,) = shadow.endpoints
    shadow.runtime.pool.report(b, BUSY)
    shadow.runtime.pool.update(PoolState([b], objectives={"low": -1}))
    call = shadow.see(b, prompt=LONG, sent={"x-llm-d-inference-objective": "low"}, answered=False)
    assert shadow.counted("requests") == {"refused": 1}
    assert "would have refused it with 429" in shadow.last["summary"]
    assert (b.in_flight, call.status, shadow.counts("request_error_total")) == (1, None, {})
    shadow.see(b, prompt=LONG)
    assert shadow.counted("cached_tokens")["real"] == 1280


async def test_flow_control_makes_nothing_wait():
    shadow = Shadow("queue-scorer", endpoints=[endpoint("b")], featureGates=["flowControl"])
    shadow.runtime.pool.report(shadow.endpoints[0], BUSY)
    shadow.see(*shadow.endpoints)
    assert shadow.counted("requests") == {"same": 1} and shadow.is_idle()


async def test_the_model_is_not_rewritten_a_second_time():
    shadow = Shadow("queue-scorer")
    shadow.see(shadow.endpoints[0], sent={"x-llm-d-model-name-rewrite": "other"})
    assert shadow.last["target_model"] == "m"


async def test_a_request_that_ends_while_a_producer_awaits_is_not_lost():
    shadow = Shadow("queue-scorer", f"{__name__}:Slow")
    shadow.see(shadow.endpoints[0]).stream.reset()
    assert shadow.counted("requests") == {}
    while shadow.service.streams:
        await asyncio.sleep(0)
    assert sum(shadow.counted("requests").values()) == 1
    assert shadow.last["ending"] == "whole" and shadow.is_idle()


@pytest.mark.parametrize(
    ("reason", "messages"),
    [
        ("no_pick", lambda a: [opening()]),
        ("unknown_endpoint", lambda a: [opening(endpoint("stranger"), a), body(b"{}")]),
        ("no_body", lambda a: [opening(a), *answer()]),
        ("too_large", lambda a: [opening(a), body(b" " * 60, end=False), body(b" " * 60)]),
    ],
)
async def test_a_request_that_cannot_be_compared_is_let_go_with_its_reason(
    reason, messages, caplog
):
    shadow = Shadow("queue-scorer", budget=BodyBudget(max_body_bytes=100))
    calls = [shadow.tell(*messages(shadow.endpoints[0])) for _ in range(2)]
    assert [call.status for call in calls] == ["OK", "OK"] and shadow.is_idle()
    assert shadow.counted("skipped") == {reason: 2} and shadow.counted("requests") == {}
    assert caplog.text.count("was not compared") == 1
    assert shadow.runtime.decisions.count == 0


async def test_short_of_cpu_it_lets_new_requests_go(monkeypatch):
    monkeypatch.setattr(overload, "SLICE", -1)
    monkeypatch.setattr(overload, "LONGEST_LINE", -1)
    shadow = Shadow("queue-scorer")
    *_, last = [shadow.see(shadow.endpoints[0]) for _ in range(3)]
    assert last.status == "OK" and shadow.counted("skipped") == {"overloaded": 1}
    shadow.service.dismiss_spare_streams()
    assert shadow.is_idle()


async def test_an_endpoint_on_trial_is_not_its_pick_since_it_cannot_try_one():
    shadow = Shadow("queue-scorer", f"{__name__}:TriesTheLast")
    a, b = shadow.endpoints
    shadow.runtime.pool.report(a, IDLE)
    shadow.runtime.pool.report(b, BUSY)
    shadow.see(a)
    assert shadow.counted("requests") == {"same": 1}


async def test_a_proxy_that_waits_for_an_answer_is_let_go_at_once():
    shadow = Shadow("queue-scorer")
    call = Proxy(shadow.service, room=0)
    call.say(opening(*shadow.endpoints))
    assert call.status == "OK" and shadow.counted("skipped") == {"not_observing": 1}


STEPS = {
    "headers": lambda a: opening(a),
    "only headers": lambda a: opening(a, end=True),
    "upgrade": lambda a: opening(a, upgrade="websocket"),
    "piece": lambda a: body(b'{"prompt": ', end=False),
    "body": lambda a: body(b'"hi"}'),
    "trailers": lambda a: trailers(),
    "status": lambda a: answer()[0],
    "chunk": lambda a: body(b"data: {}\n\n", "response_body", end=False),
    "last chunk": lambda a: answer()[1],
    "last trailers": lambda a: trailers("response_trailers"),
}


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([*STEPS, "turn"]), max_size=8),
    st.sampled_from(["reset", "half_close", "dismiss_if_spare"]),
)
def test_in_any_order_of_messages_nothing_is_sent_and_nothing_is_left(steps, ending):
    async def run():
        shadow = Shadow("prefix-cache-scorer", "token-load-scorer", f"{__name__}:Slow")
        call = shadow.tell()
        for step in ["headers", *steps]:
            if step == "turn":
                await asyncio.sleep(0.001)
            else:
                shadow.tell(STEPS[step](shadow.endpoints[0]), call=call)
        getattr(call.stream, ending)()
        while shadow.service.streams:
            await asyncio.sleep(0)
        assert call.status in (None, "OK") and not call.replies and shadow.is_idle()
        await shadow.runner.close()

    asyncio.run(run())
