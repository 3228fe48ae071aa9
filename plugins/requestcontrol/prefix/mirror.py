"""A guess at each engine's prefix cache, made from what was sent to it."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import count

from epp.api import Endpoint

from .blocks import Chain
from .holders import Holders

# The whole index, shared equally among endpoints. A block takes about 250 bytes.
MAX_BLOCKS = 1_000_000


class _Cache:
    """The blocks that one endpoint is thought to have. Each is either pinned or idle."""

    def __init__(self) -> None:
        self.idle: OrderedDict[int, int] = OrderedDict()  # tokens by hash, oldest first
        self.pinned: dict[int, int] = {}  # how many running requests use it, by hash
        self.tokens = 0
        self.running = 0
        self.running_tokens = 0


@dataclass(slots=True)
class Pin:
    """A running request's hold on its blocks, to be given back to `Mirror.unpin`."""

    endpoint: Endpoint
    cache: _Cache
    chains: list[Chain]
    unmatched: int


class Mirror:
    """A guess at every endpoint's prefix cache, from the prompts that were sent to it.

    As in an engine, a running request's blocks are never evicted, and start to age when it ends.
    """

    def __init__(self, max_blocks: int = MAX_BLOCKS) -> None:
        self.holders = Holders[Endpoint]()
        self._max_blocks = max_blocks
        self._caches: dict[Endpoint, _Cache] = {}
        self._fillers = count(-1, -1)  # hashes are never negative

    def track(self, endpoint: Endpoint) -> None:
        if endpoint in self._caches:  # as after each reload
            return
        self._caches[endpoint] = _Cache()
        # Every share has shrunk, and an idle endpoint would otherwise keep its old one.
        share = self._max_blocks // len(self._caches)
        for other, cache in self._caches.items():
            if len(cache.idle) + len(cache.pinned) > share:
                self._trim(other, cache, cache.tokens)

    def drop(self, endpoint: Endpoint) -> None:
        if cache := self._caches.pop(endpoint, None):
            self.holders.remove(endpoint, [*cache.idle, *cache.pinned])
            self.holders.release(endpoint)

    def running(self, endpoint: Endpoint) -> tuple[int, int]:
        """How many requests have pins there, and their prompts' tokens. Shared ones count once."""
        cache = self._caches.get(endpoint)
        return (cache.running, cache.running_tokens) if cache else (0, 0)

    def store(self, endpoint: Endpoint, chain: Chain, capacity: int, filler: int = 0) -> None:
        """Note that the endpoint has just used the chain, and `filler` more tokens after it."""
        cache = self._caches.get(endpoint)
        if cache is None:
            return
        self._fill(cache, filler)
        idle, pinned, added = cache.idle, cache.pinned, []
        # Tail first, as engines free blocks: a prompt's start is then the last part to go.
        hashes, ends = chain
        for index in range(len(hashes) - 1, -1, -1):
            block = hashes[index]
            if block in idle:
                idle.move_to_end(block)
            elif block not in pinned:
                idle[block] = size = ends[index] - (ends[index - 1] if index else 0)
                cache.tokens += size
                added.append(block)
        self.holders.add(endpoint, added)
        self._trim(endpoint, cache, capacity)

    def pin(
        self, endpoint: Endpoint, chains: list[Chain], unmatched: int, capacity: int
    ) -> Pin | None:
        """Note that a request has started there. `unmatched` are its tokens past the chains."""
        cache = self._caches.get(endpoint)
        if cache is None:
            return None
        idle, pinned, added = cache.idle, cache.pinned, []
        newly_pinned = were_idle = 0
        for hashes, ends in chains:
            start = 0
            for block, end in zip(hashes, ends, strict=True):
                if block in pinned:
                    pinned[block] += 1
                else:
                    pinned[block] = 1
                    newly_pinned += end - start
                    if block in idle:
                        were_idle += idle.pop(block)
                    else:
                        added.append(block)
                start = end
        cache.tokens += newly_pinned - were_idle
        cache.running += 1
        cache.running_tokens += newly_pinned + unmatched
        self.holders.add(endpoint, added)
        self._trim(endpoint, cache, capacity)
        return Pin(endpoint, cache, chains, unmatched)

    def unpin(self, pin: Pin, capacity: int, filler: int = 0) -> None:
        """Note that the request has ended, and left `filler` more tokens after its chains."""
        cache = pin.cache
        if self._caches.get(pin.endpoint) is not cache:  # it left the pool, and may be back
            return
        self._fill(cache, filler)
        idle, pinned, freed = cache.idle, cache.pinned, 0
        for hashes, ends in pin.chains:
            for index in range(len(hashes) - 1, -1, -1):  # tail first
                block = hashes[index]
                if others := pinned.pop(block) - 1:
                    pinned[block] = others
                else:
                    idle[block] = size = ends[index] - (ends[index - 1] if index else 0)
                    freed += size
        cache.running -= 1
        cache.running_tokens -= freed + pin.unmatched
        self._trim(pin.endpoint, cache, capacity)

    def _fill(self, cache: _Cache, tokens: int) -> None:
        if tokens:
            cache.idle[next(self._fillers)] = tokens
            cache.tokens += tokens

    def _trim(self, endpoint: Endpoint, cache: _Cache, capacity: int) -> None:
        idle, evicted = cache.idle, []
        most_idle = self._max_blocks // len(self._caches) - len(cache.pinned)
        while idle and (cache.tokens > capacity or len(idle) > most_idle):
            block, size = idle.popitem(last=False)
            cache.tokens -= size
            evicted.append(block)
        self.holders.remove(endpoint, evicted)
