"""Where tokens come from."""

from collections.abc import Iterator
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from epp.api import ClientTls, Duration, Endpoint, LabelSelector, Params

from .media import Estimate

RenderMode = Literal["auto", "native", "legacy"]


class LoadBalancer(Params):
    """How to share the calls among the endpoints."""

    type: Literal["round-robin"] = "round-robin"
    """They take turns."""


class PortRule(Params):
    """The port on which some endpoints give tokens."""

    selector: LabelSelector = LabelSelector()
    """The endpoints that it is for."""
    base_port: int = Field(ge=1, le=65535)
    """The port of a pod's first rank. Each further rank has the next one."""


class EndpointDiscovery(Params):
    """How to ask the pool's own endpoints."""

    load_balancer: LoadBalancer = LoadBalancer()
    """How to share the calls among them."""
    attempt_timeout: Duration = 0.0
    """How long one endpoint may take before another is asked. 0 is the whole timeout."""
    port_rules: list[PortRule] = Field(default=[])
    """The first that matches gives an endpoint's port. One that matches none is not asked."""
    discover_model_limits: bool = False
    """It has no effect."""

    def port_of(self, endpoint: Endpoint) -> int | None:
        if not self.port_rules:
            return endpoint.port
        for rule in self.port_rules:
            if rule.selector.matches(endpoint.labels):
                return rule.base_port + _rank(endpoint)
        return None


def _rank(endpoint: Endpoint) -> int:
    """The place of its port among its pod's, with which Kubernetes discovery ends its name."""
    rank = endpoint.name.removeprefix(f"{endpoint.pod}-rank-")
    return int(rank) if endpoint.pod and rank.isdecimal() else 0


class Vllm(ClientTls):
    """Which server to ask for tokens, what to send it, and how long to wait."""

    url: str = ""
    """A server that renders prompts. Without one, the pool's own engines are asked."""
    endpoint_discovery: EndpointDiscovery | None = None
    """Ask the pool's engines in turn, perhaps on other ports."""
    timeout: Duration = Field(default=5, gt=0)
    """How long a request waits for its tokens."""
    mm_timeout: Duration = Field(default=30, gt=0)
    """The same for a request with media, if it is the longer."""
    messages_render_mode: RenderMode = "auto"
    """Render a Messages request as it is (native), as chat (legacy), or as the server allows."""
    responses_render_mode: RenderMode = "auto"
    """The same for a Responses request."""
    prefill_only: bool = False
    """Render with an output limit of 1, for a server whose context is too short for the answer."""
    omit_mm_kwargs: bool = Field(default=False, alias="omitMMKwargs")
    """Ask the server to leave the media's tensors out of its answer."""

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        parts = urlsplit(url)
        if url and not (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
            raise ValueError("expected a URL such as http://render:8000")
        return url

    @model_validator(mode="after")
    def _names_one_place(self) -> Self:
        if self.endpoint_discovery and self.url:
            raise ValueError("url and endpointDiscovery are both set; keep one")
        if self.endpoint_discovery and self.has_tls:
            raise ValueError("the TLS keys are for url, not for endpointDiscovery; remove them")
        return self

    @property
    def has_tls(self) -> bool:
        return bool(self.insecure_skip_verify or self.ca_cert_path or self.client_cert_path)

    def warnings(self) -> Iterator[str]:
        if self.has_tls and urlsplit(self.url).scheme != "https":
            yield "the TLS keys of vllm have no effect; give it an https url"
        elif self.ca_cert_path and self.insecure_skip_verify:
            yield "vllm.caCertPath has no effect; set insecureSkipVerify: false"
        if self.endpoint_discovery and self.endpoint_discovery.discover_model_limits:
            yield (
                "discoverModelLimits has no effect: a prompt that an endpoint refuses to render "
                "is estimated; remove it"
            )


class TokenParams(Params):
    """The parameters of token-producer."""

    model_name: str = ""
    """The model that `vllm.url` serves. Given alone, it has the pool's engines asked."""
    vllm: Vllm | None = None
    """Ask vLLM or SGLang for real tokens, and estimate only when that fails."""
    estimate: Estimate = Estimate()
    """How many tokens media count for in an estimate."""
