"""The pool, from an InferencePool or a selector, with its objectives and rewrites."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, TypeVar

from epp.api import Endpoints, Notices, PoolState

from . import objects
from .client import Api
from .objects import POOL_GROUP, Objective, Pod, PoolSpec, Rewrite
from .watch import Resource, Scope, Watch

T = TypeVar("T")
PODS = Resource("pods")
POOLS = Resource("inferencepools", POOL_GROUP)
# On a clash of names, the later one wins.
GROUPS = ("inference.networking.x-k8s.io", "llm-d.ai")
REWRITES = [Resource("inferencemodelrewrites", group, "v1alpha2") for group in GROUPS]
# A cluster may serve either version or both, and one version may hide the other's fields.
OBJECTIVES = [
    *(Resource("inferenceobjectives", group, "v1alpha2") for group in GROUPS),
    Resource("inferenceobjectives", "llm-d.ai", "v1"),
]
# Parsers see only what the proxy hands them, so each works with either.
PROTOCOLS = ("http", "kubernetes.io/h2c")
# A state costs time for each endpoint, so changes to a large pool are taken in batches.
PAUSE_PER_ENDPOINT, LONGEST_PAUSE = 0.0003, 1.0


async def pause_after_change(size: int) -> None:
    await asyncio.sleep(min(size * PAUSE_PER_ENDPOINT, LONGEST_PAUSE))


class ClusterPool:
    """A pool in Kubernetes. `pool` is the name of an InferencePool, or what one would say."""

    def __init__(
        self, api: Api, namespace: str, pool: str | PoolSpec, group: str = POOL_GROUP
    ) -> None:
        self.ready = False
        """Whether the pool exists, can be served, and has had its pods listed."""
        self._notices = Notices(logging.getLogger("epp.kube"))
        self._scope = Scope(api, namespace, self._notices, asyncio.Event())
        self._pool, self._group = pool, group
        self._pools = Watch(
            self._scope, POOLS, objects.read_pool, fieldSelector=f"metadata.name={pool}"
        )
        self._objectives: list[Watch[Objective]] = []
        self._rewrites: list[Watch[Rewrite]] = []
        if isinstance(pool, str):
            read_rewrite = partial(objects.read_rewrite, pool, group)
            self._objectives = [Watch(self._scope, r, objects.read_objective) for r in OBJECTIVES]
            self._rewrites = [Watch(self._scope, r, read_rewrite) for r in REWRITES]
        self._tasks: dict[Watch[Any], asyncio.Task[None]] = {}
        self._selector = ""
        self._pods: Watch[Pod] | None = None
        self._endpoints: Endpoints | None = None

    async def states(self) -> AsyncIterator[PoolState]:
        """The first is empty and comes at once, so that the ports open without the API server."""
        attached: list[Watch[Any]] = [*self._objectives, *self._rewrites]
        try:
            for watch in [self._pools, *attached] if isinstance(self._pool, str) else []:
                self._start(watch)
            while True:
                self._scope.changed.clear()
                spec = self._spec()
                self._follow_pods(spec)
                ready = (
                    spec is not None
                    and self._can_serve(spec)
                    and self._endpoints is not None
                    and all(watch.tried for watch in attached)
                )
                yield self._state(spec) if spec else PoolState()
                self.ready = ready  # only now has the state been taken
                await pause_after_change(len(self._endpoints or ()))
                await self._scope.changed.wait()
        finally:
            for task in self._tasks.values():
                task.cancel()

    def _start(self, watch: Watch[Any]) -> None:
        self._tasks[watch] = asyncio.create_task(watch.run())

    def _spec(self) -> PoolSpec | None:
        if isinstance(self._pool, PoolSpec):
            return self._pool
        if spec := self._pools.items.get(self._pool):
            self._notices.end("pool", f"found the InferencePool {self._pool}")
        elif self._pools.undefined:
            self._not_ready(
                "pool",
                f"the cluster has no CRD {POOLS} with version v1; install the Gateway "
                "API Inference Extension's CRDs, or use --endpoint-selector",
            )
        elif self._pools.listed:
            self._not_ready(
                "pool",
                f"there is no InferencePool {self._pool} in the namespace "
                f"{self._scope.namespace}; create it, or check --pool-name and --pool-namespace",
            )
        return spec

    def _can_serve(self, spec: PoolSpec) -> bool:
        if spec.protocol in PROTOCOLS:
            self._notices.end("protocol")
            return True
        text = f"no parser handles the pool's appProtocol {spec.protocol}"
        self._not_ready("protocol", f"{text}; set it to {' or '.join(PROTOCOLS)}")
        return False

    def _not_ready(self, topic: str, text: str) -> None:
        self._notices.say(topic, f"not ready: {text}", level=logging.ERROR)

    def _follow_pods(self, spec: PoolSpec | None) -> None:
        """After a change of selector, the old endpoints serve until the new ones are listed."""
        if self._pods and (spec is None or spec.selector != self._selector):
            self._tasks.pop(self._pods).cancel()
            self._pods = None
        if spec is None:
            self._endpoints = None
        elif self._pods is None:
            self._selector = spec.selector
            self._pods = Watch(self._scope, PODS, objects.read_pod, labelSelector=spec.selector)
            self._start(self._pods)
        elif self._pods.listed:
            namespace = self._scope.namespace
            self._endpoints = [
                endpoint
                for name, pod in self._pods.items.items()
                for endpoint in pod.endpoints(name, namespace, spec.ports)
            ]
            if self._endpoints:
                self._notices.end("pods", "the pool has ready pods now")
                return
            where = f"{spec.selector} in the namespace {namespace}"
            text = f"no pod matches {where}; check the selector and the pods' labels"
            if self._pods.items:
                text = f"pods match {where}, but none is ready with an active port"
            self._notices.say("pods", text)

    def _state(self, spec: PoolSpec) -> PoolState:
        priorities = {
            name: objective.priority
            for name, objective in self._items(self._objectives)
            if objective.applies_to(str(self._pool), self._group, spec.labels)
        }
        rewrites = dict(self._items(self._rewrites))
        by_age = sorted(rewrites, key=lambda name: (rewrites[name].created, name))
        rules = {name: rewrites[name].rules for name in by_age}
        return PoolState(self._endpoints or (), priorities, rules)

    def _items(self, watches: Sequence[Watch[T]]) -> list[tuple[str, T]]:
        """The objects of one kind, with their names. It logs whether the cluster has the kind."""
        if watches:
            resource = watches[-1].resource
            if all(watch.undefined for watch in watches):
                text = f"the cluster has no CRD {resource}; to use that kind, install it"
                self._notices.say(resource.plural, text, level=logging.INFO)
            else:
                self._notices.end(resource.plural, f"the cluster has {resource.plural} now")
        return [item for watch in watches for item in watch.items.items()]
