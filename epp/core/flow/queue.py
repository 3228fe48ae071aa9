"""Keeps requests until there is room. It sleeps until something happens that may make some."""

import asyncio
from collections.abc import Callable
from itertools import count
from math import inf
from time import perf_counter

from epp.api import Endpoint, Endpoints, Rejected, Request

from ..metrics.names import Labels
from ..pool.endpoints import Pool
from .alarm import Alarm
from .bands import Bands, LaneKey, Ticket, Waiter
from .metrics import FlowMetrics
from .policy import FlowPolicy
from .throttle import LARGE_BODY, PAUSE
from .turns import next_in_turn

AFTER_SCRAPE = 0.01  # scrapes come in bunches, and one look does for all
# Metrics going stale, and load that plugins release by estimate, raise no event.
RECHECK_EVERY = 0.25
# Nor does a screening plugin's change of mind. Finding one takes a whole offer to each lane.
DOUBT_EVERY = 1.0
# A TTL restarts when the pool empties or fills. No wait outlasts the longer TTL plus this.
TTL_RESTART_ALLOWANCE = 2.0
OFFERS_AT_ONCE = 16  # then other streams get their turn on the event loop
# An offer reads the body and looks at the pool, so it counts once more for each of these.
ENDPOINTS_AN_OFFER, BYTES_AN_OFFER = 128, LARGE_BODY // OFFERS_AT_ONCE
MAX_HELD = 10_000


