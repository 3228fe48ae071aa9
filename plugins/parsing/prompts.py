"""Turns decoded JSON into prompts. The APIs' shapes differ in names only, so one walk reads all."""

import json
from typing import Any, Literal, NamedTuple

import msgspec

from epp.api import Media, Prompt

from .json_body import member

# The walk runs on the event loop. Past these bounds, the rest of a request is left out.
MAX_PROMPTS = 4096
MAX_PARTS = 50_000
_MAX_DEPTH = 16

_TEXT_TYPES = frozenset({"", "text", "input_text", "output_text"})
MediaKind = Literal["image", "audio", "video"]
_MEDIA_KINDS: dict[str, MediaKind] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "image_embeds": "image",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
    "audio_embeds": "audio",
    "video": "video",
    "video_url": "video",
    "input_video": "video",
    # An encoded file is read as pages, so its length says little about its tokens.
    "file": "image",
    "input_file": "image",
    "document": "image",
}
_SOURCE_KEYS = (*_MEDIA_KINDS, "source", "url", "data", "file_data", "file_url", "file_id", "uuid")
_CONTENT_KEYS = ("summary", "output", "content")
# These never reach the model, and clients move or drop them between turns.
_SKIPPED = frozenset({"type", "role", "cache_control", "signature", *_CONTENT_KEYS})
_SKIPPED_IN_ITEMS = _SKIPPED | {"id", "status", "annotations"}
_ITEM_TYPES = frozenset({"message", "reasoning", "function_call", "function_call_output"})

_encode = msgspec.json.Encoder(order="sorted").encode


def conversation(settings: dict[str, Any], *contents: Any) -> list[Prompt]:
    """One prompt: the settings that the chat template reads, then the contents.

    Nothing marks the end, so a turn's prompt is a prefix of the next turn's.
    """
    walk = _Walk()
    for name, value in settings.items():
        if name == "tools" and isinstance(value, list):
            value = [_without_cache_control(tool) for tool in value[:MAX_PARTS]]
        walk.field(name, value)
    for content in contents:
        walk.add(content)
    return [walk.prompt] if walk.prompt else []


def batch(value: Any) -> list[Prompt]:
    """The prompts of a field that holds text, token ids, parts, or a list of any of these."""
    several = isinstance(value, list) and set(map(type, value)) <= {str, list}
    walk = _Walk()
    prompts = []
    for content in value[:MAX_PROMPTS] if several else [value]:
        walk.prompt = []
        walk.add(content)
        if walk.prompt:
            prompts.append(walk.prompt)
    return prompts


class MediaSpan(NamedTuple):
    """The tokens of a rendered prompt that stand for one piece of media."""

    offset: int
    length: int
    kind: MediaKind
    digest: str


def with_media(ids: list[int], spans: list[MediaSpan]) -> Prompt:
    """Token ids, with each span as its media. All images have the same placeholder ids."""
    parts: Prompt = []
    start = 0
    for span in sorted(spans):
        parts += ids[start : span.offset], Media(span.kind, span.digest, max(1, span.length))
        start = max(start, span.offset + span.length)
    return [part for part in (*parts, ids[start:]) if part]


def canonical(value: Any) -> str:
    """Text that is the same however the client spaced, escaped or ordered its JSON."""
    if isinstance(value, str):
        return value
    try:
        try:
            return _encode(value).decode()
        except (UnicodeError, OverflowError):
            return json.dumps(value, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        return ""


class _Walk:
    """A pass over a request's JSON, which collects the parts of its prompt."""

    def __init__(self) -> None:
        self.prompt: Prompt = []
        self._budget = MAX_PARTS

    def field(self, name: str, value: Any) -> None:
        if value not in (None, "", [], {}):
            self.prompt += f"<{name}>", canonical(value)

    def add(self, value: Any, depth: int = 0) -> None:
        self._budget -= 1
        if isinstance(value, str):
            if value:
                self.prompt.append(value)
        elif isinstance(value, dict) and depth < _MAX_DEPTH:
            self._object(value, depth + 1)
        elif isinstance(value, list) and depth < _MAX_DEPTH:
            self._list(value, depth + 1)
        elif type(value) is int:
            self.prompt.append([value])
        elif isinstance(value, Media):
            self.prompt.append(value)
        elif value is not None:
            self.prompt.append(canonical(value))

    def _list(self, items: list[Any], depth: int) -> None:
        if items and type(items[0]) is int and set(map(type, items)) == {int}:
            self.prompt.append(items)
            return
        for item in items:
            if self._budget <= 0:
                return
            self.add(item, depth)

    def _object(self, node: dict[str, Any], depth: int) -> None:
        role, content = node.get("role"), node.get("content")
        if len(node) == 2 and type(role) is str and type(content) is str:  # the usual message
            self.prompt += f"<{role}>", content
            return
        kind = canonical(node.get("type") or "")
        if not role:
            if media := _media(kind, node):
                self.prompt.append(media)
                if kind:
                    return
            if kind in _TEXT_TYPES and isinstance(node.get("text"), str):
                self.prompt.append(node["text"])
                return
            if media:
                return
        self.prompt.append(f"<{canonical(role or kind)}>")
        skipped = _SKIPPED_IN_ITEMS if role or kind in _ITEM_TYPES else _SKIPPED
        self._budget -= len(node)
        if self._budget <= 0:
            return
        for key in sorted(node.keys() - skipped):
            self.field(key, node[key])
        # Content goes last, as a request may continue its final message.
        for key in _CONTENT_KEYS:
            self.add(node.get(key), depth)


def _media(kind: str, part: dict[str, Any]) -> Media | None:
    # vLLM takes parts with no type, and goes by their keys.
    name = kind or next((key for key in _MEDIA_KINDS if key in part), "")
    if name not in _MEDIA_KINDS or member(part.get("source"), "type") in ("text", "content"):
        return None
    source = _source(part)
    if isinstance(source, dict):
        source = _source(source) or source
    return Media(_MEDIA_KINDS[name], canonical(source or _without_cache_control(part)))


def _source(node: dict[str, Any]) -> Any:
    return next(filter(None, map(node.get, _SOURCE_KEYS)), None)


def _without_cache_control(node: Any) -> Any:
    if isinstance(node, dict) and "cache_control" in node:
        return {key: value for key, value in node.items() if key != "cache_control"}
    return node
