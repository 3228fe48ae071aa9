"""Well-known policies, mainly for `epp simulate` to compare against."""

from collections.abc import Sequence

from epp.api import IN_FLIGHT_LOAD, Endpoints, Picker, Request, Scorer

from .picking import PickerParams
from .scaling import lowest_first


class RoundRobinPicker(Picker):
    """Pick each endpoint in turn, whatever the scores."""

    params: PickerParams

    def setup(self) -> None:
        self._turn = 0

    def pick(self, request: Request, endpoints: Endpoints, scores: Sequence[float]) -> Endpoints:
        self._turn += 1
        wanted = min(self.params.max_num_of_endpoints, len(endpoints))
        return [endpoints[(self._turn + offset) % len(endpoints)] for offset in range(wanted)]


class LMetricScorer(Scorer):
    """Prefer the least prefill tokens times requests: the LMetric rule of arXiv 2603.15202."""

    def setup(self) -> None:
        self._load = self.host.reads(IN_FLIGHT_LOAD)

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        load = self._load.get(request)
        if load is None:
            return lowest_first([e.in_flight for e in endpoints])
        return lowest_first(
            [(load.tokens.get(e, 0) + load.cost(e)) * (e.in_flight + 1) for e in endpoints]
        )
