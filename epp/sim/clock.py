"""An event loop whose clock jumps to the next timer, so that no simulated second is waited for."""

import asyncio
import selectors
from collections.abc import Coroutine
from math import inf, nextafter
from typing import Any, TypeVar

T = TypeVar("T")
# asyncio runs the timers before now plus a nanosecond, which after months rounds to now itself.
_COARSE_FROM = 1e7


class Stalled(Exception):
    """A deadlock: every task waits, and no timer will wake one."""


class _Clock(selectors.SelectSelector):
    """A selector that moves the time on in place of waiting."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise Stalled
        self.now += timeout
        if self.now > _COARSE_FROM:
            self.now = nextafter(self.now, inf)
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop that reads its time from a `_Clock`."""

    def __init__(self) -> None:
        self._virtual = _Clock()
        super().__init__(self._virtual)

    def time(self) -> float:
        return self._virtual.now


def run_in_virtual_time(main: Coroutine[Any, Any, T]) -> T:
    """Nothing in it can do I/O."""
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(main)
