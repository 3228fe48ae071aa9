"""Wires the parts into a running picker."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, TypeVar

import uvloop

from epp.admin.health import health_methods
from epp.admin.loop_lag import LoopLagMonitor
from epp.admin.status import Status
from epp.admin.web import application
from epp.api import WatchedFile
from epp.base.usage import UsageError
from epp.core.loading.builder import build_pipeline
from epp.core.metrics.shadow import ShadowTally
from epp.core.pool.checks import HealthChecks
from epp.core.pool.discovery import DiscoveryFollower
from epp.core.pool.scraper import Scraper
from epp.core.runner import PipelineRunner
from epp.core.runtime import Runtime
from epp.core.scheduling.pipeline import Pipeline
from epp.core.steps import describe_failure
from epp.envoy.hosts import lists_hosts
from epp.extproc.budget import BodyBudget
from epp.extproc.options import Options
from epp.extproc.service import ExtProcService
from epp.extproc.transports.grpcio import add_unary, grpc_server
from epp.kube.access import Authorizer
from epp.kube.client import Api
from epp.kube.lease import HANDOVER, Election
from epp.kube.pods import follow_pods

from . import configuration, reload, tracing
from .access import ServerAccess
from .certificates import metrics_certificate
from .eds import HostPublisher
from .effective import public_yaml
from .pool_source import PoolSource, open_source
from .ports import serving_grpc, serving_http
from .proxy_port import TRANSPORTS
from .settings import Settings
from .shadow import isolate, shadow_settings
from .tuning import tune

log = logging.getLogger(__name__)
T = TypeVar("T")
LAST_CALL = 0.5
QUIET = 1.0  # seconds without a new request, after which a drain with nothing open is over


def run(main: Coroutine[Any, Any, T]) -> T:
    return uvloop.run(main)


def stop_signal() -> asyncio.Future[int]:
    """Resolves to the number of the next SIGINT or SIGTERM."""
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[int] = loop.create_future()

    def stop(number: int) -> None:
        if not stopped.done():
            stopped.set_result(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop, number)
    return stopped


@asynccontextmanager
async def running(settings: Settings, grpc_address: str | None = None) -> AsyncIterator["App"]:
    """The picker, once its ports are open. `grpc_address` overrides where gRPC listens."""
    file = WatchedFile(settings.config_file) if settings.config_file else None
    text = await file.text() if file else ""
    async with AsyncExitStack() as stack:
        app = App(settings, stack, file, text)
        await app.start(settings.bind_address if grpc_address is None else grpc_address)
        yield app


class App:
    """One running picker. It creates the parts, connects them and starts them in order."""

    def __init__(
        self, settings: Settings, stack: AsyncExitStack, file: WatchedFile | None, text: str
    ) -> None:
        """`file` and `text` are --config-file and its content."""
        self.settings = shadow_settings(settings) if settings.shadow else settings
        self.api: Api | None = None
        """In Kubernetes mode, the client, once `_open_source` has run."""
        self._stack = stack
        self._taking_requests = False
        self._leaving_at = inf
        self._election: Election | None = None
        for warning in settings.warnings():
            log.warning("%s", warning)
        self.runtime = Runtime(
            settings.pool_label,
            namespace=settings.pool_namespace,
            staleness=settings.metrics_staleness_threshold,
            max_held_bytes=settings.max_buffered_size // 2,  # or holding would get others refused
        )
        self.runtime.telemetry.names.max_fairness_ids = settings.fairness_id_metric_label_limit
        if settings.shadow:
            self.runtime.shadow = ShadowTally(self.runtime.telemetry, self.runtime.now)
        self.pool = self.runtime.pool
        self.access = ServerAccess(settings)
        self.pool.listeners.append(self.access.pool_changed)  # before any that calls a server
        self.runner = PipelineRunner(self.runtime, self._pipeline(text))
        self.reloader = reload.Reloader(settings, self.runner, self._install, file)
        tick = max(0.05, settings.refresh_metrics_interval)
        self._scraper = Scraper(self.pool, self.runtime.now, self.runtime.telemetry, tick)
        self._checks = HealthChecks(self.pool)
        self._scraper.on_scraped = self._checks.scraped
        self._publisher: HostPublisher | None = None
        options = Options(
            sample_rate=settings.response_sample_rate,
            use_subset_hints=not settings.disable_endpoint_subset_filter,
            emit_scores=settings.emit_endpoint_scores,
            upload_timeout=settings.upload_timeout,
            spans=tracing.start(stack) if settings.tracing else None,
        )
        if settings.shadow and options.spans:
            log.warning("a shadow makes no spans, since they would join the real requests' traces")
        budget = BodyBudget(settings.max_body_size, settings.max_buffered_size)
        self._service = ExtProcService(self.runner, options, budget)
        self.runtime.telemetry.samplers.append(self._service.sample)

    def _pipeline(self, text: str) -> Pipeline:
        loaded = configuration.load(self.settings, text)
        pipeline = build_pipeline(loaded, self.runtime)
        for warning in sorted(loaded.report.warnings):
            log.warning("%s", warning)
        if self.settings.shadow:
            isolate(pipeline)
        return pipeline

    async def start(self, grpc_address: str) -> None:
        source = await self._open_source()  # first: plugins may watch pods through it
        self.runner.start()
        self._stack.push_async_callback(self.runner.close)
        self.runtime.telemetry.samplers.append(self.reloader.sample)
        self.pool.listeners += [self._scraper.pool_changed, self._checks.pool_changed]
        self._scraper.use(self.runner.pipeline.sources)
        self._checks.use(self.runner.pipeline.witnesses)
        self._stack.callback(self._checks.close)
        await self._discover(source)
        self._background(self._scraper.run())
        if not self.api:  # Kubernetes lists only the pods that are ready
            await self._checks.check_all_from_now_on()
        await self._serve_operators(grpc_address)
        if self.settings.eds_file:
            await self._publish_hosts(self.settings.eds_file)
        await self._serve_proxies(self.settings.grpc_bind_address or grpc_address)
        self._background(self.reloader.run())
        self._background(LoopLagMonitor(self.runtime.telemetry).run(self._service.overload.check))
        if self._election:  # last, so that a picker that cannot start never holds the Lease
            await self._stack.enter_async_context(self._election.standing())
        tune()
        log.info(
            "serving ext_proc on port %d (%s), health on %d and metrics on %d; endpoints: %d",
            self.grpc_port,
            "TLS" if self.settings.secure_serving else "plaintext",
            self.health_port,
            self.metrics_port,
            len(self.pool.endpoints),
        )

    async def _install(self, pipeline: Pipeline) -> None:
        if self.settings.shadow:
            isolate(pipeline)
        self._scraper.use([])  # or the old sources would reconnect while they are being closed
        await self.runner.install(pipeline)
        self._scraper.use(pipeline.sources)
        self._checks.use(pipeline.witnesses)
        if self._publisher:
            self._publisher.changed.set()  # the handler's port may be another

    async def _open_source(self) -> PoolSource:
        source = await open_source(self.settings, self.runner.pipeline.discovery, self._stack)
        self.api, self._pool_ready = source.api, source.ready
        if source.api:
            self.runtime.pods.source = partial(follow_pods, source.api, self.runtime.namespace)
        return source

    async def _discover(self, source: PoolSource) -> None:
        follower = DiscoveryFollower(self.pool)
        following = self._background(follower.follow(source.states), watched=False)
        known = self._background(follower.known.wait())
        await asyncio.wait([following, known], return_when=asyncio.FIRST_COMPLETED)
        if following.done():
            following.result()

    async def _serve_operators(self, grpc_address: str) -> None:
        """Health and metrics."""
        settings = self.settings
        if self.api and settings.ha_enable_leader_election:
            self._election = Election(
                self.api,
                settings.pool_namespace,
                self.runtime.pool_name,
                settings.ha_revision,
                duration=settings.ha_lease_duration,
                renew_deadline=settings.ha_renew_deadline,
                retry=settings.ha_retry_period,
                name=settings.ha_lease_name,
            )
        await self._serve_metrics()
        health = grpc_server()
        add_unary(health, health_methods(self._ready, elected=bool(self._election)))
        self.health_port = await self._stack.enter_async_context(
            serving_grpc(health, grpc_address, settings.grpc_health_port, "--grpc-health-port")
        )

    async def _publish_hosts(self, path: Path) -> None:
        # After a crash Envoy goes round robin over these, which is better than an empty pool.
        if not self._pool_ready() and await asyncio.to_thread(lists_hosts, path):
            log.info("leaving Envoy to the hosts in %s until the pool is known", path)
            while not self._pool_ready():
                await asyncio.sleep(0.05)
        self._publisher = publisher = HostPublisher(path, self.runner)
        self.pool.listeners.append(lambda added, removed: publisher.changed.set())
        try:
            await publisher.write()
        except OSError as error:
            raise UsageError(f"--eds-file: {error}; name a file in a writable directory") from None
        self._background(publisher.run())

    async def _serve_proxies(self, address: str) -> None:
        serving = TRANSPORTS[self.settings.transport]
        self._port = await self._stack.enter_async_context(
            serving(self._service, self.settings, address, self._background)
        )
        self.grpc_port = self._port.number
        self._background(self._send_proxies_away())
        self._stack.callback(self._service.dismiss_spare_streams)
        self._taking_requests = True

    async def _send_proxies_away(self) -> None:
        """A proxy that dials a Service stays on its connection, ready or not, until told to go.

        Its next connection may lead here again, since the Service learns late. So this repeats.
        """
        while True:
            superseded = self._election.superseded_at if self._election else inf
            if self.runtime.now() >= min(self._leaving_at, superseded + HANDOVER):
                self._port.send_away()
            await asyncio.sleep(0.25)

    def _ready(self) -> bool:
        elected = not self._election or self._election.serving
        return self._pool_ready() and self.runtime.pods.ready and elected and self._taking_requests

    async def _serve_metrics(self) -> None:
        settings, authorize, context = self.settings, None, None
        if self.api and settings.metrics_endpoint_auth:
            authorize = Authorizer(self.api).authorize
        if settings.metrics_cert_dir:
            mounted = metrics_certificate(
                settings.metrics_cert_dir, settings.metrics_client_ca_file
            )
            self._background(mounted.follow())
            context = mounted.context
        status = Status(self.runner, public_yaml, self.reloader.state)
        self._background(status.history.run())
        routes = application(status, authorize)
        self.metrics_port = await self._stack.enter_async_context(
            serving_http(routes, settings.bind_address, settings.metrics_port, context)
        )

    def _background(self, work: Coroutine[Any, Any, T], watched: bool = True) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        if watched:
            task.add_done_callback(_log_failure)

        async def stop() -> None:
            task.cancel()
            await asyncio.wait([task], timeout=2)

        self._stack.push_async_callback(stop)
        return task

    async def drain(self) -> None:
        """Fail readiness, go on serving for a while, then wait for the streams that need us."""
        self._taking_requests = False
        self.runner.queue.stop_holding()
        service, now = self._service, self.runtime.now
        self._leaving_at = started = now()
        if self._election:
            self._election.resign()
            self._leaving_at += min(HANDOVER, self.settings.drain_timeout / 2)
        log.info("draining, with %d streams open", len(service.streams))
        window_ends = started + self.settings.drain_timeout
        while now() < window_ends:
            quiet = not service.streams and now() - max(started, service.last_opened) > QUIET
            if quiet and not self.api:  # in a cluster, proxies learn late that we are leaving
                return
            await asyncio.sleep(0.05)
        self._port.close()
        if service.streams:  # a request that was on its way by then is still routed
            await asyncio.sleep(LAST_CALL)
        self.runner.queue.close()
        while service.streams and now() < window_ends + self.settings.shutdown_timeout:
            service.dismiss_spare_streams()
            await asyncio.sleep(0.05)


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("a part of the picker has stopped; restart it: %s", describe_failure(error))
