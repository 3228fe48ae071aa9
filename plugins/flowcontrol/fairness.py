"""Which flow of a priority goes next."""

from collections.abc import Mapping

from epp.api import FairnessPolicy


class GlobalStrict(FairnessPolicy):
    """Serve the best request of any flow."""

    def choose(self, priority: int, heads: Mapping[str, tuple[float, int]]) -> str:
        return min(heads, key=heads.__getitem__)


class RoundRobin(FairnessPolicy):
    """Let flows take turns."""

    def setup(self) -> None:
        self._last_served = self.host.keep(dict[int, str])

    def choose(self, priority: int, heads: Mapping[str, tuple[float, int]]) -> str:
        last = self._last_served.get(priority, "")
        self._last_served[priority] = min([flow for flow in heads if flow > last] or heads)
        return self._last_served[priority]
