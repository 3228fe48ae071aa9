"""The Envoy configuration we ship. docs/envoy.md gives the reason for each unusual setting."""

from collections.abc import Collection
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from epp.core.headers import (
    HAS_TRAILERS,
    MAX_RETRIES,
    OWN_NAMESPACE,
    PICKER_ONLY,
    REPORTS_ENDINGS,
    RETRIES,
)

from . import api_key, limits, retries, tls
from .endings import ending_log
from .hosts import POOL_CLUSTER, load_assignment, socket_address
from .typed import Config, extension, typed

STAT_PREFIX = "inference"
# A slow reader fills several buffers of this size, one after another.
_FLOW_WINDOW_BYTES = 256 << 10
_HTTP2_WINDOWS = {
    "initial_stream_window_size": _FLOW_WINDOW_BYTES,
    # The largest there is: a stalled stream keeps its share, and must leave some for the others.
    "initial_connection_window_size": 2**31 - 1,
}
_BODY_BUFFER_STEPS = (_FLOW_WINDOW_BYTES, 1 << 20, 4 << 20)
_REWRITE_BYTES = 16 << 10  # by which the picker may lengthen a body
_EXT_PROC = "envoy.filters.http.ext_proc"
_MAX_STREAMS = 100_000
_PICKER_CLUSTER = "epp"


