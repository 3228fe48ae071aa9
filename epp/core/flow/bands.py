"""Where requests wait: a band for each priority, and in it a lane for each thing waited for."""

import asyncio
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter
from typing import NamedTuple, Protocol

from epp.api import Endpoint, FlowHead, Request

from ..metrics.names import Labels

# In one band. Requests that would need more share one lane, and may hold each other up.
MAX_LANES = 64
_ORDER = attrgetter("order")

Needs = frozenset[tuple[Endpoint, ...]]
"""Groups of endpoints, such as the prefill and the decode servers. Each must have room."""


class LaneKey(NamedTuple):
    """What the requests of a lane have in common."""

    needs: Needs | None
    """None for the shared lane."""
    held: bool
    generation: int
    """That of `Bands` when their needs were found."""


class Waiter(Protocol):
    """What the dispatcher asks of a waiting request."""

    def has_room(self) -> bool:
        """Whether its needs seem to be met. This is cheap."""

    def offer(self) -> bool:
        """Go on in the pool as it is now, or update the ticket's needs and return False."""


@dataclass(eq=False, slots=True)
class Ticket:
    """A request's place in the queue."""

    request: Request
    labels: Labels
    size: int
    queued_at: float
    rank: float
    number: int
    needs: Needs = frozenset()
    held: bool = False
    held_until: float = -inf
    delayed: bool = False
    """Whether it found no room when it came."""
    outcome: str = "EvictedContextCancelled"

    # Set only while it waits.
    lane: "Lane | None" = None
    waiter: Waiter | None = None
    turn: asyncio.Future[None] | None = None
    timer: asyncio.TimerHandle | None = None

    @property
    def order(self) -> tuple[float, int]:
        return self.held_until if self.held else self.rank, self.number

    @property
    def flow(self) -> str:
        return "" if self.held else self.request.fairness_id


@dataclass(eq=False)
class Lane:
    """The requests of one priority that wait for the same thing, by flow.

    If one of them finds no room, the others need not be asked.
    """

    key: LaneKey
    count: int = 0
    bytes: int = 0
    flows: dict[str, list[Ticket]] = field(default_factory=dict)
    """Only those that have requests, each in order."""
    heads: dict[str, FlowHead] = field(default_factory=dict)
    in_doubt: bool = False
    """Whether to offer the pool to its first request, even if its needs are not met."""

    @property
    def held(self) -> bool:
        return self.key.held

    def first(self) -> Ticket:
        return self.flows[min(self.heads, key=self.heads.__getitem__)][0]

    def sample(self) -> Ticket:
        """The head of some flow, without looking at them all."""
        return next(iter(self.flows.values()))[0]

    def add(self, ticket: Ticket) -> None:
        flow = self.flows.setdefault(ticket.flow, [])
        insort(flow, ticket, key=_ORDER)
        self._count(ticket, flow, 1)

    def remove(self, ticket: Ticket) -> None:
        flow = self.flows[ticket.flow]
        del flow[bisect_left(flow, ticket.order, key=_ORDER)]
        self._count(ticket, flow, -1)

    def _count(self, ticket: Ticket, flow: list[Ticket], sign: int) -> None:
        self.count += sign
        self.bytes += sign * ticket.size
        if flow:
            self.heads[ticket.flow] = FlowHead(*flow[0].order, flow[0].queued_at)
        else:
            del self.flows[ticket.flow], self.heads[ticket.flow]


class Bands(dict[int, dict[LaneKey, Lane]]):
    """All waiting requests: each priority's lanes. No band or lane is empty."""

    generation = 0
    """Raised when an endpoint joins or recovers. Any request of an older lane may have use for it,
    so each gets an offer, and moves to a new lane if it must wait on."""

    def add(self, ticket: Ticket) -> None:
        lanes = self.setdefault(ticket.request.priority, {})
        key = LaneKey(ticket.needs, ticket.held, self.generation)
        if key not in lanes and sum(k.generation == key.generation for k in lanes) >= MAX_LANES:
            key = key._replace(needs=None)
        ticket.lane = lane = lanes.get(key) or lanes.setdefault(key, Lane(key))
        ticket.needs = lane.key.needs or ticket.needs  # one copy for the lane
        lane.add(ticket)

    def remove(self, ticket: Ticket) -> None:
        lane, ticket.lane = ticket.lane, None
        assert lane
        lane.remove(ticket)
        lanes = self[ticket.request.priority]
        if not lane.count:
            del lanes[lane.key]
        if not lanes:
            del self[ticket.request.priority]

    def lanes(self) -> Iterator[Lane]:
        return (lane for lanes in self.values() for lane in lanes.values())

    def tickets(self) -> Iterator[Ticket]:
        return (t for lane in self.lanes() for flow in lane.flows.values() for t in flow)

    def size(self, priority: int | None = None, *, held: bool | None = None) -> tuple[int, int]:
        """The count and the bytes of the requests: all, or of that priority or kind."""
        lanes = self.lanes() if priority is None else self.get(priority, {}).values()
        counted = [lane for lane in lanes if held in (None, lane.held)]
        return sum(lane.count for lane in counted), sum(lane.bytes for lane in counted)
