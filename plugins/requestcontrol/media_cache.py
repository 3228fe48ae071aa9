"""Routing to where an image, a video or a sound has already been encoded."""

from collections import Counter, OrderedDict
from itertools import islice
from typing import NamedTuple

from pydantic import Field

from epp import api

MAX_ITEMS = 256  # of one request
_DEFAULT_MEGABYTES = 4096
_MEGABYTES_PER_ITEM = 2
_PREFIX = "llm_d_epp_encoder_cache"
_LABELS = "plugin_name", "plugin_type"
_TENTHS = [n / 10 for n in range(11)]


class MediaMatch(NamedTuple):
    """A request's media, and which of them each candidate is thought to hold."""

    items: dict[int, str]
    """Each one's hash and kind."""
    held: dict[api.Endpoint, set[int]]


MEDIA_MATCH = api.Key[MediaMatch]("media match", "mm-embeddings-cache-producer")


class MediaCacheParams(api.Params):
    """The parameters of mm-embeddings-cache-producer."""

    cache_size_in_mb_per_server: int = Field(_DEFAULT_MEGABYTES, alias="cacheSizeInMBPerServer")
    """The size of an endpoint's cache, in which an item takes 2 MB. 0 or less is the default."""


class MediaCacheProducer(api.Producer):
    """Guess which media each endpoint has encoded from the requests that were sent to it."""

    params: MediaCacheParams
    _if_unread = "add an mm-embeddings-cache-scorer, which reads the producer of the default name"

    def setup(self) -> None:
        megabytes = max(0, self.params.cache_size_in_mb_per_server) or _DEFAULT_MEGABYTES
        self._capacity = max(1, megabytes // _MEGABYTES_PER_ITEM)
        self._tokens = self.host.reads(api.TOKENS)
        self._match = self.host.writes(MEDIA_MATCH)
        # Each endpoint's hashes, the one used longest ago first.
        self._caches = self.host.keep(dict[api.Endpoint, OrderedDict[int, None]])
        self._labels = self.name, self.host.type
        metric = self.host.metric
        text, labels = "Media that were looked up.", (*_LABELS, "modality")
        self._queries = metric(api.Metric("counter", f"{_PREFIX}_queries_total", text, labels))
        text = "Those that a candidate was thought to hold."
        self._hits = metric(api.Metric("counter", f"{_PREFIX}_hits_total", text, (*labels, "pod")))
        text = "The share of a request's media that each candidate was thought to hold."
        ratio = metric(api.Metric("histogram", f"{_PREFIX}_hit_ratio", text, _LABELS, _TENTHS))
        self._hit_ratio = ratio.labels(*self._labels)

    def produce(self, request: api.Request, endpoints: api.Endpoints) -> None:
        tokens = self._tokens.get(request)
        if tokens and tokens.media:
            items = dict(islice(tokens.media.items(), MAX_ITEMS))
            caches = ((e, self._caches.get(e, ())) for e in endpoints)
            held = {e: {item for item in items if item in cache} for e, cache in caches}
            self._match.set(request, MediaMatch(items, held))

    def on_routed(self, request: api.Request, response: api.Response) -> None:
        match = self._match.get(request)
        if match is None:
            return
        self._count(match)
        # Any stage may be the one that encodes. A profile's later picks are only for a failover.
        for endpoint in {response.endpoint, *(picks[0] for picks in request.picks.values())}:
            cache = self._caches.get(endpoint, OrderedDict())
            for item in match.items:
                cache[item] = None
                cache.move_to_end(item)
            while len(cache) > self._capacity:
                cache.popitem(last=False)

    def _count(self, match: MediaMatch) -> None:
        for kind in match.items.values():
            self._queries.labels(*self._labels, kind).add()
        for endpoint, held in match.held.items():
            self._hit_ratio.observe(len(held) / len(match.items))
            if held and endpoint in self._caches:  # or its series would come back for good
                for kind, hits in Counter(map(match.items.__getitem__, held)).items():
                    self._hits.labels(*self._labels, kind, endpoint._full_name).add(hits)

    def on_endpoint_added(self, endpoint: api.Endpoint) -> None:
        self._caches.setdefault(endpoint, OrderedDict())

    def on_endpoint_removed(self, endpoint: api.Endpoint) -> None:
        self._caches.pop(endpoint, None)
        for kind in "image", "audio", "video":
            self._hits.forget(*self._labels, kind, endpoint._full_name)


class MediaCacheScorer(api.Scorer):
    """Prefer endpoints that have more of the request's media encoded."""

    def setup(self) -> None:
        self._match = self.host.reads(MEDIA_MATCH)

    def score(self, request: api.Request, endpoints: api.Endpoints) -> list[float]:
        match = self._match.get(request)
        if match is None:
            return [0.0] * len(endpoints)
        return [len(match.held.get(e, ())) / len(match.items) for e in endpoints]
