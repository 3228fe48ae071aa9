"""The one place where the pool is narrowed to the endpoints that may serve a request."""

from collections.abc import Sequence
from typing import NamedTuple

from epp.api import Endpoint, Endpoints, Rejected, Request

from ..pool.endpoints import Pool, within
from ..scheduling.pipeline import Pipeline
from ..scheduling.screening import Screening


class Candidates(NamedTuple):
    """The endpoints that may serve one request. Shedding, admitters and profiles see only these."""

    screening: Screening
    endpoints: Endpoints
    why_none: str

    def required(self) -> Endpoints:
        """The endpoints, or `Rejected` if there are none."""
        if not self.endpoints:
            raise Rejected(503, self.why_none, "rejected-no-endpoints")
        return self.endpoints


def find_candidates(
    request: Request, subset: Sequence[str] | None, pool: Pool, pipeline: Pipeline
) -> Candidates:
    """Raises `Rejected` if a `screen` hook does."""
    pool.impute_missing_metrics()
    offered = pool.endpoints if subset is None else within(pool.endpoints, subset)
    usable = pool.health.usable(offered)
    record = Screening(pool.endpoints, pool.health.sidelined, offered, usable)
    if not pool.endpoints:
        return Candidates(record, (), "the pool has no ready endpoint")
    if not offered:
        return Candidates(record, (), "no endpoint is in the proxy's subset hint")
    if not usable:
        states = " or ".join(sorted({e.health.state for e in offered}))
        return Candidates(record, (), f"every endpoint is {states}")
    kept = pipeline.screen(request, usable, record)
    # The healthy ones may all be of no use to this request, as when they serve another model.
    if last_resort := pool.health.ejected_for(kept, offered):
        kept = pipeline.screen(request, [*kept, *last_resort], record)
    # A trial must be a request that its peers could have had, or a client could get it ejected.
    if (trial := request.trial) and _has_peer(trial, usable) and not _has_peer(trial, kept):
        request.trial = None
    record.kept = kept
    return Candidates(record, kept, "every endpoint that could serve this request is sidelined")


def _has_peer(endpoint: Endpoint, among: Endpoints) -> bool:
    group = endpoint._peer_group
    return any(e._peer_group == group for e in among if e is not endpoint)
