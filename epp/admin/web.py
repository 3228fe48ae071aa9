"""The HTTP routes of the metrics port."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from epp.core.telemetry import Telemetry

from .exposition import Exposition

Authorize = Callable[[str, str], Awaitable[HTTPStatus]]
"""From a bearer token and a path to 200, or one of the refusals."""
_REFUSALS = {
    HTTPStatus.UNAUTHORIZED: "send a valid Kubernetes token as Authorization: Bearer TOKEN",
    HTTPStatus.FORBIDDEN: "this account needs a ClusterRole with get on this nonResourceURL",
    HTTPStatus.SERVICE_UNAVAILABLE: "cannot ask Kubernetes about this token; see the picker's log",
}


def application(telemetry: Telemetry, authorize: Authorize | None = None) -> web.Application:
    """With `authorize`, every route needs a token."""
    exposition = Exposition(telemetry)

    async def metrics(_: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=await exposition.render(), headers={"Content-Type": kind})

    app = web.Application(middlewares=[_guard(authorize)] if authorize else [])
    app.router.add_get("/metrics", metrics)
    return app


def _guard(authorize: Authorize) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.http_exception:  # no route, so nothing is worth a review
            return await handler(request)
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        status = await authorize(token.strip() if scheme.lower() == "bearer" else "", request.path)
        if status is HTTPStatus.OK:
            return await handler(request)
        headers = {"WWW-Authenticate": "Bearer"} if status is HTTPStatus.UNAUTHORIZED else {}
        return web.Response(status=status, text=f"{_REFUSALS[status]}\n", headers=headers)

    return guard
