"""`epp`: serve until told to stop."""

import asyncio
import signal
from contextlib import AsyncExitStack

from . import app, logs
from .settings import Settings


def main(argv: list[str]) -> int:
    settings = Settings.parse(argv)
    logs.configure(settings)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    app.run(_serve(settings))
    return 0


async def _serve(settings: Settings) -> None:
    stopped = app.stop_signal()
    async with AsyncExitStack() as stack:
        starting = asyncio.create_task(stack.enter_async_context(app.running(settings)))
        stopped.add_done_callback(lambda _: starting.cancel())  # discovery may be waiting
        await asyncio.wait([starting])
        if starting.cancelled():
            return
        picker = starting.result()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, picker.reloader.ask)
        if await stopped == signal.SIGTERM:
            # A second signal cuts the drain short.
            draining = asyncio.create_task(picker.drain())
            app.stop_signal().add_done_callback(lambda _: draining.cancel())
            await asyncio.wait([draining])
