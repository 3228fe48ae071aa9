"""The terms of the default policy's rule, and how to put one of its choices into words."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .model import prefill_work

OWN_PREFILL = 4.0
OWN_WAIT = 16.0
DISCARD = 8.0
DISCARD_WHEN_IDLE = 8.0
CONTEXT = 4.0
# An advantage is the share of the other endpoint's total that it accounts for.
_DECISIVE = 0.01
_WORTH_CONCEDING = 0.1
Respect = Literal["cache", "load", "work ahead", "speed"]


def prompt_costs(size: int, hit: int, best: int) -> tuple[float, float, float]:
    """The cost for each request in flight, that of its own prefill, and of leaving a cache."""
    work, discarded = prefill_work(size, hit), DISCARD * (best - hit)
    return work + discarded, OWN_PREFILL * work, DISCARD_WHEN_IDLE * discarded


class Standing(NamedTuple):
    """What the rule knew of one endpoint."""

    cached: float
    requests: float
    context: float
    ahead: float
    """The work that must be prefilled first."""
    pace: float


@dataclass(slots=True)
class Delays:
    """The inputs of one scoring. Costs are in units of work, at the model's usual speed."""

    size: int
    most_cached: int
    rate: float
    """Seconds for a unit of work."""
    inputs: tuple[float, ...]
    """Each endpoint's `Standing`, end to end: one flat tuple is cheap to make and to keep."""

    def terms(self, place: int) -> dict[str, float]:
        standing = self._standing(place)
        costs = self._costs(standing)
        return {
            "cached tokens": standing.cached,
            "requests in flight": standing.requests,
            "tokens in flight": standing.context,
            "learned speed": 1 / standing.pace,
            "work ahead, ms": self._ms(standing.ahead),
            "own prefill, ms": self._ms(standing.pace * self._work(standing)),
            **{f"weighted {name}, ms": self._ms(cost) for name, cost in costs.items()},
            "weighted total, ms": self._ms(sum(costs.values())),
        }

    def reason(self, pick: int, next_best: int) -> str:
        """Names the pick's greatest advantage, and the other's if it has one."""
        own, other = self._standing(pick), self._standing(next_best)
        respect = self._advantage(own, other, _DECISIVE)
        if respect is None:
            return "It was nearly a tie: neither had a clear advantage."
        sentence = f"It {self._described(own, respect)}"
        if respect == "cache":
            saved = self._ms(own.pace * (self._work(other) - self._work(own)))
            sentence += f", which saves about {_rounded(saved)} ms"
        conceded = self._advantage(other, own, _WORTH_CONCEDING)
        but = f"{_better(other, conceded)} but " if conceded else ""
        return f"{sentence}; the next best {but}{self._described(other, respect)}."

    def _advantage(self, own: Standing, other: Standing, at_least: float) -> Respect | None:
        """In which respect being like `own` would help `other` most."""
        totals: dict[Respect, float] = {
            "cache": self._total(other._replace(cached=own.cached)),
            "load": self._total(other._replace(requests=own.requests, context=own.context)),
            "work ahead": self._total(other._replace(ahead=own.ahead)),
            "speed": self._total(other._replace(pace=own.pace)),
        }
        best = min(totals, key=totals.__getitem__)
        return best if totals[best] <= (1 - at_least) * self._total(other) else None

    def _described(self, s: Standing, respect: Respect) -> str:
        if respect == "cache":
            share = f"{s.cached:,.0f} of {self.size:,} tokens" if s.cached else "none"
            return f"had {share} cached"
        if respect == "load":
            requests = "1 request" if round(s.requests) == 1 else f"{s.requests:,.0f} requests"
            return (
                f"had {requests} in flight ({s.context:,.0f} tokens)" if s.requests else "was idle"
            )
        if respect == "work ahead":
            amount = f"about {_rounded(self._ms(s.ahead))} ms of" if s.ahead else "no"
            return f"had {amount} other prompts to prefill first"
        return f"ran at {1 / s.pace:.0%} of the usual speed"

    def _standing(self, place: int) -> Standing:
        width = len(Standing._fields)
        return Standing(*self.inputs[place * width : (place + 1) * width])

    def _costs(self, s: Standing) -> dict[str, float]:
        left_behind = self.most_cached - s.cached
        return {
            "prefill": (s.requests + OWN_PREFILL * s.pace) * self._work(s),
            "wait": (s.requests + OWN_WAIT) * s.ahead,
            "cache loss": DISCARD * (s.requests + DISCARD_WHEN_IDLE) * left_behind,
            "context": CONTEXT * s.pace**2 * s.context,
        }

    def _total(self, standing: Standing) -> float:
        return sum(self._costs(standing).values())

    def _work(self, standing: Standing) -> float:
        return prefill_work(self.size, int(standing.cached))

    def _ms(self, work: float) -> float:
        return 1000 * self.rate * work


def _better(s: Standing, respect: Respect) -> str:
    return {
        "cache": "had more cached",
        "load": "was less busy" if s.requests else "was idle",
        "work ahead": "had less to prefill first",
        "speed": "was faster",
    }[respect]


def _rounded(value: float) -> str:
    """To two figures, since these are estimates."""
    return f"{float(f'{value:.2g}'):,g}"
