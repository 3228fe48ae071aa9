"""What to send to an engine's render and tokenize routes, and how to read their answers."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Annotated, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from epp.api import Media, Request, Tokens

from .as_chat import as_chat
from .params import Vllm

TOKEN_MASK = 0xFFFFFFFF
TOKENIZE = "/tokenize"
_RENDERED = ("chat/completions", "completions", "messages", "responses")
# These say how to deliver a generation. All else is passed on, since it may decide the tokens.
_LEFT_OUT = ("stream", "stream_options", "kv_transfer_params")
_MAX_BATCH = 16  # vLLM's /tokenize takes one prompt a call
_MAX_KEYS = 200_000  # each at the top of a body becomes two objects
_MAX_TRANSLATED_VALUES = 100_000  # a translation decodes the whole body, on the event loop
_NO_TENSORS = {"return_mm_kwargs": False, "mm_payload": "none"}  # vLLM's old and new spelling

_Ids = Annotated[list[int], msgspec.Meta(min_length=1)]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class NoTokens(Exception):
    """The engine gave no tokens. The reason is a metric's label."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class _Span(msgspec.Struct):
    """The tokens that stand for one piece of media."""

    offset: _Count
    length: _Count


class _Features(msgspec.Struct):
    """The media of a rendered prompt."""

    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Span]]


class _Rendered(msgspec.Struct):
    """A render route's answer for one prompt."""

    token_ids: _Ids
    features: _Features | None = None


class _Tokenized(msgspec.Struct):
    """The answer of `/tokenize`."""

    tokens: _Ids


_NULL = msgspec.Raw(b"null")
_BODY = msgspec.json.Decoder(dict[str, msgspec.Raw])
_RENDER_REPLY = msgspec.json.Decoder(_Rendered | list[_Rendered])
_TOKENIZE_REPLY = msgspec.json.Decoder(_Tokenized)


class Route(NamedTuple):
    """One way to get a request's tokens."""

    path: str
    bodies: Iterable[bytes]
    """What to post, one call each. They are encoded only when they are taken."""
    read: Callable[[bytearray], Tokens]


