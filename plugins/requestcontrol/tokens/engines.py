"""Asks a render server, or the pool's engines, for a request's tokens."""

import asyncio
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from epp.api import BoundedReader, Endpoint, Endpoints, Host, Notices, Request, Tokens

from .params import EndpointDiscovery, Vllm
from .routes import TOKENIZE, NoTokens, Question, Route

MAX_CALLS = 256
MAX_REPLY_BYTES = 64 << 20  # over all calls: a rendered image comes back with its tensors
FAILURES_TO_PAUSE = 3
PAUSE_SECONDS = 5
CERTIFICATE_REFRESH_SECONDS = 60
_RENDER_RETRY_SECONDS = 300
_NO_SUCH_ROUTE = (403, 404, 405, 501)
_TRY_LATER = (408, 429)
# A refusal is left out: one client's bad key or model must not cost the others their tokens.
_SERVERS_FAULT = ("timeout", "unreachable", "server_error", "bad_reply")
_ANOTHER_MAY_DO = ("timeout", "unreachable", "server_error", "overloaded")


@dataclass(slots=True)
class _Server:
    """A server that may give tokens, and how it has fared."""

    endpoint: Endpoint | None = None
    """None for the server that `vllm.url` names."""
    calls: int = 0
    last_turn: int = 0
    failures: int = 0
    paused_until: float = -inf
    lacks_until: dict[str, float] = field(default_factory=dict)
    """By path, the routes that it has refused, and when to try them again."""
    absent: bool = False
    """Whether the last attempt to connect failed."""
    wants_key: bool = False
    """Whether it gets clients' keys. One outside the pool does only once it has asked for one."""