@dataclass(frozen=True)
class Bootstrap:
    """One listener that asks the picker, then tries the endpoints it named in their order."""

    eds_file: Path
    full_duplex: bool = False
    listen_address: str = "127.0.0.1"
    port: int = 8080
    picker_address: str = "127.0.0.1"
    picker_port: int = 9002
    picker_tls: bool = True
    admin_port: int = 9901
    max_body_bytes: int = 64 << 20
    """Keep it below the picker's gRPC message limit, or larger bodies bypass the picker."""
    max_buffered_bytes: int = 1 << 30
    """The picker's room for bodies, from which Envoy's own is derived."""
    upload_timeout: float = 30
    """The seconds for which an upload may stall."""
    retries: int = 2
    first_byte_timeout: float = 0
    """The seconds that each server has to send a response's headers. 0 is no limit."""
    certificate: tuple[Path, Path] | None = None
    """The files of a certificate and its key, with which the listener serves HTTPS."""
    server_names: Collection[str] = ()
    """Those in the certificates of the https:// servers, which `server_ca_file` must vouch for."""
    server_ca_file: Path | None = None
    server_key_in: Path | str | None = None
    """The file, or the name of Envoy's environment variable, that holds the servers' API key."""

    def render(self) -> Config:
        return {
            "node": {"id": "epp", "cluster": "epp"},
            "admin": {"address": socket_address("127.0.0.1", self.admin_port)},
            "overload_manager": limits.overload_manager(self.max_buffered_bytes),
            "static_resources": {
                "listeners": [self._listener()],
                "clusters": [self._pool_cluster(), self._picker_cluster()],
                **({"secrets": [api_key.secret(self.server_key_in)]} if self.server_key_in else {}),
            },
        }

    def _listener(self) -> Config:
        removals = [{"remove": name} for name in (*PICKER_ONLY, *retries.STEERING_HEADERS)]
        manager = extension(
            "envoy.filters.network.http_connection_manager",
            "filters.network.http_connection_manager.v3.HttpConnectionManager",
            stat_prefix=STAT_PREFIX,
            stream_idle_timeout="3600s",
            request_headers_timeout=f"{self.upload_timeout:.3f}s",
            # Envoy can time only a whole upload. In full duplex the picker sees its progress.
            request_timeout="0s" if self.full_duplex else f"{4 * self.upload_timeout:.3f}s",
            max_request_headers_kb=limits.PARSED_HEADER_KIB,
            common_http_protocol_options={"max_headers_count": limits.PARSED_HEADERS},
            local_reply_config=limits.local_replies(self.max_body_bytes),
            access_log=[ending_log(_PICKER_CLUSTER)],
            preserve_external_request_id=True,
            always_set_request_id_in_response=True,
            upgrade_configs=[{"upgrade_type": "websocket"}],
            http_protocol_options={"enable_trailers": True},
            http2_protocol_options={
                **_HTTP2_WINDOWS,
                "max_header_field_size_kb": limits.PARSED_HEADER_KIB,
            },
            early_header_mutation_extensions=[
                extension(
                    "envoy.http.early_header_mutation.header_mutation",
                    "http.early_header_mutation.header_mutation.v3.HeaderMutation",
                    mutations=[*removals, limits.header_check()],
                )
            ],
            route_config={
                "virtual_hosts": [
                    _virtual_host(self.max_body_bytes, self.retries, self.first_byte_timeout)
                ]
            },
            http_filters=[
                limits.bypassed_by_refusals(self._ext_proc()),
                *([api_key.injector()] if self.server_key_in else []),
                extension("envoy.filters.http.router", "filters.http.router.v3.Router"),
            ],
        )
        address = socket_address(self.listen_address, self.port)
        if self.listen_address == "::":
            address["socket_address"]["ipv4_compat"] = True
        https = tls.from_clients(*self.certificate) if self.certificate else {}
        return {
            "name": "inference",
            "address": address,
            # Otherwise a second Envoy on this port would silently take half the traffic.
            "enable_reuse_port": False,
            "per_connection_buffer_limit_bytes": _FLOW_WINDOW_BYTES,
            "filter_chains": [{"filters": [manager], **https}],
        }

    def _ext_proc(self) -> Config:
        lean = not self.full_duplex
        return extension(
            _EXT_PROC,
            "filters.http.ext_proc.v3.ExternalProcessor",
            grpc_service={
                "envoy_grpc": {"cluster_name": _PICKER_CLUSTER},
                "initial_metadata": [
                    {"key": REPORTS_ENDINGS, "value": "true"},
                    {"key": RETRIES, "value": str(self.retries)},
                ],
            },
            processing_mode={
                "request_header_mode": "SEND",
                "request_body_mode": "BUFFERED" if lean else "FULL_DUPLEX_STREAMED",
                "request_trailer_mode": "SEND",
                "response_header_mode": "SEND",
                "response_body_mode": "NONE" if lean else "FULL_DUPLEX_STREAMED",
                "response_trailer_mode": "SEND",
            },
            mutation_rules={"allow_expression": {"regex": MAX_RETRIES}},
            allow_mode_override=lean,
            allow_content_length_header=not lean,
            failure_mode_allow=lean,
            message_timeout="10s",
            max_message_timeout="3600s",
            metadata_options={
                "forwarding_namespaces": {"untyped": ["envoy.lb", "envoy.lb.subset_hint"]},
                "receiving_namespaces": {"untyped": ["envoy.lb", OWN_NAMESPACE]},
            },
        )

    def _pool_cluster(self) -> Config:
        round_robin = _balancer("round_robin", "RoundRobin")
        source = {"path_config_source": {"path": str(self.eds_file)}}
        cluster = _cluster(
            POOL_CLUSTER,
            breakers={"retry_budget": retries.BUDGET},
            protocol={
                # vLLM and llama.cpp close idle connections after 5 s. Closing first avoids
                # sending a request into a connection that is about to go.
                "common_http_protocol_options": {"idle_timeout": "4s"},
                "explicit_http_config": {"http_protocol_options": {"enable_trailers": True}},
            },
            per_connection_buffer_limit_bytes=_FLOW_WINDOW_BYTES,
            type="EDS",
            eds_cluster_config={"eds_config": source},
            load_balancing_policy=_balancer(
                "override_host",
                "OverrideHost",
                override_host_sources=[{"metadata": _lb_key("x-gateway-destination-endpoint")}],
                selected_host_key=_lb_key("x-gateway-destination-endpoint-served"),
                fallback_policy=_balancer("subset", "Subset", **retries.past_the_list(round_robin)),
            ),
        )
        if self.server_ca_file:
            cluster |= tls.to_servers(self.server_names, self.server_ca_file)
        return cluster

    def _picker_cluster(self) -> Config:
        http2 = {
            **_HTTP2_WINDOWS,
            "max_concurrent_streams": _MAX_STREAMS,
            # By default Envoy takes its own backlog in a burst for a flood, and closes the
            # connection with every stream on it.
            "max_outbound_frames": 100 * _MAX_STREAMS,
            "max_outbound_control_frames": 10 * _MAX_STREAMS,
        }
        cluster = _cluster(
            _PICKER_CLUSTER,
            breakers={},
            protocol={"explicit_http_config": {"http2_protocol_options": http2}},
            load_assignment=load_assignment(
                _PICKER_CLUSTER, [(self.picker_address, self.picker_port)]
            ),
        )
        try:
            ip_address(self.picker_address)
        except ValueError:
            cluster |= {"type": "STRICT_DNS", "dns_lookup_family": "V4_PREFERRED"}
        if self.picker_tls:
            # The picker's default certificate is self-signed, so there is nothing to verify.
            cluster["transport_socket"] = extension(
                "envoy.transport_sockets.tls",
                "transport_sockets.tls.v3.UpstreamTlsContext",
                common_tls_context={"alpn_protocols": ["h2"]},
            )
        return cluster