class Queue:
    """The requests that wait for room in the pool, and the dispatcher that offers it to them.

    Take a `ticket`, `wait` with it, and give it to `count` when routing is over.
    """

    def __init__(
        self,
        policy: FlowPolicy,
        pool: Pool,
        now: Callable[[], float],
        metrics: FlowMetrics,
        max_held_bytes: int,
    ) -> None:
        self.policy = policy
        self.bands = Bands()
        self._pool = pool
        self._now = now
        self._loop = asyncio.get_running_loop()
        self._metrics = metrics
        self._max_held_bytes = max_held_bytes
        self._released: dict[Request, asyncio.TimerHandle] = {}
        """Those that waited, and that the detector may not see on their endpoints yet."""
        self._arrivals = count()
        self._alarm = Alarm(now, self._on_alarm)
        self._doubted_at = -inf
        self._pool_was_empty = not self._pool.endpoints
        self._closed = False

    def ticket(self, request: Request, labels: Labels) -> Ticket:
        now = self._now()
        rank = self.policy.band(request.priority).rank(request, now) if self.policy.queues else now
        return Ticket(request, labels, len(request.body), now, rank, next(self._arrivals))

    def can_hold(self, request: Request) -> bool:
        """Holding refuses nothing, so past its bounds a request is simply not held."""
        held, size = self.bands.size(held=True)
        return held < MAX_HELD and size + len(request.body) < self._max_held_bytes

    def wait(self, ticket: Ticket, waiter: Waiter) -> asyncio.Future[None]:
        """Done, perhaps at once, when the waiter has taken an offer. It may raise `Rejected`."""
        started, turn = perf_counter(), self._loop.create_future()
        has_place = ticket.held or ticket.delayed or self.policy.has_place(ticket, self.bands)
        ticket.waiter, ticket.turn = waiter, turn
        self.bands.add(ticket)
        spent, outcome = perf_counter() - started, "NotYetFinalized"
        if not self._closed:
            self._dispatch()  # even without a place: the queue may be full of another model's
        if ticket.lane and (self._closed or not has_place):
            outcome, error = self._refusal()
            self._end_wait(ticket, outcome, error)
        if not ticket.delayed:
            self._metrics.enqueued(ticket.labels, outcome, spent)
        if ticket.lane:
            ticket.delayed = True
            self._start_timer(ticket)
        return turn

    def count(self, ticket: Ticket) -> None:
        """Record how its wait ended. If it still has a place, its client has left."""
        if ticket.lane:
            self._end_wait(ticket, "EvictedContextCancelled")
            self.wake()
        self._metrics.ended(ticket.labels, ticket.outcome, self._now() - ticket.queued_at)

    def with_room(self, request: Request, endpoints: Endpoints) -> Endpoints:
        """Those that flow control lets the request go to now."""
        policy = self.policy
        if not policy.queues:
            return endpoints
        known = {*policy.listed, *self._pool.priorities, *self.bands, request.priority}
        priorities = sorted(known, reverse=True)
        return policy.with_room(request, endpoints, priorities, [*self._released], self.wake)

    def seen(self, request: Request) -> None:
        """The request has ended, or is old enough for the detector to see it."""
        if timer := self._released.pop(request, None):
            timer.cancel()
        self.wake()

    def wake(self, delay: float = 0) -> None:
        """Load may have fallen."""
        if self.bands:
            self._alarm.set(delay)

    def use(self, policy: FlowPolicy) -> None:
        """Waiting requests keep their places, and are judged by the new config."""
        self.policy = policy
        if policy.hold is None:
            self._end_holds()
        self._doubt()

    def stop_holding(self) -> None:
        """A picker that is about to stop would have to refuse what it still held."""
        self._max_held_bytes = 0
        self._end_holds()

    def close(self) -> None:
        self._closed = True
        for ticket in list(self.bands.tickets()):
            self._end_wait(ticket, "EvictedOther", shutting_down())

    def longest_wait(self, priority: int) -> float:
        """Beyond any hold, whether the pool is busy or empty, or changes between the two."""
        if not self.policy.queues:
            return 0
        limits = self.policy.band(priority)
        return max(limits.ttl, limits.empty_pool_ttl) + TTL_RESTART_ALLOWANCE

    def saturation(self) -> dict[str, float]:
        # A draining endpoint's room is of no use. If all drain, routing refuses the request.
        serving = [e for e in self._pool.endpoints if e.health.state != "draining"]
        return self.policy.by_stage(serving or self._pool.endpoints, [*self._released])

    def _refusal(self) -> tuple[str, Rejected]:
        if self._closed:
            return "RejectedOther", shutting_down()
        if not self._pool.endpoints:
            return "RejectedNoEndpoints", _no_endpoints("the queue is full")
        error = Rejected(429, "the queue is full; try again later", "rejected-saturated")
        return "RejectedCapacity", error

    def _on_alarm(self) -> None:
        if self._now() >= self._doubted_at + DOUBT_EVERY:
            self._doubted_at = self._now()
            # Those who wait for the whole pool have no candidate to gain.
            whole_pool = frozenset([tuple(self._pool.endpoints)])
            for lane in self.bands.lanes():
                lane.in_doubt |= lane.key.needs != whole_pool
        self._dispatch()

    def _doubt(self) -> None:
        """What the lanes need may have changed, so have each one's first request look again."""
        for lane in self.bands.lanes():
            lane.in_doubt = True
        self.wake()

    def _dispatch(self) -> None:
        started, offers, pause = perf_counter(), 0, RECHECK_EVERY
        full: set[LaneKey] = set()  # the lanes that this round has found without room
        while ticket := next_in_turn(self.bands, self.policy, full):
            lane = ticket.lane
            assert lane
            was_in_doubt = lane.in_doubt
            self._offer(ticket, full)
            # Pausing after an offer that changed nothing would only have it made again.
            if was_in_doubt or ticket.lane is not lane:
                offers += 1 + len(self._pool.endpoints) // ENDPOINTS_AN_OFFER
                offers += ticket.size // BYTES_AN_OFFER
                if offers >= OFFERS_AT_ONCE:
                    pause = PAUSE if ticket.size > LARGE_BODY else 0
                    break
        self._metrics.cycle.observe(perf_counter() - started)
        self.wake(pause)

    def _offer(self, ticket: Ticket, full: set[LaneKey]) -> None:
        """The request's wait ends, or the lane that it now belongs in is added to `full`."""
        lane, needs = ticket.lane, ticket.needs
        assert lane and ticket.waiter and ticket.turn
        if ticket.turn.cancelled():
            self._end_wait(ticket, "EvictedContextCancelled")
            return
        try:
            taken = ticket.waiter.offer()
        except Exception as error:  # it belongs to the request, and not to whoever woke us
            self._end_wait(ticket, "Dispatched", error)
            return
        if taken:
            self._end_wait(ticket, "Dispatched")
            # One scrape must not let the whole queue go. Requests that find room are not paced.
            if ticket.delayed and ticket.request.picks and (lag := self.policy.lag):
                request = ticket.request
                self._released[request] = self._loop.call_later(lag, self.seen, request)
            return
        if ticket.needs != needs or lane.key.generation < self.bands.generation:
            self.bands.remove(ticket)
            self.bands.add(ticket)
        assert ticket.lane
        ticket.lane.in_doubt = False
        full.add(ticket.lane.key)

    def _end_wait(self, ticket: Ticket, outcome: str, error: Exception | None = None) -> None:
        self.bands.remove(ticket)
        if ticket.timer:
            ticket.timer.cancel()
        turn = ticket.turn
        ticket.outcome, ticket.waiter, ticket.turn, ticket.timer = outcome, None, None, None
        if turn is None or turn.done():  # its client has just left
            return
        if error:
            turn.set_exception(error)
        else:
            turn.set_result(None)

    def _start_timer(self, ticket: Ticket) -> None:
        if ticket.timer:
            ticket.timer.cancel()
        now = self._now()
        if ticket.held:
            ticket.timer = self._loop.call_later(ticket.held_until - now, self._end_hold, ticket)
        elif self.policy.queues:
            limits = self.policy.band(ticket.request.priority)
            ttl = limits.ttl_of(ticket.request) if self._pool.endpoints else limits.empty_pool_ttl
            began = max(ticket.queued_at, ticket.held_until)
            if (delay := min(ttl, began + self.longest_wait(ticket.request.priority) - now)) < inf:
                ticket.timer = self._loop.call_later(delay, self._expire, ticket)

    def _end_holds(self) -> None:
        for ticket in [ticket for ticket in self.bands.tickets() if ticket.held]:
            self._end_hold(ticket)

    def _end_hold(self, ticket: Ticket) -> None:
        self.bands.remove(ticket)
        ticket.held, ticket.held_until = False, self._now()
        self.bands.add(ticket)
        assert ticket.lane
        ticket.lane.in_doubt = True
        self._start_timer(ticket)
        self.wake()

    def _expire(self, ticket: Ticket) -> None:
        cause = f"the request waited {self._now() - ticket.queued_at:.3g}s"
        if self._pool.endpoints:
            error = Rejected(429, f"{cause} for a busy pool; try again", "rejected-ttl-expired")
            self._end_wait(ticket, "EvictedTTL", error)
        else:
            self._end_wait(ticket, "EvictedNoEndpoints", _no_endpoints(cause))

    def pool_changed(self, added: Endpoints, removed: Endpoints) -> None:
        empty = not self._pool.endpoints
        if empty != self._pool_was_empty:
            self._pool_was_empty = empty
            for ticket in self.bands.tickets():
                self._start_timer(ticket)
        if added:
            self.bands.generation += 1
        self._doubt()

    def health_changed(self, endpoint: Endpoint) -> None:
        if endpoint.health.state == "ready":
            self.bands.generation += 1
        self._doubt()

    def sample(self) -> None:
        self._metrics.sample_saturation(self.saturation())
        self._metrics.sample_queue(self.policy, self.bands)


def shutting_down() -> Rejected:
    return Rejected(503, "the endpoint picker is stopping; try again", "rejected-shutting-down")


def _no_endpoints(cause: str) -> Rejected:
    return Rejected(503, f"{cause}, and the pool has no ready endpoint", "rejected-no-endpoints")
