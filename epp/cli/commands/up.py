"""`epp up`: Envoy and the picker together."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from pydantic import AfterValidator

from epp.api import Duration, Endpoints
from epp.api.params import Port
from epp.base.network import host_port
from epp.base.usage import UsageError
from epp.envoy.bootstrap import Bootstrap
from epp.envoy.process import Envoy, EnvoyError, running_envoy
from epp.server import app, logs

from .. import local
from ..envoy_flags import EnvoyFlags, IpAddress
from ..https import checked_certificate
from ..streams import announce
from .serve import ServeFlags

log = logging.getLogger(__name__)
_LOOPBACK = "127.0.0.1"
# Envoy would start a worker for each of the machine's cores; one picker cannot keep so many busy.
_MAX_ENVOY_WORKERS = 4
# In Envoy's environment, the servers' key is in no file and on no command line.
_KEY_VARIABLE = "SERVER_API_KEY"


def _never_a_shadow(shadow: bool) -> bool:
    if shadow:
        raise ValueError("this command's picker must route; start a shadow with epp --shadow")
    return shadow


class UpFlags(ServeFlags, EnvoyFlags):
    """Run Envoy and the picker together, in front of your own model servers."""

    model_config = ServeFlags.model_config

    bind_address: IpAddress = _LOOPBACK
    """Where Envoy and metrics listen. The gRPC ports and Envoy's admin stay on loopback."""
    grpc_port: Port = 0
    """The ext_proc port. 0 takes a free one."""
    grpc_health_port: Port = 0
    """The gRPC health port. 0 takes a free one."""
    metrics_port: Port = 0
    """The metrics port. 0 takes a free one."""
    drain_timeout: Duration = 30
    """After SIGTERM the port closes, and running responses get this plus --shutdown-timeout."""
    secure_serving: bool = False
    """Use TLS between Envoy and the picker."""
    shadow: Annotated[bool, AfterValidator(_never_a_shadow)] = False


@dataclass(frozen=True)
class Gateway:
    """Envoy and the picker, serving."""

    envoy: Envoy
    url: str
    admin_url: str
    """The picker's metrics port."""
    endpoints: Endpoints
    """The pool as it was at the start. Each endpoint's state stays current."""

    async def until(self, stop: asyncio.Future[int], timeout: float | None = None) -> None:
        """Wait for a signal or the timeout. Raises if Envoy dies first."""
        exited = asyncio.ensure_future(self.envoy.exited())
        waits: list[asyncio.Future[Any]] = [stop, exited]
        await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        exited.cancel()
        if exited.done() and not stop.done():
            raise EnvoyError(f"Envoy died ({exited.result()})")


@asynccontextmanager
async def running_gateway(settings: UpFlags, stop: asyncio.Future[int]) -> AsyncIterator[Gateway]:
    """Enter once both serve. Starting can wait long for the pool, so `stop` cancels it."""
    certificate = checked_certificate(settings.tls_cert, settings.tls_key)
    starting = asyncio.current_task()

    def give_up(_: object) -> None:
        if starting:
            starting.cancel()

    stop.add_done_callback(give_up)
    with TemporaryDirectory(prefix="epp-") as name:
        directory = Path(name)
        eds_file = Path(settings.eds_file or directory / "eds.yaml").absolute()
        settings = settings.model_copy(update={"eds_file": eds_file})
        async with app.running(settings, grpc_address=_LOOPBACK) as picker:
            if settings.config_file and not sys.stderr.isatty():  # there, it means a hang-up
                asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, picker.reloader.ask)
            bootstrap = Bootstrap(
                eds_file,
                full_duplex=settings.full_duplex,
                listen_address=settings.bind_address,
                port=settings.port,
                picker_port=picker.grpc_port,
                picker_tls=settings.secure_serving,
                admin_port=0,
                max_body_bytes=settings.max_body_size,
                max_buffered_bytes=settings.max_buffered_size,
                upload_timeout=settings.upload_timeout,
                retries=settings.retries,
                first_byte_timeout=settings.first_byte_timeout,
                certificate=certificate,
                server_names=picker.access.tls_names.values(),
                server_ca_file=picker.access.ca_file,
                server_key_in=_KEY_VARIABLE if picker.access.key else None,
            )
            workers = min(os.cpu_count() or 1, _MAX_ENVOY_WORKERS)
            variables = {_KEY_VARIABLE: picker.access.key}
            async with running_envoy(bootstrap.render(), directory, workers, variables) as envoy:
                starting = None
                host = settings.bind_address
                scheme = "https" if settings.metrics_cert_dir else "http"
                gateway = Gateway(
                    envoy,
                    url=f"{'https' if certificate else 'http'}://{host_port(host, envoy.port)}",
                    admin_url=f"{scheme}://{host_port(host, picker.metrics_port)}",
                    endpoints=picker.pool.endpoints,
                )
                grpc_host = settings.grpc_bind_address or _LOOPBACK
                record = local.LocalPicker(
                    url=gateway.url,
                    metrics_url=f"{scheme}://{local.dialled(host, picker.metrics_port)}",
                    grpc_address=local.dialled(grpc_host, picker.grpc_port),
                    secure_serving=settings.secure_serving,
                )
                with local.recorded(record):
                    yield gateway


def run_gateway(work: Coroutine[Any, Any, None]) -> int:
    """The exit status of `work`, with Envoy's failures told plainly."""
    try:
        with suppress(asyncio.CancelledError):  # Stopped while it started.
            app.run(work)
    except EnvoyError as error:
        raise UsageError(str(error)) from None
    return 0


async def _serve(settings: UpFlags) -> None:
    stop = app.stop_signal()
    async with running_gateway(settings, stop) as gateway:
        lines = (
            f"Send requests to {gateway.url}",
            f"The status page is at {gateway.admin_url}/debug/",
            f"Metrics are at {gateway.admin_url}/metrics",
            f"Endpoints: {', '.join(e.address for e in gateway.endpoints) or 'none yet'}",
            "Ctrl-C stops.",
        )
        announce("\n".join(lines), sys.stderr if settings.logs_to_stdout else sys.stdout)
        await gateway.until(stop)
        if stop.result() == signal.SIGTERM:
            # A second signal cuts the drain short.
            draining = asyncio.create_task(gateway.envoy.drain())
            waits: list[asyncio.Future[Any]] = [draining, app.stop_signal()]
            await asyncio.wait(
                waits,
                timeout=settings.drain_timeout + settings.shutdown_timeout,
                return_when=asyncio.FIRST_COMPLETED,
            )
            draining.cancel()


def main(settings: UpFlags) -> int:
    logs.configure(settings)
    has_key = settings.server_api_key_file or settings.server_api_key_env
    if has_key and not ip_address(settings.bind_address).is_loopback:
        log.warning("whoever can reach --port can use the servers: Envoy adds their key for all")
    return run_gateway(_serve(settings))