def _virtual_host(max_body_bytes: int, most_retries: int, first_byte_timeout: float) -> Config:
    def route(times: int) -> Config:
        policy = retries.policy(times, first_byte_timeout)
        return {
            "cluster": POOL_CLUSTER,
            "timeout": "0s",
            "retry_policy": policy,
            "auto_host_rewrite": True,  # only https:// servers have a hostname in the EDS file
        }

    # In full duplex, Envoy sends a body twice if trailers follow it and its route has retries.
    marked = {"filter": "envoy.lb", "path": [{"key": HAS_TRAILERS}], "value": {"bool_match": True}}
    retrying = route(most_retries)

    def fitting(limit: int) -> Config:
        """A body's buffer limit is also its response's, so a small body must get a small one."""
        length = {"name": "content-length", "range_match": {"end": limit - _REWRITE_BYTES}}
        match = {"prefix": "/", "headers": [length]}
        return {"match": match, "request_body_buffer_limit": limit, "route": retrying}

    return {
        "name": "all",
        "domains": ["*"],
        "request_body_buffer_limit": max_body_bytes,
        "request_headers_to_remove": [limits.OVER_LIMIT],
        "routes": [
            limits.header_refusal(_EXT_PROC),
            {"match": {"prefix": "/", "dynamic_metadata": [marked]}, "route": route(0)},
            *(fitting(limit) for limit in _BODY_BUFFER_STEPS if limit < max_body_bytes),
            {"match": {"prefix": "/"}, "route": retrying},
        ],
    }


def _cluster(name: str, breakers: Config, protocol: Config, **settings: Any) -> Config:
    raised = ("max_connections", "max_pending_requests", "max_requests")
    options = "upstreams.http.v3.HttpProtocolOptions"
    return {
        "name": name,
        "connect_timeout": "1s",
        "circuit_breakers": {"thresholds": [dict.fromkeys(raised, _MAX_STREAMS) | breakers]},
        "typed_extension_protocol_options": {
            f"envoy.extensions.{options}": typed(options, protocol)
        },
        **settings,
    }


def _balancer(name: str, message: str, **settings: Any) -> Config:
    package = f"load_balancing_policies.{name}"
    policy = extension(f"envoy.{package}", f"{package}.v3.{message}", **settings)
    return {"policies": [{"typed_extension_config": policy}]}


def _lb_key(name: str) -> Config:
    return {"key": "envoy.lb", "path": [{"key": name}]}
