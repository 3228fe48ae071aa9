"""A gRPC call is answered with 200 even if it fails, and says how it ended in `grpc-status`."""

from collections.abc import Mapping

# By gRPC's code, as google.rpc.Code pairs them. Any other failure is a 500.
_HTTP_STATUS = {
    "0": 200,
    "1": 499,  # cancelled
    "3": 400,  # invalid argument
    "4": 504,  # deadline exceeded
    "5": 404,  # not found
    "6": 409,  # already exists
    "7": 403,  # permission denied
    "8": 429,  # resource exhausted
    "9": 400,  # failed precondition
    "10": 409,  # aborted
    "11": 400,  # out of range
    "12": 501,  # unimplemented
    "14": 503,  # unavailable
    "16": 401,  # unauthenticated
}


def is_grpc(headers: Mapping[str, str]) -> bool:
    return headers.get("content-type", "").startswith("application/grpc")


def status_with(fields: Mapping[str, str], status: int) -> int:
    """The HTTP status that a response amounts to, given these headers or trailers of it."""
    code = fields.get("grpc-status")
    return status if code is None or status != 200 else _HTTP_STATUS.get(code, 500)
