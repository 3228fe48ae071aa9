from collections.abc import Sequence
from heapq import nsmallest

from epp.api import Endpoints, Picker, Request

from .picking import PickerParams


class RandomPicker(Picker):
    """Pick uniformly, whatever the scores."""

    params: PickerParams

    def pick(self, request: Request, endpoints: Endpoints, scores: Sequence[float]) -> Endpoints:
        wanted = min(self.params.max_num_of_endpoints, len(endpoints))
        return self.host.random.sample(endpoints, wanted)


class WeightedRandomPicker(Picker):
    """Pick with probability proportional to score, without replacement."""

    params: PickerParams

    def pick(self, request: Request, endpoints: Endpoints, scores: Sequence[float]) -> Endpoints:
        # A race of exponential clocks: the same order as the largest U^(1/score), which
        # underflows for small scores. Those without a positive score finish last, at random.
        draw = self.host.random.expovariate
        finish = [(0, draw(score)) if score > 0 else (1, draw(1)) for score in scores]
        order = nsmallest(self.params.max_num_of_endpoints, range(len(finish)), finish.__getitem__)
        return [endpoints[index] for index in order]
