"""gRPC served by grpcio: the health port, and ext_proc under `--transport grpcio`."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ..endings import LOG_SERVICE, EndingReports, ReportStream
from ..peer import Receiver, Status
from ..service import SERVICE, ExtProcService
from ..stream import LONGEST_WAIT
from .call import Unary

Context = grpc.aio.ServicerContext[bytes, bytes]
LINGER = 0.02  # for the cancellation that follows the end of Envoy's messages
# A stream's end waits for its report in ticks. Each is at least one turn of a busy event loop.
TICK = 0.001
QUIET_TICKS, MOST_TICKS = 8, 200  # since any report came, and in all
_C_INT_MAX = 2**31 - 1  # gRPC raises on a larger option
_CODES = {code.value[0]: code for code in grpc.StatusCode}


def grpc_server(max_receive: int = 4096, max_send: int = -1, max_age: float = 0) -> grpc.aio.Server:
    """After `max_age` seconds, unless that is 0, a connection is sent GOAWAY. Its calls go on."""
    return grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),  # or a second picker would share the port unnoticed
            ("grpc.max_receive_message_length", min(max_receive, _C_INT_MAX)),
            ("grpc.max_send_message_length", min(max_send, _C_INT_MAX)),
            ("grpc.max_connection_age_ms", min(int(max_age * 1000) or _C_INT_MAX, _C_INT_MAX)),
            # A fixed window. Left to grow, it buffers tens of MB for each slow reader.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", 1 << 20),
            # The defaults cancel a quarter of a burst of 5,000 new streams.
            ("grpc.server.max_pending_requests", 100_000),
            ("grpc.server.max_pending_requests_hard_limit", 100_000),
            # And those still waiting to be accepted after 30 s. That is for Envoy to decide.
            ("grpc.server_max_unrequested_time_in_server", LONGEST_WAIT),
        ]
    )


def add_ext_proc(server: grpc.aio.Server, service: ExtProcService) -> None:
    handler: Any = grpc.stream_stream_rpc_method_handler(partial(_process, service))
    logs: Any = grpc.stream_stream_rpc_method_handler(partial(_take_reports, service.endings))
    server.add_generic_rpc_handlers(
        [
            grpc.method_handlers_generic_handler(SERVICE, {"Process": handler}),
            grpc.method_handlers_generic_handler(LOG_SERVICE, {"StreamAccessLogs": logs}),
        ]
    )


def add_unary(server: grpc.aio.Server, methods: Mapping[str, Unary]) -> None:
    for path, method in methods.items():
        service, _, name = path[1:].partition("/")
        handler: Any = grpc.unary_unary_rpc_method_handler(partial(_answer, method))
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, {name: handler})]
        )


async def _answer(method: Unary, request: bytes, context: Context) -> bytes:
    try:
        return method(request)
    except DecodeError:
        await context.abort(grpc.StatusCode.INTERNAL, "the message cannot be read")


async def _process(service: ExtProcService, _: object, context: Context) -> None:
    call = Call(context, service.endings)
    sent = {name: str(value) for name, value in context.invocation_metadata() or ()}
    await call.run(service.open(call, sent, service.runner.runtime.now()))


async def _take_reports(reports: EndingReports, _: object, context: Context) -> None:
    call = Call(context, reports)
    await call.run(ReportStream(reports, call))


class Call:
    """One call, as a stream's peer. It ends in a way that avoids a leak in grpcio.

    Envoy cancels every stream at its end. grpcio then loses about 100 bytes for each operation that
    fails or whose task is cancelled (grpc/grpc#43360): a gigabyte a day, at 100 requests a second.
    So reads and writes run in tasks of their own, which are left to finish.
    """

    def __init__(self, context: Context, reports: EndingReports) -> None:
        self._context = context
        self._reports = reports
        self._ended = asyncio.Event()
        self._unsent: bytes | None = None
        self._linger = LINGER
        self._writing = False
        self._writer: asyncio.Task[None] | None = None

    async def run(self, stream: Receiver) -> None:
        self._stream = stream
        reader = asyncio.create_task(self._read_all())
        try:
            await self._ended.wait()
            await asyncio.sleep(self._linger)  # returning sends a status, which would fail
        except asyncio.CancelledError:
            self._ended.set()
            await self._let_report_in()
            stream.reset()
            # grpcio frees the call once we have left.
            await asyncio.wait([reader, self._writer or reader])
            raise

    def send(self, message: bytes) -> bool:
        self._unsent = message
        if not self._writing:
            self._writing = True
            self._writer = asyncio.create_task(self._write_all())
        return False

    def end(self, status: Status) -> None:
        self._context.set_code(_CODES[status])
        self._ended.set()

    async def _read_all(self) -> None:
        with suppress(grpc.aio.BaseError):
            if metadata := self._stream.response_metadata():
                await self._context.send_initial_metadata(tuple(metadata.items()))
            while not self._ended.is_set() and isinstance(
                data := await self._context.read(), bytes
            ):
                while self._writing and self._writer:
                    await self._writer
                self._writing = True  # this task writes the replies, which saves starting one
                self._stream.receive(data)
                del data  # a body must not stay in memory for as long as the response
                await self._write_all()
        if self._stream.request_only:
            self._linger = 0
        await self._let_report_in()
        self._stream.half_close()

    async def _let_report_in(self) -> None:
        """Envoy sends a report before the stream's end, but grpcio keeps no order between calls."""
        quiet = 0
        for _ in range(MOST_TICKS):
            if quiet == QUIET_TICKS or not self._stream.awaits_report:
                return
            arrivals = self._reports.arrivals
            await asyncio.sleep(TICK)
            quiet = quiet + 1 if self._reports.arrivals == arrivals else 0

    async def _write_all(self) -> None:
        try:
            while self._unsent is not None and not self._ended.is_set():
                message, self._unsent = self._unsent, None
                await self._context.write(message)
                self._stream.resume()
        except grpc.aio.BaseError:  # the proxy has left, or the message is over the limit
            await self._let_report_in()
            self._stream.reset()
            self._ended.set()
        self._writing = False
