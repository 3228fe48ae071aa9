"""Finds the highest rate, or the fewest replicas, at which a policy meets the SLO."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from statistics import fmean

from .looping import looped
from .results import Result
from .scenario import MAX_REPLICAS, Scenario

_PRECISION = 1.01
_STRIDE = 1.3
_MAX_STRIDES = 30
_IDLE = 0.05  # requests under way on a replica; a lighter load would not be served any faster

# A pool can absorb a short burst at any rate. So a run lasts for many times the wait that the SLO
# allows, which a queue that grows by 2% of the traffic then outgrows, and many times a request.
_ALLOWED_WAITS = 50
_REQUEST_TIMES = 20
_MIN_REQUESTS = 250  # for each replica
_MAX_REQUESTS = 200_000
_MAX_GROWTH = 4  # in one step, since a short run overrates the rate, and so the length needed

Run = Callable[[Scenario], Result]


@dataclass(frozen=True)
class Answer:
    """The end of a search."""

    result: Result
    laps: int = 1
    """How many times the trace was played in a row."""
    steady: bool = True
    """If not, even the longest run allowed was too short, and the result is too hopeful."""


def find_rate(run: Run, scenario: Scenario) -> Answer:
    def search(longer: Scenario) -> Result:
        return highest_rate(lambda rate: run(replace(longer, rate=rate)), longer.rate)

    return _until_steady(search, scenario)


def find_replicas(run: Run, scenario: Scenario) -> Answer:
    if scenario.sessions:  # those are always measured in their steady state
        return Answer(_fewest_replicas(run, scenario))
    return _until_steady(lambda longer: _fewest_replicas(run, longer), scenario)


def _until_steady(search: Run, scenario: Scenario) -> Answer:
    """Search, and loop the trace until it is long enough for what was found."""
    trace = scenario.trace
    most = ceil(_MAX_REQUESTS / len(trace))
    laps = min(most, ceil(_MIN_REQUESTS * scenario.replicas / len(trace)))
    allowed_wait = fmean(scenario.slo.ttft_limit(r.input_length, scenario.engine) for r in trace)
    while True:
        result = search(replace(scenario, trace=looped(trace, laps, scenario.seed)))
        seconds = max(_ALLOWED_WAITS * allowed_wait, _REQUEST_TIMES * result.latency_mean_s)
        needed = ceil(seconds * result.rate / len(trace))
        if needed <= laps or laps == most or not result.meets_slo:
            return Answer(result, laps, needed <= laps or not result.meets_slo)
        laps = min(most, laps * _MAX_GROWTH, ceil(needed * 1.2))
        scenario = replace(scenario, rate=result.rate, replicas=result.replicas)


def highest_rate(run: Callable[[float | None], Result], start: float | None) -> Result:
    """The result at that rate, to within 1%. If no rate will do, that of the lowest one tried."""
    result = run(start)
    rising = result.meets_slo
    for _ in range(_MAX_STRIDES):
        before, result = result, run(result.rate * (_STRIDE if rising else 1 / _STRIDE))
        if result.meets_slo != rising:
            break
        if not rising and result.concurrency < _IDLE * result.replicas:
            return result
    else:
        return result
    good, bad = (before, result) if rising else (result, before)
    while bad.rate / good.rate > _PRECISION:
        result = run((good.rate * bad.rate) ** 0.5)
        good, bad = (result, bad) if result.meets_slo else (good, result)
    return good


def _fewest_replicas(run: Run, scenario: Scenario) -> Result:
    """The result with that many. If no number will do, that of the highest one tried."""
    too_few = max(0, scenario.slow_replicas - 1)
    good = run(scenario)
    while not good.meets_slo:
        before, too_few = good, good.replicas
        if too_few == MAX_REPLICAS:
            return good
        good = run(replace(scenario, replicas=min(MAX_REPLICAS, 2 * too_few)))
        # Each request could have had a replica to itself, and twice as many did not help.
        in_vain = (
            before.concurrency < too_few and good.slo_attainment < before.slo_attainment + 0.01
        )
        if in_vain and not good.meets_slo:
            return good
    while good.replicas - too_few > 1:
        result = run(replace(scenario, replicas=(good.replicas + too_few) // 2))
        good, too_few = (result, too_few) if result.meets_slo else (good, result.replicas)
    return good
