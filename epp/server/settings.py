"""The picker's flags: the Go picker's, and a few of our own."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from epp.api import Duration
from epp.api.params import Port, Quantity
from epp.base.usage import flag
from epp.config.upgrade.gates import GATES_FLAG
from epp.core.metrics.names import MAX_FLOWS
from epp.extproc.budget import MAX_BODY_BYTES
from epp.kube.lease import JITTER
from epp.kube.objects import POOL_GROUP

from .access import AccessFlags
from .old_flags import OldFlags

_OF_THE_ELECTION = (
    "ha_revision",
    "ha_lease_name",
    "ha_lease_duration",
    "ha_renew_deadline",
    "ha_retry_period",
)


class Settings(AccessFlags, OldFlags):
    """All that a running picker is told by flags. A field's docstring is its help."""

    pool_name: str = ""
    """The InferencePool to serve. With --endpoints or file-discovery, only a label."""
    pool_namespace: str = Field(default_factory=lambda: os.environ.get("NAMESPACE") or "default")
    """The pool's namespace. The default is the variable NAMESPACE, if set."""
    pool_group: str = POOL_GROUP
    """The group that objectives and rewrites must give in their poolRef."""
    endpoint_selector: str = ""
    """Serve the pods that this label selector matches, with no InferencePool."""
    endpoint_target_ports: list[Annotated[int, Field(ge=1, le=65535)]] = Field(default_factory=list)
    """The ports of each of those pods, as PORT,..."""
    config_file: Path | None = None
    """An EndpointPickerConfig. Without one, the default policy applies."""
    config_text: str = ""
    """The same, given inline."""
    feature_gates: list[str] = Field(default_factory=list)
    """NAME or NAME=BOOL,..., applied after the config's featureGates."""
    eds_file: Path | None = None
    """Keep Envoy's list of hosts in this file, for the bootstrap of `epp envoy-config`."""

    bind_address: str = ""
    """The address that all ports listen on. The default is every interface."""
    grpc_bind_address: str = ""
    """Another address for the ext_proc port alone, such as 127.0.0.1 beside Envoy."""
    grpc_port: Port = 9002
    """The ext_proc port."""
    grpc_health_port: Port = 9003
    """The gRPC health port, which is always plaintext."""
    metrics_port: Port = 9090
    """The port of /metrics."""
    transport: Literal["nghttp2", "grpcio"] = "nghttp2"
    """What serves the ext_proc port: nghttp2, or grpcio at about three times the CPU."""
    secure_serving: bool = True
    """Use TLS on the ext_proc port."""
    cert_path: Path | None = None
    """A directory with tls.crt and tls.key. Without it, the certificate is self-signed."""
    enable_cert_reload: bool = False
    """Take a new certificate when the files in --cert-path change."""
    metrics_endpoint_auth: bool = True
    """In Kubernetes mode, require a token that may get the path on the metrics port."""
    metrics_cert_dir: Path | None = None
    """Serve metrics over HTTPS, with this directory's tls.crt and tls.key, which are reloaded."""
    metrics_client_ca_file: Path | None = None
    """With --metrics-cert-dir, require client certificates from these authorities."""
    ha_enable_leader_election: bool = False
    """In Kubernetes mode, be ready only while holding the pool's Lease."""
    ha_revision: str = ""
    """This pod's pod-template-hash. A standby is then ready while another revision leads."""
    ha_lease_name: str = Field(default="", pattern=r"^(|[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?)$")
    """The Lease to hold. The default is epp-NAMESPACE-POOL.llm-d.ai."""
    ha_lease_duration: Duration = 15
    """How long a standby waits for a silent leader before it takes the Lease."""
    ha_renew_deadline: Duration = 10
    """How long a leader that cannot renew the Lease goes on serving."""
    ha_retry_period: Duration = Field(default=2, gt=0)
    """The pause between tries to take or renew the Lease."""
    grpc_max_recv_msg_size: Quantity | None = None
    """The largest ext_proc message to accept. The default is 16Mi above --max-body-size."""
    grpc_max_send_msg_size: Quantity | None = None
    """The largest ext_proc message to send. The default is no limit."""
    max_body_size: Quantity = MAX_BODY_BYTES
    """A larger request body gets 413."""
    max_buffered_size: Quantity = 1 << 30
    """When request bodies in memory add up to this, more get 429."""
    upload_timeout: Duration = Field(default=30, gt=0)
    """A request whose body makes no progress for this long gets 408."""
    drain_timeout: Duration = 30
    """How long to go on taking requests after SIGTERM."""
    shutdown_timeout: Duration = 90
    """How long to wait after that for responses that pass through the picker."""

    disable_endpoint_subset_filter: bool = False
    """Ignore the proxy's subset hints."""
    emit_endpoint_scores: bool = False
    """Put every candidate's total score in the envoy.lb metadata."""
    response_sample_rate: float = Field(default=0.05, ge=0, le=1)
    """In lean mode, the share of responses to observe for token and first-token metrics."""
    fairness_id_metric_label_limit: int | None = Field(default=None, ge=0)
    """The most fairness ids that label metrics at a time. The rest are `other`; with 0, all are."""
    shadow: bool = False
    """Route nothing: compare this picker's choices with the real one's. See `epp shadow-filter`."""
    hold_sessions: bool = False
    """Hold long, uncached prompts until a cache has room, so that agents' sessions keep theirs."""
    record_trace: Path | None = None
    """Append the traffic's lengths and salted hashes to this file, for `epp simulate`."""
    access_log: Path | None = None
    """Append a line of JSON for each request to this file, or with - write it to stdout."""
    refresh_metrics_interval: Duration = 0.05
    """How often to scrape each endpoint. At least 50ms."""
    metrics_staleness_threshold: Duration = 2
    """An older scrape no longer counts."""

    v: int = 2
    """Verbosity: 2 is normal, 3 adds a line for each decision, and 4 or more is debug."""
    zap_log_level: str = Field(default="", pattern=r"^(?i:|debug|info|error|panic|\d+)$")
    """debug, info, error, panic or a number. It overrides --v."""
    tracing: bool = True
    """Make OpenTelemetry spans, if the OTEL_* variables name an exporter."""

    @model_validator(mode="after")
    def _one_config(self) -> Self:
        if self.config_file and self.config_text:
            raise ValueError("give --config-file or --config-text, not both")
        return self

    @model_validator(mode="after")
    def _client_certificates_need_tls(self) -> Self:
        if self.metrics_client_ca_file and not self.metrics_cert_dir:
            raise ValueError("--metrics-client-ca-file needs --metrics-cert-dir")
        return self

    @model_validator(mode="after")
    def _one_leader_at_a_time(self) -> Self:
        if self.ha_renew_deadline >= self.ha_lease_duration:
            raise ValueError("--ha-lease-duration must be longer than --ha-renew-deadline")
        if self.ha_renew_deadline <= self.ha_retry_period * JITTER:
            raise ValueError(f"--ha-renew-deadline must be over {JITTER} times --ha-retry-period")
        return self

    def plugin_flags(self) -> dict[str, Any]:
        gates = {GATES_FLAG: self.feature_gates} if self.feature_gates else {}
        return super().plugin_flags() | gates

    @property
    def pool_label(self) -> str:
        """What the pool is called. With a selector, that is the picker's own Deployment."""
        pod = os.environ.get("POD_NAME", "") if self.endpoint_selector else ""
        return self.pool_name or pod.rsplit("-", 2)[0] or "epp"

    @property
    def logs_to_stdout(self) -> bool:
        return self.access_log == Path("-")

    def warnings(self) -> list[str]:
        found = super().warnings()
        if self.endpoint_target_ports and not self.endpoint_selector:
            found.append("--endpoint-target-ports has no effect without --endpoint-selector")
        if self.refresh_metrics_interval < 0.05:
            found.append(f"{flag('refresh_metrics_interval')} is raised to 50ms")
        if (self.grpc_max_recv_msg_size or self.max_body_size) < self.max_body_size:
            found.append(
                f"in lean mode, bodies over {flag('grpc_max_recv_msg_size')} are not routed"
            )
        if not self.ha_enable_leader_election:
            found += [
                f"{flag(name)} has no effect without --ha-enable-leader-election"
                for name in _OF_THE_ELECTION
                if getattr(self, name) != Settings.model_fields[name].default
            ]
        if (self.fairness_id_metric_label_limit or 0) > MAX_FLOWS:
            found.append(f"{flag('fairness_id_metric_label_limit')} is lowered to {MAX_FLOWS}")
        if self.enable_cert_reload and not self.cert_path:
            found.append(f"{flag('enable_cert_reload')} has no effect without --cert-path")
        if self.cert_path and not self.secure_serving:
            found.append(f"{flag('cert_path')} has no effect with --secure-serving=false")
        return found
