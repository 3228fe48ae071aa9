"""What one request is counted as: load on its endpoints, and samples in the metrics."""

from collections.abc import Sequence

from epp.api import Answered, Endpoint, Rejected, Request, Response
from epp.api.instruments import Series
from epp.api.request import PREFILL

from ..metrics.names import UNNAMED, Claim, Labels
from ..metrics.telemetry import Telemetry, attempt_labels, in_flight_labels
from ..scheduling.decisions import Decision
from .reading import name_unread_flow

InFlightCounts = list[tuple[Endpoint, Series]]


class Accounts:
    """One request's counts. Each is released once, on the very counter that it charged.

    A request without a body is never opened, and counts only as load. Call `release_names`
    last, however the request ends.
    """

    def __init__(self, telemetry: Telemetry, request: Request) -> None:
        self.labels: Labels = UNNAMED
        self._telemetry = telemetry
        self._request = request
        self._claim: Claim | None = None
        self._accepted = False
        self._until_prefilled: InFlightCounts = []
        self._until_done: InFlightCounts = []
        self._gaps: Series | None = None
        self._last_chunk_at = 0.0
        self._response_size = 0

    def open(self, rewrite: str | None) -> None:
        """The request is read, so its labels are known."""
        request = self._request
        self._claim = self._telemetry.names.claim(request)
        self.labels = self._claim.labels
        if rewrite is not None:
            self._telemetry.rewrites.labels(rewrite, request.model, request.target_model).add()

    def scheduled(self, decision: Decision) -> None:
        if decision.scheduling_time is None:
            return
        self._telemetry.scheduling_time.observe(decision.scheduling_time)
        pick = decision.scheduled
        status, where = ("success", attempt_labels(pick)) if pick else ("failure", ("", "", ""))
        self._telemetry.attempts.labels(status, self.labels[1], *where).add()

    def refused(self, error: Rejected) -> None:
        if not isinstance(error, Answered):
            name_unread_flow(self._request)
            self._telemetry.requests.refused(self._request, error.status)

    def routed(self, first: Endpoint, size: int) -> None:
        """Count it on its destination, and on each other profile's first pick."""
        picks = self._request.picks.items()
        stages = [(name, picked[0]) for name, picked in picks if picked[0] is not first]
        for name, endpoint in [("", first), *stages]:
            series = self._telemetry.in_flight.labels(*in_flight_labels(endpoint, *self.labels[2:]))
            series.add()
            endpoint.in_flight += 1
            held = self._until_prefilled if name == PREFILL else self._until_done
            held.append((endpoint, series))
        if self._claim:
            self._telemetry.requests.routed(self.labels, size)

    def responded(self, response: Response) -> None:
        if not response.observed:
            _release(self._until_prefilled)  # a decode server answers once prefill is done

    def chunks(self, size: int, times: Sequence[float]) -> None:
        for now in times:
            if self._gaps:
                self._gaps.observe(max(0.0, now - self._last_chunk_at))
            self._last_chunk_at = now
        self._response_size += size

    def first_token(self, response: Response, now: float) -> None:
        _release(self._until_prefilled)
        if self._claim and response.status < 400:
            metrics = self._telemetry.requests
            metrics.first_token(self.labels, now - self._request.arrived, response.streaming)
            self._gaps = metrics.chunk_gaps(self.labels) if response.streaming else None

    def close(self, response: Response, now: float, failed: bool) -> None:
        _release(self._until_prefilled)
        _release(self._until_done)
        server = response.server or response.endpoint
        self._telemetry.outcomes.labels(server.name, server.namespace, str(response.outcome)).add()
        if self._claim:
            metrics = self._telemetry.requests
            metrics.ended(self.labels, self._request, response, self._response_size, now, failed)
        self._accepted, self._gaps = not 400 <= response.status < 500, None

    def release_names(self) -> None:
        """Nothing more will be counted under its model or its fairness id, even by a plugin."""
        claim, self._claim = self._claim, None
        if claim:
            self._telemetry.names.release(claim, self._accepted)


def _release(counts: InFlightCounts) -> None:
    while counts:
        endpoint, series = counts.pop()
        endpoint.in_flight -= 1
        series.add(-1)
