"""Which endpoints hold which blocks."""

from collections.abc import Hashable, Iterable
from itertools import compress
from typing import Generic, TypeVar

from .blocks import Chain

# One dict of a million blocks stalls the event loop for tens of milliseconds when it resizes.
_SHARDS = 64
_BITS = bytes.maketrans(b"01", b"\0\1")

H = TypeVar("H", bound=Hashable)  # an endpoint, or a part of one


class Holders(Generic[H]):
    """Who holds each block, as a bit mask, so that a match costs one lookup a block."""

    def __init__(self) -> None:
        self._masks: list[dict[int, int]] = [{} for _ in range(_SHARDS)]
        self._bits: dict[H, int] = {}
        self._endpoints: list[H] = []  # by bit position; a freed one keeps its last owner
        self._free: list[int] = []

    def __len__(self) -> int:
        return sum(map(len, self._masks))

    def add(self, endpoint: H, hashes: Iterable[int]) -> None:
        bit, masks = self._bits.get(endpoint) or self._enrol(endpoint), self._masks
        for block in hashes:
            shard = masks[block % _SHARDS]
            # Most blocks have one holder, and then share its int.
            shard[block] = shard[block] | bit if block in shard else bit

    def remove(self, endpoint: H, hashes: Iterable[int]) -> None:
        bit, masks = self._bits.get(endpoint, 0), self._masks
        for block in hashes:
            shard = masks[block % _SHARDS]
            if others := shard.pop(block, 0) & ~bit:
                shard[block] = others

    def release(self, endpoint: H) -> None:
        """Free the bit of an endpoint whose blocks have all been removed."""
        if bit := self._bits.pop(endpoint, 0):
            self._free.append(bit.bit_length() - 1)

    def match(self, chain: Chain) -> dict[H, int]:
        """How many tokens each endpoint holds, from the start and without a gap."""
        return self.walk(zip(chain.hashes, chain.ends, strict=True))

    def walk(self, blocks: Iterable[tuple[int, int]]) -> dict[H, int]:
        """As `match`, for blocks given as pairs of a hash and the token at which it ends."""
        matched: dict[H, int] = {}
        masks, alive, reached = self._masks, -1, 0
        for block, end in blocks:
            still = alive & masks[block % _SHARDS].get(block, 0)
            if still != alive and reached:
                matched.update(dict.fromkeys(self._members(alive ^ still), reached))
            if not still:
                return matched
            alive, reached = still, end
        if reached:
            matched.update(dict.fromkeys(self._members(alive), reached))
        return matched

    def _members(self, mask: int) -> Iterable[H]:
        if mask.bit_count() == 1:
            return (self._endpoints[mask.bit_length() - 1],)
        return compress(self._endpoints, f"{mask:b}".encode()[::-1].translate(_BITS))

    def _enrol(self, endpoint: H) -> int:
        if self._free:
            position = self._free.pop()
            self._endpoints[position] = endpoint
        else:
            position = len(self._endpoints)
            self._endpoints.append(endpoint)
        self._bits[endpoint] = 1 << position
        return 1 << position
