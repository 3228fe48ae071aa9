"""What a stream and the transport that carries it need from each other."""

from enum import IntEnum
from typing import Protocol

from .messages import Relay


class Status(IntEnum):
    """How a gRPC call ends. The names are those of the metrics' `code` label."""

    OK = 0
    Canceled = 1
    ResourceExhausted = 8
    Unimplemented = 12
    Internal = 13


class Peer(Protocol):
    """The transport's end of one call."""

    def send(self, message: bytes) -> bool:
        """Take a message. After False it gets no other until it calls the stream's `resume`."""

    def end(self, status: Status) -> None:
        """End the call, after the messages that were sent."""


class Receiver:
    """The picker's end of one call. `Stream` says what each method means.

    The defaults are those of one that only listens.
    """

    @property
    def request_only(self) -> bool:
        return False

    @property
    def awaits_report(self) -> bool:
        return False

    def receive(self, data: bytes | memoryview) -> None:
        raise NotImplementedError

    def half_close(self) -> None:
        raise NotImplementedError

    def reset(self, status: Status = Status.Canceled) -> None:
        raise NotImplementedError

    def response_metadata(self) -> dict[str, str]:
        return {}

    def expect(self, size: int) -> None:
        """The transport bounds its messages."""

    def relay(self) -> Relay | None:
        return None

    def relayed(self, chunks: list[bytes], times: list[float]) -> None:
        """It relays nothing."""

    def resume(self) -> None:
        """It sends nothing, so it is never paused."""
