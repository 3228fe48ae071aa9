"""Data that plugins attach to a request, and the kinds that built-in producers share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .endpoint import Endpoint
from .request import Request

T = TypeVar("T")


class Slot(Generic[T]):
    """A typed place on every request. What it holds dies with the request."""

    def get(self, request: Request) -> T | None:
        value: T | None = request._slots.get(self)
        return value

    def set(self, request: Request, value: T) -> None:
        request._slots[self] = value

    def pop(self, request: Request) -> T | None:
        value: T | None = request._slots.pop(self, None)
        return value


@dataclass(frozen=True)
class Key(Generic[T]):
    """Names a kind of shared data. It lasts from its producer to the `on_routed` hook."""

    name: str
    default_producer: str
    """The plugin type that is added when a reader names no producer."""


@dataclass(frozen=True, slots=True)
class Tokens:
    """A request's prompts as token ids."""

    prompts: list[bytes] = field(repr=False)
    """For each prompt, four little-endian bytes a token."""
    exact: bool = False
    """True if these are the engine's own ids, and not an estimate."""
    media: Mapping[int, str] = field(default_factory=dict, repr=False)
    """The hash of each distinct piece of media, with its kind, such as `image`."""

    @property
    def count(self) -> int:
        return sum(map(len, self.prompts)) // 4


@dataclass(frozen=True, slots=True)
class CacheTiers:
    """How many tokens of a request one endpoint holds in each tier, from the start with no gap."""

    gpu: int = 0
    cpu: int = 0
    storage: int = 0
    """Any medium that is slower than host memory."""
    anywhere: int = 0
    """In the tiers taken together."""


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    """How much of a request each endpoint has cached, in tokens."""

    total: int
    """How many tokens were looked up."""
    matched: Mapping[Endpoint, int]
    """An endpoint that has none is absent. Tokens in a slower tier may count for less than one."""
    block_size: int = 1
    """The step in which a match grows."""
    tiers: Callable[[Endpoint], CacheTiers | None] = lambda endpoint: None
    """Where an endpoint holds them, as its engine reports. None where the match is a guess."""


@dataclass(frozen=True, slots=True)
class InFlightLoad:
    """Token load on each endpoint."""

    tokens: Mapping[Endpoint, int]
    """A live view of what requests under way still weigh. An idle endpoint may be absent."""
    cost: Callable[[Endpoint], int]
    """What this request would add."""


@dataclass(frozen=True, slots=True)
class LatencyPrediction:
    """How long a request is expected to take on each endpoint, in seconds."""

    ttft: Callable[[Endpoint], float]
    """The time to its first token."""


TOKENS = Key[Tokens]("tokens", "token-producer")
PREFIX_MATCH = Key[PrefixMatch]("prefix match", "approx-prefix-cache-producer")
IN_FLIGHT_LOAD = Key[InFlightLoad]("in-flight load", "inflight-load-producer")
LATENCY = Key[LatencyPrediction]("latency prediction", "predicted-latency-producer")
SESSION_ID = Key[str]("session id", "session-id-producer")
