"""The rules of a stream, with no transport."""

import asyncio
import json

from tests.support.extproc import Proxy, body, headers, lean, pieces, service_of
from tests.support.flights import Rig
from tests.support.internals import LARGE_BODY, BodyBudget, Options
from tests.support.plugins import endpoint, entry
from tests.support.stack import CHAT, chat
from tests.support.waiting import until


def asking(text="hello"):
    return [headers({":path": CHAT}), body(json.dumps(chat(text)).encode())]


def one_slot():
    return Rig(
        entry("concurrency-detector", maxConcurrency=1),
        endpoints=[endpoint()],
        featureGates=["flowControl"],
        flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}},
        schedulingProfiles=[{"name": "default"}],
    )


async def test_a_request_that_need_not_wait_is_answered_at_once_and_without_a_task():
    for rig in (Rig("prefix-cache-scorer"), one_slot()):
        proxy, tasks = Proxy(service_of(rig.runner)), asyncio.all_tasks()
        proxy.say(*asking())
        assert [reply.WhichOneof("response") for reply in proxy.replies] == [
            "request_headers",
            "request_body",
        ]
        assert asyncio.all_tasks() == tasks


async def test_a_paused_stream_sends_nothing_and_holds_its_body_until_it_is_resumed():
    budget, sent = BodyBudget(), asking("x" * 200_000)
    proxy = Proxy(service_of(Rig().runner, budget=budget), room=2)
    proxy.say(*sent)
    proxy.stream.half_close()
    proxy.stream.dismiss_if_spare()
    whole = sent[1].request_body.body
    assert (len(proxy.replies), proxy.status, budget.buffered_bytes) == (2, None, len(whole))
    proxy.room = 100
    proxy.stream.resume()
    assert b"".join(piece.body for piece in pieces(proxy.replies, "request_body")) == whole
    assert (proxy.status, budget.buffered_bytes) == ("OK", 0)


async def test_a_reset_frees_a_place_in_the_queue_at_once():
    rig = one_slot()
    service = service_of(rig.runner)
    running, leaving, staying = proxies = [Proxy(service) for _ in range(3)]
    for proxy in proxies:
        proxy.say(*asking())
    await until(lambda: rig.runner.queue.bands.size()[0] == 2)
    leaving.stream.reset()
    assert rig.runner.queue.bands.size()[0] == 1
    running.stream.reset()
    await until(lambda: staying.replies)
    assert (leaving.replies, service.streams) == ([], {staying.stream})


async def test_any_wait_asks_for_more_time_and_ends_when_the_proxy_goes_on():
    rig = Rig()
    service = service_of(rig.runner)
    proxies = [Proxy(service) for _ in range(20)]  # the last waits for the others' turns
    head, large = asking("x" * LARGE_BODY)
    for proxy in proxies:
        proxy.say(lean(head), large)
    *others, last = proxies
    await until(lambda: last.replies[-1].HasField("override_message_timeout"))
    last.say(headers({":status": "504"}, "response_headers"))
    await until(lambda: all(p.replies[-1].HasField("request_body") for p in others))
    assert last.replies[-1].HasField("response_headers")
    assert sum(e.in_flight for e in rig.endpoints) == len(others)


async def test_a_message_that_cannot_be_read_ends_its_stream_alone(caplog):
    rig = Rig()
    proxy = Proxy(service_of(rig.runner))
    proxy.say(*asking())
    proxy.stream.receive(b"\xff")
    proxy.say(*asking())
    assert (proxy.status, len(proxy.replies)) == ("Internal", 2)
    assert [e.in_flight for e in rig.endpoints] == [0, 0]
    assert "an ext_proc stream failed" in caplog.text


async def test_a_body_that_was_asked_for_is_missed_only_once_the_proxy_is_known_to_send_any():
    rig = Rig()
    service = service_of(rig.runner, Options(sample_rate=1))
    for chunks in ([], [body(b"{}", "response_body")], []):
        proxy, (head, prompt) = Proxy(service), asking()
        proxy.say(lean(head), prompt)
        await until(lambda proxy=proxy: len(proxy.replies) == 2)
        proxy.say(headers({":status": "200"}, "response_headers"), *chunks)
        proxy.stream.reset()
    assert [d.outcome for d in rig.runtime.decisions.recent] == ["unseen", "whole", "incomplete"]
