"""A config's hold policy. If the plugin fails, the request is not held."""

from dataclasses import dataclass, replace
from typing import cast

from epp.api import Endpoints, Hold, HoldPolicy, Request
from epp.api.instruments import MAX_LABEL_LENGTH

from ..steps import BadResult, Step


@dataclass
class Holding:
    """The step that gives a request's `Hold`, and the one that asks it where there is room."""

    hold: Step
    room: Step

    def __post_init__(self) -> None:
        # `room` belongs to the `Hold` and not to the plugin, but its failures are the plugin's.
        self.room.method = lambda hold, endpoints: set(hold.room(endpoints))

    @property
    def longest(self) -> float:
        return cast(HoldPolicy, self.hold.plugin).longest_hold

    def terms(self, request: Request, endpoints: Endpoints) -> Hold | None:
        hold = self.hold.call_or_skip(request, endpoints)
        if hold is None:
            return None
        if not (isinstance(hold, Hold) and isinstance(hold.seconds, int | float)):
            self.hold.failed(BadResult("it must return a Hold, or None"))
            return None
        seconds = min(hold.seconds, self.longest) if hold.seconds > 0 else 0
        return replace(hold, seconds=seconds, reason=str(hold.reason)[:MAX_LABEL_LENGTH])

    def with_room(self, hold: Hold, endpoints: Endpoints) -> Endpoints:
        kept = self.room.call_or_skip(hold, endpoints) if endpoints else None
        return endpoints if kept is None else [e for e in endpoints if e in kept]
