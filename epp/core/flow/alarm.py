"""The dispatcher's one timer."""

import asyncio
from collections.abc import Callable
from math import inf


class Alarm:
    """Calls `ring` once, at the earliest time that it has been set for since it last rang."""

    def __init__(self, now: Callable[[], float], ring: Callable[[], None]) -> None:
        self._now = now
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._due = inf

    def set(self, delay: float) -> None:
        if (due := self._now() + delay) < self._due:
            if self._timer:
                self._timer.cancel()
            self._timer, self._due = self._loop.call_later(delay, self._on_time), due

    def _on_time(self) -> None:
        self._timer, self._due = None, inf
        self._ring()
