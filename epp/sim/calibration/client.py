"""Calls one OpenAI-compatible server, and words each way in which that fails."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from msgspec import Meta, Struct

from epp.api import Endpoint
from epp.base.network import BoundedReader
from epp.base.text import printable, some
from epp.base.usage import UsageError

from .gauges import ServerGauges, read_gauges
from .plan import Refused
from .timings import Ask, Timing

_COMPLETIONS = "/v1/completions"
_PAGE_SECONDS = 10
_MAX_PAGE_BYTES = 16 << 20
_QUOTED = 300
# Ordinary tokens in any model's vocabulary. Ids, unlike text, give a prompt its exact length.
_TOKEN_IDS = range(1000, 10_000)
_Count = Annotated[int, Meta(ge=0, le=1 << 24)]


class _LlamaMeta(Struct):
    n_ctx: int | None = None


class Model(Struct):
    """An entry of /v1/models."""

    id: str
    parent: str | None = None
    """An adapter's base model."""
    max_model_len: int | None = None
    meta: _LlamaMeta | None = None

    @property
    def context_tokens(self) -> int | None:
        return self.max_model_len or (self.meta and self.meta.n_ctx) or None


class _Models(Struct):
    data: list[Model]


class _Choice(Struct):
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: _Count | None = None


class _Usage(Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class Client:
    """One server, which is the only one called: no redirect is followed and no proxy used."""

    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint) -> None:
        self.url = f"{endpoint.access.scheme}://{endpoint.address}"
        self.requests = self.prompt_tokens = 0
        """Of all that was sent, answered or not."""
        self.cut_short = 0
        """How many answers ended before their `max_tokens`."""
        self._session, self._access = session, endpoint.access

    async def model(self, name: str) -> Model:
        """The model of that name, or without one the only base model."""
        try:
            listed = msgspec.json.decode(await self._page("/v1/models"), type=_Models).data
        except (Refused, ValueError, RecursionError) as error:
            if name:
                return Model(name)
            cause = error if isinstance(error, Refused) else f"{self.url} lists no models"
            raise UsageError(f"{cause}; check the port, or name the model with --model") from None
        if name:
            return next((model for model in listed if model.id == name), Model(name))
        bases = [model for model in listed if not model.parent]
        if len(bases) != 1:
            names = printable(some([model.id for model in bases])) or "no model"
            raise UsageError(f"{self.url} lists {names}; name one with --model")
        return bases[0]

    async def gauges(self) -> ServerGauges:
        """Empty if the server has no metrics. A late page is an error, as it means busy."""
        with suppress(Refused):
            return read_gauges((await self._page("/metrics")).decode(errors="replace"))
        return ServerGauges()

    async def complete(self, model: str, ask: Ask) -> Timing:
        body = {
            "model": model,
            # Never seeded: a second run must not find its prompts in the prefix cache.
            "prompt": random.choices(_TOKEN_IDS, k=ask.prompt_tokens),
            "max_tokens": ask.output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        data = msgspec.json.encode(body)
        self.requests += 1
        self.prompt_tokens += ask.prompt_tokens
        now = asyncio.get_running_loop().time
        sent_at, chunks_at, usage = now(), [], _Usage()
        async with self._call(_COMPLETIONS, data) as response:
            async for line in response.content:
                if not (event := self._event(line)):
                    continue
                usage = event.usage or usage
                # llama.cpp ends with a chunk that holds no token.
                if any(choice.text or not choice.finish_reason for choice in event.choices or ()):
                    chunks_at.append(now())
                if len(chunks_at) > 2 * ask.output_tokens + 1:
                    raise UsageError(f"{self.url} ignores max_tokens, so it cannot be measured")
        if not chunks_at:
            raise UsageError(f"{self.url} streamed no tokens; name the model server's own port")
        output_tokens = min(usage.completion_tokens or len(chunks_at), ask.output_tokens)
        self.cut_short += output_tokens < ask.output_tokens
        cached = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0
        prompt_tokens = usage.prompt_tokens or ask.prompt_tokens
        return Timing(sent_at, chunks_at, prompt_tokens, output_tokens, cached)

    def _event(self, line: bytes) -> _Event | None:
        field, _, data = line.partition(b":")
        if field != b"data" or data.strip() in (b"", b"[DONE]"):
            return None
        try:
            event = msgspec.json.decode(data.decode(errors="replace"), type=_Event)
        except (ValueError, RecursionError):
            problem = f"{self.url} streams what is no OpenAI completion: {self._quote(data)}"
            raise UsageError(problem) from None
        if event.error:
            raise Refused(f"{self.url} failed in the middle of an answer: {self._quote(data)}")
        return event

    async def _page(self, path: str) -> bytes:
        try:
            async with asyncio.timeout(_PAGE_SECONDS), self._call(path) as response:
                return await _body(response)
        except TimeoutError:
            raise UsageError(
                f"{self.url}{path} gave no answer in {_PAGE_SECONDS} s; "
                "check the address, and that the server is idle"
            ) from None

    @asynccontextmanager
    async def _call(
        self, path: str, data: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A response with status 200. Raises `UsageError`, also for a failure while it is read."""
        options = self._access.aiohttp_options({"content-type": "application/json"})
        try:
            async with self._session.request(
                "POST" if data else "GET",
                self.url + path,
                data=data,
                allow_redirects=False,
                **options,
            ) as response:
                if response.status != 200:
                    raise self._refusal(path, response.status, await _body(response))
                yield response
        except aiohttp.ClientConnectorCertificateError as error:
            raise UsageError(
                f"the certificate of {self.url} is not trusted ({error.certificate_error}); "
                "use the name that is in it, and give its authority as --server-ca-file"
            ) from None
        except (aiohttp.ClientError, HttpProcessingError, OverflowError, ValueError) as error:
            cause = self._quote(str(error).encode(errors="replace")) or type(error).__name__
            raise UsageError(
                f"the call to {self.url}{path} failed ({cause}); check that the server runs "
                "there, and write https:// before its address only if it uses TLS"
            ) from None

    def _refusal(self, path: str, status: int, body: bytes) -> UsageError:
        problem = f"{self.url}{path} answered {status}: {self._quote(body) or 'no reason given'}"
        if status in (401, 403) and path != "/metrics":
            return UsageError(
                f"{problem}; give its key with --server-api-key-file or --server-api-key-env"
            )
        return Refused(problem)

    def _quote(self, said: bytes) -> str:
        text = said.decode(errors="replace")
        if self._access.key:  # some servers repeat a key that they refuse
            text = text.replace(self._access.key, "***")
        return printable(" ".join(text[:_QUOTED].split()))


async def _body(response: aiohttp.ClientResponse) -> bytes:
    return bytes(await BoundedReader(_MAX_PAGE_BYTES).read(response.content.iter_any()))


@asynccontextmanager
async def connected(endpoint: Endpoint) -> AsyncIterator[Client]:
    # A connection for each request: a server may close an idle one just as it is reused.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as s:
        yield Client(s, endpoint)
