"""Carries the replicas' messages in two capped streams. docs/replicas.md describes them."""

import asyncio
import os
import re
import ssl
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from pydantic import Field, field_serializer
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from epp.api import Params, Syncer, read_secret

# For each stream, the entries that it keeps, and the seconds that it lasts after a write.
LIMITS = {"load": (128, 10), "events": (20_000, 3600)}
READ_AT_ONCE = 128
_FIELD = b"m"


class RedisParams(Params):
    """The parameters of redis-state-syncer."""

    url: str = Field(default="", repr=False)
    """redis://[user:password@]host[:port][/database], or rediss:// for TLS."""
    url_env: str = ""
    """An environment variable that holds the URL, in place of `url`."""
    password_env: str = ""
    """An environment variable that holds the password, in place of the URL's."""
    password_file: str = ""
    """A file that holds the password instead. It is read when the config is loaded."""
    ca_file: str = ""
    """A PEM file of authorities to trust for rediss://, besides the system's."""

    @field_serializer("url")
    def _without_password(self, url: str) -> str:
        return re.sub(r"(://[^:@]*:|://).*@", r"\1***@", url, flags=re.DOTALL)


class RedisSyncer(Syncer):
    """Share load and prefix hashes with the other replicas, through Valkey or Redis."""

    params: RedisParams

    def setup(self) -> None:
        options = _connection(self.params)
        self._password = options["password"]
        # The core sets the deadline, and tries again.
        self._client = Redis(
            **options,
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=None,
            socket_connect_timeout=None,
        )
        self._cursors = self.host.keep(dict[str, bytes])

    async def run(self) -> None:
        try:
            await asyncio.Future()
        finally:
            await self._client.aclose()

    async def exchange(
        self, scope: str, load: bytes | None, events: Sequence[bytes]
    ) -> Sequence[bytes]:
        keys = {stream: f"epp:v1:{{{scope}}}:{stream}" for stream in LIMITS}
        batch = self._client.pipeline(transaction=False)
        last_write = {}
        for stream, messages in (("load", [load] if load else []), ("events", events)):
            entries, seconds = LIMITS[stream]
            for message in messages:
                last_write[keys[stream]] = len(batch)
                batch.xadd(keys[stream], {_FIELD: message}, maxlen=entries, approximate=False)
            if messages:
                batch.expire(keys[stream], seconds)
        batch.xread({key: self._cursors.get(key, b"0") for key in keys.values()}, READ_AT_ONCE)
        try:
            # Raising is left to us, since the client's own error would quote the whole command.
            replies = await batch.execute(raise_on_error=False)
            if refusal := next((r for r in replies if isinstance(r, RedisError)), None):
                raise refusal
        except RedisError as error:
            # After a failover the old primary stays up and refuses writes. Look for the new one.
            await self._client.connection_pool.disconnect()
            text = str(error).replace(self._password, "***") if self._password else str(error)
            raise ConnectionError(text) from None
        for key, index in last_write.items():
            # A new store whose clock is behind numbers its entries below those we have read.
            if _position(replies[index]) <= _position(self._cursors.get(key, b"0")):
                del self._cursors[key]
        received = []
        for name, found in replies[-1] or ():
            self._cursors[name.decode()] = found[-1][0]
            received += [fields.get(_FIELD, b"") for _, fields in found]
        return received


def _position(entry_id: bytes) -> list[int]:
    return [int(part) for part in entry_id.split(b"-")]


def _connection(params: RedisParams) -> dict[str, Any]:
    """The client's options. No error here quotes the URL, which may hold a password."""
    if bool(params.url) == bool(params.url_env):
        raise ValueError("give one of url and urlEnv")
    text = params.url or _variable("urlEnv", params.url_env)
    try:
        url = urlsplit(text.strip())
        port, database = url.port or 6379, int(url.path.removeprefix("/") or 0)
        valid = url.scheme in ("redis", "rediss") and url.hostname and not url.query + url.fragment
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(
            "expected a URL of the form redis://[user:password@]host[:port][/database] or "
            "rediss://..., with the password percent-encoded"
        )
    password = unquote(url.password or "")
    if params.password_env and params.password_file:
        raise ValueError("give passwordEnv or passwordFile, not both")
    if params.password_env:
        password = _variable("passwordEnv", params.password_env)
    if params.password_file:
        password = _password_in(params.password_file)
    if params.ca_file:
        if url.scheme != "rediss":
            raise ValueError("caFile has no effect without TLS; use a rediss:// URL")
        try:
            ssl.create_default_context(cafile=params.ca_file)
        except OSError as error:
            raise ValueError(f"caFile: {error}; name a readable PEM file") from None
    return {
        "host": url.hostname,
        "port": port,
        "db": database,
        "username": unquote(url.username or "") or None,
        "password": password or None,
        "ssl": url.scheme == "rediss",
        "ssl_ca_certs": params.ca_file or None,
        "ssl_check_hostname": True,
        # Python 3.13's strict rules refuse many a private CA, such as one without key usage.
        "ssl_exclude_verify_flags": [ssl.VERIFY_X509_STRICT],
    }


def _variable(parameter: str, name: str) -> str:
    if not (value := os.environ.get(name, "").rstrip("\r\n")):
        # Nor its name: that may be the secret itself, written in the wrong place.
        raise ValueError(f"the environment variable that {parameter} names is empty; set it")
    return value


def _password_in(path: str) -> str:
    try:
        password = read_secret(path)
    except ValueError as error:
        raise ValueError(f"passwordFile {error}") from None
    if not password:
        raise ValueError("the file that passwordFile names is empty; put the password in it")
    return password
