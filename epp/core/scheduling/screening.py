"""The record of how the pool was narrowed to one request's candidates."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from epp.api import Endpoint, Endpoints
from epp.api.endpoint import Health


@dataclass(slots=True)
class Screening:
    """What was left at each step. Who was left out, and why, is worked out only when asked."""

    pool: Endpoints = ()
    sidelined: Mapping[Endpoint, Health] = field(default_factory=dict)
    """The health, at the time, of those that were not serving."""
    offered: Endpoints = ()
    """The pool, or the part of it in the proxy's subset hint."""
    usable: Endpoints = ()
    """Those of them that their health allowed."""
    survivors: list[tuple[str, Endpoints]] = field(default_factory=list)
    """For each `screen` hook that may have dropped some: why it would, and what it left."""
    kept: Endpoints = ()

    def excluded(self) -> dict[Endpoint, str]:
        """The rest of the pool, each with the first reason that it was left out for."""
        offered, usable, kept = set(self.offered), set(self.usable), set(self.kept)
        hooks = [(why, set(left)) for why, left in self.survivors]

        def reason(endpoint: Endpoint) -> str:
            if endpoint not in offered:
                return "not in the proxy's subset hint"
            if endpoint not in usable:
                health = self.sidelined[endpoint]
                return f"{health.state}: {health.cause}" if health.cause else health.state
            return next(why for why, left in hooks if endpoint not in left)

        return {e: reason(e) for e in self.pool if e not in kept}
