"""The order of the phases that a request goes through."""

from collections.abc import Iterable, Sequence
from typing import cast

from epp.api import Endpoints, Producer, Rejected, Request, Response

from .. import headers
from ..pool.endpoints import canonical
from ..runner import PipelineRunner
from ..scheduling.decisions import Decision
from . import engine_priority, reading
from .accounting import Accounts
from .binding import Binding
from .deciding import Decider
from .grpc_status import is_grpc, status_with
from .missing_path import path_of
from .opening import Opening
from .outcome import Ending, is_error, note_who_answered, outcome_of
from .rewriting import OutgoingBody


class Flight:
    """One request, from its headers to its end.

    Set the request's body and await `route`. Then report the response with `respond` and `chunk`.
    Call `finish` at the end, however the request ends.
    """

    def __init__(self, runner: PipelineRunner, request: Request) -> None:
        self.request = request
        self.pipeline = runner.pipeline
        self.parser = self.pipeline.parser_for(request.path)
        self.subset: Sequence[str] | None = None
        """If the proxy gave a hint, the only addresses that may be picked."""
        self.path_is_known = True
        """If not, the request's path is a guess, which its body may correct."""
        self.retries = 0
        """How many times the proxy would move on in the list, if it has told us."""
        self.body = OutgoingBody()
        self.decision = Decision.about(request)
        self.response: Response | None = None
        """None until it is routed, and again once it has ended."""
        self.ending = Ending()
        self._destination: Endpoints = ()
        self._opening: Opening | None = None
        self._ended_unrouted = False
        self._runtime = runner.runtime
        self._queue = runner.queue
        self._accounts = Accounts(runner.runtime.telemetry, request)

    async def route(self) -> None:
        """Pick the destination, or raise `Rejected`. It suspends only if the request must wait."""
        request = self.request
        try:
            await self._go_through_phases()
        except Rejected as error:
            self.refuse(error)
            raise
        except Exception:  # or the page would say that the client left
            self.decision.refuse(Rejected(500, "the endpoint picker failed; see its log"))
            raise
        finally:
            self._record()
            if not self.response:
                self._accounts.release_names()
            request.body, request.prompts = b"", []
            for slot in self.pipeline.shared:
                slot.pop(request)

    def longest_wait(self) -> float:
        """The seconds that producers, a hold and the queue may keep it for. It may be infinite."""
        producers = sum(cast(Producer, step.plugin).timeout for step in self.pipeline.producers)
        hold = self.pipeline.flow.hold.longest if self.pipeline.flow.hold else 0
        return producers + hold + self._queue.longest_wait(self.request.priority)

    async def _go_through_phases(self) -> None:
        self._check_path()
        if self._has_body():
            await self._read()
            self._accounts.open(self.body.rewrite)
        await self.pipeline.before_routing(self.request)
        if not self._has_body():
            self._commit(self._decider().choose_at_random())
            return
        binding = Binding(self._decider(), self.parser, self._queue, self._commit)
        try:
            await binding.when_there_is_room(self._accounts.labels)
        finally:
            self._accounts.scheduled(self.decision)
        if self.response and self._queue.policy.queues:
            waited_ms = int(self.decision.waited * 1000)
            self.response.set_headers[headers.QUEUE_DURATION] = str(waited_ms)

    def _check_path(self) -> None:
        if not self.parser:
            reading.check_unclaimed(self.request, self.pipeline)

    def _has_body(self) -> bool:
        return bool(self.request.body or self.request.prompts)

    async def _read(self) -> None:
        await self._runtime.throttle.wait(self.request)
        if not self.path_is_known and (path := path_of(self.request.body)):
            self.request.path = self.decision.path = path
            self.parser = self.pipeline.parser_for(path)
        self.body = reading.read(self.request, self.parser, self.pipeline, self._runtime)

    def _decider(self) -> Decider:
        return Decider(
            self.request, self.pipeline, self._runtime, self.decision, self.subset, self.retries
        )

    def _commit(self, destination: Endpoints) -> None:
        """Charge the destination, and teach the plugins."""
        if self.pipeline.config.request_handler.propagate_priority:
            engine_priority.write(self.body, self.request.priority, destination[0])
        self._destination = destination
        self.response = Response(destination[0], self._runtime.now())
        self._accounts.routed(destination[0], len(self.body.data))
        for step in self.pipeline.hooks.routed:
            step.call_or_skip(self.request, self.response)
        for name, value in self.request.set_fields.items():
            self.body.set_field(name, value)

    def refuse(self, error: Rejected) -> None:
        """The client gets this error in place of a pick."""
        self.decision.refuse(error)
        self._record()
        self._accounts.refused(error)
        self._end_unrouted(error)

    def _end_unrouted(self, refusal: Rejected | None) -> None:
        if not (self._destination or self._ended_unrouted):
            self._ended_unrouted = True
            # Only now, since a wait that is cancelled may yet be followed by a refusal.
            if self.decision.decided_at is not None:
                self._runtime.last_minute.ended(self.decision)
            for step in self.pipeline.hooks.unrouted:
                step.call_or_skip(self.request, refusal)

    def _record(self) -> None:
        if self.decision.decided_at is None:
            match = self.pipeline.prefix_match.get(self.request)
            self.decision.settle(self.request, match, self._runtime.now())
            self._runtime.decisions.add(self.decision)
            if self.response:
                self._runtime.last_minute.routed(self.decision)

    def respond(self, sent: dict[str, str], served: str, observed: bool) -> None:
        """The response's headers arrived."""
        response = self.response
        if response is None:
            return
        status = sent.get(":status", "")
        response.status = int(status) if status.isdecimal() and len(status) == 3 else 200
        response.status = status_with(sent, response.status)
        response.headers, response.served, response.observed = sent, canonical(served), observed
        note_who_answered(
            response, self._destination, self.pipeline.destination_port, self._runtime.pool
        )
        response.streaming = "text/event-stream" in sent.get("content-type", "").lower()
        response.streaming |= self.request.stream and is_grpc(sent)
        self.decision.responded(response, self._runtime.now())
        self._accounts.responded(response)
        if response.observe and self.pipeline.hooks.opening:
            self._opening = Opening(response.streaming)
        for step in self.pipeline.hooks.response:
            step.call_or_skip(self.request, response)
        self._queue.wake()

    def trailers(self, sent: dict[str, str]) -> None:
        """The response's trailers arrived."""
        if response := self.response:
            response.status = self.decision.status = status_with(sent, response.status)

    def chunk(self, data: bytes, output: bool = True) -> None:
        """A piece of the body arrived, perhaps only a preamble."""
        response = self.response
        if response is None or not data:
            return
        now = self._runtime.now()
        self._accounts.chunks(len(data), (now,))
        if self._opening and self._opening.feed(data):
            self._end_opening(response)
        if response.first_token_at is None and output:
            self._first_token(response, now)
        response.chunks += 1
        for step in self.pipeline.hooks.chunk:
            step.call_or_skip(self.request, response, data)

    def later_chunks(self, size: int, times: Sequence[float]) -> None:
        """In place of `chunk`, after the first token and with no hook: their size and arrivals."""
        if self.response:
            self.response.chunks += len(times)
            self._accounts.chunks(size, times)

    def _end_opening(self, response: Response) -> None:
        opening, self._opening = self._opening, None
        if opening and (data := opening.data()):
            for step in self.pipeline.hooks.opening:
                step.call_or_skip(self.request, response, data)

    def _first_token(self, response: Response, now: float) -> None:
        response.observed = True  # even if we had asked the proxy to keep the body to itself
        response.first_token_at = now
        self.decision.first_token_at = now if response.streaming else None
        self._accounts.first_token(response, now)
        for step in self.pipeline.hooks.first_token:
            step.call_or_skip(self.request, response)
        self._queue.wake()

    def finish(self, complete: bool = False, usage_in: Iterable[bytes] = ()) -> None:
        """End it. Only the first call counts. `usage_in` is JSON that may hold token counts."""
        response, self.response = self.response, None
        if response is None:
            self._end_unrouted(None)
            return
        self._end_opening(response)
        response.complete = complete
        response.outcome = self.decision.outcome = outcome_of(response, self.ending)
        self.decision.failed = is_error(response, self.ending)
        if self.parser:
            for document in usage_in:
                self.parser.read_usage.call_or_skip(document, response.usage)
        now = self.decision.ended_at = self._runtime.now()
        self.decision.usage = response.usage if response.observed else None
        self._runtime.last_minute.ended(self.decision)
        self._accounts.close(response, now, self.decision.failed)
        for step in self.pipeline.hooks.done:
            step.call_or_skip(self.request, response)
        self._accounts.release_names()
        self._queue.seen(self.request)


class Probe(Flight):
    """The question of `epp probe`: a request that is decided, and neither queued nor counted."""

    async def _go_through_phases(self) -> None:
        self._check_path()
        if self._has_body():
            await self._read()
        await self.pipeline.before_routing(self.request)
        if self._has_body():
            await Binding(self._decider(), self.parser, self._queue, lambda _: None).at_once()
        else:
            self._decider().choose_at_random()

    def _end_unrouted(self, refusal: Rejected | None) -> None:
        pass

    def refuse(self, error: Rejected) -> None:
        self.decision.refuse(error)
        self._record()

    def _record(self) -> None:
        self.decision.probe, self.decision.ended_at = True, self._runtime.now()
        super()._record()
