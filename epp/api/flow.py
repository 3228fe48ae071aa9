"""The roles of flow control. A flow is the requests of one fairness id and one priority."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from .endpoint import Endpoints
from .plugin import Plugin
from .request import Request


class SaturationDetector(Plugin, ABC):
    """Says how full the pool is."""

    lag: float = 0.0
    """Seconds after its pick until a request shows in what this detector reads."""

    @abstractmethod
    def saturation(self, endpoints: Endpoints, released: Sequence[Request]) -> float:
        """1 or more is full. There is at least one endpoint.

        They are a request's candidates of one role. `released` have left the queue for them, and
        do not show in their load yet. Count them, or one free slot lets the whole queue go. If the
        detector is a `Filter` too, a queued request goes only to an endpoint that it keeps.

        Runs before a request leaves the queue or, with no queue, before one of negative priority is
        routed; and for the metrics and the status page. A failure counts as 0, so traffic flows.
        """


class OrderingPolicy(Plugin, ABC):
    """Orders the requests of a flow."""

    @abstractmethod
    def rank(self, request: Request, queued_at: float, expires_at: float) -> float:
        """The lowest goes first, and ties go by arrival. `expires_at` may be infinite.

        Runs once, as a request joins the queue. On a failure the request goes last in its flow.
        """


class FlowHead(tuple[float, int]):
    """A flow's next request, as its rank and its arrival number. The lowest is best."""

    queued_at: float

    def __new__(cls, rank: float, number: int, queued_at: float) -> Self:
        head = super().__new__(cls, (rank, number))
        head.queued_at = queued_at
        return head


class FairnessPolicy(Plugin, ABC):
    """Chooses among the flows of one priority."""

    @abstractmethod
    def choose(self, priority: int, heads: Mapping[str, FlowHead]) -> str:
        """Return a fairness id. `heads` has the next request of each waiting flow.

        Runs each time a request may leave the queue. On a failure the first flow of `heads` goes.
        """


class UsageLimitPolicy(Plugin, ABC):
    """Says how full the pool may be for a priority to go on."""

    @abstractmethod
    def ceiling(self, priority: int, priorities: Sequence[int]) -> float:
        """The saturation at which this priority waits. `priorities` are all, highest first.

        Runs before a request leaves the queue. A failure counts as 1.
        """

    def delay(self, priority: int, priorities: Sequence[int], saturation: float) -> float:
        """The seconds until this priority may go on. Override it to slow a band and not stop it.

        Runs after `ceiling`, if the saturation is under that, and again when those seconds have
        passed. It may run several times for one request. A failure counts as 0.
        """
        return 0


@dataclass(frozen=True, slots=True)
class Hold:
    """The terms on which one request waits for room. It is never refused for want of that room."""

    seconds: float
    """How long it may wait. With 0 it goes at once, to an endpoint with room if there is one."""
    reason: str
    """What it waits for, in its explanation: "room in a cache for its 78,000 tokens"."""
    room: Callable[[Endpoints], Endpoints]
    """Gives those that have room for it now. It is called often, and must change nothing.

    While the request waits, its prompts and shared data are gone, so this keeps what it needs.
    """


class HoldPolicy(Plugin, ABC):
    """Keeps requests back until an endpoint has room for them. It needs no feature gate."""

    longest_hold: float = 0.0
    """No hold lasts more seconds than this. The proxy is asked to wait as long."""

    @abstractmethod
    def hold(self, request: Request, endpoints: Endpoints) -> Hold | None:
        """Return its terms, or None to leave the request alone.

        Runs once, after the producers. Held requests go by priority, then by the end of their hold.
        After a failure, here or in `room`, the request is not held.
        """
