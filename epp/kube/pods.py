"""Pods that a plugin follows by a selector of its own."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence

from epp.api import Notices, Pod

from .client import Api
from .discovery import PODS, pause_after_change
from .objects import read_pod
from .watch import Scope, Watch


async def follow_pods(
    api: Api, namespace: str, selector: str
) -> AsyncGenerator[Sequence[Pod], None]:
    """The pods that match and are not being deleted, once listed and after each change."""
    scope = Scope(api, namespace, Notices(logging.getLogger("epp.kube")), asyncio.Event())
    pods = Watch(scope, PODS, read_pod, labelSelector=selector)
    watching = asyncio.create_task(pods.run())
    try:
        while True:
            await scope.changed.wait()
            scope.changed.clear()
            if pods.listed:
                yield [Pod(pod.labels, ready=bool(pod.ip)) for pod in pods.items.values()]
                await pause_after_change(len(pods.items))
    finally:
        watching.cancel()
