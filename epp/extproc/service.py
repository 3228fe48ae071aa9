"""The ext_proc service: what all its streams share, whatever carries them."""

from collections.abc import Mapping

from epp.core import headers
from epp.core.runner import PipelineRunner

from .budget import BodyBudget
from .endings import EndingReports
from .options import Options
from .overload import Overload
from .peer import Peer, Receiver
from .response_side import ProxyTraits
from .shadow import ShadowStream
from .stream import ProbeStream, Stream

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
PROCESS = f"/{SERVICE}/Process"

# fmt: off
_REQUEST_BUCKETS = (.0005, .001, .002, .005, .01, .015, .025, .04, .06, .1, .25, .5, 1, 2.5, 5, 10)
_RESPONSE_BUCKETS = (.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5,
                     5)
_STREAM_BUCKETS = (.01, .1, .5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
# fmt: on


class ExtProcService:
    """Opens a `Stream` for each call that a transport accepts, and keeps track of them."""

    def __init__(self, runner: PipelineRunner, options: Options, budget: BodyBudget) -> None:
        self.runner, self.options, self.budget = runner, options, budget
        self.streams: set[Stream | ShadowStream] = set()
        self.endings = EndingReports()
        self.traits = ProxyTraits()
        self.last_opened = float("-inf")
        metrics = runner.runtime.telemetry
        self.overload = Overload(runner.runtime.pool, metrics)
        self.request_time, self.response_time, self.stream_time = (
            metrics.histogram(f"{name}_duration_seconds", text, buckets).labels()
            for name, text, buckets in (
                ("request_processing", "From a whole request to its pick.", _REQUEST_BUCKETS),
                ("response_processing", "The picker's work on one response.", _RESPONSE_BUCKETS),
                ("extproc_stream", "How long ext_proc streams last.", _STREAM_BUCKETS),
            )
        )
        self._open = metrics.gauge("extproc_streams_inflight", "Open streams.")
        self._buffered = metrics.gauge("buffered_body_bytes", "Request bodies in memory.")
        self._ended = metrics.counter("extproc_streams_total", "Streams that ended.", ("code",))

    def open(self, peer: Peer, metadata: Mapping[str, str], arrived: float) -> Receiver:
        """`metadata` is the call's headers. `arrived` is when its first byte came."""
        stream: Stream | ShadowStream
        if headers.PROBE in metadata:
            stream = ProbeStream(self, peer, metadata, arrived)
        elif tally := self.runner.runtime.shadow:
            stream = ShadowStream(self, peer, arrived, tally)
        else:
            stream = Stream(self, peer, metadata, arrived)
        self.streams.add(stream)
        self.last_opened = stream.opened
        return stream

    def forget(self, stream: Stream | ShadowStream, code: str) -> None:
        self.streams.remove(stream)
        self._ended.labels(code).add()
        self.stream_time.observe(self.runner.runtime.now() - stream.opened)

    def dismiss_spare_streams(self) -> None:
        """End, with OK, the streams that can do without us. Stopping the server would cut them."""
        for stream in list(self.streams):
            stream.dismiss_if_spare()

    def sample(self) -> None:
        self._open.labels().set(len(self.streams))
        self._buffered.labels().set(self.budget.buffered_bytes)
