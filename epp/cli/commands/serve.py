"""`epp`: serve until told to stop."""

import asyncio
import signal
from contextlib import AsyncExitStack

from pydantic import Field

from epp.server import app, logs
from epp.server.settings import Settings

from ..flags import Flags


class ServeFlags(Settings, Flags):
    """Serve as the endpoint picker that Envoy asks where each request should go.

    Other commands, each with its own --help:
      epp demo           try it, with simulated model servers
      epp up             run Envoy and the picker in front of your servers
      epp envoy-config   print a bootstrap for Envoy
      epp shadow-filter  print the Envoy filter that feeds epp --shadow
      epp explain        say why a recent request went where it did
      epp probe          ask a running picker where a request would go
      epp drain          send an endpoint nothing new, and wait until it is empty
      epp simulate       compare policies on a trace
      epp calibrate      time a model server, for the simulator
      epp plugins        list the plugins, or show one's parameters
      epp check          check configs and deployments offline
      epp schema         print a JSON Schema of the config
    """

    model_config = Flags.model_config
    arguments_field = "stray_arguments"
    stray_arguments: list[str] = Field(default_factory=list)

    def warnings(self) -> list[str]:
        return super().warnings() + [
            f"the argument {word} is ignored; a boolean is written --flag=false"
            for word in self.stray_arguments
        ]


def main(settings: ServeFlags) -> int:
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
