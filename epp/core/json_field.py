"""Sets one field of a JSON request body, and no other byte."""

import json
import re

_DECODER = json.JSONDecoder(parse_int=str, strict=False)
_OPENING = re.compile("(?:\xef\xbb\xbf)?[ \t\r\n]*{[ \t\r\n]*")
_ESCAPED_LETTER = re.compile(r"\\u00[67]")
_SEPARATOR = re.compile(r"[ \t\r\n]*[:,]?[ \t\r\n]*")


def with_field(body: bytes, key: str, value: str | int) -> bytes | None:
    """The body with a top-level key set, or None if it is not a JSON object in UTF-8."""
    text = body.decode("latin-1")  # so that offsets are in bytes
    opening = _OPENING.match(text)
    if not opening:
        return None
    try:
        spans = _values_of(key, text, opening.end())
    except (ValueError, IndexError, RecursionError):
        return None
    encoded = json.dumps(value).encode()
    if not spans:
        comma = b"" if text[opening.end()] == "}" else b","
        pair = b'"%b":%b%b' % (key.encode(), encoded, comma)
        return body[: opening.end()] + pair + body[opening.end() :]
    edges = [0, *(edge for span in spans for edge in span), len(body)]
    return encoded.join(body[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _values_of(wanted: str, text: str, at: int) -> list[tuple[int, int]]:
    """Every one: a key may be repeated, and engines differ on which counts."""
    spans = []
    while text[at] != "}":
        key, at = _DECODER.raw_decode(text, at)
        start = _skip(text, at)
        _, end = _DECODER.raw_decode(text, start)
        if key == wanted:
            spans.append((start, end))
            if text.find(f'"{wanted}"', end) < 0 and not _ESCAPED_LETTER.search(text, end):
                break  # it cannot come again, so the rest need not be decoded
        at = _skip(text, end)
    return spans


def _skip(text: str, at: int) -> int:
    found = _SEPARATOR.match(text, at)
    return found.end() if found else at
