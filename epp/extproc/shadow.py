"""A stream in Envoy's observability mode: it is told of a request, and sends nothing back.

Envoy sends the request's headers, with the real picker's choice, then both bodies in pieces. It
does not wait for us, so the response may begin while we still decide. Whenever a request is of no
more use to us, the call ends with OK, and Envoy stops sending.
"""

import logging
from collections import deque
from enum import Enum, auto
from time import perf_counter
from typing import TYPE_CHECKING

from epp.api import Rejected
from epp.core import headers
from epp.core.metrics.shadow import ShadowTally, Skip
from epp.core.request.reading import opens_websocket
from epp.core.request.shadow import ShadowFlight
from epp.core.steps import describe_failure

from . import ext_proc_pb2 as pb
from . import messages
from .eager import EagerCall
from .peer import Peer, Receiver, Status
from .response_side import Mode, ResponseSide

if TYPE_CHECKING:
    from .service import ExtProcService

log = logging.getLogger(__name__)


class _Awaiting(Enum):
    """The part of the request that comes next."""

    HEADERS = auto()
    BODY = auto()
    RESPONSE = auto()


class _Skipped(Exception):
    """This request cannot be compared."""

    def __init__(self, reason: Skip) -> None:
        self.reason = reason


class ShadowStream(Receiver):
    """One call to a shadow. No method raises, and all may be called after the end."""

    # Both exist once the request's headers have come.
    _flight: ShadowFlight
    _response: ResponseSide

    def __init__(
        self, service: "ExtProcService", peer: Peer, opened: float, tally: ShadowTally
    ) -> None:
        self.opened = opened
        self._service = service
        self._peer: Peer | None = peer
        self._tally = tally
        self._awaiting = _Awaiting.HEADERS
        self._unhandled: deque[pb.ProcessingRequest] = deque()
        self._body: list[bytes] = []
        self._held = 0
        self._deciding: EagerCall | None = None
        self._last_message_seen = self._ended = False

    def receive(self, data: bytes | memoryview) -> None:
        if self._last_message_seen:
            return
        started, overload = perf_counter(), self._service.overload
        is_response = self._awaiting is _Awaiting.RESPONSE
        try:
            if self._deciding:
                self._hold(len(data))
            self._unhandled.append(pb.ProcessingRequest.FromString(bytes(data)))
        except Exception as error:
            self._give_up(error)
        self._catch_up()
        if is_response:
            overload.response_time += perf_counter() - started
        else:
            overload.request_time += perf_counter() - started

    def half_close(self) -> None:
        self._last_message_seen = True
        self._catch_up()

    def reset(self, status: Status = Status.Canceled) -> None:
        """The request went to its endpoint all the same, so what has arrived still counts."""
        self._peer = None
        self.half_close()

    def dismiss_if_spare(self) -> None:
        """Every stream of a shadow is."""
        self._end()

    def _catch_up(self) -> None:
        """Handle the messages that have arrived, unless they must wait for the decision."""
        try:
            while self._unhandled and not self._deciding:
                self._handle(self._unhandled.popleft())
            if self._last_message_seen and not self._deciding:
                if self._awaiting is _Awaiting.BODY and not self._ended:
                    raise _Skipped(Skip.no_body)
                self._end()
        except Exception as error:
            self._give_up(error)

    def _handle(self, message: pb.ProcessingRequest) -> None:
        if self._awaiting is _Awaiting.RESPONSE:
            self._response_message(message)
        elif self._awaiting is _Awaiting.BODY:
            self._body_message(message)
        elif not message.observability_mode:
            raise _Skipped(Skip.not_observing)
        elif message.HasField("request_headers"):
            self._begin(message)
        else:  # the real picker, or another filter before ours, has answered it
            self._end()

    def _begin(self, message: pb.ProcessingRequest) -> None:
        service = self._service
        request = messages.read_request(message, self.opened)
        addresses = messages.destination(message) or request.headers.get(headers.DESTINATION)
        if not addresses:
            raise _Skipped(Skip.no_pick)
        request.priority = service.runner.runtime.pool.priority_of(request)
        try:
            service.overload.admit(request.priority)
        except Rejected:
            raise _Skipped(Skip.overloaded) from None
        self._flight = flight = ShadowFlight(service.runner, request, addresses, self._tally)
        if service.options.use_subset_hints:
            flight.subset = messages.subset_hint(message)
        self._response = ResponseSide(
            flight, Mode.STREAMED, service.traits, can_override=False, sampled=True
        )
        self._awaiting = _Awaiting.BODY
        if message.request_headers.end_of_stream or opens_websocket(request):
            self._decide()

    def _body_message(self, message: pb.ProcessingRequest) -> None:
        if message.WhichOneof("request") not in ("request_body", "request_trailers"):
            raise _Skipped(Skip.no_body)
        self._hold(len(piece := message.request_body.body))
        self._body.append(piece)
        if message.request_body.end_of_stream or message.HasField("request_trailers"):
            self._decide()

    def _response_message(self, message: pb.ProcessingRequest) -> None:
        """The replies that `ResponseSide` makes are dropped, and so are a WebSocket's frames."""
        kind = message.WhichOneof("request")
        if kind == "response_headers":
            self._response.headers(message)
        elif kind == "response_body":
            self._response.body(message.response_body.body, message.response_body.end_of_stream)
        elif kind == "response_trailers":
            self._response.trailers(message.response_trailers)
        if self._flight.response is None:  # Envoy's own close would come late
            self._end()

    def _decide(self) -> None:
        request = self._flight.request
        request.body, self._body = b"".join(self._body), []
        self._awaiting = _Awaiting.RESPONSE
        self._deciding = EagerCall(self._flight.route(), self._decided)
        self._service.overload.in_turn(request.priority, self._deciding.step)

    def _decided(self, failure: BaseException | None) -> None:
        self._deciding = None
        self._release()
        if failure:
            self._give_up(failure)
        elif self._flight.response is None:  # its endpoint is not in our pool
            self._end()
        else:
            self._catch_up()

    def _hold(self, more: int) -> None:
        """Count bytes that are kept until the decision against the room for bodies."""
        try:
            self._service.budget.check_size(self._held + more)
            self._service.budget.reserve(more, outranked=False)
        except Rejected:
            raise _Skipped(Skip.too_large) from None
        self._held += more

    def _release(self) -> None:
        self._service.budget.release(self._held)
        self._held, self._body = 0, []
        if self._awaiting is not _Awaiting.HEADERS:
            self._flight.body.data = self._flight.request.body = b""

    def _give_up(self, error: BaseException) -> None:
        if isinstance(error, _Skipped):
            self._tally.skip(error.reason)
        else:
            log.error("a shadow's stream failed: %s", describe_failure(error))
            log.debug("the stream raised", exc_info=error)
        self._end()

    def _end(self) -> None:
        """Always with OK, since a filter that does not fail open would pass on an error."""
        if self._ended:
            return
        self._ended = self._last_message_seen = True
        self._unhandled.clear()
        if self._deciding:
            self._deciding.cancel()
            self._deciding = None
        self._release()
        if self._awaiting is not _Awaiting.HEADERS:
            self._response.finish(complete=False)
        self._service.forget(self, (Status.OK if self._peer else Status.Canceled).name)
        if self._peer:
            self._peer.end(Status.OK)
