"""The terms of the default policy's rule, and how to put one of its choices into words."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .model import prefill_work

OWN_PREFILL = 4.0
OWN_WAIT = 16.0
DISCARD = 8.0
DISCARD_WHEN_IDLE = 8.0
CONTEXT = 4.0
_NEGLIGIBLE = 0.01  # of the total delay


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
            "work ahead, ms": self.ms(standing.ahead),
            "learned speed": 1 / standing.pace,
            **{f"delay from {name}, ms": self.ms(cost) for name, cost in costs.items()},
            "total delay, ms": self.ms(sum(costs.values())),
        }

    def reason(self, pick: int, next_best: int) -> str:
        """Names the pick's greatest advantage, and the other's if it has one."""
        own, other = self._standing(pick), self._standing(next_best)
        edge, concession = self._advantage(own, other), self._advantage(other, own)
        if edge is None:
            return "It was nearly a tie: neither had a clear advantage."
        sentence = f"It {edge(self, own)}"
        if edge is _cache:
            saved = self.ms(own.pace * (self._work(other) - self._work(own)))
            sentence += f", which saves about {_rounded(saved)} ms"
        but = f"{concession(self, other)} but " if concession else ""
        return f"{sentence}; the next best {but}{edge(self, other)}."

    def _advantage(self, own: Standing, other: Standing) -> "_Phrase | None":
        """In which respect being like `own` would help `other` most, if in any."""
        if_alike: dict[_Phrase, Standing] = {
            _cache: other._replace(cached=own.cached),
            _load: other._replace(requests=own.requests, context=own.context),
            _work_ahead: other._replace(ahead=own.ahead),
            _speed: other._replace(pace=own.pace),
        }
        best = min(if_alike, key=lambda phrase: self._total(if_alike[phrase]))
        helps = self._total(if_alike[best]) < (1 - _NEGLIGIBLE) * self._total(other)
        return best if helps else None

    def _standing(self, place: int) -> Standing:
        width = len(Standing._fields)
        return Standing(*self.inputs[place * width : (place + 1) * width])

    def _costs(self, s: Standing) -> dict[str, float]:
        left_behind = self.most_cached - s.cached
        return {
            "its prefill": (s.requests + OWN_PREFILL * s.pace) * self._work(s),
            "work ahead": (s.requests + OWN_WAIT) * s.ahead,
            "leaving a cache": DISCARD * (s.requests + DISCARD_WHEN_IDLE) * left_behind,
            "tokens in flight": CONTEXT * s.pace**2 * s.context,
        }

    def _total(self, standing: Standing) -> float:
        return sum(self._costs(standing).values())

    def _work(self, standing: Standing) -> float:
        return prefill_work(self.size, int(standing.cached))

    def ms(self, work: float) -> float:
        return 1000 * self.rate * work


_Phrase = Callable[[Delays, Standing], str]


def _cache(delays: Delays, s: Standing) -> str:
    return (
        f"had {s.cached:,.0f} of {delays.size:,} tokens cached" if s.cached else "had none cached"
    )


def _load(_: Delays, s: Standing) -> str:
    if not s.requests:
        return "was idle"
    requests = "1 request" if round(s.requests) == 1 else f"{s.requests:,.0f} requests"
    return f"had {requests} in flight ({s.context:,.0f} tokens)"


def _work_ahead(delays: Delays, s: Standing) -> str:
    if not s.ahead:
        return "had no other prompt to prefill first"
    return f"had about {_rounded(delays.ms(s.ahead))} ms of other prompts to prefill first"


def _speed(_: Delays, s: Standing) -> str:
    return f"ran at {1 / s.pace:.0%} of the usual speed"


def _rounded(value: float) -> str:
    """To two figures, since these are estimates."""
    return f"{float(f'{value:.2g}'):,g}"
