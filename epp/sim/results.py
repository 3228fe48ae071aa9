"""What a replay measured."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean, median

from epp.core.metrics.telemetry import Telemetry

from .scenario import Scenario

WARM_UP = 0.1  # of the requests; they are left out of the figures
SLO_SHARE = 0.9

Progress = Callable[[float], object]
"""Is told, now and then, what share of a replay is done."""


@dataclass(slots=True)
class Outcome:
    """What happened to one simulated request."""

    prompt_tokens: int
    output_tokens: int
    arrived: float
    waited: float = 0.0
    """In the picker."""
    first_token: float = 0.0
    ended: float = 0.0
    cached_tokens: int = 0
    refusal: str = ""

    @property
    def ttft(self) -> float:
        return self.first_token - self.arrived


@dataclass(frozen=True)
class Measured:
    """What the clients of a replay saw."""

    outcomes: Sequence[Outcome]
    warm_up: int
    """How many of the first outcomes are left out of the figures."""
    rate: float
    session_seconds: Sequence[float] = ()


@dataclass(frozen=True)
class Result:
    """The figures of one replay.

    Times are of the requests that were served. A refused one misses its SLO.
    """

    rate: float
    """Requests sent a second, or with sessions, turns finished a second."""
    replicas: int
    ttft_mean_s: float
    ttft_median_s: float
    ttft_p99_s: float
    wait_p99_s: float
    """The part of the time to the first token that is spent in the picker."""
    tpot_mean_s: float
    latency_mean_s: float
    """From a request's arrival to its last token."""
    concurrency: float
    """How many other requests are under way when one arrives, on average."""
    session_mean_s: float | None
    session_p99_s: float | None
    hit_rate: float
    slo_attainment: float
    refused: int
    prediction_error_s: float | None
    """The mean error of the policy's latency predictions, if it makes any."""
    running_mean_error_s: float
    """The same for predicting the mean of all earlier first tokens."""
    plugin_errors: int

    @property
    def meets_slo(self) -> bool:
        return self.slo_attainment >= SLO_SHARE


class NothingServed(Exception):
    """Every request was refused. The text gives the commonest reason."""


def summarise(measured: Measured, scenario: Scenario, telemetry: Telemetry) -> Result:
    outcomes, sessions = measured.outcomes, measured.session_seconds
    counted = outcomes[measured.warm_up :]
    served = [o for o in counted if not o.refusal]
    if not served:
        raise NothingServed(Counter(o.refusal for o in counted).most_common(1)[0][0])
    ttfts = [o.ttft for o in served]
    gaps = [
        (o.ended - o.first_token) / (o.output_tokens - 1) for o in served if o.output_tokens > 1
    ]
    return Result(
        rate=measured.rate,
        replicas=scenario.replicas,
        ttft_mean_s=fmean(ttfts),
        ttft_median_s=median(ttfts),
        ttft_p99_s=_p99(ttfts),
        wait_p99_s=_p99([o.waited for o in served]),
        tpot_mean_s=fmean(gaps or [0]),
        latency_mean_s=fmean(o.ended - o.arrived for o in served),
        concurrency=_concurrency(served),
        session_mean_s=fmean(sessions) if sessions else None,
        session_p99_s=_p99(sessions) if sessions else None,
        hit_rate=sum(o.cached_tokens for o in served) / sum(o.prompt_tokens for o in served),
        slo_attainment=sum(_meets_slo(o, scenario) for o in served) / len(counted),
        refused=len(counted) - len(served),
        prediction_error_s=_prediction_error(telemetry),
        running_mean_error_s=_running_mean_error([o for o in outcomes if not o.refusal]),
        plugin_errors=int(sum(series.value for series in telemetry.plugin_errors.series.values())),
    )


def _meets_slo(outcome: Outcome, scenario: Scenario) -> bool:
    slo, decode = scenario.slo, outcome.ended - outcome.first_token
    began_in_time = outcome.ttft <= slo.ttft_limit(outcome.prompt_tokens, scenario.engine)
    return began_in_time and decode <= slo.decode_limit(outcome.output_tokens)


def _concurrency(served: Sequence[Outcome]) -> float:
    arrivals, ends = sorted(o.arrived for o in served), sorted(o.ended for o in served)
    return fmean(earlier - bisect_right(ends, at) for earlier, at in enumerate(arrivals))


def _p99(values: Sequence[float]) -> float:
    return sorted(values)[ceil(0.99 * len(values)) - 1]


def _prediction_error(telemetry: Telemetry) -> float | None:
    metric = telemetry.metrics.get("llm_d_epp_latency_prediction_error_seconds")
    for labels, series in metric.series.items() if metric else ():
        if labels[-1] == "ttft":
            return series.value / sum(series.counts)
    return None


def _running_mean_error(served: Sequence[Outcome]) -> float:
    total = error = 0.0
    for earlier, outcome in enumerate(served):
        error += abs(outcome.ttft - total / max(1, earlier))
        total += outcome.ttft
    return error / len(served)
