"""One config's flow control settings and plugins. A plugin that fails is worked around."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf, isnan
from typing import Any, cast

from epp.api import Endpoint, Endpoints, FlowHead, Request, SaturationDetector
from epp.api.endpoint import ROLE_LABEL
from epp.api.params import parse_duration
from epp.config.schema import FlowControl

from .. import headers
from ..steps import BadResult, Step
from .bands import Bands, Ticket
from .holding import Holding

_MAX_TTL_LENGTH = 64  # characters
_SHORTEST_DELAY = 0.001  # the event loop's timers are no finer


@dataclass
class BandPolicy:
    """The limits of one priority's queue, and the plugins that order it."""

    max_requests: int
    max_bytes: int
    ttl: float
    empty_pool_ttl: float
    ordering: Step
    fairness: Step

    def ttl_of(self, request: Request) -> float:
        """How long it may wait for a busy pool. Its client may ask for less than the band's."""
        if 0 < len(asked := request.headers.get(headers.TTL, "")) <= _MAX_TTL_LENGTH:
            with suppress(ValueError):
                return min(self.ttl, parse_duration(asked) or inf)
        return self.ttl

    def rank(self, request: Request, now: float) -> float:
        return _number(self.ordering, inf, request, now, now + self.ttl_of(request))

    def choose(self, priority: int, heads: Mapping[str, FlowHead]) -> str:
        try:
            flow: str = self.fairness.call(priority, heads)
            if flow not in heads:
                raise BadResult("it must return one of the flows it was given")
        except Exception as error:
            self.fairness.failed(error)
            return next(iter(heads))
        return flow


@dataclass
class FlowPolicy:
    """One config's rules for when the pool is full, and for who waits meanwhile."""

    settings: FlowControl
    detector: Step
    hold: Holding | None
    queues: bool = False
    """Whether the flowControl gate is on. Only then are the fields below set."""
    detector_filter: Step | None = None
    """If the detector is a filter too, it says which endpoints are the full ones."""
    usage_limit: Step | None = None
    default_band: BandPolicy | None = None
    negative_band: BandPolicy | None = None
    listed: dict[int, BandPolicy] = field(default_factory=dict)
    pace: Step | None = None
    """The usage limit policy's `delay`, if it has one."""

    def __post_init__(self) -> None:
        if step := self.detector_filter:
            keep = step.method  # a result that is no list of endpoints then fails within the step
            step.method = lambda request, group: set(keep(request, group)).intersection(group)

    @property
    def lag(self) -> float:
        return cast(SaturationDetector, self.detector.plugin).lag

    def band(self, priority: int) -> BandPolicy:
        unlisted = self.negative_band if priority < 0 else self.default_band
        assert unlisted
        return self.listed.get(priority, unlisted)

    def has_place(self, ticket: Ticket, bands: Bands) -> bool:
        """Whether the queue's limits leave a place for it. Held requests have their own."""
        priority, settings = ticket.request.priority, self.settings
        limits, (count, size) = self.band(priority), bands.size(priority, held=False)
        all_count, all_size = bands.size(held=False)
        return (
            count < limits.max_requests
            and size + ticket.size <= limits.max_bytes
            and all_count < (settings.max_requests or inf)
            and all_size + ticket.size <= (settings.max_bytes or inf)
        )

    def with_room(
        self,
        request: Request,
        endpoints: Endpoints,
        priorities: Sequence[int],
        released: Sequence[Request],
        wake: Callable[[float], None],
    ) -> Endpoints:
        """The endpoints that are not full, of each role that is under the request's ceiling.

        If the request is only delayed, `wake` is told how soon to ask again.
        """
        assert self.usage_limit
        ceiling = _number(self.usage_limit, 1, request.priority, priorities)
        by_role: dict[str, list[Endpoint]] = {}
        for endpoint in endpoints:
            by_role.setdefault(endpoint.labels.get(ROLE_LABEL, ""), []).append(endpoint)
        room: set[Endpoint] = set()
        for group in by_role.values():
            saturation = self.saturation(group, released)
            if saturation >= ceiling:
                continue
            delay = self.pace and _number(self.pace, 0, request.priority, priorities, saturation)
            if delay and delay > 0:
                wake(max(delay, _SHORTEST_DELAY))
            else:
                room.update(self._not_full(request, group))
        return [endpoint for endpoint in endpoints if endpoint in room]

    def _not_full(self, request: Request, group: Endpoints) -> Iterable[Endpoint]:
        kept = self.detector_filter and self.detector_filter.call_or_skip(request, group)
        # A ceiling above 1 lets requests through to full endpoints.
        return kept or group

    def saturation(self, endpoints: Endpoints, released: Sequence[Request] = ()) -> float:
        """An empty pool is full. If the detector fails, traffic flows."""
        if released:
            group = set(endpoints)
            released = [r for r in released if any(p[0] in group for p in r.picks.values())]
        return _number(self.detector, 0, endpoints, released) if endpoints else 1

    def by_stage(self, endpoints: Endpoints, released: Sequence[Request]) -> dict[str, float]:
        """For display. Prefill and decode servers fill up separately; `effective` is the fuller."""
        stages = {
            stage: self.saturation(group, released)
            for stage in ("prefill", "decode")
            if (group := [e for e in endpoints if stage in e._stages])
        }
        worst = max(stages.values()) if stages else self.saturation(endpoints, released)
        return {**stages, "effective": worst}


def _number(step: Step, fallback: float, *arguments: Any) -> float:
    try:
        value = float(step.call(*arguments))
        if isnan(value):
            raise BadResult("it returned NaN")
    except Exception as error:
        step.failed(error)
        return fallback
    return value
