"""The flags of Envoy's that `epp up` and `epp envoy-config` share."""

import re
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from epp.api import Duration
from epp.api.params import Port
from epp.core.headers import MOST_RETRIES
from epp.envoy.bootstrap import Bootstrap


def check_ip(text: str) -> str:
    try:
        return str(ip_address(text))
    except ValueError:
        raise ValueError("expected an IP address, such as 127.0.0.1 or 0.0.0.0") from None


def _check_host(text: str) -> str:
    # A name, unlike an IPv6 address, has no colon.
    if ":" in text or not re.fullmatch(r"[\w.-]+", text, re.ASCII):
        try:
            return check_ip(text)
        except ValueError:
            raise ValueError("expected an IP address or a DNS name, without a port") from None
    return text


IpAddress = Annotated[str, AfterValidator(check_ip)]
Host = Annotated[str, AfterValidator(_check_host)]


class EnvoyFlags(BaseModel):
    """How Envoy takes requests and passes them on."""

    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)

    port: Port = Bootstrap.port
    """The port on which Envoy takes requests."""
    tls_cert: Path | None = None
    """Serve HTTPS, with the certificate in this PEM file and any chain after it."""
    tls_key: Path | None = None
    """A PEM file with that certificate's key, unencrypted."""
    full_duplex: bool = False
    """Send every response chunk through the picker, as gateways do."""
    retries: Annotated[int, Field(ge=0, le=MOST_RETRIES)] = Bootstrap.retries
    """More endpoints to try after a refused connection, a reset before the headers or a 503."""
    first_byte_timeout: Duration = Bootstrap.first_byte_timeout
    """Try the next endpoint if one sends no headers for this long. 0 is off.

    A non-streamed answer sends its headers last, so this limits the whole of it.
    """
