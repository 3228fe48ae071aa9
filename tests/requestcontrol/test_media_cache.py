import asyncio
import json

from epp.api import Key, Producer, Request
from tests.support.flights import Rig
from tests.support.internals import Flight
from tests.support.plugins import endpoint, entry
from tests.support.stack import CHAT, chat

SCORER = "mm-embeddings-cache-scorer"


async def scores(rig, images, to=None):
    """Send a request with an image for each letter, and give its candidates' scores."""
    parts = [{"type": "image_url", "image_url": {"url": name}} for name in images]
    body = json.dumps(chat(parts or "only text")).encode()
    flight = Flight(rig.runner, Request(body=body, path=CHAT))
    flight.subset = [to.address] if to else None
    await flight.route()
    assert not rig.counts("plugin_errors_total")
    return list(flight.decision.runs[0].columns[0][2])


async def test_the_score_is_the_share_of_distinct_media_that_were_sent_there():
    rig = Rig(SCORER)
    a, b = rig.endpoints
    await scores(rig, "xyz", to=a)
    await scores(rig, "z", to=b)
    assert await scores(rig, "wxyzzz") == [0.75, 0.25]
    assert await scores(rig, "w") == [1, 0]
    assert await scores(rig, "") == [0, 0]
    assert sum(rig.counts("encoder_cache_queries_total").values()) == 9
    hits = {labels[2:]: n for labels, n in rig.counts("encoder_cache_hits_total").items()}
    assert hits == {("image", "default/a"): 4, ("image", "default/b"): 1}


async def test_what_was_used_longest_ago_is_forgotten():
    producer = entry("mm-embeddings-cache-producer", cacheSizeInMBPerServer=4)
    rig = Rig(producer, SCORER, endpoints=[endpoint("a")])
    assert [(await scores(rig, image))[0] for image in "xyxzxy"] == [0, 0, 1, 0, 1, 0]


async def test_an_endpoint_that_leaves_is_forgotten():
    rig = Rig(SCORER)
    a, b = rig.endpoints
    await scores(rig, "x", to=a)
    assert await scores(rig, "x") == [1, 0]
    rig.set_pool([b])
    assert not rig.counts("encoder_cache_hits_total")
    rig.set_pool([a, b])
    assert await scores(rig, "x") == [0, 0]


class Pause(Producer):
    """Holds a request once its media have been matched."""

    timeout = 30

    def setup(self):
        self.host.reads(Key("media match", "mm-embeddings-cache-producer"))

    async def produce(self, request, endpoints):
        await self.resume.wait()


async def test_an_endpoint_that_leaves_while_a_request_waits_gets_no_series_back():
    rig = Rig(SCORER, entry(f"{__name__}:Pause", "pause"))
    a, b = rig.endpoints
    resume = rig.runner.pipeline.plugins["pause"].resume = asyncio.Event()
    resume.set()
    await scores(rig, "x", to=a)
    resume.clear()
    waiting = asyncio.ensure_future(scores(rig, "x"))
    await asyncio.sleep(0.01)
    rig.set_pool([b])
    resume.set()
    assert await waiting == [0]
    assert not rig.counts("encoder_cache_hits_total")
