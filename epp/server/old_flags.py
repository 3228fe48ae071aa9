"""The Go picker's flags that have no effect here, or that are plugin parameters today."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from epp.api import Duration
from epp.base.usage import flag
from epp.config.upgrade.flags import METRIC_FLAGS, SOURCE_FLAGS

_LOGS = "logs are JSON unless they go to a terminal"
_NO_EFFECT = {
    "allow_experimental_plugins": "no plugin needs it",
    "refresh_prometheus_metrics_interval": "pool gauges are computed when they are scraped",
    "plugin_state_staleness_threshold": "a request's state ends with it",
    "enable_pprof": "there is no pprof; use py-spy",
    "tls_min_version": "gRPC accepts TLS 1.2 and 1.3",
    "tls_cipher_suites": "set GRPC_SSL_CIPHER_SUITES, with OpenSSL's names",
    "zap_encoder": _LOGS,
    "zap_devel": _LOGS,
    "zap_stacktrace_level": "tracebacks are logged from --v 4",
    "zap_time_encoding": "times are RFC 3339",
}
# What these ask for is always so.
_ALWAYS = {"zap_encoder": "json", "enable_pprof": False, "tls_min_version": "VersionTLS12"}


class OldFlags(BaseModel):
    """Flags that are accepted, so that the Go picker's manifests start, and not advertised."""

    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)

    allow_experimental_plugins: bool = False
    refresh_prometheus_metrics_interval: Duration = 5
    plugin_state_staleness_threshold: Duration = 300
    enable_pprof: bool = True
    tls_min_version: str = ""
    tls_cipher_suites: str = ""
    zap_encoder: str = ""
    zap_devel: bool = False
    zap_stacktrace_level: str = ""
    zap_time_encoding: str = ""
    health_checking: bool = True
    enable_grpc_stream_metrics: bool = True

    model_server_metrics_scheme: str = ""
    model_server_metrics_path: str = ""
    model_server_metrics_port: str = ""
    model_server_metrics_https_insecure_skip_verify: bool = True
    total_queued_requests_metric: str = ""
    total_running_requests_metric: str = ""
    kv_cache_usage_percentage_metric: str = ""
    lora_info_metric: str = ""
    cache_info_metric: str = ""

    def plugin_flags(self) -> dict[str, Any]:
        """Those given that loading the config turns into parameters, and checks."""
        given = {flag(name): getattr(self, name) for name in self.model_fields_set}
        return {name: given[name] for name in (*SOURCE_FLAGS, *METRIC_FLAGS) if name in given}

    def warnings(self) -> list[str]:
        found = [
            f"{flag(name)} has no effect: {reason}"
            for name, reason in _NO_EFFECT.items()
            if name in self.model_fields_set and getattr(self, name) != _ALWAYS.get(name)
        ]
        for name in ("health_checking", "enable_grpc_stream_metrics"):
            if not getattr(self, name):
                found.append(f"{flag(name)}=false has no effect: it is always on")
        return found
