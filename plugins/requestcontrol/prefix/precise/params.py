"""The parameters of the precise producer."""

import re
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from epp.api import Duration, Params, SelectorText

from ..approximate import ApproxPrefixParams

Port = Annotated[int, Field(ge=1, le=65535)]
DEFAULT_PORT = 5557


class TokenProcessor(Params):
    """How tokens are cut into blocks."""

    block_size_tokens: PositiveInt = 16
    """Smaller engine blocks are matched in groups of this many tokens, or of 64 at most."""


class Backend(Params):
    """A medium that holds blocks, and what a hit there is worth."""

    name: Literal["gpu", "cpu", "storage"]
    """The tier. Every medium that is slower than host memory is `storage`."""
    weight: float = Field(ge=0, le=1)
    """What a token that is cached there is worth."""


class Indexer(Params):
    """The index's size, and its weights."""

    max_blocks: PositiveInt = 1_000_000
    """The most engine blocks to index, for the whole pool."""
    kv_cache_backend_configs: tuple[Backend, ...] = ()
    """In place of 0.8 for cpu and 0.6 for storage, which weigh 0 if a list leaves them out."""

    def weights(self) -> list[float]:
        given = {backend.name: backend.weight for backend in self.kv_cache_backend_configs}
        given = given or {"cpu": 0.8, "storage": 0.6}
        return [given.get("gpu", 1), given.get("cpu", 0), given.get("storage", 0)]


class PodDiscovery(Params):
    """Which endpoints to connect to, and the ports on which each publishes."""

    socket_port: Port | None = None
    """Where rank 0 publishes; rank N adds N. The default is what the engine says, or 5557."""
    replay_socket_port: Port | None = None
    """The same for replays, with either kind of socket. The default is what the engine says."""
    pod_label_selector: SelectorText = ""
    """As kubectl spells it. The default is every endpoint of the pool."""


class Events(Params):
    """Where events come from."""

    zmq_endpoint: str = ""
    """A socket to bind for all engines to connect to, such as tcp://*:5557."""
    topic_filter: str = "kv@"
    """The start of the topics to take on that socket. From a pod's own, all are taken."""
    discover_pods: bool | None = None
    """Connect to each endpoint. The default is to do so unless there is a zmqEndpoint."""
    pod_discovery_config: PodDiscovery = PodDiscovery()
    """Which engines to connect to, and their ports."""

    @field_validator("zmq_endpoint")
    @classmethod
    def _bindable(cls, value: str) -> str:
        found = re.fullmatch(r"tcp://[^\s/]+:(\d{1,5})|ipc://\S+", value)
        if value and (not found or int(found[1] or 0) > 65535):
            raise ValueError("expected tcp://ADDRESS:PORT or ipc://PATH, such as tcp://*:5557")
        return value

    @property
    def connects(self) -> bool:
        return not self.zmq_endpoint if self.discover_pods is None else self.discover_pods


class PreciseParams(ApproxPrefixParams):
    """The parameters of precise-prefix-cache-producer."""

    token_processor_config: TokenProcessor = TokenProcessor()
    """How prompts are cut for the precise index. It need not agree with the engines."""
    indexer_config: Indexer = Indexer()
    """The precise index's size, and what each tier is worth."""
    kv_events_config: Events = Events()
    """Where events come from."""
    speculative_indexing: bool = True
    """Count a prompt as cached on its pick, before the engine's event says so."""
    speculative_ttl: Duration = Field(default=2.0, alias="speculativeTTL")
    """For how long."""
