"""Chooses where the pool comes from."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from epp.api import Discovery, PoolState
from epp.base.usage import UsageError, flag
from epp.kube.client import Api, connect
from epp.kube.credentials import NoCluster
from epp.kube.discovery import ClusterPool
from epp.kube.objects import PoolSpec

from .settings import Settings
from .static_endpoints import static_pool

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolSource:
    """The pool's states, whether it is known yet, and the Kubernetes client if there is one."""

    states: AsyncIterator[PoolState]
    ready: Callable[[], bool] = lambda: True
    api: Api | None = None


async def open_source(
    settings: Settings, discovery: Discovery | None, stack: AsyncExitStack
) -> PoolSource:
    wanted = cluster_pool(settings, bool(discovery), partial(log.warning, "%s"))
    if discovery:
        return PoolSource(discovery.discover())
    if wanted is None:
        return PoolSource(static_pool(settings.endpoints, settings.pool_namespace))
    try:
        api = await stack.enter_async_context(connect())
    except NoCluster as error:
        raise UsageError(f"{error}. Without a cluster, give --endpoints HOST:PORT,...") from None
    pool = ClusterPool(api, settings.pool_namespace, wanted, settings.pool_group)
    return PoolSource(pool.states(), lambda: pool.ready, api)


def cluster_pool(
    settings: Settings, discovers: bool, warn: Callable[[str], None]
) -> str | PoolSpec | None:
    """The pool to watch in Kubernetes, or None if the endpoints come from elsewhere.

    `discovers` says whether the config has a discovery plugin.
    """
    if discovers and settings.endpoints:
        raise UsageError("give --endpoints or the config's dataLayer.discovery, not both")
    if not discovers and not settings.endpoints:
        return _wanted_pool(settings)
    if settings.endpoint_selector:
        other = "the config's dataLayer.discovery" if discovers else flag("endpoints")
        warn(f"--endpoint-selector has no effect with {other}")
    for name in ("ha_enable_leader_election", "metrics_endpoint_auth"):
        if name in settings.model_fields_set and getattr(settings, name):
            warn(f"{flag(name)} has no effect: the endpoints are not from Kubernetes")
    return None


def _wanted_pool(settings: Settings) -> str | PoolSpec:
    if settings.pool_name and settings.endpoint_selector:
        raise UsageError("give --pool-name or --endpoint-selector, not both")
    if settings.pool_name:
        return settings.pool_name
    if not settings.endpoint_selector:
        raise UsageError(
            "no model servers were named: give --endpoints HOST:PORT,..., --pool-name, "
            "--endpoint-selector or a config with dataLayer.discovery. "
            "To look around first, run epp demo"
        )
    ports = tuple(dict.fromkeys(settings.endpoint_target_ports))
    if not ports:
        raise UsageError("--endpoint-selector needs --endpoint-target-ports, such as 8000")
    return PoolSpec(settings.endpoint_selector, ports)
