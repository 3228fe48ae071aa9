"""What happened to recent requests. Recording keeps references; explaining does the work."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from epp.api import Endpoint, Endpoints, PrefixMatch, Rejected, Request, Response, Usage
from epp.api.endpoint import Metrics
from epp.api.instruments import MAX_LABEL_LENGTH
from epp.api.request import Outcome

from .. import headers
from .profile import ProfileRun
from .screening import Screening

log = logging.getLogger(__name__)
VERBOSE = 15  # the log level of --v 3
MAX_DECISIONS = 2000
MAX_CELLS = 1_000_000  # one endpoint's value in one column: some 20 bytes
_CELLS_FOR_TERMS = 4  # what a scorer is taken to keep of each endpoint, to explain itself


class Refusal(NamedTuple):
    """What the picker answered in place of a pick."""

    status: int
    message: str
    reason: str


@dataclass(slots=True, eq=False)
class Decision:
    """The record of one request: what was weighed, what was picked and how it ended.

    It holds no header, body or prompt. Times are on the host's clock.
    """

    id: str
    path: str
    arrived: float
    model: str = ""
    target_model: str = ""
    tenant: str = ""
    priority: int = 0
    waited: float = 0.0
    """The seconds in the queue, held or not."""
    held_for: str = ""
    """What a hold policy had it wait for, if one did."""
    held_at: float = 0.0
    held_seconds: float = 0.0
    hold_ran_out: bool = False
    probe: bool = False
    """Only a question: nothing was sent or counted."""
    verdict: str = ""
    """In a shadow, its own pick beside the real one, in words. `endpoint` is then the real one."""

    decided_at: float | None = None
    screening: Screening = field(default_factory=Screening)
    candidates: Endpoints = ()
    """Those that screening left. The next three are theirs, as they were."""
    metrics: Sequence[Metrics] = ()
    scraped_at: Sequence[float] = ()
    in_flight: Sequence[int] = ()
    runs: list[ProfileRun] = field(default_factory=list)
    primary: ProfileRun | None = None
    """The run whose picks are the destination."""
    scheduling_time: float | None = None
    scheduled: Endpoint | None = None
    """The handler's first pick, even if the request was then refused."""
    endpoint: Endpoint | None = None
    destination: str = ""
    prompt_tokens: int = 0
    matched_tokens: int = 0

    refusal: Refusal | None = None
    status: int = 0
    served: str = ""
    """The address that Envoy says it tried last."""
    server: Endpoint | None = None
    passed_over: Endpoints = ()
    responded_at: float | None = None
    outcome: Outcome | None = None
    failed: bool = False
    first_token_at: float | None = None
    """Only of a stream. The first bytes of any other answer come when it is finished."""
    ended_at: float | None = None
    usage: Usage | None = None

    @classmethod
    def about(cls, request: Request) -> "Decision":
        return cls(request.id[:MAX_LABEL_LENGTH], request.path[:MAX_LABEL_LENGTH], request.arrived)

    def weigh(self, candidates: Endpoints) -> None:
        self.candidates = candidates
        # Tuples of numbers, here and in a profile's record, are not walked by the collector.
        self.metrics = tuple([e.metrics for e in candidates])
        self.scraped_at = tuple([e.scraped_at for e in candidates])
        self.in_flight = tuple([e.in_flight for e in candidates])

    def settle(self, request: Request, match: PrefixMatch | None, now: float) -> None:
        """Routing is over, with a pick or without."""
        self.decided_at = now
        self.model = request.model[:MAX_LABEL_LENGTH]
        self.target_model = request.target_model[:MAX_LABEL_LENGTH]
        # A request that was never read has its fairness id only in the header.
        tenant = request.fairness_id or request.headers.get(headers.FAIRNESS_ID, "")
        self.tenant, self.priority = tenant[:MAX_LABEL_LENGTH], request.priority
        if self.endpoint is None:
            self.ended_at = now
        if self.endpoint and match:
            self.prompt_tokens = match.total
            self.matched_tokens = min(match.total, match.matched.get(self.endpoint, 0))

    def responded(self, response: Response, now: float) -> None:
        self.status, self.served, self.responded_at = response.status, response.served, now
        self.server, self.passed_over = response.server, response.passed_over

    def refuse(self, error: Rejected) -> None:
        # Not the exception, whose traceback holds the body.
        self.refusal = Refusal(error.status, str(error.message)[:1000], error.reason)

    @property
    def refused(self) -> bool:
        """Not if a plugin gave the answer that was asked for."""
        return self.refusal is not None and self.refusal.status != 200

    @property
    def other_picks(self) -> list[tuple[str, Endpoint]]:
        """The first picks of the profiles beside the destination's, such as prefill, by name."""
        picks = ((run.name, run.picked[0]) for run in self.runs if run.picked)
        return [pick for pick in picks if pick[1] is not self.scheduled] if self.endpoint else []

    @property
    def server_name(self) -> str:
        """Of the endpoint that answered, or of the pick until one has."""
        if self.server:
            return self.server.name
        return self.served or (self.endpoint.name if self.endpoint else "")

    @property
    def error(self) -> str:
        """What went wrong, as a status or an outcome. Empty if nothing did."""
        if self.refusal and self.refused:
            return str(self.refusal.status)
        if not self.failed:
            return ""
        return str(self.status if self.status >= 400 else self.outcome)

    @property
    def cells(self) -> int:
        """About how many values it keeps, as a measure of its memory."""
        columns = sum(
            len(run.survivors) + len(run.columns) + _CELLS_FOR_TERMS * len(run.explainers) + 1
            for run in self.runs
        )
        return len(self.screening.offered) * (columns + len(self.screening.survivors) + 4)


class RecentDecisions:
    """The latest decisions, in a ring, oldest first. A large pool makes it shorter."""

    def __init__(self) -> None:
        self.recent: deque[Decision] = deque()
        self.count = 0
        """Of all there have been."""
        self._cells = 0

    def add(self, decision: Decision) -> None:
        self.recent.append(decision)
        self.count += 1
        if log.isEnabledFor(VERBOSE):
            _log(decision)
        self._cells += decision.cells
        while len(self.recent) > 1 and (
            len(self.recent) > MAX_DECISIONS or self._cells > MAX_CELLS
        ):
            self._cells -= self.recent.popleft().cells

    def find(self, request_id: str) -> Decision | None:
        """The latest, since clients choose ids."""
        return next(
            (d for d in reversed(self.recent) if d.id == request_id[:MAX_LABEL_LENGTH]), None
        )


def _log(d: Decision) -> None:
    fields: dict[str, object] = {"id": d.id, "model": d.model, "wait_s": round(d.waited, 4)}
    if d.endpoint:
        fields["pick"] = d.endpoint.address
    if d.refusal:  # not its message, in which a plugin might quote the request
        fields["status"], fields["reason"] = d.refusal.status, d.refusal.reason
    own_answer = "refused" if d.refused else "answered"
    what = own_answer if d.refusal else "routed" if d.endpoint else "abandoned"
    log.log(VERBOSE, "%s %s", "probe" if d.probe else "request", what, extra={"fields": fields})
