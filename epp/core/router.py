"""Holds the pipeline that is in use, and keeps its plugins running and informed."""

import asyncio

from epp.api import Endpoints

from .flow.queue import Queue
from .pipeline import Pipeline
from .runtime import Runtime
from .steps import Step


class Router:
    """Create it on the event loop, and `close` it."""

    def __init__(self, runtime: Runtime, pipeline: Pipeline) -> None:
        self.runtime = runtime
        self.pipeline = pipeline
        self.queue = Queue(runtime, pipeline.flow)
        self._tasks = [asyncio.create_task(_run(step)) for step in pipeline.hooks.run]
        self._pool_changed(runtime.pool.endpoints, ())
        runtime.pool.listeners.append(self._pool_changed)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2)

    def _pool_changed(self, added: Endpoints, removed: Endpoints) -> None:
        hooks = self.pipeline.hooks
        for steps, endpoints in ((hooks.endpoint_removed, removed), (hooks.endpoint_added, added)):
            for step in steps:
                for endpoint in endpoints:
                    step.attempt(endpoint)


async def _run(step: Step) -> None:
    try:
        await step.method()
    except Exception as error:
        step.failed(error)
