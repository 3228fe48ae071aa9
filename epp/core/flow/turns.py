"""Whose turn it is: the highest priority that has a lane with room, and then the fair flow."""

from .bands import Bands, Lane, LaneKey, Ticket
from .policy import FlowPolicy


def next_in_turn(bands: Bands, policy: FlowPolicy, full: set[LaneKey]) -> Ticket | None:
    """The request to offer the pool to, if any.

    Lanes without room are added to `full`, and are not asked again. They also close the same lane
    of lower priorities, or small requests there would take the room that a large one waits for.
    """
    for priority in sorted(bands, reverse=True):
        with_room = []
        for key, lane in bands[priority].items():
            if key in full:
                continue
            waiter = lane.sample().waiter
            # The needs of an older lane leave out the endpoints that have come since.
            if key.generation < bands.generation or (waiter and waiter.has_room()):
                with_room.append(lane)
            elif lane.in_doubt:
                return lane.first()
            else:
                full.add(key)
        # Held requests go last: they are the ones that would push others out of a cache.
        if policy.queues and (queued := [lane for lane in with_room if not lane.held]):
            return _fairest(priority, queued, policy)
        if with_room:
            return min((lane.first() for lane in with_room), key=lambda ticket: ticket.order)
    return None


def _fairest(priority: int, lanes: list[Lane], policy: FlowPolicy) -> Ticket:
    heads = lanes[0].heads if len(lanes) == 1 else dict(lanes[0].heads)
    for lane in lanes[1:]:
        for flow, head in lane.heads.items():
            heads[flow] = min(head, heads.get(flow, head))
    flow = policy.band(priority).choose(priority, heads)
    return next(lane for lane in lanes if lane.heads.get(flow) == heads[flow]).flows[flow][0]
