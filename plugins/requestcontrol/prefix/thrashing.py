"""Notices when the caches evict sessions' contexts just before their next turns."""

from collections import deque
from dataclasses import dataclass

from epp import api

from .private_index import PrivateIndex
from .sessions import PREVIOUS_TURN, Turn

MAX_PAUSE = 60.0  # seconds; no cache is at fault for dropping a session that idles for longer
LEAST_TOKENS = 2048  # a shorter context is cheap to lose, and may not fill one block of an engine
THRASHING = 0.25  # of recent turns; the chart's alert has the same share
_WINDOW = 300.0  # seconds
_LEAST_TURNS, _MOST_TURNS = 20, 2000
_HELP = "Turns of returning sessions, by where their prefix was: cached, elsewhere or evicted."


class ThrashingParams(api.Params):
    """The parameters of thrashing-detector."""

    enabled: bool = True
    """This plugin is added to every config. It changes no pick."""
    prefix_match_info_producer_name: str = ""
    """The producer to read. The default is the config's own, or else a private index."""


@dataclass(slots=True)
class _Return:
    """What the index said of a session that came back, in its tokens."""

    prompt: int
    earlier: int
    """The part of the prompt that the previous turn left in a cache."""
    picked: int
    """The match on the endpoint that prefills it."""
    elsewhere: int
    """The best match on any other."""


class ThrashingDetector(api.Plugin):
    """Count returning sessions that find their prefix evicted. In every config."""

    params: ThrashingParams

    def setup(self) -> None:
        host, self._index = self.host, None
        if not self.params.enabled:
            return
        producer = self.params.prefix_match_info_producer_name
        self._matches = host.reads(api.PREFIX_MATCH, producer, optional=True)
        self._previous_turns = host.reads(PREVIOUS_TURN, producer, optional=True)
        self._index = PrivateIndex(self.name, host)
        self._returns = api.Slot[_Return]()
        self._pool: set[api.Endpoint] = set()
        self._seen_to_cache = host.keep(set[api.Endpoint])
        self._recent = host.keep(lambda: deque[tuple[float, bool]](maxlen=_MOST_TURNS))
        turns = host.metric(
            api.Metric("counter", "llm_d_epp_returning_turns_total", _HELP, ["prefix"])
        )
        self._turns = {where: turns.labels(where) for where in ("cached", "elsewhere", "evicted")}

    def on_routed(self, request: api.Request, response: api.Response) -> None:
        if not self._index:
            return
        match, previous = self._matches.get(request), self._previous_turns.get(request)
        if match is None:
            self._index.on_routed(request, response)
            match = self._index.matches.pop(request)
            previous = self._index.previous_turns.pop(request)
        if match and previous and self._should_be_cached(request, previous):
            picked = request.picks.get("prefill", [response.endpoint])[0]
            others = max((n for e, n in match.matched.items() if e is not picked), default=0)
            found = _Return(match.total, previous.tokens, match.matched.get(picked, 0), others)
            self._returns.set(request, found)

    def _should_be_cached(self, request: api.Request, previous: Turn) -> bool:
        return (
            previous.tokens >= LEAST_TOKENS
            and request.arrived - previous.ended_at <= MAX_PAUSE
            and previous.endpoint in self._pool
        )

    def on_done(self, request: api.Request, response: api.Response) -> None:
        if not self._index:
            return
        self._index.on_done(request, response)
        if response.status != 200 or response.failed_over:
            return
        endpoint, usage = response.endpoint, response.usage
        if usage.cached_tokens and endpoint in self._pool:
            self._seen_to_cache.add(endpoint)
        if (found := self._returns.pop(request)) is None:
            return
        # A decode server counts what it was handed as cached, so its report says nothing.
        reported = None if "prefill" in request.picks else usage.cached_tokens
        if reported is not None and usage.input_tokens:
            if endpoint not in self._seen_to_cache:
                return  # its prefix cache may be turned off
            found.picked = found.prompt * reported // usage.input_tokens
        # Half allows for rounding to blocks, and for a shared start that stays cached anyway.
        half = found.earlier / 2
        evicted = max(found.picked, found.elsewhere) < half
        where = "evicted" if evicted else "cached" if found.picked >= half else "elsewhere"
        self._turns[where].add()
        self._recent.append((self.host.now(), evicted))

    def _page_notice(self) -> str:
        if not self._index:
            return ""
        since = self.host.now() - _WINDOW
        recent = [evicted for at, evicted in self._recent if at > since]
        if len(recent) < _LEAST_TURNS or (share := sum(recent) / len(recent)) <= THRASHING:
            return ""
        return (
            f"The caches are thrashing: {share:.0%} of returning sessions' recent turns found their"
            " prefix evicted. Turn on --hold-sessions, or add model server replicas."
        )

    def on_endpoint_added(self, endpoint: api.Endpoint) -> None:
        if self._index:
            self._pool.add(endpoint)
            self._index.on_endpoint_added(endpoint)

    def on_endpoint_removed(self, endpoint: api.Endpoint) -> None:
        if self._index:
            self._pool.discard(endpoint)
            self._seen_to_cache.discard(endpoint)
            self._index.on_endpoint_removed(endpoint)
