"""How much of one endpoint's cache is spoken for, by running requests and pausing sessions."""

from collections import OrderedDict
from dataclasses import dataclass

from ..prefix.blocks import Chain

MAX_LEASES = 1000  # on one endpoint; past it the oldest ends early


@dataclass(frozen=True, slots=True)
class Claim:
    """What one request needs of a cache."""

    chains: list[Chain]
    unshared: int
    """Tokens that no block names: its output, and any prompt past the matching limit."""


class Claims:
    """The claims on one endpoint. A block that several of them share counts once.

    A lease is a claim that outlasts its request, until a time or the session's next turn.
    """

    def __init__(self) -> None:
        self._tokens = 0
        self._users: dict[int, int] = {}  # how many claims name it, by hash
        self._leases: OrderedDict[int, tuple[float, Claim]] = OrderedDict()  # oldest first

    def tokens(self, now: float) -> int:
        while self._leases:
            mark, (until, _) = next(iter(self._leases.items()))
            if until > now:
                break
            self.end_lease(mark)
        return self._tokens

    def shared(self, chains: list[Chain]) -> int:
        """How many of their tokens are claimed already."""
        total = 0
        for hashes, ends in chains:
            reached = 0
            for block, end in zip(hashes, ends, strict=True):
                if block not in self._users:
                    break
                reached = end
            total += reached
        return total

    def add(self, claim: Claim) -> None:
        self._count(claim, 1)

    def remove(self, claim: Claim) -> None:
        self._count(claim, -1)

    def lease(self, mark: int, claim: Claim, until: float) -> None:
        """Keep an added claim for the session with this mark, in place of removing it."""
        self.end_lease(mark)
        self._leases[mark] = until, claim
        if len(self._leases) > MAX_LEASES:
            self.end_lease(next(iter(self._leases)))

    def end_lease(self, mark: int) -> None:
        if lease := self._leases.pop(mark, None):
            self.remove(lease[1])

    def _count(self, claim: Claim, change: int) -> None:
        users, tokens = self._users, claim.unshared
        for hashes, ends in claim.chains:
            start = 0
            for block, end in zip(hashes, ends, strict=True):
                before = users.pop(block, 0)
                if after := before + change:
                    users[block] = after
                if not (before and after):  # its first user, or its last
                    tokens += end - start
                start = end
        self._tokens += change * tokens
