"""How full the pool may be for each priority to go on."""

from collections.abc import Sequence
from math import inf
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from epp.api import Notices, Params, Request, Response, UsageLimitPolicy

TICK = 0.001  # seconds between two turns of the Go picker's queue, in which its rule counts


class StaticParams(Params):
    """The parameters of static-usage-limit-policy."""

    threshold: PositiveFloat = 1
    """The saturation at which requests start to wait."""


class StaticLimit(UsageLimitPolicy):
    """Hold all priorities at one saturation."""

    params: StaticParams

    def ceiling(self, priority: int, priorities: Sequence[int]) -> float:
        return self.params.threshold


class HoldbackParams(Params):
    """The parameters of priority-holdback-policy."""

    domain: Literal["rank", "value", "explicit"] = "rank"
    """Whether a ceiling follows a priority's place in the order or its number, or is listed."""
    min_ceiling: float | None = Field(default=None, ge=0)
    """The saturation at which the lowest priority waits. Required unless ceilings are listed."""
    max_ceiling: PositiveFloat | None = None
    """The saturation at which the highest does. The default is 1."""
    shape: Literal["linear"] | None = None
    """How the ceiling falls between them. There is only one way."""
    ceilings: dict[int, Annotated[float, Field(ge=0, le=1)]] | None = None
    """With domain: explicit, each priority's ceiling. One that is not listed is never served."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.domain == "explicit":
            self._check_listed()
        elif self.ceilings is not None:
            raise ValueError("ceilings needs domain: explicit; set that, or remove them")
        elif self.min_ceiling is None:
            raise ValueError("minCeiling is required; add it")
        elif self.min_ceiling > (self.max_ceiling or 1):
            raise ValueError("minCeiling must not be above maxCeiling")
        return self

    def _check_listed(self) -> None:
        if (self.min_ceiling, self.max_ceiling, self.shape) != (None, None, None):
            raise ValueError("domain: explicit takes no minCeiling, maxCeiling or shape")
        if not self.ceilings:
            raise ValueError("domain: explicit needs ceilings, such as {10: 1, 0: 0.8}")
        lowest_first = [ceiling for _, ceiling in sorted(self.ceilings.items())]
        if lowest_first != sorted(lowest_first):
            raise ValueError("a priority's ceiling must not be above that of a higher priority")


class PriorityHoldback(UsageLimitPolicy):
    """Hold lower priorities sooner, which keeps room for higher ones."""

    params: HoldbackParams

    def setup(self) -> None:
        self._notices = Notices(self.host.log, self.host.now)

    def ceiling(self, priority: int, priorities: Sequence[int]) -> float:
        params = self.params
        if params.ceilings:
            if priority not in params.ceilings:
                text = f"requests of priority {priority} are never served; add it to ceilings"
                self._notices.say_every(60, "unlisted", f"{self.name}: {text}")
            return params.ceilings.get(priority, 0)
        if len(priorities) == 1:
            depth = 0.0
        elif params.domain == "rank":
            depth = priorities.index(priority) / (len(priorities) - 1)
        else:
            depth = (priorities[0] - priority) / (priorities[0] - priorities[-1])
        return (params.max_ceiling or 1) * (1 - depth) + (params.min_ceiling or 0) * depth


class SoftReflectiveCeiling(UsageLimitPolicy):
    """Slow lower priorities down as the pool fills, the lowest first. All wait once it is full."""

    def setup(self) -> None:
        self._last_routed: dict[int, float] = {}

    def ceiling(self, priority: int, priorities: Sequence[int]) -> float:
        return 1

    def delay(self, priority: int, priorities: Sequence[int], saturation: float) -> float:
        place = priorities.index(priority)
        if not place or saturation < 1 - saturation * place / (len(priorities) - 1):
            return 0
        # One request every few ticks: 1 at half full, 9 at nine tenths.
        gap = TICK * round(saturation / (1 - saturation))
        return max(0, self._last_routed.get(priority, -inf) + gap - self.host.now())

    def on_routed(self, request: Request, response: Response) -> None:
        self._last_routed[request.priority] = response.routed_at
