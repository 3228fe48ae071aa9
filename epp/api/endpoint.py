"""Model servers, as discovery names them and as plugins see them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Any, Literal

from msgspec import Struct

from epp.base.network import host_port

from .rewrites import RewriteRule

ROLE_LABEL = "llm-d.ai/role"
"""The label that says which of encode, prefill and decode an endpoint runs."""
_STAGES = {
    **dict.fromkeys(("prefill", "encode-prefill"), ("prefill",)),
    **dict.fromkeys(("decode", ""), ("decode",)),
    **dict.fromkeys(("prefill-decode", "encode-prefill-decode", "both"), ("prefill", "decode")),
}
State = Literal["ready", "on trial", "failing", "unreachable", "loading", "asleep", "draining"]
"""From the best to the gravest."""


class Health(Struct, frozen=True, gc=False):
    """Whether an endpoint should get requests. Only one that is ready gets them as a rule."""

    state: State = "ready"
    cause: str = ""
    since: float = 0.0
    """When it entered this state, by the host's clock."""


class Reading(Struct, frozen=True, gc=False):
    """What one scrape said. None means that the server did not say."""

    waiting: float | None = None
    running: float | None = None
    kv_usage: float | None = None
    block_size: int | None = None
    block_count: int | None = None
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()
    max_adapters: int = 0
    missing: tuple[str, ...] = ()
    """The names of metrics that were expected and were absent or unusable."""
    asleep: bool = False
    """Whether the engine has been put to sleep. It then gets no requests."""
    match_unit: int | None = None
    """The tokens by which a cache hit grows, where the engine states that apart from its blocks."""


class Metrics(Struct, frozen=True, gc=False):
    """An endpoint's load, with no holes: an unknown or stale gauge holds a neutral stand-in."""

    waiting: float = 0.0
    running: float = 0.0
    kv_usage: float = 0.0
    """From 0 to 1."""


@dataclass(frozen=True)
class Access:
    """What a call to an endpoint's serving port needs, by the picker's flags."""

    key: str = field(default="", repr=False)
    """The bearer token, if there is one. Never log it."""
    tls: SSLContext | None = None
    tls_name: str | None = None
    """With `tls`, the name that its certificate must have."""
    authority: str = ""
    """With `tls`, its `Host` header."""

    @property
    def scheme(self) -> str:
        return "https" if self.tls else "http"

    def aiohttp_options(self, headers: Mapping[str, str]) -> dict[str, Any]:
        """For a request with these headers. Our key replaces theirs, as it does in Envoy."""
        sent = {**headers, "authorization": f"Bearer {self.key}"} if self.key else {**headers}
        if not self.tls:
            return {"headers": sent}
        sent["host"] = self.authority
        return {"headers": sent, "ssl": self.tls, "server_hostname": self.tls_name}


@dataclass(slots=True, eq=False)
class Endpoint:
    """One port of one model server. It is hashable, and the same object while in the pool."""

    name: str
    host: str
    """An IP address. Discovery may give a DNS name, which then stands for all its addresses."""
    port: int
    namespace: str = "default"
    labels: Mapping[str, str] = field(default_factory=dict)
    pod: str = ""
    """The pod's name, where it differs from `name`."""
    hostname: str = ""
    """The pod's `spec.hostname`, if it has one."""
    node_ip: str = ""
    """The IP address of the pod's node, if discovery knows it."""

    address: str = field(init=False)
    """`ip:port`, with IPv6 in brackets."""
    metrics: Metrics = field(init=False, default=Metrics())
    reading: Reading = field(init=False, default=Reading())
    scraped_at: float = field(init=False, default=float("-inf"))
    """When `reading` arrived, by the host's clock."""
    in_flight: int = field(init=False, default=0)
    """Requests routed here that have not ended, peers' included. Our own pick counts at once."""
    health: Health = field(init=False, default=Health())
    base_model: str = field(init=False, default="")
    """The model that it is taken to run, if any is known. Compare only endpoints that share it."""
    access: Access = field(init=False, default=Access())
    attributes: dict[str, Any] = field(init=False, default_factory=dict)
    """Whatever else discovery has said, or plugins have learned."""

    def __post_init__(self) -> None:
        self.address = self.address_at(self.port)

    @property
    def _stages(self) -> Sequence[str]:
        """Internal: which of `prefill` and `decode` its role includes. With none it decodes."""
        return _STAGES.get(self.labels.get(ROLE_LABEL, ""), ())

    @property
    def _peer_group(self) -> tuple[str, str]:
        """Internal: its role and its base model. Endpoints that share both do the same work."""
        return self.labels.get(ROLE_LABEL, ""), self.base_model

    @property
    def _full_name(self) -> str:
        """Internal: `namespace/name`, as the Go picker's metrics and session tokens spell it."""
        return f"{self.namespace}/{self.name}"

    def address_at(self, port: int) -> str:
        return host_port(self.host, port)


Endpoints = Sequence[Endpoint]


@dataclass(frozen=True, slots=True)
class Pod:
    """A pod that a plugin follows with `Host.watch_pods`. It need not be in the pool."""

    labels: Mapping[str, str]
    ready: bool


@dataclass(frozen=True)
class PoolState:
    """All that discovery knows at one moment."""

    endpoints: Endpoints = ()
    objectives: Mapping[str, int] = field(default_factory=dict)
    """Priorities, by the name that a request's objective header gives."""
    rewrites: Mapping[str, Sequence[RewriteRule]] = field(default_factory=dict)
    """By name, oldest first."""
