"""Reads, sets or removes one field of a JSON request body, and no other byte."""

import json
import re
from typing import NamedTuple

import msgspec

MAX_KEYS = 10_000
_SKIPPER = msgspec.json.Decoder(msgspec.Raw)
# json.loads takes lone surrogates, NaN and Infinity. For msgspec, each has a stand-in as long.
_STAND_INS = {b"\\ud": b"\\u1", b"\\uD": b"\\u1", b"NaN": b"111", b"Infinity": b"11111111"}
# No API of msgspec gives this offset. So its version is bounded, and a test pins the text.
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
_OPENING = re.compile(b"(?:\xef\xbb\xbf)?[ \t\r\n]*{[ \t\r\n]*")
_ESCAPED_LETTER = re.compile(rb"\\u00[567]")  # or an underscore
_SEPARATOR = re.compile(rb"[ \t\r\n]*[:,]?[ \t\r\n]*")
_LONGEST_ESCAPE = 6


class _Member(NamedTuple):
    """The offsets at which a key starts, and its value starts and ends."""

    key: int
    start: int
    end: int


def text_field(body: bytes, key: str, longest: int) -> str:
    """A top-level key's last value. Empty unless that is text of `longest` characters at most."""
    members = _members(key, body)
    _, start, end = members[-1] if members else (0, 0, 0)
    if not body.startswith(b'"', start, end) or end - start > _LONGEST_ESCAPE * longest + 2:
        return ""
    value: str = json.loads(body[start:end].decode(errors="replace"), strict=False)
    return value.encode(errors="backslashreplace").decode() if len(value) <= longest else ""


def with_field(body: bytes, key: str, value: str | int | None) -> bytes | None:
    """The body with a key set, or None if it is not a UTF-8 JSON object of few keys.

    The key `a.b` is `b` inside `a`, which is added if need be. The value None removes the key.
    """
    key, _, inner_key = key.partition(".")
    members = _members(key, body)
    if members is None:
        return None
    if not inner_key and value is None:
        return _without(members, body)
    if not inner_key:
        return _with_value(key, members, body, json.dumps(value).encode())
    members = members[-1:]  # of several objects, the one that Python's parsers keep
    given = body[members[0].start : members[0].end] if members else b"null"
    inner = b"{}" if given == b"null" else given
    edited = with_field(inner, inner_key, value)
    if edited is None:
        return None
    return body if edited == inner else _with_value(key, members, body, edited)


def _with_value(key: str, members: list[_Member], body: bytes, value: bytes) -> bytes:
    if members:
        return _replaced([(member.start, member.end) for member in members], body, value)
    at = _skip(body, body.index(b"{") + 1)
    comma = b"" if body.startswith(b"}", at) else b","
    return _replaced([(at, at)], body, b'"%b":%b%b' % (key.encode(), value, comma))


def _without(members: list[_Member], body: bytes) -> bytes:
    """Each member goes with the comma after it. The object's last goes with the one before."""
    if not members:
        return body
    spans = [(member.key, _skip(body, member.end)) for member in members]
    if not body.startswith(b"}", spans[-1][1]):
        return _replaced(spans, body, b"")
    head = _replaced(spans[:-1], body[: members[-1].key], b"").rstrip()
    return head.removesuffix(b",") + body[members[-1].end :]


def _replaced(spans: list[tuple[int, int]], body: bytes, new: bytes) -> bytes:
    edges, view = [0, *(edge for span in spans for edge in span), len(body)], memoryview(body)
    return new.join(view[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _members(key: str, body: bytes) -> list[_Member] | None:
    if not (opening := _OPENING.match(body)):
        return None
    members = _strict_members(key, body, opening.end())
    if members is None and (strict := _with_stand_ins(body)) != body:
        members = _strict_members(key, strict, opening.end())
    return members


def _with_stand_ins(body: bytes) -> bytes:
    for lenient, strict in _STAND_INS.items():
        body = body.replace(lenient, strict)
    return body


def _strict_members(wanted: str, body: bytes, at: int) -> list[_Member] | None:
    """Every one: a key may be repeated, and engines differ on which counts."""
    members: list[_Member] = []
    for _ in range(MAX_KEYS + 1):
        if body.startswith(b"}", at):
            return members
        key_end = _end_of(body, at) if body.startswith(b'"', at) else 0
        if not key_end or not (end := _end_of(body, start := _skip(body, key_end))):
            return None
        if _is_key(body, at, key_end, wanted):
            members.append(_Member(at, start, end))
            if len(members) == 1 and not _may_recur(wanted, body, end):
                return members  # the rest need not be read
        at = _skip(body, end)
    return None


def _is_key(body: bytes, start: int, end: int, wanted: str) -> bool:
    fits = len(wanted) <= end - start - 2 <= _LONGEST_ESCAPE * len(wanted)
    return fits and json.loads(body[start:end].decode("latin-1"), strict=False) == wanted


def _may_recur(key: str, body: bytes, at: int) -> bool:
    return body.find(b'"%b"' % key.encode(), at) >= 0 or bool(_ESCAPED_LETTER.search(body, at))


def _end_of(body: bytes, start: int) -> int:
    """Pass over a value without building it, or give 0. Only msgspec's error says how far."""
    try:
        _SKIPPER.decode(memoryview(body)[start:])
    except (msgspec.DecodeError, RecursionError) as error:
        if found := _TRAILING.search(str(error)):
            end = start + int(found[1]) - 1
            return start + len(body[start:end].rstrip()) if body[end - 1 : end].isspace() else end
    return 0


def _skip(body: bytes, at: int) -> int:
    found = _SEPARATOR.match(body, at)
    return found.end() if found else at
