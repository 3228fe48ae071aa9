"""`epp explain`: why a running picker sent a request where it did."""

import asyncio
import json

from pydantic import Field

from epp.base.text import printable
from epp.base.usage import UsageError

from ..debug_client import DebugClient, DebugFlags
from ..decision_text import decision_lines


class ExplainFlags(DebugFlags):
    """Say why a recent request went where it did: epp explain REQUEST_ID.

    The id is the request's x-request-id header.
    """

    arguments_field = "request_ids"
    request_ids: list[str] = Field(default_factory=list)

    token: str = ""
    """A bearer token that may read the metrics. Over loopback, none is needed."""
    json: bool = False  # type: ignore[assignment]
    """Print the whole decision as JSON."""


async def _explain(flags: ExplainFlags) -> str:
    client = DebugClient(flags, flags.token)
    decision = await client.call("GET", "decisions", flags.request_ids[0])
    if flags.json:
        return json.dumps(decision, indent=2)
    with client.reading():
        return "\n".join(map(printable, decision_lines(decision)))


def main(flags: ExplainFlags) -> int:
    if len(flags.request_ids) != 1 or not flags.request_ids[0]:
        raise UsageError("give one request id, as in: epp explain REQUEST_ID")
    print(asyncio.run(_explain(flags)))
    return 0
