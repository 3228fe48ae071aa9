"""The pool that --endpoints names."""

import re
from collections.abc import AsyncIterator, Sequence
from ipaddress import ip_address
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from epp.api import Endpoint, PoolState

_API_ROOTS = ("", "v1")  # a client's base URL ends in /v1
# The last label cannot be a number, or a mistyped IPv4 address would pass for a name.
_DNS_NAME = re.compile(r"(?:[\w-]{1,63}\.)*(?!\d+\.?$)[\w-]{1,63}\.?")


def is_https(address: str) -> bool:
    return address.lower().startswith("https://")


def parse_endpoint(text: str, namespace: str = "default") -> Endpoint:
    if "@" in text:  # not quoted, as it may hold a password
        raise ValueError("an endpoint takes no user or password; see --server-api-key-file")
    problem = (
        f"{text} is not HOST:PORT, such as 10.0.0.1:8000, [::1]:8000 or vllm.local:8000, "
        "nor https://HOST[:PORT]"
    )
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        host, port = parts.hostname, parts.port
    except ValueError:
        raise ValueError(problem) from None
    if port is None and parts.scheme == "https":
        port = 443
    if not host or not port or parts.scheme not in ("", "http", "https"):
        raise ValueError(problem)
    if parts.path.strip("/") not in _API_ROOTS or parts.query or parts.fragment:
        raise ValueError(f"{text} has a path, and requests keep their own; give only HOST:PORT")
    try:
        ip_address(host)
    except ValueError:
        if not _DNS_NAME.fullmatch(host):
            raise ValueError(
                f"{host} is neither an IP address nor a DNS name; correct it"
            ) from None
    if parts.scheme == "https" and not host.isascii():
        raise ValueError(f"{text} is not ASCII; write the name as its certificate does, with xn--")
    return Endpoint(parts.netloc, host, port, namespace)


def _check_endpoints(addresses: list[str]) -> list[str]:
    secure: dict[tuple[str, int], bool] = {}
    for address in addresses:
        endpoint, tls = parse_endpoint(address), is_https(address)
        if secure.setdefault((endpoint.host, endpoint.port), tls) != tls:
            raise ValueError(f"{endpoint.address} is given with and without https://; keep one")
    return addresses


Addresses = Annotated[list[str], AfterValidator(_check_endpoints)]


def tls_names(addresses: Sequence[str]) -> dict[str, str]:
    """What the certificate of each https:// endpoint must name, by that endpoint's name."""
    secure = [parse_endpoint(address) for address in addresses if is_https(address)]
    return {endpoint.name: _as_in_certificates(endpoint.host) for endpoint in secure}


def _as_in_certificates(host: str) -> str:
    try:
        return ip_address(host).compressed
    except ValueError:
        return host.removesuffix(".")


async def static_pool(addresses: Sequence[str], namespace: str) -> AsyncIterator[PoolState]:
    yield PoolState([parse_endpoint(address, namespace) for address in addresses])