class Question:
    """One request, as each route wants it."""

    def __init__(self, request: Request, params: Vllm) -> None:
        self._body, self._prompts, self._params = request.body, request.prompts, params
        self._api = next((a for a in (*_RENDERED, "generate") if request.path.endswith(a)), "")
        self.has_media = any(isinstance(part, Media) for p in request.prompts for part in p)
        if request.body.count(b":") > _MAX_KEYS:
            raise NoTokens("unsupported")
        try:
            self._fields = _BODY.decode(request.body)
        except (ValueError, RecursionError):
            raise NoTokens("unsupported") from None
        for key in _LEFT_OUT:
            self._fields.pop(key, None)

    def routes(self, model: str) -> Iterator[Route]:
        """The ways to ask, best first."""
        params = self._params
        modes = {"messages": params.messages_render_mode, "responses": params.responses_render_mode}
        mode = modes.get(self._api, "native")
        if self._api in _RENDERED and mode != "legacy":
            yield self._render(self._api, {**self._fields, **self._short_output()}, model, True)
        if mode != "native" and (chat := self._as_chat()):
            # The engine's own translation may differ, so ours is trusted only if it was asked for.
            exact = mode == "legacy"
            yield self._render("chat/completions", {**chat, "max_tokens": 1}, model, exact)
            if not self.has_media and "reasoning_effort" not in chat:
                yield _tokenize([chat], model, exact)
        if bodies := self._tokenize_bodies():
            yield _tokenize(bodies, model, True)

    def _render(self, api: str, fields: Mapping[str, object], model: str, exact: bool) -> Route:
        if self._params.omit_mm_kwargs:
            fields = {**fields, **_NO_TENSORS}
        read = partial(self._read_rendered, exact=exact and not self.has_media)
        return Route(f"/v1/{api}/render", _encoded([fields], model), read)

    def _short_output(self) -> dict[str, int]:
        """The limits for prefillOnly. Where a prompt is truncated, the client's decide how."""
        fields = self._fields
        truncates = fields.get("truncate_prompt_tokens", _NULL) != _NULL or (
            "truncation" in fields and bytes(fields["truncation"]) != b'"disabled"'
        )
        if truncates or not self._params.prefill_only:
            return {}
        limits = {"max_completion_tokens": 1, "max_output_tokens": 1, "min_tokens": 0}
        return {"max_tokens": 1} | {key: n for key, n in limits.items() if key in fields}

    def _as_chat(self) -> dict[str, object] | None:
        if self._body.count(b",") > _MAX_TRANSLATED_VALUES:
            return None
        try:
            return as_chat(self._api, msgspec.json.decode(self._body))
        except (ValueError, RecursionError):
            return None

    def _tokenize_bodies(self) -> list[dict[str, object]]:
        """One for each prompt, or none if /tokenize would not give what the engine computes on."""
        if self.has_media or "truncate_prompt_tokens" in self._fields:
            return []
        if self._api == "chat/completions":
            return [{**self._fields, **self._template_arguments()}]
        if self._api not in ("completions", "generate") or len(self._prompts) > _MAX_BATCH:
            return []
        texts = [p[0] for p in self._prompts if len(p) == 1 and isinstance(p[0], str)]
        if len(texts) < len(self._prompts):
            return []
        return [{**self._fields, "prompt": text} for text in texts]

    def _template_arguments(self) -> dict[str, object]:
        """vLLM's chat route gives these fields to the template, but its /tokenize ignores them."""
        found = {k: self._fields.get(k, _NULL) for k in ("documents", "reasoning_effort")}
        moved: dict[str, object] = {key: raw for key, raw in found.items() if raw != _NULL}
        if not moved:
            return {}
        own = self._fields.get("chat_template_kwargs", _NULL)
        try:
            given = {} if own == _NULL else _BODY.decode(own)
        except ValueError:
            raise NoTokens("unsupported") from None
        if "reasoning_effort" in moved and "enable_thinking" not in given:
            moved["enable_thinking"] = bytes(found["reasoning_effort"]) != b'"none"'
        return {"chat_template_kwargs": {**given, **moved}}

    def _read_rendered(self, reply: bytearray, exact: bool) -> Tokens:
        decoded = _RENDER_REPLY.decode(reply)
        prompts = decoded if isinstance(decoded, list) else [decoded]
        if len(prompts) != len(self._prompts):
            raise NoTokens("bad_reply")
        if self.has_media and not any(prompt.features for prompt in prompts):
            raise NoTokens("unsupported")
        media = {
            xxh3_64_intdigest(digest.encode()): kind
            for prompt in prompts
            if prompt.features
            for kind, digests in prompt.features.mm_hashes.items()
            for digest in digests
        }
        return Tokens([_with_media_marked(prompt) for prompt in prompts], exact, media)


def _tokenize(bodies: Iterable[Mapping[str, object]], model: str, exact: bool) -> Route:
    def read(reply: bytearray) -> Tokens:
        return Tokens([pack(_TOKENIZE_REPLY.decode(reply).tokens)], exact)

    return Route(TOKENIZE, _encoded(bodies, model), read)


def _encoded(bodies: Iterable[Mapping[str, object]], model: str) -> Iterator[bytes]:
    named = {"model": model} if model else {}
    for fields in bodies:
        try:
            yield msgspec.json.encode({**fields, **named})
        except (UnicodeEncodeError, RecursionError):
            raise NoTokens("unsupported") from None


def _with_media_marked(prompt: _Rendered) -> bytes:
    """All images have the same placeholder ids, so each run is replaced by its content's hash."""
    ids, features = prompt.token_ids, prompt.features or _Features({}, {})
    for kind, spans in features.mm_placeholders.items():
        for span, digest in zip(spans, features.mm_hashes.get(kind, []), strict=True):
            run = slice(span.offset, span.offset + span.length)
            ids[run] = [xxh3_64_intdigest(digest.encode()) & TOKEN_MASK] * len(ids[run])
    return pack(ids)


def pack(ids: list[int]) -> bytes:
    layout = struct.Struct(f"<{len(ids)}I")
    try:
        return layout.pack(*ids)
    except struct.error:  # refusing an id that is out of range is the engine's job
        return layout.pack(*[token & TOKEN_MASK for token in ids])