class Engines:
    """A client of the servers that give tokens, which pauses those that keep failing."""

    def __init__(self, params: Vllm, model_name: str, host: Host) -> None:
        self._params, self._model_name, self._host = params, model_name, host
        self._named = _Server() if params.url else None
        self._discovery = params.endpoint_discovery or EndpointDiscovery()
        self._tls = params.tls_context() if urlsplit(params.url).scheme == "https" else None
        self._is_sidecar = urlsplit(params.url).hostname in ("localhost", "127.0.0.1", "::1")
        self._notices = Notices(host.log)
        self._pool: dict[Endpoint, _Server] = {}
        self._session: aiohttp.ClientSession | None = None
        self._replies = BoundedReader(MAX_REPLY_BYTES)
        self._calls = self._turns = 0

    async def run(self) -> None:
        async with aiohttp.ClientSession(
            # uvicorn drops a connection that has been idle for five seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            headers={"Accept-Encoding": "identity"},
            auto_decompress=False,
        ) as self._session:
            while True:
                await asyncio.sleep(CERTIFICATE_REFRESH_SECONDS)
                if self._tls and (self._params.ca_cert_path or self._params.client_cert_path):
                    await self._reload_certificates()

    async def _reload_certificates(self) -> None:
        try:
            self._tls = await asyncio.to_thread(self._params.tls_context)
        except ValueError as error:
            self._notices.say("certificates", f"keeping the certificates in use: {error}")

    def add(self, endpoint: Endpoint) -> None:
        self._pool.setdefault(endpoint, _Server(endpoint, wants_key=True))

    def remove(self, endpoint: Endpoint) -> None:
        self._pool.pop(endpoint, None)

    async def tokens(self, request: Request, endpoints: Endpoints) -> Tokens:
        """Raises `NoTokens`."""
        if self._calls >= MAX_CALLS:
            raise NoTokens("busy")
        params, now = self._params, asyncio.get_running_loop().time
        question = Question(request, params)
        deadline = now() + max(params.timeout, params.mm_timeout if question.has_media else 0)
        reason = "paused"
        for _ in range(2):
            server = self._choose(endpoints)
            if server is None:
                break
            until = min(deadline, now() + (self._discovery.attempt_timeout or inf))
            try:
                return await self._attempt(server, request, question, until)
            except NoTokens as error:
                reason = error.reason
                if reason not in _ANOTHER_MAY_DO or (reason == "timeout" and until == deadline):
                    break
                endpoints = [e for e in endpoints if self._pool.get(e) is not server]
                if server is self._named and not self._sidecar_is_absent():
                    break
        raise NoTokens(reason)

    def _sidecar_is_absent(self) -> bool:
        return bool(self._named and self._is_sidecar and self._named.absent)

    def _choose(self, endpoints: Endpoints) -> _Server | None:
        now = self._host.now()
        if self._named and now >= self._named.paused_until:
            return self._named
        if self._named and not self._sidecar_is_absent():
            return None
        port_of = self._discovery.port_of
        servers = [self._pool.get(e) for e in endpoints if e.health.state == "ready" and port_of(e)]
        ready = [server for server in servers if server and now >= server.paused_until]
        if self._params.endpoint_discovery:
            return min(ready, key=lambda server: server.last_turn, default=None)
        # Calls pile up on a stalled server, so the less busy of two avoids it before it times out.
        two = self._host.random.sample(ready, min(2, len(ready)))
        return min(two, key=lambda server: server.calls, default=None)

    async def _attempt(
        self, server: _Server, request: Request, question: Question, deadline: float
    ) -> Tokens:
        if server.failures >= FAILURES_TO_PAUSE:  # this is a trial request, and the only one
            server.paused_until = self._host.now() + self._params.timeout + PAUSE_SECONDS
        self._calls += 1
        self._turns += 1
        server.calls += 1
        server.last_turn = self._turns
        try:
            async with asyncio.timeout_at(deadline):
                tokens = await self._ask(server, request, question)
        except aiohttp.ClientConnectorError:
            server.absent, reason = True, "unreachable"
        except TimeoutError:
            reason = "timeout"
        except aiohttp.ClientError:
            reason = "unreachable"
        except (ValueError, RecursionError):
            reason = "bad_reply"
        except NoTokens as error:
            reason = error.reason
        else:
            server.failures, server.paused_until = 0, -inf
            return tokens
        finally:
            self._calls -= 1
            server.calls -= 1
        if self._session is None or self._session.closed:
            reason = "stopped"
        elif reason in _SERVERS_FAULT:
            self._blame(server, reason)
        elif server.failures >= FAILURES_TO_PAUSE:  # it told us nothing, so allow another trial
            server.paused_until = -inf
        raise NoTokens(reason)

    def _blame(self, server: _Server, reason: str) -> None:
        server.failures += 1
        if server is self._named and self._sidecar_is_absent():
            # It is still tried: a sidecar may only be slower to start than we are.
            server.failures = max(server.failures, FAILURES_TO_PAUSE)
            self._notices.say(
                "sidecar",
                "no tokenizer sidecar listens at vllm.url, so the pool's engines are asked "
                "for tokens; remove vllm.url if the sidecar is gone for good",
            )
        elif server.failures == FAILURES_TO_PAUSE:
            name = server.endpoint.address if server.endpoint else "vllm.url"
            self._host.log.warning("%s keeps failing to give tokens (%s)", name, reason)
        if server.failures >= FAILURES_TO_PAUSE:
            server.paused_until = self._host.now() + PAUSE_SECONDS

    async def _ask(self, server: _Server, request: Request, question: Question) -> Tokens:
        if server is self._named:  # it does not know the pool's adapters
            model = self._model_name or request.target_model
        else:
            model = request.target_model or self._model_name
        key = request.headers.get("authorization", "")
        key = key if key.isascii() and key.isprintable() else ""
        refused: list[str] = []
        for route in question.routes(model):
            if self._host.now() < server.lacks_until.get(route.path, -inf):
                continue
            if tokens := await self._follow(server, route, key):
                # Only now is it clear that those routes were refused, and not the model.
                retry_at = self._host.now() + _RENDER_RETRY_SECONDS
                server.lacks_until.update(dict.fromkeys(refused, retry_at))
                return tokens
            refused.append(route.path)
        raise NoTokens("refused" if TOKENIZE in refused else "unsupported")

    async def _follow(self, server: _Server, route: Route, key: str) -> Tokens | None:
        """None if the server may lack the route."""
        prompts = []
        for body in route.bodies:
            reply = await self._post(server, route.path, body, key)
            if reply is None:
                return None
            tokens = route.read(reply)
            prompts += tokens.prompts
        return replace(tokens, prompts=prompts)

    async def _post(self, server: _Server, path: str, body: bytes, key: str) -> bytearray | None:
        """The reply, or None if the server may lack the route."""
        if self._session is None or self._session.closed:
            raise NoTokens("stopped")
        server.absent = False
        headers = {"content-type": "application/json"}
        if key and server.wants_key:
            headers["authorization"] = key
        url, options = self._how_to_reach(server, headers)
        async with self._session.post(
            url + path, data=aiohttp.BytesPayload(body), allow_redirects=False, **options
        ) as response:
            if response.status == 200:
                try:
                    return await self._replies.read(response.content.iter_any())
                except OverflowError:
                    raise NoTokens("too_large") from None
        if response.status == 401 and key and "authorization" not in headers:
            server.wants_key = True
            return await self._post(server, path, body, key)
        if response.status in _NO_SUCH_ROUTE:
            return None
        if response.status in _TRY_LATER:
            raise NoTokens("overloaded")
        raise NoTokens("server_error" if response.status >= 500 else "refused")

    def _how_to_reach(self, server: _Server, headers: dict[str, str]) -> tuple[str, dict[str, Any]]:
        """Its URL, and aiohttp's options."""
        endpoint = server.endpoint
        if endpoint is None:
            return self._params.url.rstrip("/"), {"headers": headers, "ssl": self._tls or True}
        address = endpoint.address_at(self._discovery.port_of(endpoint) or endpoint.port)
        return f"{endpoint.access.scheme}://{address}", endpoint.access.aiohttp_options(headers)
