"""What every engine of the pool has cached."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from math import inf
from time import perf_counter

from xxhash import xxh3_64_intdigest

from epp.api import CacheTiers, Endpoint

from ..blocks import seed_for
from ..holders import Holders
from .cache import Cache, Level

MAX_ADAPTERS = 10_000
_SLICE = 0.001  # seconds of work before requests get their turn
Held = dict[Level, int]
"""How many tokens from a prompt's start each level holds."""


class Pace:
    """Lets the event loop in during long work."""

    def __init__(self) -> None:
        self._due = 0.0

    async def pause(self) -> None:
        if perf_counter() > self._due:
            await asyncio.sleep(0)
            self._due = perf_counter() + _SLICE


class Stream:
    """The events of one data parallel rank, and how far they have been applied."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.expected = 0
        """The next sequence number."""
        self.digest = 0
        """Of the last batch. If a replay has another under its number, the engine restarted."""
        self.time = -inf
        """Of the last batch, by the engine's clock."""
        self.live = -1
        """The last number that came by subscription and not by replay."""
        self.doubted_at = -inf
        """When the engine last showed that it holds blocks which the index lacks."""
        self.heard = False
        """Whether its events have ever described a block."""
        self.gone = False
        """Whether its endpoint has left the pool."""


class Index:
    """The blocks that each endpoint has cached, according to its events."""

    def __init__(self) -> None:
        self.holders = Holders[Level]()
        self.streams: dict[Endpoint, dict[int, Stream]] = {}
        """By rank, for each endpoint of the pool."""
        self._adapters: dict[str, None] = {}
        self._retired: list[Cache] = []
        self._to_sweep = asyncio.Event()
        self.size = 0
        """Engine blocks, those that wait to be swept included."""

    def stream(self, endpoint: Endpoint, rank: int) -> Stream | None:
        ranks = self.streams.get(endpoint)
        if ranks is not None and rank not in ranks:
            ranks[rank] = Stream(Cache(self.holders))
        return None if ranks is None else ranks[rank]

    def drop(self, endpoint: Endpoint) -> None:
        for stream in self.streams.pop(endpoint, {}).values():
            stream.gone = True
            self.empty(stream)

    def forget(self, endpoint: Endpoint) -> None:
        """As if nothing had been heard from an endpoint that stays in the pool."""
        self.drop(endpoint)
        self.streams[endpoint] = {}

    def empty(self, stream: Stream) -> None:
        """It stops matching at once. Its memory is freed by `sweep`."""
        if stream.cache.unit:
            self._retired.append(stream.cache)
            self._to_sweep.set()
        stream.cache = Cache(self.holders)

    async def sweep(self, report: Callable[[int], None]) -> None:
        pace = Pace()
        while True:
            self._to_sweep.clear()
            while self._retired:
                cache = self._retired[0]
                for _ in self.counted(cache, cache.drain()):
                    await pace.pause()
                self._retired.pop(0)
                report(self.size)
            await self._to_sweep.wait()

    def counted(self, cache: Cache, steps: Iterator[None]) -> Iterator[None]:
        """Run steps that change a cache, and bring `size` up to date after each."""
        more = True
        while more:
            before = len(cache.blocks)
            more = next(steps, False) is None  # a step yields None, so False marks the end
            self.size += len(cache.blocks) - before
            yield

    def note_adapter(self, name: str) -> None:
        self._adapters.pop(name, None)
        self._adapters[name] = None
        if len(self._adapters) > MAX_ADAPTERS:
            del self._adapters[next(iter(self._adapters))]

    def adapter_among(self, *names: str) -> str:
        """The first that is known to be an adapter, if any is."""
        return next((name for name in names if name in self._adapters), "")

    def look_up(self, prompt: bytes, model: str, salt: str) -> Held:
        # Events do not name the base model, which may have several names.
        seed = seed_for(self.adapter_among(model), salt)
        units = {stream.cache.unit for ranks in self.streams.values() for stream in ranks.values()}
        held: Held = {}
        for unit in units - {0}:
            held |= self.holders.walk(_blocks(prompt, seed, unit))
        return held

    def weigh(self, held: Held, weights: Sequence[float]) -> dict[Endpoint, int]:
        """Each endpoint's tokens, each weighed by the fastest tier that serves it."""
        matched: dict[Endpoint, int] = {}
        caches = ((e, s.cache) for e, ranks in self.streams.items() for s in ranks.values())
        for endpoint, cache in caches if held else ():
            if cache.levels[-1] not in held:
                continue
            worth, reached = 0.0, 0
            for level, weight in zip(cache.levels, weights, strict=True):
                end = held.get(level, 0)
                worth, reached = worth + weight * (end - reached), end
            if round(worth) > matched.get(endpoint, 0):
                matched[endpoint] = round(worth)
        return matched

    def tiers(self, prompts: Sequence[Held], endpoint: Endpoint) -> CacheTiers | None:
        """Of its rank that holds the most. None if its events have never described a block."""
        streams = self.streams.get(endpoint, {}).values()
        ranks = [_tiers(prompts, stream.cache) for stream in streams if stream.heard]
        return max(ranks, key=lambda tiers: tiers.anywhere, default=None)


def _tiers(prompts: Sequence[Held], cache: Cache) -> CacheTiers:
    levels = cache.levels[0], *cache.offloaded.values(), cache.levels[-1]
    return CacheTiers(*(sum(held.get(level, 0) for held in prompts) for level in levels))


def _blocks(prompt: bytes, key: int, unit: int) -> Iterator[tuple[int, int]]:
    """Lazily, since a walk stops at the first block that nobody holds."""
    for end in range(unit, len(prompt) // 4 + 1, unit):
        key = xxh3_64_intdigest(prompt[(end - unit) * 4 : end * 4], key)
        yield key, end
