"""Opens the picker's ports, and says which flag to change when one is taken."""

import errno
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from aiohttp import web

from epp.base.network import host_port
from epp.base.usage import UsageError


def listening_socket(address: str, port: int, flag: str) -> socket.socket:
    everywhere = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere or ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, dualstack_ipv6=everywhere)
    except OSError as error:
        at_fault = flag if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--bind-address"
        raise UsageError(
            f"cannot listen on {address or '*'}:{port}: {error.strerror}; change {at_fault}"
        ) from None


@asynccontextmanager
async def serving_grpc(
    server: grpc.aio.Server,
    address: str,
    port: int,
    flag: str,
    credentials: grpc.ServerCredentials | None = None,
) -> AsyncIterator[int]:
    listening_socket(address, port, flag).close()  # gRPC does not say why it cannot bind
    target = host_port(address or "::", port)
    try:
        if credentials:
            port = server.add_secure_port(target, credentials)
        else:
            port = server.add_insecure_port(target)
    except RuntimeError:
        raise UsageError(f"cannot listen on {target}; change {flag} or --bind-address") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(0.5)


@asynccontextmanager
async def serving_http(
    app: web.Application, address: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[int]:
    listener = listening_socket(address, port, "--metrics-port")
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, ssl_context=tls).start()
        yield listener.getsockname()[1]
    finally:
        await runner.cleanup()
