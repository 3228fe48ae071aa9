"""From a request that has been read to its commit, with any wait for room in between."""

from collections.abc import Callable, Set
from typing import Any

from epp.api import Endpoints, Hold, Slot

from ..flow.bands import Ticket
from ..flow.queue import Queue
from ..metrics.names import Labels
from ..scheduling.pipeline import ParserSteps
from ..scheduling.profile import FLOW_CONTROL, HOLDING, Avoided, NoRoom
from .candidates import Candidates
from .deciding import Decider


class Binding:
    """Binds one request to a destination, as late as it can.

    A request that waits is not released and then routed. The queue offers it the pool as it is, and
    it either commits to a candidate with room there and then, or goes on waiting.
    """

    def __init__(
        self,
        decider: Decider,
        parser: ParserSteps | None,
        queue: Queue,
        commit: Callable[[Endpoints], None],
    ) -> None:
        self._decider = decider
        self._request, self._pipeline = decider.request, decider.pipeline
        self._runtime = decider.runtime
        self._parser = parser
        self._queue = queue
        self._commit = commit
        self._ticket: Ticket | None = None
        self._awaited: Set[str] | None = None
        """The producers that awaited. None until the producers have run."""
        self._produced: list[Slot[Any]] = []
        """The shared data that the other producers can make again."""
        self._hold: Hold | None = None
        self._held_at: float | None = None
        """Set if the hold did make it wait."""
        self._candidates_hash = 0
        """Tells whether the candidates are still those that the ticket's needs came from."""
        self._must_produce_again = self._must_parse_again = False

    async def at_once(self) -> None:
        """Bind without waiting for room."""
        self._bind(await self._produce())

    async def when_there_is_room(self, labels: Labels) -> None:
        queue = self._queue
        try:
            while queue.policy.queues and not self._runtime.pool.endpoints:
                await self._wait(labels, ())  # producers need endpoints
            candidates = await self._produce()
            hold = self._hold
            seconds = hold.seconds if hold and hold.seconds and queue.can_hold(self._request) else 0
            if seconds or queue.policy.queues:
                await self._wait(labels, candidates.endpoints, seconds)
            else:
                self._bind(candidates)
        finally:
            if self._ticket:
                self._explain_wait(self._ticket)
                queue.count(self._ticket)

    async def _produce(self) -> Candidates:
        request, pipeline, decider = self._request, self._pipeline, self._decider
        await self._runtime.throttle.wait(request)
        self._parse_again()
        candidates = decider.candidates()
        if not (self._ticket or self._queue.policy.queues):
            decider.shed_if_saturated(candidates.endpoints)
        empty = [slot for slot in pipeline.shared if slot.get(request) is None]
        self._awaited = await pipeline.produce(request, candidates.required())
        self._produced = [slot for slot in empty if pipeline.shared[slot] not in self._awaited]
        self._must_produce_again = False
        if self._awaited:  # the pool may have changed meanwhile
            candidates = decider.candidates()
        if pipeline.flow.hold and candidates.endpoints:
            self._hold = pipeline.flow.hold.terms(request, candidates.endpoints)
        return candidates

    async def _wait(self, labels: Labels, candidates: Endpoints, hold_seconds: float = 0) -> None:
        ticket = self._ticket = self._ticket or self._queue.ticket(self._request, labels)
        self._note_needs(candidates, candidates)
        if hold_seconds:
            ticket.held, ticket.held_until = True, self._runtime.now() + hold_seconds
        turn = self._queue.wait(ticket, self)
        if not turn.done():
            self._held_at = self._runtime.now() if hold_seconds else None
            self._shrink()
        await turn

    def has_room(self) -> bool:
        assert self._ticket
        needs, holding, hold = self._ticket.needs, self._pipeline.flow.hold, self._hold
        rooms = (self._queue.with_room(self._request, group) for group in needs)
        if holding and hold and self._ticket.held:
            return all(holding.with_room(hold, room) for room in rooms)
        return all(rooms)

    def offer(self) -> bool:
        assert self._ticket
        waits_for_pool = self._queue.policy.queues and not self._runtime.pool.endpoints
        if self._awaited is None and not waits_for_pool:
            return True  # to run the producers, after which it waits for room
        self._parse_again()
        candidates = self._decider.candidates()
        try:
            if waits_for_pool or (self._ticket.held and not candidates.endpoints):
                raise NoRoom(candidates.endpoints)
            self._bind(candidates, self._queue.with_room(self._request, candidates.required()))
        except NoRoom as full:
            self._note_needs(candidates.endpoints, full.endpoints)
            self._shrink()
            return False
        return True

    def _bind(self, candidates: Candidates, room: Endpoints | None = None) -> None:
        """Decide and commit. Nothing awaits in between, so the next request sees this pick."""
        endpoints, flow, avoided = candidates.required(), self._pipeline.flow, []
        if room is not None:
            avoided.append(Avoided.all_but(room, endpoints, FLOW_CONTROL, waits=True))
        if flow.hold and self._hold:
            fitting = flow.hold.with_room(self._hold, room or endpoints)
            held = bool(self._ticket and self._ticket.held)
            avoided.append(Avoided.all_but(fitting, room or endpoints, HOLDING, waits=held))
        if self._must_produce_again:
            self._pipeline.produce_again(self._request, endpoints, self._awaited or set())
        self._commit(self._decider.choose(endpoints, avoided))

    def _note_needs(self, candidates: Endpoints, full: Endpoints) -> None:
        """Have the ticket name what it waits for. `full` are the candidates that had no room."""
        assert self._ticket
        group, known = tuple(full), self._candidates_hash
        on_trial = self._runtime.pool.health.on_trial.intersection(candidates)
        self._candidates_hash = hash((*candidates, frozenset(on_trial)))
        if known != self._candidates_hash:
            self._ticket.needs = frozenset([group])
        elif len(group) < len(candidates):
            # It still needs the other stages, or it would swing between their lanes.
            others = [other for other in self._ticket.needs if set(group).isdisjoint(other)]
            self._ticket.needs = frozenset([*others, group])
        elif self.has_room():  # its own group has, but its candidates as a whole are saturated
            self._ticket.needs |= {group}

    def _shrink(self) -> None:
        """Drop what can be made again. Only the body of a waiting request counts against limits."""
        request = self._request
        if self._parser and request.prompts and request.body:
            request.prompts, self._must_parse_again = [], True
        for slot in self._produced:
            slot.pop(request)
        self._must_produce_again = True

    def _parse_again(self) -> None:
        if self._parser and self._must_parse_again:
            self._must_parse_again = False
            self._parser.parse.call_or_reject(self._request)

    def _explain_wait(self, ticket: Ticket) -> None:
        decision, now = self._decider.decision, self._runtime.now()
        decision.waited = now - ticket.queued_at
        if self._hold and self._held_at is not None:
            decision.held_for, decision.held_at = self._hold.reason, self._held_at
            decision.held_seconds = min(now, ticket.held_until) - self._held_at
            decision.hold_ran_out = not ticket.held
