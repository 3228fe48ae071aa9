"""Well-known policies, mainly for `epp simulate` to compare against."""

from collections import OrderedDict
from collections.abc import Sequence

from epp.api import IN_FLIGHT_LOAD, Endpoints, Picker, Request, Scorer

from .picking import PickerParams
from .scaling import lowest_first

MAX_SETS = 1024  # whose turns are remembered


class RoundRobinPicker(Picker):
    """Pick each endpoint in turn, whatever the scores."""

    params: PickerParams

    def setup(self) -> None:
        self._picks = 0
        self._turns: OrderedDict[int, int] = OrderedDict()  # by set, the longest unused first

    def pick(self, request: Request, endpoints: Endpoints, scores: Sequence[float]) -> Endpoints:
        # Each set of candidates has its own turns: with one count, two sets that alternate would
        # each get every other turn. The profiles that have run tell apart the stages of a request.
        key = hash((*request.picks, *endpoints))
        # A new set does not start at 0, or sets that keep changing would all pick their first.
        turn = self._turns[key] = self._turns.pop(key, self._picks) + 1
        self._picks += 1
        if len(self._turns) > MAX_SETS:
            self._turns.popitem(last=False)
        wanted = min(self.params.max_num_of_endpoints, len(endpoints))
        return [endpoints[(turn + offset) % len(endpoints)] for offset in range(wanted)]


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
