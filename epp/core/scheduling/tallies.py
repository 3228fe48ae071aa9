"""What became of the last minute's requests, by endpoint."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from epp.api import Endpoint

from .decisions import Decision

_SLOT_SECONDS = 5
_SLOTS = 12


@dataclass(slots=True)
class Tally:
    """Sums over some requests."""

    picks: int = 0
    prompt_tokens: int = 0
    matched_tokens: int = 0
    """Of `prompt_tokens`, those that the prefix index took to be cached."""
    reported_prompt_tokens: int = 0
    reported_cached_tokens: int = 0
    ended: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    """Of those that ended, the refused and the failed, by their status or outcome."""
    gave_up: int = 0
    """Of those that ended, the ones whose client left before any output."""
    unfinished: int = 0
    """Of those that ended, the ones that broke off for a cause that the proxy does not tell."""
    passed_over: int = 0
    """How often Envoy tried the endpoint in vain, and failed over to another."""

    def add(self, other: "Tally") -> None:
        self.picks += other.picks
        self.prompt_tokens += other.prompt_tokens
        self.matched_tokens += other.matched_tokens
        self.reported_prompt_tokens += other.reported_prompt_tokens
        self.reported_cached_tokens += other.reported_cached_tokens
        self.ended += other.ended
        self.gave_up += other.gave_up
        self.unfinished += other.unfinished
        self.passed_over += other.passed_over
        if other.errors:
            self.errors.update(other.errors)


Tallies = defaultdict[Endpoint | None, Tally]
"""Requests that got no pick are under None."""


class LastMinute:
    """Tallies in slots of a few seconds, so that they cover a minute at any rate of requests."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._slots: deque[tuple[int, Tallies]] = deque(maxlen=_SLOTS)

    def routed(self, decision: Decision) -> None:
        tallies = self._current()
        if len(decision.runs) > 1 and not decision.verdict:  # a shadow's own picks get nothing
            for _, endpoint in decision.other_picks:
                tallies[endpoint].picks += 1
        tally = tallies[decision.endpoint]
        tally.picks += 1
        tally.prompt_tokens += decision.prompt_tokens
        tally.matched_tokens += decision.matched_tokens

    def ended(self, decision: Decision) -> None:
        tallies = self._current()
        for endpoint in decision.passed_over:
            tallies[endpoint].passed_over += 1
        tally, usage = tallies[decision.server or decision.endpoint], decision.usage
        tally.ended += 1
        if error := decision.error:
            tally.errors[error] += 1
        elif decision.outcome == "left waiting" or not (decision.endpoint or decision.refusal):
            tally.gave_up += 1
        elif decision.outcome == "incomplete":
            tally.unfinished += 1
        if usage and usage.input_tokens and usage.cached_tokens is not None:
            tally.reported_prompt_tokens += usage.input_tokens
            tally.reported_cached_tokens += min(usage.cached_tokens, usage.input_tokens)

    def slots(self) -> list[Tallies]:
        oldest = self._number() - _SLOTS + 1
        return [tallies for number, tallies in self._slots if number >= oldest]

    def _current(self) -> Tallies:
        number = self._number()
        if not self._slots or self._slots[-1][0] != number:
            self._slots.append((number, defaultdict(Tally)))
        return self._slots[-1][1]

    def _number(self) -> int:
        return int(self._now() // _SLOT_SECONDS)
