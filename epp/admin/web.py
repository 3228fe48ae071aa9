"""The HTTP routes of the metrics port."""

from aiohttp import web

from epp.core.telemetry import Telemetry

from .exposition import Exposition


def application(telemetry: Telemetry) -> web.Application:
    exposition = Exposition(telemetry)

    async def metrics(_: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=await exposition.render(), headers={"Content-Type": kind})

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    return app
