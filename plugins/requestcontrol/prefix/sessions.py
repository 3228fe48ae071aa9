"""Recognises a session's next turn with no header: its prompt extends one that was answered."""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass

from epp.api import Endpoint, Key

from .blocks import Chain

MAX_SESSIONS = 50_000  # about 20 MB in all


@dataclass(slots=True, eq=False)
class Turn:
    """A request that was answered, and whose session may come back."""

    mark: int
    """See `mark_of`."""
    endpoint: Endpoint
    """Where it was answered. That may have left the pool since."""
    tokens: int
    """Its prompt up to the mark: what the next turn matches there, if nothing was evicted."""
    ended_at: float


PREVIOUS_TURN = Key[Turn]("previous turn", "approx-prefix-cache-producer")
"""The turn that a request continues. The slot is empty if none is known."""


def mark_of(chain: Chain) -> int | None:
    """The hash by which a prompt's next turn is known. The last block may be partial, and grow."""
    return chain.hashes[-2] if len(chain.hashes) > 1 else None


class Sessions:
    """The last turn of each recent session. The oldest are forgotten first."""

    def __init__(self, limit: int = MAX_SESSIONS) -> None:
        self._limit = limit
        self._turns: OrderedDict[int, Turn] = OrderedDict()

    def previous(self, chain: Chain) -> Turn | None:
        """The longest answered prompt that this one starts with, if it makes up half of it.

        A shorter one is more likely a shared system prompt than the same session.
        """
        hashes, ends = chain
        if ends:
            for block in reversed(hashes[bisect_left(ends, ends[-1] // 2) :]):
                if block in self._turns:
                    return self._turns[block]
        return None

    def record(self, chain: Chain, endpoint: Endpoint, now: float, previous: Turn | None) -> None:
        """Note an answered turn, in place of its previous one."""
        if previous:
            self._turns.pop(previous.mark, None)
        if (mark := mark_of(chain)) is not None:
            self._turns[mark] = Turn(mark, endpoint, chain.ends[-2], now)
            self._turns.move_to_end(mark)
            if len(self._turns) > self._limit:
                self._turns.popitem(last=False)
