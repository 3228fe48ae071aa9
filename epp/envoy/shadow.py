"""The filter by which an Envoy tells a shadow of each request.

It uses Envoy's google_grpc client. With envoy_grpc, even in observability mode, Envoy pauses a
request while the processor does not read, or while it is still connecting to it.
"""

from epp.base.network import host_port

from .typed import Config, extension


def shadow_filter(address: str, port: int, ca_file: str) -> Config:
    """With `ca_file`, a path where Envoy runs, it uses TLS and verifies the shadow."""
    client: Config = {
        "target_uri": f"dns:///{host_port(address, port)}",
        "stat_prefix": "shadow",
        # By default, a shadow that has come back may wait two minutes for its first request.
        "channel_args": {"args": {"grpc.max_reconnect_backoff_ms": {"int_value": 2000}}},
    }
    if ca_file:
        client["channel_credentials"] = {"ssl_credentials": {"root_certs": {"filename": ca_file}}}
    return extension(
        # Not ext_proc's usual name, or a route's settings for the real picker would apply to it.
        "epp.shadow",
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={"google_grpc": client},
        stat_prefix="shadow",
        observability_mode=True,
        failure_mode_allow=True,
        deferred_close_timeout="1s",
        processing_mode={
            "request_header_mode": "SEND",
            "request_body_mode": "STREAMED",
            "request_trailer_mode": "SEND",
            "response_header_mode": "SEND",
            "response_body_mode": "STREAMED",
            "response_trailer_mode": "SEND",
        },
        metadata_options={
            "forwarding_namespaces": {"untyped": ["envoy.lb", "envoy.lb.subset_hint"]}
        },
    )
