"""The gRPC health service."""

from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import (  # type: ignore[attr-defined]  # the stubs lack List
    HealthCheckRequest,
    HealthCheckResponse,
    HealthListRequest,
    HealthListResponse,
)

_EXT_PROC = "envoy.service.ext_proc.v3.ExternalProcessor"


def add_health(server: grpc.aio.Server, ready: Callable[[], bool], elected: bool = False) -> None:
    """`liveness` always serves. Charts probe names of their own, so any other means readiness.

    Under leader election only the listed names do: a liveness probe of another name should fail
    at once, and not only on the standby.
    """
    listed = [_EXT_PROC, "liveness", "readiness"] if elected else [_EXT_PROC]

    def status(name: str) -> HealthCheckResponse:
        if elected and name and name not in listed:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        serving = name == "liveness" or ready()
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")

    async def check(request: HealthCheckRequest, _: object) -> HealthCheckResponse:
        return status(request.service)

    async def list_all(request: HealthListRequest, _: object) -> HealthListResponse:
        return HealthListResponse(statuses={name: status(name) for name in listed})

    handlers: dict[str, Any] = {
        "Check": grpc.unary_unary_rpc_method_handler(
            check, HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        ),
        "List": grpc.unary_unary_rpc_method_handler(
            list_all, HealthListRequest.FromString, HealthListResponse.SerializeToString
        ),
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("grpc.health.v1.Health", handlers)]
    )
