"""Holds the pipeline that is in use, and keeps its plugins running and informed."""

import asyncio

from epp.api import Endpoints

from .flow.metrics import FlowMetrics
from .flow.queue import AFTER_SCRAPE, Queue
from .replicas.wire import plugin_name
from .runtime import Runtime
from .scheduling.pipeline import Pipeline
from .steps import Step, contained


class PipelineRunner:
    """The pipeline that is in use, with its plugins' background work and the queue before it.

    Create it on the event loop, `start` it, and `close` it in the end.
    """

    def __init__(self, runtime: Runtime, pipeline: Pipeline) -> None:
        self.runtime = runtime
        self.pipeline = pipeline
        metrics = FlowMetrics(runtime.telemetry, runtime.pool_name)
        self.queue = Queue(
            pipeline.flow, runtime.pool, runtime.now, metrics, runtime.max_held_bytes
        )

    def start(self) -> None:
        """Have the queue and the plugins follow the pool, and start the plugins' own work."""
        pool = self.runtime.pool
        pool.listeners += [self.queue.pool_changed, self._pool_changed]
        pool.health.on_change = self.queue.health_changed
        pool.on_report = lambda: self.queue.wake(AFTER_SCRAPE)
        self.runtime.telemetry.samplers.append(self.queue.sample)
        self._start_plugins()

    async def install(self, pipeline: Pipeline) -> None:
        """Use it for new requests. Those under way end with the pipeline they began with."""
        # First, so that the new plugins find the old ones' sockets free.
        await self._stop(leave=pipeline.link is None)
        retired, plugins = _identities(self.pipeline), _identities(pipeline)
        self.pipeline = pipeline
        self.queue.use(pipeline.flow)
        for name, kind in retired - plugins:
            self.runtime.pool.health.dismiss(plugin_name(kind, name))
        for key in [key for key in self.runtime.kept if key[:2] not in plugins]:
            del self.runtime.kept[key]
        self._start_plugins()

    def _start_plugins(self) -> None:
        self._tasks = [asyncio.create_task(_run(step)) for step in self.pipeline.hooks.run]
        self._pool_changed(self.runtime.pool.endpoints, ())
        link = self.pipeline.link
        self._sync = self.runtime.replicas.start(link, self.queue.wake) if link else None

    async def close(self) -> None:
        await self._stop(leave=True)

    async def _stop(self, leave: bool) -> None:
        if self._sync:
            self._sync.cancel()
            await asyncio.wait([self._sync], timeout=2)
            if leave:
                await self.runtime.replicas.leave()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)

    def _pool_changed(self, added: Endpoints, removed: Endpoints) -> None:
        hooks = self.pipeline.hooks
        for steps, endpoints in ((hooks.endpoint_removed, removed), (hooks.endpoint_added, added)):
            for step in steps:
                for endpoint in endpoints:
                    step.call_or_skip(endpoint)


def _identities(pipeline: Pipeline) -> set[tuple[str, str]]:
    return {(plugin.name, plugin.host.type) for plugin in pipeline.plugins.values()}


async def _run(step: Step) -> None:
    try:
        await contained(step.method())
    except Exception as error:
        step.failed(error)
