"""What the default policy says of its own choices."""

from random import Random

import pytest

from epp.api import Reading
from tests.support.flights import Rig
from tests.support.internals import full
from tests.support.plugins import endpoint

PLUGINS = "approx-prefix-cache-producer", "least-delay-scorer"
STREAM = {":status": "200", "content-type": "text/event-stream"}


def text(tokens, seed=0):
    return Random(seed).randbytes(2 * tokens).hex()


def explained(rig, flight):
    return full(flight.decision, rig.runtime.now())


async def test_a_tie_is_called_one():
    rig = Rig(*PLUGINS)
    assert "It was a tie" in explained(rig, await rig.send())["summary"]


async def test_a_cache_that_outweighs_load():
    rig, prompt = Rig(*PLUGINS), text(11_776)
    await rig.send(prompt, to=rig.endpoints[0])
    rig.runtime.now.time += 60
    assert explained(rig, await rig.send(prompt + text(224)))["summary"] == (
        "Sent to a rather than b. It had 11,776 of 12,000 tokens cached, which saves about 690 ms; "
        "the next best was idle but had none cached."
    )


async def test_load_that_outweighs_a_cache():
    rig, prompt = Rig(*PLUGINS), text(256)
    (await rig.send(prompt, to=rig.endpoints[0])).finish()
    for each, running in zip(rig.endpoints, (40, 0), strict=True):
        rig.runtime.pool.report(each, Reading(0, running, 0))
    summary = explained(rig, await rig.send(prompt + text(768)))["summary"]
    assert summary.startswith(
        "Sent to b rather than a. It was idle; "
        "the next best had more cached but had 40 requests in flight"
    )


async def test_the_terms_give_the_scores_and_stay_as_they_were():
    random = Random(1)
    rig = Rig(*PLUGINS, endpoints=[endpoint(name) for name in "abcd"])
    flights, shown = [], []
    for _ in range(60):
        flights.append(await rig.send(text(2000, random.randrange(3)) + text(500, random.random())))
        shown.append(explained(rig, flights[-1])["profiles"][0]["scores"])
        rig.runtime.now.time += random.random() / 10
        rig.runtime.pool.report(random.choice(rig.endpoints), Reading(0, random.randrange(9), 0))
        if (flight := random.choice(flights)).response and not flight.response.status:
            flight.respond(STREAM, "", observed=True)
            flight.chunk(b"token")
    for flight, scores in zip(flights, shown, strict=True):
        assert explained(rig, flight)["profiles"][0]["scores"] == scores
        delays = [score["terms"]["least-delay-scorer"]["weighted total, ms"] for score in scores]
        assert [min(delays) / d for d in delays] == pytest.approx([s["total"] for s in scores])
    speeds = {s["terms"]["least-delay-scorer"]["learned speed"] for each in shown for s in each}
    assert len(speeds) > 1
