"""The rule by which a request is held. docs/agents.md explains it, and what it costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from pydantic import Field, NonNegativeInt

from epp import api

from ..latency.forecast import FORECAST
from ..latency.model import FIRST_GUESS
from ..prefix.approximate import HASHED_PROMPTS, HashedPrompts
from ..prefix.sessions import mark_of
from .claims import Claim, Claims
from .metrics import HoldMetrics

LOOP_SECONDS = 60.0  # a turn this soon after the last is a program's, and more will follow
WARM_SHARE = 0.85
FULL_WAIT_TOKENS = 65_536  # a session's first prompt waits less, the shorter it is than this
LEASE_REFILLS = 1.25  # in times that the engine would take to prefill its whole cache
_KEEP = 0.99  # of the past traffic, at each request


class SessionHoldParams(api.Params):
    """The parameters of session-hold-policy."""

    max_wait: api.Duration = Field(default=120, gt=0, le=3600)
    """After this long a held request goes, room or not. Keep it under your clients' timeouts."""
    fill_threshold: float = Field(default=0.85, gt=0, le=1)
    """The share of a cache that running requests and pausing sessions may claim."""
    lease: api.Duration | None = Field(default=None, le=3600)
    """How long a session keeps its room between turns. The default follows the engine's speed."""
    short_prompt_tokens: NonNegativeInt = 8192
    """A prompt of up to this many tokens never waits."""
    prefix_match_info_producer_name: str = ""
    """The producer of prefix matches. The default is approx-prefix-cache-producer."""


class _Traffic:
    """How much of the recent prompt tokens came from sessions in a loop."""

    def __init__(self) -> None:
        self._looping = self._all = 0.0

    def add(self, tokens: int, looping: bool) -> None:
        self._all = self._all * _KEEP + tokens
        self._looping = self._looping * _KEEP + tokens * looping

    @property
    def mostly_loops(self) -> bool:
        return self._looping >= self._all / 2 > 0


@dataclass(slots=True)
class _Running:
    """A routed request's claim, and the seconds for which it will outlast the response."""

    claims: Claims
    claim: Claim
    lease: float


