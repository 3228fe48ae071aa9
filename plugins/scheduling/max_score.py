from collections.abc import Sequence

from epp.api import Endpoint, Endpoints, Picker, Request

from .picking import PickerParams


class MaxScorePicker(Picker):
    """Pick the highest total, at random among ties."""

    params: PickerParams

    def pick(self, request: Request, endpoints: Endpoints, scores: Sequence[float]) -> Endpoints:
        wanted = min(self.params.max_num_of_endpoints, len(endpoints))
        picked: list[Endpoint] = []
        left = list(scores)
        while len(picked) < wanted:
            best = max(left)
            ties = [left.index(best)]
            for _ in range(left.count(best) - 1):
                ties.append(left.index(best, ties[-1] + 1))
            for index in self.host.random.sample(ties, min(len(ties), wanted - len(picked))):
                picked.append(endpoints[index])
                left[index] = float("-inf")
        return picked
