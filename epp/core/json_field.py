"""Sets one field of a JSON request body, and no other byte."""

import json
import re

import msgspec

MAX_KEYS = 10_000
_MAX_DECODED_VALUES = 200_000
_NOT_MARKS = bytes(set(range(256)) - set(b",[{"))
_SKIPPER = msgspec.json.Decoder(msgspec.Raw)
# json.loads takes lone surrogates, NaN and Infinity. For msgspec, each has a stand-in as long.
_STAND_INS = {b"\\ud": b"\\u0", b"\\uD": b"\\u0", b"NaN": b"111", b"Infinity": b"11111111"}
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
_DECODER = json.JSONDecoder(parse_int=str, strict=False)
_OPENING = re.compile("(?:\xef\xbb\xbf)?[ \t\r\n]*{[ \t\r\n]*")
_ESCAPED_LETTER = re.compile(r"\\u00[67]")
_SEPARATOR = re.compile(r"[ \t\r\n]*[:,]?[ \t\r\n]*")


def with_field(body: bytes, key: str, value: str | int) -> bytes | None:
    """The body with a top-level key set, or None if it is not a UTF-8 JSON object of few keys."""
    text = body.decode("latin-1")  # so that offsets are in bytes
    opening = _OPENING.match(text)
    if not opening:
        return None
    try:
        spans = _values_of(key, body, text, opening.end())
    except (ValueError, IndexError, RecursionError):
        return None
    encoded = json.dumps(value).encode()
    if not spans:
        comma = b"" if text[opening.end()] == "}" else b","
        pair = b'"%b":%b%b' % (key.encode(), encoded, comma)
        return body[: opening.end()] + pair + body[opening.end() :]
    edges = [0, *(edge for span in spans for edge in span), len(body)]
    return encoded.join(body[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _values_of(wanted: str, body: bytes, text: str, at: int) -> list[tuple[int, int]]:
    """Every one: a key may be repeated, and engines differ on which counts."""
    spans: list[tuple[int, int]] = []
    crowded = len(body.translate(None, _NOT_MARKS)) > _MAX_DECODED_VALUES
    if crowded:
        for lenient, strict in _STAND_INS.items():
            body = body.replace(lenient, strict)
    for _ in range(MAX_KEYS + 1):
        if text[at] == "}":
            return spans
        if text[at] != '"':
            raise ValueError("expected a key")
        key, at = _DECODER.raw_decode(text, at)
        start = _skip(text, at)
        unbuilt = crowded and text[start] in "[{"
        end = _end_of(body, start) if unbuilt else _DECODER.raw_decode(text, start)[1]
        if key == wanted:
            spans.append((start, end))
            if len(spans) == 1 and not _may_recur(wanted, text, end):
                return spans  # the rest need not be decoded
        at = _skip(text, end)
    raise ValueError("too many keys")


def _may_recur(key: str, text: str, at: int) -> bool:
    return text.find(f'"{key}"', at) >= 0 or bool(_ESCAPED_LETTER.search(text, at))


def _end_of(body: bytes, start: int) -> int:
    """Pass over a list or an object without building it. Only msgspec's error says how far."""
    try:
        _SKIPPER.decode(memoryview(body)[start:])
    except msgspec.DecodeError as error:
        if found := _TRAILING.search(str(error)):
            return start + len(body[start : start + int(found[1]) - 1].rstrip())
    raise ValueError("not JSON")


def _skip(text: str, at: int) -> int:
    found = _SEPARATOR.match(text, at)
    return found.end() if found else at
