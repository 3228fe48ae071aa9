"""Which flow of a priority goes next."""

from collections.abc import Mapping

from epp.api import FairnessPolicy, FlowHead

MAX_ABSENT_FLOWS = 10_000  # whose credit is remembered, in one band


class GlobalStrict(FairnessPolicy):
    """Serve the best request of any flow."""

    def choose(self, priority: int, heads: Mapping[str, FlowHead]) -> str:
        return min(heads, key=heads.__getitem__)


class RoundRobin(FairnessPolicy):
    """Let flows take turns."""

    def setup(self) -> None:
        self._credits = self.host.keep(dict[int, dict[int, float]])

    def choose(self, priority: int, heads: Mapping[str, FlowHead]) -> str:
        # Each flow earns an equal share of this turn, and the one that is owed most pays for it.
        # A pointer that goes round would starve some, since each model has its own contenders.
        credits = self._credits.setdefault(priority, {})
        if len(credits) > len(heads) + MAX_ABSENT_FLOWS:
            credits.clear()
        share = 1 / len(heads)
        for key in map(hash, heads):  # an id may be long
            credits[key] = credits.get(key, 0) + share
        chosen = min(heads, key=lambda flow: (-credits[hash(flow)], heads[flow]))
        credits[hash(chosen)] -= 1
        return chosen
