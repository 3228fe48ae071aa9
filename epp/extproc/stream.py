"""One ext_proc stream, with no transport: when to answer, wait, give up and end."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from math import ceil
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

from epp.api import Rejected, Request
from epp.core import headers
from epp.core.flow.queue import shutting_down
from epp.core.request.flight import Flight, Probe
from epp.core.steps import describe_failure

from . import ext_proc_pb2 as pb
from . import messages
from .eager import EagerCall
from .exchange import Exchange, State
from .messages import Relay, Replies
from .peer import Peer, Receiver, Status

if TYPE_CHECKING:
    from .service import ExtProcService

log = logging.getLogger(__name__)
T = TypeVar("T")
# In lean mode a request that has waited this long asks Envoy for as long as it may have to wait,
# and a margin. If the picker freezes, Envoy goes on after that.
EXTEND_TIMEOUT_AFTER = 0.05
WAIT_MARGIN = 10
LONGEST_WAIT = 3600  # that our bootstrap allows
ANSWER_AHEAD = 2  # of that timeout, so that no request skips a picker that is alive
# If we will not see a request's end, its pick counts as load until the server's gauges show it.
COUNT_UNSEEN_FOR = 1.0
UPLOAD_PROGRESS = 16 << 10  # fewer bytes do not keep an upload from timing out
RELAY_SECONDS = 5e-6  # what a relayed chunk is taken to cost, since timing it would cost as much
_RETRIES = {str(count): count for count in range(headers.MOST_RETRIES + 1)}
_parse: Callable[[Any], pb.ProcessingRequest] = pb.ProcessingRequest.FromString  # of any buffer


class Stream(Receiver):
    """The rules of one call. A transport tells it of each message, a half-close or a reset.

    No method raises, and all may be called after the end.
    """

    def __init__(
        self, service: "ExtProcService", peer: Peer, metadata: Mapping[str, str], opened: float
    ) -> None:
        self.opened = opened
        self._service = service
        self._overload = service.overload
        self._peer = peer
        self._reports_endings = headers.REPORTS_ENDINGS in metadata
        self._retries = _RETRIES.get(metadata.get(headers.RETRIES, ""), 0)
        self._exchange: Exchange | None = None
        self._end_span: Callable[[], None] | None = None
        self._routing: EagerCall | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._unsent: deque[Iterator[bytes]] = deque()
        self._paused = self._last_message_seen = self._ended = False
        self._uploaded = 0
        self._routing_began = self._response_work = 0.0

    @property
    def request_only(self) -> bool:
        """Whether the caller waits for the call's end before it forwards the request."""
        return bool(self._exchange and self._exchange.request_only)

    @property
    def awaits_report(self) -> bool:
        """Whether, if it ended now, a report from the proxy could still change its outcome."""
        flight = self._exchange.flight if self._exchange else None
        return bool(
            self._reports_endings and flight and flight.response and not flight.ending.reported
        )

    def expect(self, size: int) -> None:
        """A message of this size has begun to arrive. A transport need not tell."""
        if self._exchange and self._exchange.state is State.RECEIVING:
            try:
                self._exchange.expect(size)
                self._watch_upload(self._exchange)
            except Rejected as error:
                self._refuse(error)

    def receive(self, data: bytes | memoryview) -> None:
        if self._last_message_seen:
            return
        started, exchange = perf_counter(), self._exchange
        try:
            message = _parse(data)
            if exchange and exchange.state is State.FORWARDED:
                self._send(exchange.receive(message))
                spent = perf_counter() - started
                self._response_work += spent
                self._overload.response_time += spent
            else:
                self._receive_request(exchange or self._begin(message), message)
                self._overload.request_time += perf_counter() - started
        except Rejected as error:
            self._refuse(error)
        except Exception as error:
            self._fail(error)

    def relay(self) -> Relay | None:
        """If not None, a transport may answer the next chunks itself, and call `relayed` later."""
        return self._exchange.response.relay() if self._exchange and not self._paused else None

    def relayed(self, chunks: list[bytes], times: list[float]) -> None:
        """Call it before anything else is told."""
        if self._exchange:
            self._exchange.response.relayed(chunks, times)
            self._response_work += len(chunks) * RELAY_SECONDS
            self._overload.response_time += len(chunks) * RELAY_SECONDS

    def half_close(self) -> None:
        """The proxy will send no more. It still gets what it is owed."""
        self._last_message_seen = True
        self._flush()

    def reset(self, status: Status = Status.Canceled) -> None:
        """The proxy has left, or the transport has failed the call. Envoy resets every stream."""
        if self._ended:
            return
        self._ended = self._last_message_seen = True
        self._stop_waiting()
        self._unsent.clear()
        exchange, self._exchange = self._exchange, None
        if exchange:
            self._service.endings.forget(exchange.token)
        if exchange and exchange.request_only and exchange.awaits_response:
            exchange.release_body()
            asyncio.get_running_loop().call_later(COUNT_UNSEEN_FOR, exchange.close)
        elif exchange:
            exchange.close()
        if self._end_span:
            self._end_span()
        if self._response_work:
            self._service.response_time.observe(self._response_work)
        self._service.forget(self, status.name)

    def resume(self) -> None:
        """The peer has room again."""
        self._paused = False
        self._flush()

    def dismiss_if_spare(self) -> None:
        exchange = self._exchange
        if self._routing or self._paused or (exchange and exchange.response.needs_picker):
            return
        if exchange and exchange.state is State.RECEIVING:
            self._refuse(shutting_down())
        elif exchange:
            exchange.flight.ending.proxy_reports = False  # the response goes on without us
        self.half_close()

    def _begin(self, first: pb.ProcessingRequest) -> Exchange:
        service = self._service
        flight = self._flight(messages.read_request(first, self.opened))
        flight.retries = self._retries
        self._exchange = exchange = Exchange(
            first, flight, service.runner.runtime, service.options, service.budget, service.traits
        )
        if self._reports_endings:
            exchange.token = service.endings.expect(flight.ending)
        if first.HasField("request_headers") and not first.observability_mode:
            self._admit(flight.request)
        return exchange

    def _flight(self, request: Request) -> Flight:
        flight = Flight(self._service.runner, request)
        if spans := self._service.options.spans:
            self._end_span = spans.begin(flight)
        return flight

    def _admit(self, request: Request) -> None:
        self._overload.admit(request.priority)

    def _receive_request(self, exchange: Exchange, message: pb.ProcessingRequest) -> None:
        self._send(exchange.receive(message))
        if self._ended or exchange.state is State.FORWARDED:  # the proxy has gone on without us
            self._stop_waiting()
        elif exchange.state is State.RECEIVING:
            self._watch_upload(exchange)
        elif exchange.state is State.ROUTING and not self._routing:
            self._route(exchange)

    def _watch_upload(self, exchange: Exchange) -> None:
        if exchange.held > self._uploaded:
            self._uploaded = exchange.held + UPLOAD_PROGRESS
            seconds = self._service.options.upload_timeout
            stalled = Rejected(408, f"the body made no progress for {seconds:g}s; send it again")
            self._after(seconds, self._refuse, stalled)

    def _route(self, exchange: Exchange) -> None:
        self._stop_waiting()
        self._routing_began = perf_counter()
        self._routing = EagerCall(exchange.flight.route(), self._routed)
        self._overload.in_turn(exchange.flight.request.priority, self._routing.step)
        if self._routing and not exchange.full_duplex:
            self._after(EXTEND_TIMEOUT_AFTER, self._extend_timeout, exchange.flight)

    def _extend_timeout(self, flight: Flight) -> None:
        seconds = ceil(min(flight.longest_wait() + WAIT_MARGIN, LONGEST_WAIT))
        cause = f"the request waited {seconds - ANSWER_AHEAD}s for the endpoint picker; try again"
        late = Rejected(429, cause, "rejected-ttl-expired")
        self._after(seconds - ANSWER_AHEAD, self._refuse, late)
        self._send((messages.longer_timeout(seconds),))

    def _routed(self, failure: BaseException | None) -> None:
        assert self._exchange is not None
        self._routing = None
        self._stop_waiting()
        self._time_routing()
        if isinstance(failure, Rejected):
            self._refuse(failure)
        elif failure:
            self._fail(failure)
        else:
            try:
                self._send(self._exchange.routed())
            except Exception as error:
                self._fail(error)

    def _time_routing(self) -> None:
        self._service.request_time.observe(perf_counter() - self._routing_began)

    def _refuse(self, error: Rejected) -> None:
        assert self._exchange is not None
        error.__traceback__ = error.__context__ = None  # or a cycle holds on to the body
        self._stop_waiting()
        try:
            self._send(self._exchange.refuse(error))
        except Exception as failure:
            self._fail(failure)
        self._refused()

    def _refused(self) -> None:
        self.half_close()

    def _after(self, seconds: float, action: Callable[[T], None], argument: T) -> None:
        """A stream waits for one thing at a time, so this replaces any earlier timer."""
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, action, argument)

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._routing:
            self._routing.cancel()
        self._timer = self._routing = None

    def _send(self, replies: Replies) -> None:
        self._unsent.append(iter(replies))
        self._flush()

    def _flush(self) -> None:
        unsent, exchange = self._unsent, self._exchange
        while unsent and not self._paused:
            for reply in unsent[0]:
                if not self._peer.send(reply):
                    self._paused = True
                    return
            unsent.popleft()
        if self._paused:
            return
        if exchange and exchange.held and exchange.state is State.FORWARDED:
            exchange.release_body()
        if self._last_message_seen and not self._routing:
            self._end(Status.OK)

    def _fail(self, error: BaseException) -> None:
        log.error("an ext_proc stream failed: %s", describe_failure(error))
        log.debug("the stream raised", exc_info=error)
        self._end(Status.Internal)

    def _end(self, status: Status) -> None:
        if not self._ended:
            self.reset(status)
            self._peer.end(status)


class ProbeStream(Stream):
    """The stream of `epp probe`, whose request is not traced, timed or shed for lack of CPU."""

    def response_metadata(self) -> dict[str, str]:
        return {headers.PROBE_STALENESS: str(self._service.runner.runtime.staleness)}

    def _flight(self, request: Request) -> Flight:
        return Probe(self._service.runner, request)

    def _admit(self, request: Request) -> None:
        pass

    def _time_routing(self) -> None:
        pass

    def _refused(self) -> None:
        """Its client ends the stream, since it would lose the refusal to our reset."""
