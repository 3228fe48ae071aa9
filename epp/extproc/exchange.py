"""What to reply to each of ext_proc's messages: a state machine without I/O or time.

                      full duplex                  lean (request BUFFERED)
    request headers   no reply yet                 an empty reply
    request body      kept until the last          it is the whole body
    then route        headers reply, body pieces   all in the reply to the last message

Headers that end the stream or open a WebSocket are routed at once, and trailers end a body.
"""

import logging
from enum import Enum, auto
from itertools import chain

from epp.api import Answered, Rejected
from epp.api.roles import openai_error
from epp.core import headers
from epp.core.request.flight import Flight
from epp.core.request.reading import opens_websocket
from epp.core.runtime import Runtime

from . import ext_proc_pb2 as pb
from . import messages
from .budget import BodyBudget
from .messages import Replies
from .options import Options
from .response_side import Mode, ProxyTraits, ResponseSide

log = logging.getLogger(__name__)


class State(Enum):
    """How far the request has come."""

    RECEIVING = auto()
    ROUTING = auto()
    """The stream must await `flight.route`, then call `routed` or `refuse`."""
    FORWARDED = auto()
    REFUSED = auto()


class Exchange:
    """One request and its response, as ext_proc's messages. Call `close` however it ends."""

    def __init__(
        self,
        first: pb.ProcessingRequest,
        flight: Flight,
        runtime: Runtime,
        options: Options,
        budget: BodyBudget,
        traits: ProxyTraits,
    ) -> None:
        self.state = State.RECEIVING
        self.flight = flight
        self.token = ""
        """The name under which the proxy would report the response's end, if it does that."""
        self._options = options
        self._budget = budget
        self._pool = runtime.pool
        self._chunks: list[bytes] = []
        self.held = 0
        """The bytes of the request's body that count against the budget."""
        self._body_size = 0
        self._last_kind = ""
        flight.request.priority = self._pool.priority_of(flight.request)
        sent = flight.request.headers
        flight.path_is_known = bool(messages.stated_path(sent))
        self.request_only = ":method" not in sent and ":path" not in sent
        """Whether the caller only asks, as NGINX's does, and never shows us the response."""
        flight.ending.shows_responses = not self.request_only
        # A WebSocket's client sends nothing more until it has been answered.
        self._upgrades = opens_websocket(flight.request)
        self._mode = response_mode = Mode.FULL_DUPLEX_STREAMED
        if first.HasField("protocol_config"):
            self._mode = first.protocol_config.request_body_mode
            response_mode = first.protocol_config.response_body_mode
        self.full_duplex = Mode.FULL_DUPLEX_STREAMED in (self._mode, response_mode)
        self.response = ResponseSide(
            self.flight,
            response_mode,
            traits,
            can_override=not self.full_duplex,  # Envoy ignores a mode override there
            sampled=runtime.random.random() < options.sample_rate,
        )

    @property
    def awaits_response(self) -> bool:
        return self.flight.response is not None and not self.flight.response.status

    def receive(self, message: pb.ProcessingRequest) -> Replies:
        """Raises `Rejected` for a body that is too large, or that there is no room for."""
        kind = message.WhichOneof("request")
        if kind == "response_body":
            return self.response.body(
                message.response_body.body, message.response_body.end_of_stream
            )
        if kind == "response_headers":
            self.state = State.FORWARDED  # if we had not routed it, Envoy has gone on without us
            return self.response.headers(message)
        if kind == "response_trailers":
            return self.response.trailers(message.response_trailers)
        if kind is None:
            return ()
        if message.observability_mode:  # a pick would be counted, and never used
            log.warning("not routing: turn off Envoy's observability_mode, or run epp --shadow")
            return ()
        if self.state is not State.RECEIVING:
            return self._pass_on(kind, message)
        if self._options.use_subset_hints and (hint := messages.subset_hint(message)) is not None:
            self.flight.subset = hint
        return self._request_message(kind, message)

    def expect(self, size: int) -> None:
        """Take room for a message that is on its way, so that it can be refused unread."""
        self._hold(self._body_size + size)

    def _hold(self, size: int) -> None:
        if size > self.held:
            outranked = self.flight.request.priority < max(self._pool.priorities)
            self._budget.reserve(size - self.held, outranked)
        else:
            self._budget.release(self.held - size)
        self.held = size

    def _pass_on(self, kind: str, message: pb.ProcessingRequest) -> Replies:
        if kind == "request_body" and self._mode == Mode.FULL_DUPLEX_STREAMED:
            body = message.request_body
            return messages.pieces(kind, body.body, body.end_of_stream)
        return (messages.unchanged(kind),)

    def _request_message(self, kind: str, message: pb.ProcessingRequest) -> Replies:
        self._last_kind = kind
        if kind == "request_headers" and not (
            message.request_headers.end_of_stream or self._upgrades
        ):
            if self._mode == Mode.FULL_DUPLEX_STREAMED:
                return ()
            if self._mode == Mode.BUFFERED:
                reply = messages.reply_to(kind)
                self._clean(reply.request_headers.response.header_mutation)
                return (reply.SerializeToString(),)
            log.warning(
                "routing without the body: set Envoy's request_body_mode to BUFFERED or "
                "FULL_DUPLEX_STREAMED"
            )
        elif kind == "request_body":
            chunk = message.request_body.body
            self._body_size += len(chunk)
            self._budget.check_size(self._body_size)
            self._hold(self._body_size)
            if chunk:
                self._chunks.append(chunk)
            # A buffered body is whole even when trailers follow, and they wait for our reply.
            if self._mode != Mode.BUFFERED and not message.request_body.end_of_stream:
                return ()
        self.flight.request.body = b"".join(self._chunks)
        self._chunks.clear()
        self.state = State.ROUTING
        return ()

    def routed(self) -> Replies:
        """The pick, and in full duplex the body."""
        self.state = State.FORWARDED
        body, last = self.flight.body, self._last_kind
        streamed = self._mode == Mode.FULL_DUPLEX_STREAMED
        kind = "request_headers" if streamed else last
        reply = messages.reply_to(kind)
        self._set_metadata(reply)
        if kind != "request_trailers":  # that reply can steer only by metadata
            self._set_headers(getattr(reply, kind).response, clean=kind == "request_headers")
        if body.edited and self.request_only:
            log.warning("this gateway takes only the pick, so the body is not edited")
        if body.edited and not streamed:
            reply.request_body.response.body_mutation.body = body.data
        if self._upgrades and self._mode == Mode.BUFFERED:
            reply.mode_override.response_trailer_mode = Mode.SEND  # and no bodies
        replies: list[Replies] = [(reply.SerializeToString(),)]
        if streamed and (body.data or last == "request_body"):
            replies.append(messages.pieces("request_body", body.data, last == "request_body"))
        if streamed and last == "request_trailers":
            replies.append((messages.unchanged(last),))
        return chain(*replies)

    def refuse(self, error: Rejected) -> Replies:
        self.state = State.REFUSED
        if not self.flight.decision.refusal:
            self.flight.refuse(error)
        parser = self.flight.parser
        if isinstance(error, Answered):
            return (messages.refusal(error, error._document),)
        body = parser.plugin.error_body(error) if parser else openai_error(error)
        return (messages.refusal(error, body),)

    def close(self) -> None:
        self.release_body()
        self.response.finish(complete=False)

    def release_body(self) -> None:
        """The proxy has the request's body, or no use for it."""
        self._hold(0)
        self.flight.body.data = self.flight.request.body = b""
        self._chunks.clear()

    def _clean(self, mutation: pb.HeaderMutation) -> None:
        request = self.flight.request
        mutation.remove_headers.extend(n for n in headers.PICKER_ONLY if n in request.headers)
        if not request.headers.get("x-request-id"):
            messages.set_headers(mutation, {"x-request-id": request.id})

    def _set_headers(self, response: pb.CommonResponse, *, clean: bool) -> None:
        flight, mutation = self.flight, response.header_mutation
        response.clear_route_cache = True
        values = {**flight.request.set_headers, headers.DESTINATION: flight.request.target_endpoint}
        for name, value in flight.request.set_headers.items():
            if other := headers.OTHER_SPELLING.get(name):
                values.setdefault(other, value)
        if flight.retries:
            # So that the client gets the last server's answer when the list runs out.
            others = flight.request.target_endpoint.count(",")
            values[headers.MAX_RETRIES] = str(min(flight.retries, others))
        if flight.body.data:
            values["content-length"] = str(len(flight.body.data))
        if clean:
            self._clean(mutation)
        if flight.request.remove_headers:
            mutation.remove_headers.extend(flight.request.remove_headers)
        renamed = flight.request.model != flight.request.target_model
        if renamed and "accept-encoding" in flight.request.headers:
            # The name could not be restored in a compressed response.
            mutation.remove_headers.append("accept-encoding")
        messages.set_headers(mutation, values)

    def _set_metadata(self, reply: pb.ProcessingResponse) -> None:
        flight = self.flight
        lb = reply.dynamic_metadata.fields[messages.LB].struct_value
        lb.fields[headers.DESTINATION].string_value = flight.request.target_endpoint
        if self.token:
            own = reply.dynamic_metadata.fields[headers.OWN_NAMESPACE].struct_value
            own.fields[headers.TOKEN].string_value = self.token
        if self.full_duplex and self._last_kind == "request_trailers":
            lb.fields[headers.HAS_TRAILERS].bool_value = True  # for a route in our bootstrap
        if self._options.emit_scores and (run := flight.decision.primary):
            lb[headers.SCORES] = {e.address: t for e, t in zip(run.scored, run.totals, strict=True)}
