"""Takes our own Envoy's reports of responses that were not whole, which ext_proc does not tell.

A report is an entry of Envoy's gRPC access log. It names its request by a token that the picker
put in that request's metadata.
"""

from secrets import token_hex

from google.protobuf.message import DecodeError

from epp.api.request import Outcome
from epp.core.headers import OWN_NAMESPACE, TOKEN
from epp.core.request.outcome import Ending

from . import ext_proc_pb2 as pb
from .peer import Peer, Receiver, Status

LOG_SERVICE = "envoy.service.accesslog.v3.AccessLogService"
STREAM_LOGS = f"/{LOG_SERVICE}/StreamAccessLogs"
MAX_REPORT_BYTES = 1 << 20  # an entry holds some of the request's headers


class EndingReports:
    """Takes each report to the open stream that it is about."""

    def __init__(self) -> None:
        self.arrivals = 0
        """It grows with each call and each entry, so it shows whether they are still coming."""
        self.calls: set[ReportStream] = set()
        self._expected: dict[str, Ending] = {}

    def expect(self, ending: Ending) -> str:
        """A token for it, to `forget` later. It is random, as a report may reach another picker."""
        token = token_hex(8)
        self._expected[token] = ending
        ending.proxy_reports = True
        return token

    def forget(self, token: str) -> None:
        self._expected.pop(token, None)

    def end_calls(self) -> None:
        """Envoy keeps its call even to a picker that has sent it away. It opens another at need."""
        for call in list(self.calls):
            call.half_close()

    def take(self, entry: pb.HTTPAccessLogEntry) -> None:
        """An entry that is not about one of our open streams is ignored."""
        self.arrivals += 1
        metadata = entry.common_properties.metadata.filter_metadata[OWN_NAMESPACE]
        if ending := self._expected.get(metadata.fields[TOKEN].string_value):
            ending.reported = _outcome(entry)


class ReportStream(Receiver):
    """One call of the access log."""

    def __init__(self, reports: EndingReports, peer: Peer) -> None:
        reports.arrivals += 1
        self._reports = reports
        self._peer = peer
        reports.calls.add(self)

    def receive(self, data: bytes | memoryview) -> None:
        try:
            message = pb.StreamAccessLogsMessage.FromString(bytes(data))
        except DecodeError:
            self._end(Status.Internal)
            return
        for entry in message.http_logs.log_entry:
            self._reports.take(entry)

    def half_close(self) -> None:
        self._end(Status.OK)

    def reset(self, status: Status = Status.Canceled) -> None:
        self._reports.calls.discard(self)

    def _end(self, status: Status) -> None:
        if self in self._reports.calls:
            self.reset()
            self._peer.end(status)


def _outcome(entry: pb.HTTPAccessLogEntry) -> Outcome:
    flags = entry.common_properties.response_flags
    if (
        flags.upstream_connection_termination
        or flags.upstream_remote_reset
        or flags.upstream_protocol_error
    ):
        return "cut"
    if flags.stream_idle_timeout or flags.upstream_request_timeout:
        return "timed out"
    # Whatever else ends a response, such as Envoy's lack of memory, is not the server's doing.
    return "left" if entry.response.response_body_bytes else "left waiting"
