"""Changes the model of a JSON request body, and no other byte."""

import json
import re

_DECODER = json.JSONDecoder(parse_int=str, strict=False)
_OPENING = re.compile("(?:\xef\xbb\xbf)?[ \t\r\n]*{[ \t\r\n]*")
_SEPARATOR = re.compile(r"[ \t\r\n]*[:,]?[ \t\r\n]*")


def with_model(body: bytes, model: str) -> bytes | None:
    """The body with its top-level `model` set, or None if it is not a JSON object in UTF-8."""
    text = body.decode("latin-1")  # so that offsets are in bytes
    opening = _OPENING.match(text)
    if not opening:
        return None
    try:
        spans = _model_values(text, opening.end())
    except (ValueError, IndexError, RecursionError):
        return None
    value = json.dumps(model).encode()
    if not spans:
        comma = b"" if text[opening.end()] == "}" else b","
        return b'%b"model":%b%b%b' % (body[: opening.end()], value, comma, body[opening.end() :])
    edges = [0, *(edge for span in spans for edge in span), len(body)]
    return value.join(body[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _model_values(text: str, at: int) -> list[tuple[int, int]]:
    """Every one: a key may be repeated, and engines differ on which counts."""
    spans = []
    while text[at] != "}":
        key, at = _DECODER.raw_decode(text, at)
        start = _skip(text, at)
        _, end = _DECODER.raw_decode(text, start)
        if key == "model":
            spans.append((start, end))
        at = _skip(text, end)
    return spans


def _skip(text: str, at: int) -> int:
    found = _SEPARATOR.match(text, at)
    return found.end() if found else at
