"""The EDS file, from which Envoy learns every address that the picker may name."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

POOL_CLUSTER = "pool"


def socket_address(host: str, port: int) -> dict[str, Any]:
    return {"socket_address": {"address": host, "port_value": port}}


def load_assignment(cluster: str, addresses: Iterable[tuple[str, int]]) -> dict[str, Any]:
    hosts = [{"endpoint": {"address": socket_address(*each)}} for each in sorted(set(addresses))]
    return {"cluster_name": cluster, "endpoints": [{"lb_endpoints": hosts}]}


def lists_hosts(path: Path) -> bool:
    """Whether an earlier run left some in the file. Blocks."""
    try:
        return bool(json.loads(path.read_bytes())["resources"][0]["endpoints"][0]["lb_endpoints"])
    except (OSError, ValueError, LookupError, TypeError):
        return False


def write_hosts(path: Path, addresses: Iterable[tuple[str, int]]) -> None:
    """Publish (IP address, port) pairs. One DNS name makes Envoy reject them all. Blocks."""
    resource = {
        "@type": "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
        **load_assignment(POOL_CLUSTER, addresses),
    }
    # Envoy notices only a rename. JSON is also YAML, so it suits either file extension.
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps({"resources": [resource]}) + "\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
