"""One engine's cache, as its events describe it."""

from collections.abc import Callable, Iterator

from msgspec import Struct, msgpack
from xxhash import xxh3_64_intdigest

from ..blocks import seed_for
from ..holders import Holders
from .events import Hash, Removed, Stored, packed_tokens

TIERS = 3  # the accelerator, host memory, anything slower
_TIER_OF = {"GPU": 0, "CPU": 1, "CPU_PINNED": 1}
# Other groups, such as a sliding window's, drop blocks that a hit does not need.
_WHOLE_PREFIX = (None, "full_attention", "mla_attention", "sink_full_attention")
_COUNT_BITS = 32
_STEP = 256  # blocks between two chances for the event loop

Level = tuple["Cache", int]
"""A part of a cache that holds blocks in the shared index."""


def _tier(medium: str | None) -> int:
    return _TIER_OF.get((medium or "GPU").upper(), TIERS - 1)


def _copies(counts: int, tier: int) -> int:
    return (counts >> _COUNT_BITS * tier) % (1 << _COUNT_BITS)


def _best_tier(counts: int) -> int:
    return ((counts & -counts).bit_length() - 1) // _COUNT_BITS if counts else TIERS


class _Block(Struct, gc=False):
    """One block that an engine has stored."""

    key: int
    """Our hash of the prompt, up to the last whole unit."""
    rest: bytes
    """The tokens after that. Only a block with none can be matched."""
    counts: int = 0
    """References in each tier, `_COUNT_BITS` bits apiece."""


class Cache:
    """One rank's KV cache, as its events describe it.

    The methods that are generators do a bounded piece of work between yields.
    """

    def __init__(self, holders: Holders[Level]) -> None:
        self.blocks: dict[Hash, _Block] = {}
        """By the engine's hash, which serves only to find parents and removals."""
        self.unit = 0
        """The tokens that one of our hashes covers: whole blocks of the engine. 0 until known."""
        self.levels = [(self, tier) for tier in range(TIERS)]
        """Each holds what is in one tier or a faster one."""
        self.offloaded = {tier: (self, -tier) for tier in range(1, TIERS)}
        """For each tier but the first, only what it holds. The minus keeps these keys apart."""
        self.missed = False
        """Set when a stored block could not be indexed."""
        self.spare_removals = 0
        """How many removals left another copy of their block in the same tier."""
        self._holders = holders
        self._group: int | None = None
        self._counts: dict[int, int] = {}  # by our hash, which several of the engine's may share

    def store(self, event: Stored, min_unit: int, room: Callable[[], int]) -> Iterator[None]:
        """Add blocks while the index has `room` for them."""
        size, hashes, tokens = event.block_size, event.block_hashes, packed_tokens(event)
        whole = bool(tokens) and len(tokens) == len(hashes) * size * 4
        if not self.unit and whole and event.kv_cache_spec_kind in _WHOLE_PREFIX:
            self.unit, self._group = -(-min_unit // size) * size, event.group_idx or 0
        if (event.group_idx or 0) != self._group or self._reports_reuse(event):
            return
        one, limit = 1 << _COUNT_BITS * _tier(event.medium), len(self.blocks) + room()
        parent, extras = self._parent(event), _extras(event)
        for index, name in enumerate(hashes):
            block = self.blocks.get(name)
            # An offloaded copy may come without tokens, and is then known by its hash alone.
            if block is None and whole:
                if parent and len(self.blocks) < limit:
                    own = tokens[index * size * 4 : (index + 1) * size * 4]
                    block = self._child(parent, own, extras.get(index))
                if block:
                    self.blocks[name] = block
                else:
                    self.missed = True
            if block:
                self._count(block, one)
            parent = block
            if index % _STEP == _STEP - 1:
                yield
                limit = len(self.blocks) + room()

    def remove(self, event: Removed) -> Iterator[None]:
        if (event.group_idx if isinstance(event.group_idx, int) else 0) != self._group:
            return
        tier = _tier(event.medium)
        for index, name in enumerate(event.block_hashes):
            block = self.blocks.get(name)
            if block and (copies := _copies(block.counts, tier)):
                self.spare_removals += copies > 1
                self._count(block, -(1 << _COUNT_BITS * tier))
                if not block.counts:
                    del self.blocks[name]
            if index % _STEP == _STEP - 1:
                yield

    def drain(self) -> Iterator[None]:
        """Take everything out of the shared index."""
        while self.blocks:
            _, block = self.blocks.popitem()
            self._count(block, -block.counts)
            if not len(self.blocks) % _STEP:
                yield
        for level in *self.levels, *self.offloaded.values():
            self._holders.release(level)

    def _reports_reuse(self, event: Stored) -> bool:
        """Whether it only repeats a prompt's start that the accelerator already holds.

        On request, vLLM reports a cache hit so, and no removal will answer it. A true second
        copy can look the same, but to forget a block early is better than to keep it for good.
        """
        if event.parent_block_hash is not None or _tier(event.medium):
            return False
        blocks = map(self.blocks.get, event.block_hashes)
        return all(block and _best_tier(block.counts) == 0 for block in blocks)

    def _parent(self, event: Stored) -> _Block | None:
        if event.parent_block_hash is not None:
            return self.blocks.get(event.parent_block_hash)
        # An adapter that is only numbered cannot be matched, but must not pass for the model.
        adapter = event.lora_name or (f"\0{event.lora_id}" if event.lora_id else "")
        return _Block(seed_for(adapter, _salt(event)), b"")

    def _child(self, parent: _Block, tokens: bytes, extra: bytes | None) -> _Block | None:
        key = xxh3_64_intdigest(extra, parent.key) if extra else parent.key
        tokens = parent.rest + tokens
        if len(tokens) == self.unit * 4:
            return _Block(xxh3_64_intdigest(tokens, key), b"")
        return _Block(key, tokens) if len(tokens) < self.unit * 4 else None

    def _count(self, block: _Block, change: int) -> None:
        block.counts += change
        if block.rest:
            return
        before = self._counts.pop(block.key, 0)
        if after := before + change:
            self._counts[block.key] = after
        was, now, keys = _best_tier(before), _best_tier(after), (block.key,)
        for level in self.levels[now:was]:
            self._holders.add(level, keys)
        for level in self.levels[was:now]:
            self._holders.remove(level, keys)
        if (before | after) >> _COUNT_BITS:
            for tier, level in self.offloaded.items():
                (self._holders.add if _copies(after, tier) else self._holders.remove)(level, keys)


def _own_keys(event: Stored, keys: list[object] | None) -> list[object]:
    """vLLM repeats the adapter at the head of every block's extra keys."""
    return (keys[1:] if keys[0] == event.lora_name else keys) if keys else []


def _salt(event: Stored) -> str:
    if isinstance(event.cache_salt, str):
        return event.cache_salt
    keys = _own_keys(event, event.extra_keys[0]) if event.extra_keys else []
    return next((key for key in keys if isinstance(key, str)), "")


def _extras(event: Stored) -> dict[int, bytes]:
    """What else sets blocks apart, such as the image behind placeholder tokens."""
    found = {}
    for index, given in enumerate(event.extra_keys or ()):
        if given and (keys := _own_keys(event, given)):
            if index == 0 and event.parent_block_hash is None and keys == [_salt(event)]:
                continue
            found[index] = msgpack.encode(keys)
    return found
