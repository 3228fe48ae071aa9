"""The gRPC health service."""

from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse


def add_health(server: grpc.aio.Server, ready: Callable[[], bool]) -> None:
    """`liveness` always serves. Charts probe names of their own, so any other means readiness."""

    async def check(request: HealthCheckRequest, _: object) -> HealthCheckResponse:
        serving = request.service == "liveness" or ready()
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")

    handler: Any = grpc.unary_unary_rpc_method_handler(
        check, HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
    )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": handler})]
    )