class SessionHoldPolicy(api.HoldPolicy):
    """Hold long, uncached prompts until a cache has room, so that agents' sessions keep theirs.

    It trades rare long waits for throughput in overload, and acts only while most traffic loops.
    """

    params: SessionHoldParams

    def setup(self) -> None:
        host = self.host
        self.longest_hold = self.params.max_wait
        self._prompts = host.reads(HASHED_PROMPTS, self.params.prefix_match_info_producer_name)
        self._forecast = host.reads(FORECAST, optional=True)
        self._running = api.Slot[_Running]()
        self._claims = host.keep(dict[api.Endpoint, Claims])
        self._traffic = host.keep(_Traffic)
        self._peers: Mapping[api.Endpoint, Sequence[int]] = {}
        self._metrics = HoldMetrics(self)
        # Claims are on the destination, so they say nothing of a prefill stage's caches.
        self._enabled = len(host.profiles) == 1
        if not self._enabled:
            host.log.warning(f"{self.name} holds nothing where there are several profiles")

    def hold(self, request: api.Request, endpoints: api.Endpoints) -> api.Hold | None:
        prompts = self._prompts.get(request)
        if not prompts or not self._acts(endpoints):
            return None
        size, seconds = prompts.tokens, self.params.max_wait
        if size <= self.params.short_prompt_tokens or self._warm(prompts, endpoints):
            seconds = 0
        elif not prompts.previous:
            seconds *= min(1, size / FULL_WAIT_TOKENS)
        reason = f"room in a cache for its {size:,} tokens"
        return api.Hold(seconds, reason, partial(self._with_room, prompts))

    def _acts(self, endpoints: api.Endpoints) -> bool:
        if not (self._enabled and self._traffic.mostly_loops):
            return False
        # Without the gauge a cache's size is a guess, and one that is too low idles the pool.
        return all(endpoint.reading.kv_usage is not None for endpoint in endpoints)

    def _warm(self, prompts: HashedPrompts, endpoints: api.Endpoints) -> set[api.Endpoint]:
        """Those where it would add little to what is cached."""
        matched, enough = prompts.producer.match(prompts.chains), WARM_SHARE * prompts.match.total
        return {e for e in endpoints if matched.get(e, 0) >= enough}

    def _with_room(self, prompts: HashedPrompts, endpoints: api.Endpoints) -> api.Endpoints:
        warm = self._warm(prompts, endpoints)
        return [e for e in endpoints if e in warm or not e.in_flight or self._fits(prompts, e)]

    def _fits(self, prompts: HashedPrompts, endpoint: api.Endpoint) -> bool:
        claims, capacity = self._claims.get(endpoint), prompts.producer.capacity(endpoint)
        if claims is None or endpoint.reading.kv_usage is None:
            return False
        claimed = claims.tokens(self.host.now()) + sum(self._peers.get(endpoint, ()))
        free = self.params.fill_threshold * capacity.tokens - claimed - capacity.output
        lacking = prompts.tokens - free
        return lacking <= 0 or (free > 0 and claims.shared(prompts.chains) >= lacking)

    def on_routed(self, request: api.Request, response: api.Response) -> None:
        prompts, endpoint = self._prompts.get(request), response.endpoint
        claims = self._claims.get(endpoint)
        if not prompts or claims is None or not self._enabled:
            return
        previous = prompts.previous
        if previous and (before := self._claims.get(previous.endpoint)):
            before.end_lease(previous.mark)
        looping = bool(previous and request.arrived - previous.ended_at <= LOOP_SECONDS)
        self._traffic.add(prompts.tokens, looping)
        capacity = prompts.producer.capacity(endpoint)
        claim = Claim(prompts.chains, prompts.unmatched + capacity.output)
        claims.add(claim)
        lease = self._lease(request, endpoint, capacity.tokens) if looping else 0
        self._running.set(request, _Running(claims, claim, lease))
        self._metrics.active.set(self._acts([endpoint]))
        self._metrics.capacity(endpoint, capacity.tokens)
        self._metrics.claimed(endpoint, claims.tokens(self.host.now()))

    def _lease(self, request: api.Request, endpoint: api.Endpoint, capacity: int) -> float:
        """Room is worth keeping idle for about as long as it would take to fill again."""
        if self.params.lease is not None:
            return self.params.lease
        forecast = self._forecast.get(request)
        rate = forecast.model.of(endpoint).rate if forecast else FIRST_GUESS
        return LEASE_REFILLS * capacity * rate

    def on_done(self, request: api.Request, response: api.Response) -> None:
        running, now = self._running.pop(request), self.host.now()
        if running is None:
            return
        claims, mark = running.claims, mark_of(running.claim.chains[0])
        answered_there = response.status == 200 and not response.failed_over
        if running.lease and answered_there and mark is not None:
            claims.lease(mark, running.claim, now + running.lease)
        else:
            claims.remove(running.claim)
        if self._claims.get(response.endpoint) is claims:  # or its series would come back for good
            self._metrics.claimed(response.endpoint, claims.tokens(now))

    def share_load(self) -> Mapping[api.Endpoint, Sequence[int]]:
        now = self.host.now()
        return {endpoint: (claims.tokens(now),) for endpoint, claims in self._claims.items()}

    def on_peer_load(self, load: Mapping[api.Endpoint, Sequence[int]]) -> None:
        self._peers = load

    def on_endpoint_added(self, endpoint: api.Endpoint) -> None:
        self._claims.setdefault(endpoint, Claims())

    def on_endpoint_removed(self, endpoint: api.Endpoint) -> None:
        self._claims.pop(endpoint, None)
        self._metrics.forget(endpoint)
