"""Spaces out the work on large bodies. Each step of it holds up every stream."""

import asyncio

from epp.api import Request

LARGE_BODY = 4 << 20
PAUSE = 0.003  # a chunk takes several rounds of the event loop, and two other threads


class LargeBodyThrottle:
    """A line in which work on large bodies takes turns, with a pause before each."""

    def __init__(self) -> None:
        self._line = asyncio.Lock()

    async def wait(self, request: Request) -> None:
        """Call it before each step. It returns at once for a body of the usual size."""
        if len(request.body) > LARGE_BODY:
            async with self._line:
                await asyncio.sleep(PAUSE)
