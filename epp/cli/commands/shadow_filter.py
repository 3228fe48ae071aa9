"""`epp shadow-filter`: print what an Envoy needs to feed a shadow."""

import yaml

from epp.api.params import Port
from epp.envoy.bootstrap import Bootstrap
from epp.envoy.shadow import shadow_cluster, shadow_filter

from ..envoy_flags import Host
from ..flags import Flags

_FILTER_NOTE = "# Add this to http_filters, after the real picker's filter and before the router."
_CLUSTER_NOTE = "# Add this to clusters. Its limits keep a slow shadow from holding up requests."


class ShadowFilterFlags(Flags):
    """Print the Envoy filter and cluster that tell `epp --shadow` of each request."""

    shadow_address: Host = Bootstrap.picker_address
    """The shadow's IP address or DNS name."""
    grpc_port: Port = Bootstrap.picker_port
    """The shadow's ext_proc port."""
    secure_serving: bool = Bootstrap.picker_tls
    """Whether the shadow serves TLS."""


def main(flags: ShadowFilterFlags) -> int:
    cluster = shadow_cluster(flags.shadow_address, flags.grpc_port, flags.secure_serving)
    for note, part in (
        (_FILTER_NOTE, {"http_filters": [shadow_filter()]}),
        (_CLUSTER_NOTE, {"clusters": [cluster]}),
    ):
        print(note, yaml.safe_dump(part, sort_keys=False), sep="\n", end="")
    return 0
