"""EndpointPickerConfig in today's spelling. `upgrade` translates every other."""

from typing import Annotated, Any, Literal

from pydantic import Field

from epp.api import Params

API_VERSION = "llm-d.ai/v1alpha1"
KIND = "EndpointPickerConfig"
Name = Annotated[str, Field(min_length=1)]


class Ref(Params):
    plugin_ref: Name
    """The name of a plugin."""


class PluginEntry(Params):
    type: Name
    """A type that `epp plugins` lists, or module:Class."""
    name: str = ""
    """What references use. The default is the type."""
    parameters: dict[str, Any] = Field(default_factory=dict)


class ProfileEntry(Ref):
    weight: float = 1
    """What a scorer's score is multiplied by."""


class Profile(Params):
    name: Name
    plugins: list[ProfileEntry] = Field(default_factory=list)


class RequestHandler(Params):
    parsers: list[Ref] = Field(default_factory=list)


class SourceEntry(Ref):
    extractors: list[Ref] = Field(default_factory=list)


class DataLayer(Params):
    inject_defaults: bool = True
    """Add metrics-data-source with core-metrics-extractor unless it is listed."""
    sources: list[SourceEntry] = Field(default_factory=list)
    discovery: Ref | None = None
    """A plugin that finds the endpoints, in place of Kubernetes."""


class PickerConfig(Params):
    api_version: Literal["llm-d.ai/v1alpha1"] = "llm-d.ai/v1alpha1"
    kind: Literal["EndpointPickerConfig"] = "EndpointPickerConfig"
    plugins: list[PluginEntry] = Field(default_factory=list)
    scheduling_profiles: list[Profile] = Field(default_factory=list)
    request_handler: RequestHandler = RequestHandler()
    data_layer: DataLayer = DataLayer()
