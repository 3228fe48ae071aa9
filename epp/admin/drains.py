"""The routes of `epp drain`: PUT marks an endpoint, DELETE undoes that, and GET shows its load."""

import asyncio
import socket
from math import ceil
from urllib.parse import urlsplit

from aiohttp import web

from epp.api import Endpoint, Endpoints
from epp.base.network import host_port
from epp.core.pool.discovery import LOOKUP_TIMEOUT
from epp.core.pool.endpoints import Pool, canonical
from epp.core.pool.marks import listed_name

from .explanation import Json

_LISTED = 50


def add_drains(app: web.Application, pool: Pool) -> None:
    health = pool.health

    async def handle(request: web.Request) -> web.Response:
        target = canonical(request.match_info["target"].removeprefix("http://").rstrip("/"))
        chosen = _named(pool, {target})
        if not chosen and request.method != "GET":  # any web page can cause a GET
            chosen = _named(pool, await _resolved(target))
        undoing = request.method == "DELETE"
        if not (chosen or (undoing and health.marks.remove_absent(target))):
            return web.json_response({"error": _unknown(target, pool.endpoints)}, status=404)
        warnings = []
        if request.method == "PUT":
            health.drain(chosen)
            warnings = list(filter(None, map(health.warning_if_last, chosen)))
        elif undoing:
            health.undrain(chosen)
        shown = [_shown(e, pool) for e in chosen]
        return web.json_response({"endpoints": shown, "warnings": warnings})

    for method in ("GET", "PUT", "DELETE"):
        app.router.add_route(method, r"/debug/drains/{target:[\s\S]+}", handle)


def _named(pool: Pool, targets: set[str]) -> Endpoints:
    known = *pool.endpoints, *pool.health.draining()
    return [e for e in known if targets & {e.address, e.name, listed_name(e)}]


async def _resolved(target: str) -> set[str]:
    """The addresses of a HOST:PORT, since the pool knows a DNS name only by those."""
    try:
        parts = urlsplit(f"//{target}")
        if not (parts.hostname and parts.port):
            return set()
        async with asyncio.timeout(LOOKUP_TIMEOUT):
            answers = await asyncio.get_running_loop().getaddrinfo(
                parts.hostname, None, type=socket.SOCK_STREAM
            )
    except (OSError, ValueError):
        return set()
    return {canonical(host_port(str(address[0]), parts.port)) for *_, address in answers}


def _unknown(target: str, endpoints: Endpoints) -> str:
    if not endpoints:
        return f"{target} is not in the pool, which is empty"
    known = [e.address + ("" if e.name == e.address else f" ({e.name})") for e in endpoints]
    more = f" and {len(known) - _LISTED} more on the status page" if len(known) > _LISTED else ""
    return f"{target} is not in the pool, which has {', '.join(known[:_LISTED])}{more}"


def _shown(e: Endpoint, pool: Pool) -> Json:
    # The server's own count also has what ours lacks: failovers to it, and other pickers' picks.
    reported = (e.reading.running or 0) + (e.reading.waiting or 0) if pool.is_fresh(e) else 0
    return {
        "address": e.address,
        "state": e.health.state,
        "cause": e.health.cause,
        "requests": max(e.in_flight, ceil(reported)),
    }
