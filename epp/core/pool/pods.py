"""The pods that plugins follow, which may lie outside the pool."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from epp.api import Endpoints, LabelSelector, Pod

from .endpoints import Pool

PodLists = AsyncGenerator[Sequence[Pod], None]


class PodWatches:
    """What serves `Host.watch_pods`."""

    def __init__(self, pool: Pool) -> None:
        self.source: Callable[[str], PodLists] = self._from_pool
        """In Kubernetes mode, it is replaced before any plugin runs."""
        self._pool = pool
        self._listed: set[str] = set()
        self._watched: list[str] = []
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        """Whether every selector that is watched has been listed, for this config or an earlier."""
        return self._listed.issuperset(self._watched)

    async def watch(self, selector: str) -> PodLists:
        self._watched.append(selector)
        try:
            async with aclosing(self.source(selector)) as lists:
                async for pods in lists:
                    self._listed.add(selector)
                    yield pods
        finally:
            self._watched.remove(selector)

    def pool_changed(self, added: Endpoints, removed: Endpoints) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _from_pool(self, selector: str) -> PodLists:
        """Without Kubernetes, each of the pool's endpoints stands for a pod that is ready."""
        matches = LabelSelector.parse(selector).matches
        while True:
            changed = self._changed
            yield [Pod(e.labels, ready=True) for e in self._pool.endpoints if matches(e.labels)]
            await changed.wait()
