"""Which endpoint each request of a batch should go to."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from epp.api import Endpoint, Endpoints

from ..blocks import Chain
from ..holders import Holders
from .params import NO_LIMIT, BurstParams


@dataclass(slots=True)
class Member:
    """A request in a batch."""

    chain: Chain
    head: int | None
    """The hash of its first minColocateBlocks blocks. None if that is 0, or it has fewer."""
    candidates: Endpoints
    placed_on: Endpoint | None = None

    @property
    def tokens(self) -> int:
        return self.chain.ends[-1]


Unit = list[Member]
"""The members that have the same prompt."""


def place(batch: Sequence[Member], params: BurstParams) -> None:
    """Set `placed_on` of each member that shares its prompt, or its head, with another."""
    by_prompt: dict[int, Unit] = defaultdict(list)
    for member in batch:
        by_prompt[member.chain.hashes[-1]].append(member)
    heads = Counter[int | None](member.head for member in batch if member.head is not None)
    units = [u for u in by_prompt.values() if len(u) > 1 or heads[u[0].head] > 1]
    if units:
        # Copies gain the most, and a long prompt leaves the most for later ones to match.
        units.sort(key=lambda unit: (len(unit) == 1, -unit[0].tokens))
        layout = _Layout(units, params)
        for unit in units:
            layout.add(unit)


class _Layout:
    """What has been placed where, in one batch."""

    def __init__(self, units: Sequence[Unit], params: BurstParams) -> None:
        self._by_tokens = params.balance_by == "tokens"
        self._most_copies = params.max_per_replica
        total = sum(unit[0].tokens if self._by_tokens else len(unit) for unit in units)
        self._fair_share = ceil(total / len({e for unit in units for e in unit[0].candidates}))
        self._load = Counter[Endpoint]()
        self._blocks = Holders[Endpoint]()
        self._heads: dict[int, set[Endpoint]] = defaultdict(set)

    def add(self, unit: Unit) -> None:
        first = unit[0]
        matched = self._blocks.match(first.chain)
        copies = Counter[Endpoint]()
        target = self._with_longest_prefix(first, matched)
        for member in unit:
            if target is None or self._is_full(copies[target]):
                with_room = [e for e in first.candidates if not self._is_full(copies[e])]
                target = min(with_room or first.candidates, key=self._busyness)
            if not self._by_tokens:
                self._load[target] += 1
            elif not copies[target]:
                self._load[target] += first.tokens - matched.get(target, 0)
            copies[target] += 1
            member.placed_on = target
        for endpoint in copies:
            self._blocks.add(endpoint, first.chain.hashes)
        if first.head is not None:
            self._heads[first.head].update(copies)

    def _with_longest_prefix(self, member: Member, matched: dict[Endpoint, int]) -> Endpoint | None:
        if member.head is None:
            return None
        warm = self._heads[member.head]
        options = [e for e in member.candidates if e in warm and self._load[e] < self._fair_share]
        return min(options, key=lambda e: (-matched.get(e, 0), self._busyness(e)), default=None)

    def _is_full(self, copies: int) -> bool:
        return self._most_copies != NO_LIMIT and copies >= self._most_copies

    def _busyness(self, endpoint: Endpoint) -> tuple[int, int, float]:
        # Without the tie-breakers, every batch would begin on the same endpoint.
        return self._load[endpoint], endpoint.in_flight, endpoint.metrics.running
