"""The HTTP routes of the metrics port."""

from aiohttp import web

from .debug import add_debug
from .exposition import Exposition
from .guard import Authorize, guard
from .status import Status


def application(status: Status, authorize: Authorize | None = None) -> web.Application:
    exposition = Exposition(status.runtime.telemetry)

    async def metrics(_: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=await exposition.render(), headers={"Content-Type": kind})

    app = web.Application(middlewares=[guard(authorize)])
    app.router.add_get("/metrics", metrics)
    add_debug(app, status)
    return app
