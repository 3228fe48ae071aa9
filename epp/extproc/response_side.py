"""The second half of an exchange: the response, on its way to the client."""

from dataclasses import dataclass

from epp.core.request.flight import Flight
from epp.core.request.grpc_status import is_grpc
from epp.core.request.reading import opens_websocket

from . import ext_proc_pb2 as pb
from . import messages
from .events import EventStream
from .messages import Relay, Replies
from .renaming import Renamer
from .usage import GrpcUsage, JsonUsage

Mode = pb.ProcessingMode


@dataclass
class ProxyTraits:
    """What has been learned of the proxies that call this picker."""

    sends_bodies_when_asked: bool = False


class ResponseSide:
    """Answers the response's messages. It reports them to the flight, and restores the model."""

    def __init__(
        self, flight: Flight, mode: int, traits: ProxyTraits, *, can_override: bool, sampled: bool
    ) -> None:
        self._flight = flight
        self._mode = mode
        self._traits = traits
        self._can_override = can_override
        self._sampled = sampled
        self._is_websocket = False
        self._events: EventStream | None = None
        self._document: JsonUsage | GrpcUsage | None = None
        self._renamer: Renamer | None = None

    @property
    def needs_picker(self) -> bool:
        """Whether the client would lose something if the picker left the stream now."""
        return self._flight.response is not None and (
            self._mode == Mode.FULL_DUPLEX_STREAMED or self._renames()
        )

    def _renames(self) -> bool:
        request = self._flight.request
        # A WebSocket's frames state their lengths, so no name in them can be changed.
        return request.model not in ("", request.target_model) and not opens_websocket(request)

    def headers(self, message: pb.ProcessingRequest) -> Replies:
        flight, response = self._flight, self._flight.response
        if response is None:
            return (messages.unchanged("response_headers"),)
        reply = messages.reply_to("response_headers")
        sent = messages.read_headers(message.response_headers)
        has_body = not message.response_headers.end_of_stream
        # A WebSocket's frames are not read: they would pass for tokens.
        self._is_websocket = sent.get(":status") == "101"
        wanted = not self._is_websocket and (
            self._renames()
            or self._sampled
            or response.observe
            or bool(flight.pipeline.hooks.chunk)
        )
        observed = may_come = self._mode != Mode.NONE
        best = Mode.STREAMED if wanted else Mode.NONE
        if has_body and self._can_override and self._mode != best:
            reply.mode_override.response_body_mode = best
            reply.mode_override.response_trailer_mode = Mode.SEND
            # A proxy may silently ignore that, and a body that never comes looks like a fault.
            obeys = flight.ending.proxy_reports or self._traits.sends_bodies_when_asked
            observed, may_come = wanted and (observed or obeys), wanted or observed
        if self._is_websocket:
            observed = may_come = False
        flight.respond(sent, messages.served_endpoint(message), observed)

        mutation = reply.response_headers.response.header_mutation
        messages.set_headers(mutation, {"x-went-into-resp-headers": "true", **response.set_headers})
        if not has_body:
            flight.finish(complete=True)
        elif may_come and sent.get("content-encoding", "identity") == "identity":
            key = flight.parser.plugin.usage_key if flight.parser else ""
            if is_grpc(sent):
                self._document = GrpcUsage()
            elif response.streaming:
                self._events = EventStream(key)
            elif key:
                self._document = JsonUsage(key)
            if self._renames() and (
                response.streaming or "json" in sent.get("content-type", "json")
            ):
                asked, target = flight.request.model, flight.request.target_model
                self._renamer = Renamer(target, asked, events=response.streaming)
                mutation.remove_headers.append("content-length")
        return (reply.SerializeToString(),)

    def body(self, chunk: bytes, last: bool) -> Replies:
        data = chunk
        self._traits.sends_bodies_when_asked |= self._mode == Mode.NONE
        if events := self._events:
            events.feed(chunk)
        elif self._document:
            self._document.feed(chunk)
        if not self._is_websocket:
            self._flight.chunk(chunk, not events or events.has_output)
        if self._renamer:
            # Past its buffer's limit, Envoy sends the rest of a partial body around us.
            no_more = last or self._mode == Mode.BUFFERED_PARTIAL
            data = self._renamer.feed(chunk) + (self._renamer.flush() if no_more else b"")
        replies = self._pass_on(chunk, data, last)
        return self._end_with(replies) if last else replies

    def _pass_on(self, chunk: bytes, data: bytes, last: bool) -> Replies:
        """The replies that give the client `data` in place of `chunk`."""
        if self._mode == Mode.FULL_DUPLEX_STREAMED:
            return messages.pieces("response_body", data, last)
        if data == chunk:
            return (messages.unchanged("response_body"),)
        reply = pb.ProcessingResponse()
        reply.response_body.response.body_mutation.body = data
        return (reply.SerializeToString(),)

    def relay(self) -> Relay | None:
        """How to answer the next chunks, if nobody needs to see each before it goes on."""
        response = self._flight.response
        if not (response and self._events) or response.first_token_at is None:
            return None
        if self._renamer or self._flight.pipeline.hooks.chunk:
            return None
        return Relay.ECHO if self._mode == Mode.FULL_DUPLEX_STREAMED else Relay.ALLOW

    def relayed(self, chunks: list[bytes], times: list[float]) -> None:
        if self._events:
            self._events.feed(data := b"".join(chunks))
            self._flight.later_chunks(len(data), times)

    def trailers(self, message: pb.HttpTrailers) -> Replies:
        self._flight.trailers(messages.read_fields(message.trailers))
        held = self._renamer.flush() if self._renamer else b""
        released = held and self._mode == Mode.FULL_DUPLEX_STREAMED
        replies = messages.pieces("response_body", held, last=False) if released else ()
        return self._end_with((*replies, messages.unchanged("response_trailers")))

    def _end_with(self, replies: Replies) -> Replies:
        """Finish, and add to these last replies what plugins have for the proxy's metadata."""
        response = self._flight.response
        self.finish(complete=True)
        if response and response.set_metadata:
            return messages.with_metadata(replies, response.set_metadata)
        return replies

    def finish(self, complete: bool) -> None:
        events, reader = self._events, self._events or self._document
        self._events = self._document = None
        documents = reader.documents() if reader else ()
        if events:
            self._flight.ending.error_event = events.failed
        self._flight.finish(complete or bool(events and events.finished), documents)
