"""Chooses the responses that health needs to see. Some failures show only in the body."""

from dataclasses import dataclass
from math import log

LONGEST_GAP = 32
AFTER_TROUBLE = 4
_SHORT = log(4)  # a quarter of the usual duration


@dataclass(slots=True)
class Watch:
    """When one endpoint's next response is observed: soon at first, and less often as it does well.

    A server that fails is quick about it, so two unusually short responses in a row count too.
    """

    unseen: int = 0
    gap: int = 1
    extra: int = 0
    short_in_a_row: int = 0

    def is_due(self) -> bool:
        """Asked once for each request that is routed there."""
        self.unseen += 1
        if self.extra:
            self.extra -= 1
        elif self.unseen > self.gap:
            self.gap = min(2 * self.gap, LONGEST_GAP)
        else:
            return False
        self.unseen = 0
        return True

    def saw_trouble(self) -> None:
        self.extra = AFTER_TROUBLE

    def saw_success(self, observed: bool, short: bool) -> None:
        self.short_in_a_row = self.short_in_a_row + 1 if short and not observed else 0
        if observed:
            self.unseen = 0
        elif self.short_in_a_row >= 2:
            self.extra = max(1, self.extra)


class UsualDuration:
    """The geometric mean of recent responses' durations."""

    def __init__(self) -> None:
        self._mean: float | None = None

    def is_short(self, seconds: float) -> bool:
        """Whether a duration is far under the mean, to which it is then added."""
        value = log(max(seconds, 1e-3))
        mean = value if self._mean is None else self._mean
        self._mean = mean + (value - mean) / 50
        return value < mean - _SHORT
