"""`epp shadow-filter`: print what an Envoy needs to feed a shadow."""

import yaml

from epp.api.params import Port
from epp.envoy.bootstrap import Bootstrap
from epp.envoy.shadow import shadow_filter

from ..envoy_flags import Host
from ..flags import Flags

_HEADER = """\
# Add this to Envoy's http_filters, after the real picker's filter and before the router.
# Keep google_grpc: with envoy_grpc, a slow or unreachable shadow delays requests.
# Start the shadow with: epp --shadow {tls} ...
"""


class ShadowFilterFlags(Flags):
    """Print the Envoy filter that tells `epp --shadow` of each request."""

    shadow_address: Host = Bootstrap.picker_address
    """The shadow's IP address or DNS name."""
    grpc_port: Port = Bootstrap.picker_port
    """The shadow's ext_proc port."""
    ca_file: str = ""
    """Use TLS, and verify the shadow with this file of Envoy's. The default is plaintext."""


def main(flags: ShadowFilterFlags) -> int:
    tls = "--cert-path=DIRECTORY" if flags.ca_file else "--secure-serving=false"
    http_filter = shadow_filter(flags.shadow_address, flags.grpc_port, flags.ca_file)
    print(_HEADER.format(tls=tls) + yaml.safe_dump([http_filter], sort_keys=False), end="")
    return 0
