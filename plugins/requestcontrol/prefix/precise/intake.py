"""Applies batches of events in order, and notices gaps and restarts."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from math import inf

from xxhash import xxh3_64_intdigest

from epp.api import Host, Notices

from .events import Batch, Cleared, Malformed, Stored, decode_batch, decode_event
from .index import Index, Pace, Stream
from .metrics import IndexMetrics
from .params import PreciseParams

# Tokens short of a whole unit are kept with their block, so this bounds a block's memory.
MAX_GROUPED_TOKENS = 64
_WARN_EVERY = 60

Replay = Callable[[int], AsyncGenerator[tuple[int, bytes], None]]
"""Yields numbered batches from a number on. It raises `OSError` if the engine does not answer."""


class Intake:
    """The way from the feed into the index, which keeps each stream's batches in order."""

    def __init__(
        self, index: Index, params: PreciseParams, host: Host, metrics: IndexMetrics
    ) -> None:
        self.metrics = metrics
        self._index, self._host = index, host
        self._unit = min(params.token_processor_config.block_size_tokens, MAX_GROUPED_TOKENS)
        self._max_blocks = params.indexer_config.max_blocks
        self.pace = Pace()
        self._notices = Notices(host.log, host.now)

    def warn(self, message: str) -> None:
        self._notices.say_every(_WARN_EVERY, "events", f"KV events: {message}")

    def decode(self, payload: bytes) -> Batch | None:
        """One that is skipped shows as a gap when the next arrives."""
        try:
            return decode_batch(payload)
        except Malformed as error:
            self._malformed(error)
            return None

    async def receive(
        self, stream: Stream, number: int, payload: bytes, batch: Batch, replay: Replay
    ) -> None:
        if number < stream.expected and (number <= stream.live or batch.time > stream.time):
            self._restart(stream)
        if number > stream.expected:
            await self.catch_up(stream, replay)
        stream.live = number
        if number >= stream.expected:  # or a replay has brought it already
            await self._apply(stream, number, payload, batch, "applied")

    async def catch_up(self, stream: Stream, replay: Replay) -> None:
        try:
            if not await self._replay(stream, replay):
                self._restart(stream)
                await self._replay(stream, replay)
        except OSError:
            pass  # what is missing then counts as a gap

    async def _replay(self, stream: Stream, replay: Replay) -> bool:
        """False if the engine does not know the last batch that was applied."""
        last = stream.expected - 1
        same_engine = last < 0
        async with aclosing(replay(max(last, 0))) as batches:
            async for number, payload in batches:
                if number == last and xxh3_64_intdigest(payload) != stream.digest:
                    return False
                same_engine = True
                if number >= stream.expected and (batch := self.decode(payload)):
                    await self._apply(stream, number, payload, batch, "replayed")
        return same_engine

    async def _apply(
        self, stream: Stream, number: int, payload: bytes, batch: Batch, outcome: str
    ) -> None:
        if number > stream.expected:
            self._lose(stream, "gap")
        stream.expected, stream.time = number + 1, batch.time
        stream.digest = xxh3_64_intdigest(payload)
        try:
            await self._apply_events(stream, batch)
            self.metrics.batch(outcome)
        except Malformed as error:
            self._malformed(error)
            self._lose(stream, "malformed")
        except asyncio.CancelledError:
            self._lose(stream, "gap")
            raise
        await self.pace.pause()

    async def _apply_events(self, stream: Stream, batch: Batch) -> None:
        index, metrics = self._index, self.metrics
        for raw in batch.events:
            await self.pace.pause()
            event, cache = decode_event(raw), stream.cache
            if event is None or stream.gone:
                continue
            if isinstance(event, Cleared):
                self._reset(stream, "cleared")
                continue
            before, spare_before = len(cache.blocks), cache.spare_removals
            if isinstance(event, Stored):
                if event.lora_name:
                    index.note_adapter(event.lora_name)
                steps = cache.store(event, self._unit, lambda: self._max_blocks - index.size)
            else:
                steps = cache.remove(event)
            for _ in index.counted(cache, steps):
                await self.pace.pause()
                if stream.gone:
                    return
            change = len(cache.blocks) - before
            (metrics.admissions if change > 0 else metrics.evictions).add(abs(change))
            if not isinstance(event, Stored):
                spare = cache.spare_removals - spare_before
                metrics.suppressed.add(spare)
                metrics.forwarded.add(len(event.block_hashes) - spare)
            metrics.size.set(index.size)
            stream.heard |= bool(cache.unit)
            if cache.missed:
                cache.missed, stream.doubted_at = False, self._host.now()

    def _malformed(self, error: Malformed) -> None:
        self.metrics.batch("malformed")
        self.warn(f"{error}; check that only vLLM or SGLang publish here")

    def _reset(self, stream: Stream, reason: str) -> None:
        self._index.empty(stream)
        stream.doubted_at = -inf
        self.metrics.reset(reason)

    def _restart(self, stream: Stream) -> None:
        self._reset(stream, "restart")
        stream.expected, stream.live = 0, -1

    def _lose(self, stream: Stream, reason: str) -> None:
        """A missed removal would leave its block in the index for good, so all of them go."""
        self._reset(stream, reason)
        stream.doubted_at = self._host.now()
