"""The filter and the cluster by which an Envoy tells a shadow of each request.

Even in observability mode, Envoy holds up a request while its buffers towards the processor are
over their limits. So those limits are out of reach here, and a shadow that falls behind loses its
connection first. docs/shadow.md explains each setting.
"""

from .bootstrap import picker_cluster
from .typed import Config, extension

CLUSTER = "epp-shadow"
_OUT_OF_REACH = 2**31 - 1


def shadow_filter() -> Config:
    return extension(
        # Not ext_proc's usual name, or a route's settings for the real picker would apply to it.
        "epp.shadow",
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={"envoy_grpc": {"cluster_name": CLUSTER}},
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


def shadow_cluster(address: str, port: int, with_tls: bool) -> Config:
    http2 = {
        "initial_stream_window_size": _OUT_OF_REACH,  # also the limit of a stream's send buffer
        "max_outbound_frames": 10_000,  # of up to 16 KiB each; past this, Envoy hangs up
        "connection_keepalive": {"interval": "1s", "timeout": "3s"},
    }
    cluster = picker_cluster(CLUSTER, address, port, with_tls, http2)
    return {**cluster, "per_connection_buffer_limit_bytes": _OUT_OF_REACH}
