"""`epp drain`: have a running picker send an endpoint nothing new."""

import asyncio
import sys
from typing import Any, Self

from pydantic import Field, model_validator

from epp.base.text import printable
from epp.base.usage import UsageError
from epp.server.static_endpoints import parse_endpoint

from ..debug_client import DebugClient, DebugFlags, NotFound

_ROUTE = "drains"
_POLL_SECONDS = 0.25
Json = dict[str, Any]


class DrainFlags(DebugFlags):
    """Send an endpoint nothing new, and let its responses finish: epp drain HOST:PORT.

    Its name does as well. This tells one picker, over loopback, and holds until that restarts.
    """

    arguments_field = "drain_targets"
    drain_targets: list[str] = Field(default_factory=list)

    wait: bool = False
    """Return only once the endpoint has no requests."""
    undo: bool = False
    """Send it requests again."""

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        if self.wait and self.undo:
            raise ValueError("give --wait or --undo, not both")
        return self


async def _drain(flags: DrainFlags) -> None:
    client = DebugClient(flags)
    target = _as_the_pool_knows_it(flags.drain_targets[0])
    answer = await client.call("DELETE" if flags.undo else "PUT", _ROUTE, target)
    with client.reading():
        for warning in answer["warnings"]:
            print(f"warning: {printable(warning)}", file=sys.stderr)
        endpoints = answer["endpoints"]
        if flags.undo:
            _report_undone(endpoints)
            return
        for endpoint in endpoints:
            _say(f"{endpoint['address']} is draining, with {_load(endpoint['requests'])}.")
        for address in dict.fromkeys(e["address"] for e in endpoints if flags.wait):
            await _wait_until_empty(client, address)


def _as_the_pool_knows_it(target: str) -> str:
    """It may be written as for --endpoints, or be a name such as a pod's."""
    try:
        return parse_endpoint(target).name
    except ValueError:
        return target


def _report_undone(endpoints: list[Json]) -> None:
    if not endpoints:
        _say("It is not in the pool now, and will get requests when it is back.")
    for e in endpoints:
        cause = e["cause"] and f": {e['cause']}"
        if e["state"] == "draining":
            raise UsageError(
                printable(f"{e['address']} is still draining{cause}; --undo cannot change that")
            )
        _say(f"{e['address']} is {e['state']}{cause}.")


async def _wait_until_empty(client: DebugClient, address: str) -> None:
    while True:
        # First, so that a request that Envoy was just passing on shows in the server's metrics.
        await asyncio.sleep(_POLL_SECONDS)
        try:
            endpoints = (await client.call("GET", _ROUTE, address))["endpoints"]
        except NotFound:  # one that has left the pool is known until it is empty
            break
        if any(e["state"] != "draining" for e in endpoints):
            raise UsageError(
                f"{printable(address)} is no longer draining: "
                "that was undone, or the picker has restarted"
            )
        if not any(e["requests"] for e in endpoints):
            break
    _say(f"{address} is empty.")


def _load(requests: int) -> str:
    return f"{requests} request{'' if requests == 1 else 's'}"


def _say(line: str) -> None:
    print(printable(line), flush=True)


def main(flags: DrainFlags) -> int:
    if len(flags.drain_targets) != 1 or not flags.drain_targets[0]:
        raise UsageError("give one endpoint, as in: epp drain HOST:PORT")
    asyncio.run(_drain(flags))
    return 0
