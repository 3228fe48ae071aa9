"""gRPC on one HTTP/2 stream: its headers, messages, backpressure and status."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote

from google.protobuf.message import DecodeError

from ..endings import MAX_REPORT_BYTES, STREAM_LOGS, ReportStream
from ..peer import Receiver, Status
from ..service import PROCESS
from .framing import Compressed, Deframer, TooLarge, frame
from .relay import BATCH_BYTES, HEAD_BYTES, SHAPES, Shapes

if TYPE_CHECKING:
    from .http2 import Connection
    from .server import GrpcServer

Headers = Sequence[tuple[bytes, bytes]]
Unary = Callable[[bytes], bytes]
"""A method that answers one message with one, such as a health check."""
_OK = (b":status", b"200"), (b"content-type", b"application/grpc")
_ONLY_IDENTITY = b"grpc-accept-encoding", b"identity"
_MAX_UNARY_BYTES = 4096
_SLICE = 16 << 10


class Call:
    """One call, as a stream's peer.

    While its replies are not read, what arrives is kept and not acknowledged, so the proxy stops
    sending after one window.
    """

    def __init__(self, server: "GrpcServer", connection: "Connection", stream_id: int) -> None:
        self.id = stream_id
        self._server = server
        self._connection = connection
        self._stream: Receiver | None = None
        self._unary: Unary | None = None
        self._unsent_headers: Headers = _OK
        self._backlog = bytearray()
        self._held = self._unacknowledged = 0
        self._shapes: Shapes | None = None  # while chunks are relayed
        self._chunks: list[bytes] = []
        self._times: list[float] = []
        self._relayed_bytes = 0
        self._paused = self._half_closed = self._ended = False

    def open(self, headers: dict[bytes, bytes], now: float, last: bool) -> None:
        server, path = self._server, headers.get(b":path", b"").decode("latin-1")
        self._names_encoding = headers.get(b"grpc-encoding", b"identity") != b"identity"
        limit = server.max_receive if path == PROCESS else _MAX_UNARY_BYTES
        self._deframer = Deframer(MAX_REPORT_BYTES if path == STREAM_LOGS else limit)
        if not headers.get(b"content-type", b"").startswith(b"application/grpc"):
            self._unsent_headers = ((b":status", b"415"),)
            self._fail(Status.Internal, "this port serves only gRPC")
        elif path not in (PROCESS, STREAM_LOGS):
            self._unary = server.unary.get(path)
            if not self._unary:
                self._fail(Status.Unimplemented, "there is no such method")
        elif server.is_full():
            self._fail(Status.ResourceExhausted, "too many streams are open")
        elif path == STREAM_LOGS:
            self._stream = ReportStream(server.service.endings, self)
        else:
            sent = {k.decode("latin-1"): v.decode("latin-1") for k, v in headers.items()}
            self._stream = server.service.open(self, sent, now)
            if metadata := self._stream.response_metadata():
                self._unsent_headers = (
                    *_OK,
                    *((k.encode(), v.encode()) for k, v in metadata.items()),
                )
        if last:
            self.feed(b"", last)

    def feed(self, data: bytes, last: bool) -> None:
        shapes = self._shapes
        if shapes is not None and self._relayed_bytes < BATCH_BYTES and not last:
            size, place, reply = shapes[data[:HEAD_BYTES]]
            if size == len(data):
                chunk = data[place]
                self._connection.relay(self.id, reply + chunk if shapes.echoes else reply)
                self._chunks.append(chunk)
                self._times.append(self._connection.read_at)
                self._relayed_bytes += size
                return
        self._stop_relaying()
        if self._paused:
            self._backlog += data
        else:
            self._consume(data)
        if last or self._held or self._paused or self._deframer.partial:
            self._half_closed |= last
            self._settle()
        elif self._stream and (relay := self._stream.relay()):
            self._shapes = SHAPES[relay]

    def _stop_relaying(self) -> None:
        self._shapes = None
        if self._chunks:
            chunks, times, self._chunks, self._times = self._chunks, self._times, [], []
            self._connection.acknowledge(self, self._relayed_bytes)
            self._relayed_bytes = 0
            if self._stream:
                self._stream.relayed(chunks, times)

    def resume(self) -> None:
        self._paused = False
        if self._stream:
            self._stream.resume()
        while self._backlog and not self._paused:
            data = bytes(self._backlog[:_SLICE])
            del self._backlog[:_SLICE]
            self._consume(data)
        self._settle()

    def _consume(self, data: bytes) -> None:
        self._connection.acknowledge(self, len(data))
        if self._ended:
            return
        try:
            for message in self._deframer.feed(data):
                if self._stream:
                    self._stream.receive(message)
                elif self._unary:
                    self._answer(self._unary, message)
        except TooLarge as error:
            self._fail(Status.ResourceExhausted, str(error))
        except Compressed:
            # With no encoding named, the mark contradicts the headers.
            status = Status.Unimplemented if self._names_encoding else Status.Internal
            self._fail(status, "compressed messages are not supported")

    def _answer(self, method: Unary, message: memoryview) -> None:
        try:
            self.send(method(bytes(message)))
        except DecodeError:
            self._fail(Status.Internal, "the message cannot be read")
        self.end(Status.OK)

    def _settle(self) -> None:
        """Account for what is kept, and pass on a half-close once nothing is before it."""
        if self._stream and self._deframer.announced:
            self._stream.expect(self._deframer.announced)
        if self._ended:
            self._discard()
        if not self._account():
            self._fail(Status.ResourceExhausted, "too much waits for slow readers")
        elif self._half_closed and not self._backlog:
            if self._stream and not self._deframer.partial:
                self._stream.half_close()
            else:
                self._fail(Status.Internal, "the call ended without a whole message")

    def _account(self) -> bool:
        """Count what is kept. False if it has grown past a limit that all calls share."""
        server, backlog = self._server, len(self._backlog)
        fits = self._connection.keep(backlog - self._unacknowledged)
        more = backlog + len(self._deframer.partial) - self._held
        server.held += more
        self._held += more
        self._unacknowledged = backlog
        return fits and (more <= 0 or server.held <= server.max_held)

    def send(self, message: bytes) -> bool:
        if len(message) > self._server.max_send:
            self._fail(Status.ResourceExhausted, "a reply is over --grpc-max-send-msg-size")
        if self._ended:
            return False
        if self._unsent_headers:
            self._connection.send_headers(self, self._unsent_headers, last=False)
            self._unsent_headers = ()
        self._paused = not self._connection.send_data(self, frame(message))
        return not self._paused

    def end(self, status: Status, why: str = "") -> None:
        if self._ended:
            return
        self._discard()
        trailers = [(b"grpc-status", b"%d" % status)]
        if why:
            trailers += (b"grpc-message", quote(why, " ").encode()), _ONLY_IDENTITY
        if self._unsent_headers:
            self._connection.send_headers(self, [*self._unsent_headers, *trailers], last=True)
        else:
            self._connection.send_trailers(self, trailers)

    def _fail(self, status: Status, why: str) -> None:
        if self._stream:
            self._stream.reset(status)
        self.end(status, why)

    def closed(self) -> None:
        """Its HTTP/2 stream is gone. Any reset code is a normal end: Envoy's varies by version."""
        self._stop_relaying()
        if self._stream:
            self._stream.reset()
        self._discard()

    def _discard(self) -> None:
        """Take no more messages, and let go of what was kept."""
        self._stop_relaying()
        self._ended, self._paused, self._stream, self._unary = True, False, None, None
        self._connection.acknowledge(self, len(self._backlog))
        self._backlog.clear()
        self._deframer.partial.clear()
        self._account()
