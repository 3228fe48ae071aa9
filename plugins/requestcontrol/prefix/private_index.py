"""An approximate index that only its owner can see, for a config that has none of its own."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar, cast

from epp.api import PREFIX_MATCH, Endpoint, Endpoints, Host, Key, Metric, Request, Response, Slot

from ..tokens.params import TokenParams
from ..tokens.producer import TokenProducer
from .approximate import ApproxPrefixParams, ApproxPrefixProducer
from .sessions import PREVIOUS_TURN

BLOCK_SIZE = 512  # nothing is routed by it, so it may be coarse, which saves CPU and memory
T = TypeVar("T")


class PrivateIndex(ApproxPrefixProducer):
    """The approximate producer with its own token estimate. Its owner calls its hooks.

    Adding the real producers to a config would change its routing: some plugins, and
    `Prefer: if-available`, use a prefix match if there happens to be one.
    """

    def __init__(self, name: str, owner: Host) -> None:
        host = cast(Host, _PrivateHost(owner))
        self._estimator = TokenProducer(name, TokenParams(), host)
        super().__init__(name, ApproxPrefixParams(), host)
        self.matches, self.previous_turns = host.reads(PREFIX_MATCH), host.reads(PREVIOUS_TURN)

    def on_routed(self, request: Request, response: Response) -> None:
        """Match the request, and then store it."""
        self._estimator.produce(request, [response.endpoint])
        self.produce(request, [response.endpoint])
        self._tokens.pop(request)  # a copy of the prompt, which the core does not know to drop
        super().on_routed(request, response)

    def _block_size(self, endpoints: Endpoints) -> int:
        return BLOCK_SIZE


class _PrivateHost:
    """A host on which data, metrics and events reach nobody else."""

    def __init__(self, owner: Host) -> None:
        self.type, self.now, self.fresh_since = owner.type, owner.now, owner.fresh_since
        self._slots = defaultdict[Key[Any], Slot[Any]](Slot)
        self._kept = owner.keep(dict[object, Any])

    def reads(self, key: Key[T]) -> Slot[T]:
        return self._slots[key]

    writes = reads

    def keep(self, create: Callable[[], T]) -> T:
        return cast(T, self._kept.setdefault(create, create()))

    def metric(self, metric: Metric) -> Metric:
        return metric

    def publish(self, endpoint: Endpoint, data: object) -> None:
        pass
