"""The base of the sources that GET a path from every endpoint."""

import asyncio
from typing import Literal
from urllib.parse import quote

from pydantic import Field

from epp.api import ClientTls, Duration, Endpoint, Source

from .api_key import ApiKey
from .http_client import PATH_PUNCTUATION, HttpClient

_CERTIFICATE_REFRESH_SECONDS = 60


class HttpParams(ClientTls):
    """Where and how to fetch from each endpoint."""

    scheme: Literal["http", "https"] = "http"
    """How to reach the model servers."""
    path: str = "/metrics"
    """The path to fetch."""
    port: int = Field(0, ge=0, le=65535)
    """The port to fetch from. 0 is each endpoint's own."""
    interval: Duration = 0.0
    """The time between fetches, rounded to the refresh interval. 0 is every refresh."""
    insecure_skip_verify: bool = True
    """With https, whether any server certificate is accepted."""
    api_key_file: str = ""
    """A file with the servers' API key, which is sent as a bearer token. Changes are followed."""
    api_key_env: str = ""
    """The name of an environment variable with that key."""


class HttpSource(Source):
    """A source with one connection to each endpoint. A subclass's `params` gives the `path`."""

    params: HttpParams

    def setup(self) -> None:
        params = self.params
        self._has_files = bool(params.ca_cert_path or params.client_cert_path)
        if self._has_files and params.scheme == "http":
            self.host.log.warning("%s: certificates have no effect; set scheme: https", self.name)
        elif params.ca_cert_path and params.insecure_skip_verify:
            message = "%s: caCertPath has no effect; set insecureSkipVerify: false"
            self.host.log.warning(message, self.name)
        self.interval = params.interval
        self._path = request_path(params.path)
        self._key = ApiKey(params.api_key_file, params.api_key_env)
        self._tls = params.tls_context() if params.scheme == "https" else None
        self._clients: dict[Endpoint, HttpClient] = {}

    def fetch(self, endpoint: Endpoint) -> asyncio.Future[bytes]:
        client = self._clients.get(endpoint)
        if client is None:
            port = self.params.port or endpoint.port
            target = self.target_for(endpoint)
            client = HttpClient(
                target, port, self._path, lambda: self._tls, lambda: self.key_for(endpoint)
            )
            self._clients[endpoint] = client
        return client.get()

    def target_for(self, endpoint: Endpoint) -> Endpoint:
        """The server that has this endpoint's page."""
        return endpoint

    def key_for(self, endpoint: Endpoint) -> str:
        return self._key.value

    def on_endpoint_removed(self, endpoint: Endpoint) -> None:
        if client := self._clients.pop(endpoint, None):
            client.close()

    async def run(self) -> None:
        following_key = asyncio.create_task(self._key.follow(self.host.log))
        try:
            while True:
                await asyncio.sleep(_CERTIFICATE_REFRESH_SECONDS)
                if self._tls and self._has_files:
                    await self._reload_certificates()
        finally:
            following_key.cancel()
            while self._clients:
                self._clients.popitem()[1].close()

    async def _reload_certificates(self) -> None:
        try:
            self._tls = await asyncio.to_thread(self.params.tls_context)
        except ValueError as error:
            self.host.log.warning("%s: keeping the certificates in use: %s", self.name, error)


def request_path(path: str) -> str:
    return quote("/" + path.removeprefix("/"), safe=PATH_PUNCTUATION)
