"""The bad news that the status page puts above all else."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from epp.api import Endpoints
from epp.base.text import some
from epp.core.pool.health import EJECTED, SERVING
from epp.core.scheduling.tallies import Tally

from .reload_state import ReloadState

_WARN_AT, _BAD_AT = 0.01, 0.05  # of the last minute's requests, ending in an error
_MANY_GIVE_UP = 0.2  # some clients always leave


class Banner(NamedTuple):
    """One line of bad news. The gravest tone is that of the page's header."""

    tone: Literal["bad", "warn"]
    text: str


def about_requests(tally: Tally) -> Iterator[Banner]:
    errors, ended = tally.errors.total(), tally.ended
    if errors and errors >= _WARN_AT * ended:
        kinds = ", ".join(f"{kind} ({count:,})" for kind, count in tally.errors.most_common(3))
        text = f"{errors:,} of {ended:,} requests failed or were refused in the last minute"
        yield Banner("bad" if errors >= _BAD_AT * ended else "warn", f"{text}: {kinds}.")
    if tally.gave_up and tally.gave_up >= _MANY_GIVE_UP * ended:
        text = f"{tally.gave_up:,} of {ended:,} clients left before any output in the last minute."
        yield Banner("warn", text)
    if tally.unfinished and tally.unfinished >= _MANY_GIVE_UP * ended:
        text = f"{tally.unfinished:,} of {ended:,} responses did not finish in the last minute"
        yield Banner("warn", f"{text}, and the proxy does not say who ended them.")


def about_queue(waiting: int, tally: Tally) -> Iterator[Banner]:
    if waiting and not tally.picks:
        who = "1 request waits" if waiting == 1 else f"{waiting:,} requests wait"
        yield Banner("warn", f"{who} in the picker, and none was sent in the last minute.")


def about_endpoints(endpoints: Endpoints) -> Iterator[Banner]:
    if not endpoints:
        yield Banner("bad", "The pool has no endpoint, so no request can be served.")
    elif not any(e.health.state in SERVING for e in endpoints):
        states = " or ".join(sorted({e.health.state for e in endpoints}))
        yield Banner("bad", f"No endpoint is ready: each is {states}.")
    elif down := [e.name for e in endpoints if e.health.state in EJECTED]:
        verb = "is" if len(down) == 1 else "are"
        yield Banner(
            "warn", f"{len(down)} of {len(endpoints)} endpoints {verb} down: {some(down)}."
        )


def about_config(state: ReloadState) -> Iterator[Banner]:
    if state.failure:
        text = f"The config file did not load, so the old config is in use: {state.failure}"
        yield Banner("warn", text)
    if state.restart_needed:
        text = "The change to dataLayer.discovery or its plugin awaits a restart."
        yield Banner("warn", text)
