"""What the model servers ask of a caller: TLS, for `https://` endpoints, and an API key."""

import os
import re
import ssl
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from epp.api import Endpoints, read_secret
from epp.api.endpoint import Access
from epp.base.usage import UsageError

from .static_endpoints import Addresses, tls_names

_MAX_KEY_LENGTH = 8192


class CredentialFlags(BaseModel):
    """What it takes to call a model server that has TLS or an API key."""

    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)

    server_ca_file: Path | None = None
    """A PEM file of the authorities that sign https:// endpoints, in place of the system's."""
    server_api_key_file: Path | None = None
    """A file with the servers' API key. Envoy adds it to every request, whoever sent that."""
    server_api_key_env: str = ""
    """The name of an environment variable with that key."""


class AccessFlags(CredentialFlags):
    """The servers and how to reach them, which the picker and its Envoy both need to know."""

    endpoints: Addresses = Field(default_factory=list)
    """Model servers as [https://]HOST:PORT,... A DNS name stands for all its addresses."""


class ServerAccess:
    """Those flags, read and checked. As a listener of the pool, it sets each `Endpoint.access`."""

    def __init__(self, flags: AccessFlags) -> None:
        """It blocks, and raises `UsageError`."""
        self.key = _read_key(flags)
        self.tls_names = tls_names(flags.endpoints)
        self.ca_file = self._tls = None
        if self.tls_names:
            self.ca_file = flags.server_ca_file or _system_authorities()
            self._tls = _verifying_context(self.ca_file)
        elif flags.server_ca_file:
            raise UsageError("--server-ca-file needs --endpoints that start with https://")

    def pool_changed(self, added: Endpoints, removed: Endpoints) -> None:
        for endpoint in added:
            given = endpoint.name.partition("@")[0]  # each address of a DNS name is NAME@ADDRESS
            if name := self.tls_names.get(given):
                endpoint.access = Access(self.key, self._tls, name, given)
            else:
                endpoint.access = Access(self.key)


def _read_key(flags: AccessFlags) -> str:
    """No message quotes a flag's value, in case the key itself was given there."""
    if flags.server_api_key_file and flags.server_api_key_env:
        raise UsageError("give --server-api-key-file or --server-api-key-env, not both")
    if flags.server_api_key_env:
        place = "--server-api-key-env: the variable"
        if flags.server_api_key_env not in os.environ:
            raise UsageError(f"{place} is not set; export it, and give its name, not the key")
        key = os.environ[flags.server_api_key_env].strip()
    elif flags.server_api_key_file:
        place = "--server-api-key-file: the file"
        try:
            key = read_secret(flags.server_api_key_file).strip()
        except ValueError as error:
            raise UsageError(f"{place} {error}") from None
    else:
        return ""
    if len(key) > _MAX_KEY_LENGTH or not re.fullmatch(r"[!-~]+", key):
        raise UsageError(f"{place} holds no key; put the key there alone, on one line")
    return key


def _system_authorities() -> Path:
    """As one file, since Envoy takes no directory."""
    if found := ssl.get_default_verify_paths().cafile:
        return Path(found)
    raise UsageError(
        "the system's certificate authorities were not found; give --server-ca-file, "
        "such as /etc/ssl/certs/ca-certificates.crt"
    )


def _verifying_context(authorities: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Envoy's rules, so that the two agree on every certificate.
    context.hostname_checks_common_name = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(authorities)
    except OSError as error:
        cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        message = f"--server-ca-file: cannot use {authorities}: {cause}; name a PEM file"
        raise UsageError(message) from None
    return context
