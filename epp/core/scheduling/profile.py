"""One scheduling profile: filter, score, pick."""

from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, repeat
from math import isnan
from operator import add
from typing import NamedTuple

from epp.api import Endpoint, Endpoints, Filter, Rejected, Request, Scores
from epp.api.scores import Reason, Terms

from ..steps import BadResult, Step

# The causes for which candidates are avoided. A profile's record lists them with its filters.
ON_TRIAL, FLOW_CONTROL, HOLDING = "on trial", "flow control", "holding"


class NoRoom(Exception):
    """Only these endpoints will do, and none of them has room, so the request must wait."""

    def __init__(self, endpoints: Endpoints) -> None:
        self.endpoints = endpoints


class Avoided(NamedTuple):
    """Candidates that every profile goes round while its filters leave it another."""

    cause: str
    endpoints: Set[Endpoint]
    waits: bool
    """If no other will do: whether the request waits, or uses them after all."""

    @classmethod
    def all_but(cls, room: Endpoints, among: Endpoints, cause: str, waits: bool) -> "Avoided":
        """Raises `NoRoom` if that is all of them and the request waits."""
        if waits and not room:
            raise NoRoom(among)
        return cls(cause, set(among).difference(room), waits)


@dataclass(slots=True)
class ProfileRun:
    """The record of one profile's run: what each filter left, the scores and the picks."""

    name: str
    survivors: list[tuple[str, Endpoints]] = field(default_factory=list)
    """What was left after each filter."""
    scored: Endpoints = ()
    columns: list[tuple[str, float, Sequence[float] | None]] = field(default_factory=list)
    """Each scorer's name, weight and scores; None if it failed."""
    explainers: dict[str, tuple[Terms, Reason | None]] = field(default_factory=dict)
    """By name, for the scorers that returned `Scores`."""
    totals: Sequence[float] = ()
    picked: Endpoints = ()
    trial: bool = False
    """Whether the first pick is there to be tried, whatever its score."""


@dataclass
class Profile:
    """The filters, weighted scorers and picker that together choose among candidates."""

    filters: list[Step]
    scorers: list[tuple[Step, float]]
    picker: Step

    def run(
        self, request: Request, endpoints: Endpoints, avoided: Sequence[Avoided], record: ProfileRun
    ) -> Endpoints:
        endpoints = self._filter_around(avoided, request, endpoints, record)

        totals: Sequence[float] = ()
        for step, weight in self.scorers:
            column = _score(step, request, endpoints, record)
            record.columns.append((step.name, weight, column))
            if column is not None:
                weighted = column if weight == 1 else [weight * score for score in column]
                totals = tuple(map(add, totals, weighted) if totals else weighted)
        totals = totals or (0.0,) * len(endpoints)
        record.scored, record.totals = endpoints, totals

        try:
            picked = narrowed(self.picker.call(request, endpoints, totals), endpoints)
            if not picked:
                raise BadResult("it must return one or more of the endpoints it was given")
        except Exception as error:
            raise self.picker.fatal(error) from None
        if request.trial and request.trial in endpoints:
            record.trial = True
            picked = list(dict.fromkeys([request.trial, *picked]))[: len(picked)]
        record.picked = picked
        return picked

    def could_use(self, request: Request, endpoints: Endpoints) -> Endpoints:
        """Those that its filters leave, however busy they are."""
        with suppress(Rejected):
            return [endpoints, *self._whatever_the_load(request, endpoints)][-1]
        return ()

    def _filter_around(
        self, avoided: Sequence[Avoided], request: Request, endpoints: Endpoints, record: ProfileRun
    ) -> Endpoints:
        """Avoiding comes first, or an affinity filter would stick to a full endpoint."""
        if not avoided:
            return self._filter(request, endpoints, record)
        first, *rest = avoided
        others = [e for e in endpoints if e not in first.endpoints]
        if len(others) == len(endpoints):
            return self._filter_around(rest, request, endpoints, record)
        if others:
            recorded = len(record.survivors)
            record.survivors.append((first.cause, others))
            with suppress(Rejected):
                return self._filter_around(rest, request, others, record)
            del record.survivors[recorded:]
        if first.waits:
            for left in chain([endpoints], self._whatever_the_load(request, endpoints)):
                if left and first.endpoints >= set(left):
                    raise NoRoom(left)
        return self._filter_around(rest, request, endpoints, record)

    def _filter(self, request: Request, endpoints: Endpoints, record: ProfileRun) -> Endpoints:
        for step in self.filters:
            endpoints = _filtered(step, request, endpoints)
            record.survivors.append((step.name, endpoints))
            if not endpoints:
                raise _nothing_left(step)
        return endpoints

    def _whatever_the_load(self, request: Request, endpoints: Endpoints) -> Iterator[Endpoints]:
        """What is left after each filter that does not go by load."""
        for step in self.filters:
            if endpoints and not _by_load(step):
                endpoints = _filtered(step, request, endpoints)
                yield endpoints


def _filtered(step: Step, request: Request, endpoints: Endpoints) -> Endpoints:
    try:
        return narrowed(step.call(request, endpoints), endpoints)
    except Exception as error:
        raise step.fatal(error) from None


def _by_load(step: Step) -> bool:
    return isinstance(step.plugin, Filter) and step.plugin.by_load


def checked_endpoints(result: object) -> Endpoints:
    if isinstance(result, list | tuple) and all(map(isinstance, result, repeat(Endpoint))):
        return result
    raise BadResult(f"it must return a list of endpoints, not this {type(result).__name__}")


def narrowed(result: object, given: Endpoints) -> Endpoints:
    if result is given:
        return given
    kept = checked_endpoints(result)
    if not set(given).issuperset(kept):
        raise BadResult("it must return only endpoints that it was given")
    return kept


def _score(
    step: Step, request: Request, endpoints: Endpoints, record: ProfileRun
) -> Sequence[float] | None:
    try:
        column: Sequence[float] = step.call(request, endpoints)
        if isinstance(column, Mapping | Set) or not isinstance(column, Sized):
            raise BadResult(f"it must return a list of scores, not this {type(column).__name__}")
        if len(column) != len(endpoints):
            raise BadResult(f"it gave {len(column)} scores for {len(endpoints)} endpoints")
        if isinstance(column, Scores):
            record.explainers[step.name] = column.terms, column.reason
        if min(column) < 0 or max(column) > 1:
            # Written so that NaN passes through, to be caught below.
            column = [0.0 if s < 0 else 1.0 if s > 1 else s for s in column]
        if isnan(sum(column, 0.0)):
            raise BadResult("it gave a score of NaN")
    except Exception as error:
        step.failed(error)
        return None
    return tuple(column)


def _nothing_left(step: Step) -> Rejected:
    if _by_load(step):
        message = f"every endpoint is too busy for the filter {step.name}; try again later"
        return Rejected(429, message, "rejected-saturated")
    return Rejected(503, f"no endpoint passes the filter {step.name}", "rejected-no-endpoints")
