"""What a shadow has found so far. The metrics page and the status page both read it."""

import logging
from collections.abc import Callable
from enum import Enum
from typing import Literal, get_args

from epp.base.notices import Notices

from .registry import Registry

log = logging.getLogger(__name__)
_WARN_EVERY = 300.0

Result = Literal["same", "tied", "different", "refused"]
"""The shadow's pick beside the real one. `tied` is another endpoint with the same score."""


class Skip(Enum):
    """Why a request was not compared. The name is a metric's label, and the text is for users."""

    no_pick = (
        "no picker had chosen an endpoint; put the shadow's filter after the picker's, and turn "
        "it off on routes that have no picker"
    )
    unknown_endpoint = (
        "the real pick is not in the shadow's pool; give the shadow the picker's pool or endpoints"
    )
    no_body = (
        "the body did not arrive whole; if that is usual, set request_body_mode to STREAMED on "
        "the shadow's filter"
    )
    not_observing = (
        "the proxy waited for an answer, which a shadow never gives; set observability_mode on "
        "the shadow's filter, and keep the shadow out of the picker's Service"
    )
    too_large = "there was no room for the body; raise --max-body-size or --max-buffered-size"
    overloaded = "the shadow was short of CPU; raise its CPU limit"


class ShadowTally:
    """The counts of a shadow's comparisons, and of the requests that it could not compare."""

    def __init__(self, metrics: Registry, now: Callable[[], float]) -> None:
        # Every series exists from the start, so that a first count shows as a rise.
        text = "Requests whose real pick a shadow compared with its own."
        results = metrics.counter("shadow_requests_total", text, ("result",))
        self.results = {result: results.labels(result) for result in get_args(Result)}
        text = "Requests that a shadow could not compare."
        skipped = metrics.counter("shadow_skipped_total", text, ("reason",))
        self.skipped = {reason: skipped.labels(reason.name) for reason in Skip}
        text = "Prompt tokens that a shadow looked up, in requests that it had a pick for."
        self.prompt_tokens = metrics.counter("shadow_prompt_tokens_total", text).labels()
        text = "Of those, the tokens that it expected to find cached, at each picker's pick."
        cached = metrics.counter("shadow_cached_tokens_total", text, ("pick",))
        self.cached_at_real, self.cached_at_own = cached.labels("real"), cached.labels("shadow")
        self._notices = Notices(log, now)

    def skip(self, reason: Skip) -> None:
        self.skipped[reason].add()
        self._notices.say_every(_WARN_EVERY, reason, f"a request was not compared: {reason.value}")
