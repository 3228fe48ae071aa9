"""Reads JSON bodies as leniently as the engines do."""

import codecs
import json
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from epp.api import Rejected, Request, Usage

S = TypeVar("S", bound=Struct)
_MAX_COUNT = 1 << 40
_MAX_ADAPTER_NAME = 1024
_MAX_FIELD_LENGTH = 1024
# Decoding runs on the event loop, and three bytes of JSON can become an object of sixty.
MAX_VALUES = 2_000_000
_CONTAINER_WEIGHT = 8  # a list or an object costs as much as several numbers
_WEIGHTS = {b",": 1, b"[": _CONTAINER_WEIGHT, b"{": _CONTAINER_WEIGHT}
_WINDOW = 1 << 16  # small enough to stay in the processor's cache


class Body(Struct):
    """The fields that most APIs share. Every field is `Any`, as only the engine may refuse one."""

    model: Any = None
    stream: Any = None
    cache_salt: Any = None
    extra_key: Any = None
    lora_path: Any = None

    def fill(self, request: Request, *output_limits: Any) -> None:
        """Copy these fields to the request, with the first output limit that is usable."""
        request.model = text(self.model)
        request.stream = self.stream is True
        request.adapter = request.adapter or text(self.lora_path)[:_MAX_ADAPTER_NAME]
        # SGLang parts its cache by extra_key too, and takes a list of each for a batch.
        adapters = self.lora_path if isinstance(self.lora_path, list) else None
        salts = (self.cache_salt, self.extra_key, adapters)
        request.cache_salt = "\0".join(filter(None, map(_salt, salts)))
        request.max_output_tokens = next(filter(None, map(_limit, output_limits)), None)


class Reader(Generic[S]):
    """Decodes the top-level fields that a struct names, and skips the rest."""

    def __init__(self, shape: type[S]) -> None:
        self._shape = shape
        self._decoder = msgspec.json.Decoder(shape)
        fields = [(name, Raw, Raw(b"null")) for name in shape.__struct_fields__]
        self._keys = dict(zip(shape.__struct_fields__, shape.__struct_encode_fields__, strict=True))
        """Each attribute's key in JSON."""
        self._splitter = msgspec.json.Decoder(
            msgspec.defstruct("Fields", fields, rename=self._keys)
        )

    def request(self, request: Request) -> S:
        """Decode its body, and fill in `request.fields` in the same pass."""
        reader, places = _widened(self, tuple(request.fields))
        body: S = reader._decode_or_reject(request.body)
        for name, attribute, inner_keys in places:
            value = getattr(body, attribute)
            for key in inner_keys:
                first = key == "0" and isinstance(value, list) and value
                value = first[0] if first else member(value, key)
            if isinstance(value, str):
                request.fields[name] = text(value[:_MAX_FIELD_LENGTH])
            elif isinstance(value, (int, float)):
                request.fields[name] = value
        return body

    def _decode_or_reject(self, body: bytes) -> S:
        try:
            return self._decode(body)
        except RecursionError:
            cause = "nests too deeply to be read; flatten it"
        except json.JSONDecodeError as error:
            cause = f"is not valid JSON: {error.msg}: line {error.lineno}, column {error.colno}"
        except ValueError:
            cause = "holds a number with too many digits; shorten it"
        raise Rejected(400, f"The request body {cause}.")

    def response(self, document: bytes) -> S:
        """A document that cannot be read has no fields."""
        try:
            return self._decode(document)
        except (ValueError, RecursionError):
            return self._shape()

    def _decode(self, document: bytes) -> S:
        if len(document) * _CONTAINER_WEIGHT > MAX_VALUES and _values(document) > MAX_VALUES:
            return self._decode_what_fits(document)
        try:
            return self._decoder.decode(document)
        except (msgspec.DecodeError, ValueError):
            value = _loads_leniently(document)
        return self._shape(*(member(value, key) for key in self._keys.values()))

    def _decode_what_fits(self, document: bytes) -> S:
        """Leave out the fields that hold too many values. The engine may well take them."""
        try:
            fields = self._splitter.decode(document.removeprefix(codecs.BOM_UTF8))
        except (msgspec.DecodeError, ValueError):
            return self._shape()  # only json.loads could tell whether it is valid
        budget, decoded = MAX_VALUES, {}
        for name in self._shape.__struct_fields__:
            raw = bytes(getattr(fields, name))
            cost = 0 if raw.startswith(b'"') else _values(raw)
            if cost <= budget:
                budget -= cost
                decoded[name] = _loads_leniently(raw)
        return self._shape(**decoded)


@lru_cache(maxsize=64)
def _widened(
    reader: Reader[Any], names: tuple[str, ...]
) -> tuple[Reader[Any], list[tuple[str, str, list[str]]]]:
    """A reader that decodes these fields too, and for each its attribute and the keys below."""
    attributes = {key: attribute for attribute, key in reader._keys.items()}
    added, places = {}, []
    for name in names:
        key, *inner_keys = name.split(".")
        if key not in attributes:  # a key need not be a valid name in Python
            attributes[key] = f"field_{len(attributes)}"
            added[attributes[key]] = key
        places.append((name, attributes[key], inner_keys))
    fields = [(attribute, Any, None) for attribute in added]
    return Reader(msgspec.defstruct("Wider", fields, bases=(reader._shape,), rename=added)), places


def _loads_leniently(document: bytes) -> Any:
    """The engines use json.loads, which also takes NaN, lone surrogates and a BOM."""
    try:
        return json.loads(document)
    except UnicodeDecodeError:  # some engines take that too, and they get the client's own bytes
        return json.loads(document.decode("utf-8-sig", errors="replace"))


def _values(document: bytes) -> int:
    """An upper bound, or some number over the limit. Punctuation inside text counts too."""
    total = 0
    for start in range(0, len(document), _WINDOW):
        window = document[start : start + _WINDOW]
        for mark, weight in _WEIGHTS.items():
            # Where marks are few, `replace` is many times as fast as `count`.
            total += weight * (len(window) - len(window.replace(mark, b"")))
        if total > MAX_VALUES:
            break
    return total


def member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def text(value: Any) -> str:
    """A string that can be encoded: names end up in hashes, labels and logs."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else ""


def _salt(value: Any) -> str:
    return "\0".join(map(text, value)) if isinstance(value, list) else text(value)


def count(value: Any) -> int | None:
    if type(value) in (int, float) and 0 <= value < _MAX_COUNT and value == int(value):
        return int(value)
    return None


def _limit(value: Any) -> int | None:
    """The engines take a quoted number too."""
    quoted = isinstance(value, str) and len(value) < 20 and value.isdecimal()
    return count(int(value) if quoted else value)


def merge_usage(usage: Usage, **counts: Any) -> None:
    """Take each count that is readable. A later zero does not erase an earlier count."""
    for name, value in counts.items():
        number = count(value)
        if number or getattr(usage, name) is None:
            setattr(usage, name, number)
