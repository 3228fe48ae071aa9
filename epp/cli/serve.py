"""`epp`: serve until told to stop."""

import asyncio
import signal

from . import app, logs
from .settings import Settings


def main(argv: list[str]) -> int:
    settings = Settings.parse(argv)
    logs.configure(settings)
    app.run(_serve(settings))
    return 0


async def _serve(settings: Settings) -> None:
    stopped = app.stop_signal()
    async with app.running(settings) as picker:
        if await stopped == signal.SIGTERM:
            # A second signal cuts the drain short.
            draining = asyncio.create_task(picker.drain())
            app.stop_signal().add_done_callback(lambda _: draining.cancel())
            await asyncio.wait([draining])
