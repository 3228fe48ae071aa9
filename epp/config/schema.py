"""EndpointPickerConfig in today's spelling. `upgrade` translates every other."""

from typing import Annotated, Any, Literal

from pydantic import Field

from epp.api import Duration, Params
from epp.api.params import Quantity

API_VERSION = "llm-d.ai/v1alpha1"
KIND = "EndpointPickerConfig"
Name = Annotated[str, Field(min_length=1)]


class Ref(Params):
    """A reference to a plugin."""

    plugin_ref: Name
    """The name of a plugin."""


class PluginEntry(Params):
    """The declaration of a plugin."""

    type: Name
    """A type that `epp plugins` lists, or module:Class."""
    name: str = ""
    """What references use. The default is the type."""
    parameters: dict[str, Any] = Field(default_factory=dict)


class ProfileEntry(Ref):
    """A plugin's place in a scheduling profile."""

    weight: float = 1
    """What a scorer's score is multiplied by."""


class Profile(Params):
    """Filters, scorers and a picker that together choose an endpoint."""

    name: Name
    plugins: list[ProfileEntry] = Field(default_factory=list)


class RequestHandler(Params):
    """How request bodies are read and changed."""

    parsers: list[Ref] = Field(default_factory=list)
    unclaimed_paths: Literal["forward", "refuse"] = "forward"
    """What happens to a POST, or a request with a body, on a path that no parser claims."""
    propagate_priority: bool = False
    """Write each request's priority to its body's top-level `priority`."""


class Band(Params):
    """The queue of one priority."""

    priority: int = 0
    max_bytes: Quantity = 1_000_000_000
    """Of queued bodies. 0 means the default."""
    max_requests: Quantity = 5000
    """In the queue. 0 means the default."""
    fairness_policy_ref: Name = "global-strict-fairness-policy"
    ordering_policy_ref: Name = "fcfs-ordering-policy"
    default_request_ttl: Duration | None = Field(default=None, alias="defaultRequestTTL")
    """This band's own limit on waiting."""


class FlowControl(Params):
    """When the pool is full, and how requests wait meanwhile."""

    saturation_detector: Ref | None = None
    """The default is utilization-detector. It is used with the gate off too."""
    max_bytes: Quantity = 0
    """Of queued bodies in all bands. 0 leaves only the bands' limits."""
    max_requests: Quantity = 0
    """Queued in all bands. 0 leaves only the bands' limits."""
    default_request_ttl: Duration = Field(default=60, alias="defaultRequestTTL")
    """How long a request may wait. 0s is for ever."""
    no_endpoint_request_ttl: Duration | None = Field(default=None, alias="noEndpointRequestTTL")
    """The same while the pool is empty."""
    priority_bands: list[Band] = Field(default_factory=list)
    default_priority_band: Band = Band()
    """For priorities that are not listed."""
    default_negative_priority_band: Band | None = None
    """For negative priorities that are not listed."""
    usage_limit_policy_plugin_ref: Name = "static-usage-limit-policy"


class SourceEntry(Ref):
    """A source to poll, and the extractors that read it."""

    extractors: list[Ref] = Field(default_factory=list)


class DataLayer(Params):
    """Where endpoints, their metrics and other replicas' state come from."""

    inject_defaults: bool = True
    """Add metrics-data-source with core-metrics-extractor unless it is listed."""
    sources: list[SourceEntry] = Field(default_factory=list)
    discovery: Ref | None = None
    """A plugin that finds the endpoints, in place of Kubernetes."""
    cross_replica_syncer_plugin_ref: str | None = None
    """A plugin through which replicas share their load and prefix hashes."""
    cross_replica_sync_interval: Duration | None = None
    """The pause between exchanges with its store. The default, and 0s, is 50ms."""
    cross_replica_publish_timeout: Duration | None = None
    """How long an exchange may take. The default, and 0s, is 1s."""


class PickerConfig(Params):
    """A routing policy: its plugins, and how they are arranged."""

    api_version: Literal["llm-d.ai/v1alpha1"] = "llm-d.ai/v1alpha1"
    kind: Literal["EndpointPickerConfig"] = "EndpointPickerConfig"
    feature_gates: list[Literal["flowControl"]] = Field(default_factory=list)
    plugins: list[PluginEntry] = Field(default_factory=list)
    scheduling_profiles: list[Profile] = Field(default_factory=list)
    request_handler: RequestHandler = RequestHandler()
    data_layer: DataLayer = DataLayer()
    flow_control: FlowControl = FlowControl()
