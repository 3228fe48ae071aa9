"""The parameters with which a plugin calls an HTTPS server."""

import ssl
from typing import Self

from pydantic import model_validator

from .params import Params


class ClientTls(Params):
    """Whom to trust, and which certificate to present."""

    insecure_skip_verify: bool = False
    """With https, whether any server certificate is accepted."""
    ca_cert_path: str = ""
    """A PEM file of the authorities to trust, in place of the system's."""
    client_cert_path: str = ""
    """A PEM file of the certificate to present."""
    client_key_path: str = ""
    """A PEM file of that certificate's key."""

    @model_validator(mode="after")
    def _has_both_or_neither(self) -> Self:
        if bool(self.client_cert_path) != bool(self.client_key_path):
            raise ValueError("clientCertPath and clientKeyPath go together; set both or neither")
        return self

    def tls_context(self) -> ssl.SSLContext:
        """Read the files as they are now. It blocks, and raises `ValueError` if one is bad."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        files = f"caCertPath {self.ca_cert_path}"
        try:
            if self.insecure_skip_verify:
                context.check_hostname = False
                context.verify_mode = ssl.CERT_NONE
            elif self.ca_cert_path:
                context.load_verify_locations(self.ca_cert_path)
            else:
                context.load_default_certs()
            if self.client_cert_path:
                files = f"clientCertPath {self.client_cert_path} with {self.client_key_path}"
                # With no password given, OpenSSL would ask for one on the terminal.
                context.load_cert_chain(self.client_cert_path, self.client_key_path, password="")
        except OSError as error:
            message = f"cannot load {files}: {error.strerror}; give readable, unencrypted PEM files"
            raise ValueError(message) from None
        return context
