"""Reads ext_proc messages, and builds replies in their wire form."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import cache
from uuid import uuid4

from google.protobuf.struct_pb2 import Value

from epp.api import Rejected, Request
from epp.core import headers

from . import ext_proc_pb2 as pb

Replies = Iterable[bytes]
PIECE_BYTES = 62_000  # some proxies refuse more than 64 KiB in a reply
LB = "envoy.lb"
_SUBSET_HINT = "envoy.lb.subset_hint"
_OVERWRITE = pb.HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD
# The tag of response_body and its length, then the same of its field body. Lengths are varints.
_CHUNK_TAGS = re.compile(rb"\x2a([\x80-\xff]?[\0-\x7f])\x0a([\x80-\xff]?[\0-\x7f])")
CHUNK_HEAD_BYTES = 6
_NO_CONTROLS = dict.fromkeys((*range(32), 127), " ")


class Relay(Enum):
    """How a chunk that stays as it is gets answered."""

    ECHO = auto()
    ALLOW = auto()


def read_request(first: pb.ProcessingRequest, arrived: float) -> Request:
    """The request, as far as a stream's first message tells."""
    sent = read_headers(first.request_headers)
    for old, current in headers.RENAMED.items():
        if old in sent:
            sent.setdefault(current, sent[old])
    path = (stated_path(sent) or "/v1/completions").partition("?")[0].removesuffix("/")
    return Request(sent, id=sent.get("x-request-id") or str(uuid4()), path=path, arrived=arrived)


def stated_path(sent: Mapping[str, str]) -> str | None:
    return sent.get(":path") or sent.get("x-original-path") or sent.get("x-forwarded-path")


def read_headers(message: pb.HttpHeaders) -> dict[str, str]:
    return read_fields(message.headers)


def read_fields(fields: pb.HeaderMap) -> dict[str, str]:
    """Headers or trailers."""
    return {h.key.lower(): h.raw_value.decode(errors="replace") or h.value for h in fields.headers}


def subset_hint(message: pb.ProcessingRequest) -> list[str] | None:
    value = _metadata(message, _SUBSET_HINT, headers.SUBSET)
    if value is None or value.WhichOneof("kind") not in ("list_value", "string_value"):
        return None
    items = value.list_value.values if value.HasField("list_value") else [value]
    return [part.strip() for item in items for part in item.string_value.split(",")]


def destination(message: pb.ProcessingRequest) -> str:
    """What an earlier picker chose."""
    value = _metadata(message, LB, headers.DESTINATION)
    return "" if value is None else value.string_value


def served_endpoint(message: pb.ProcessingRequest) -> str:
    value = _metadata(message, LB, headers.SERVED)
    return "" if value is None else value.string_value


def _metadata(message: pb.ProcessingRequest, namespace: str, key: str) -> Value | None:
    namespaces = message.metadata_context.filter_metadata
    if namespace not in namespaces:
        return None
    return namespaces[namespace].fields.get(key)


def set_headers(mutation: pb.HeaderMutation, values: Mapping[str, str]) -> None:
    for name, value in values.items():
        option = mutation.set_headers.add(append_action=_OVERWRITE)
        option.header.key = name
        # A plugin may pass on a client's text, and Envoy fails the request over a line break.
        option.header.raw_value = str(value).translate(_NO_CONTROLS).encode(errors="replace")


def reply_to(kind: str) -> pb.ProcessingResponse:
    """A reply to a message of this kind, to be filled in."""
    reply = pb.ProcessingResponse()
    getattr(reply, kind).SetInParent()
    return reply


@cache
def unchanged(kind: str) -> bytes:
    """The reply that lets a message of this kind go on as it is."""
    return reply_to(kind).SerializeToString()


def pieces(kind: str, body: bytes, last: bool) -> Iterator[bytes]:
    """A body as full-duplex replies. An empty one is one empty piece."""
    for start in range(0, len(body) or 1, PIECE_BYTES):
        reply = pb.ProcessingResponse()
        piece = getattr(reply, kind).response.body_mutation.streamed_response
        piece.body = body[start : start + PIECE_BYTES]
        piece.end_of_stream = last and start + PIECE_BYTES >= len(body)
        yield reply.SerializeToString()


def with_metadata(replies: Replies, metadata: Mapping[str, Mapping[str, float]]) -> Replies:
    """The replies, of which the last also sets these keys of these namespaces."""
    addition = pb.ProcessingResponse()
    for namespace, values in metadata.items():
        addition.dynamic_metadata.get_or_create_struct(namespace).update(values)
    *earlier, last = replies
    return (*earlier, last + addition.SerializeToString())  # joined messages are read as one


def place_of_chunk(head: bytes) -> slice | None:
    """From a message's first bytes: where its piece of a response is, if short and not the last."""
    if not (found := _CHUNK_TAGS.match(head)):
        return None
    outer, inner = (sum((b & 0x7F) << 7 * i for i, b in enumerate(n)) for n in found.groups())
    only_field = outer == 1 + len(found[2]) + inner  # so there is no end_of_stream
    return slice(found.end(), found.end() + inner) if only_field else None


def refusal(error: Rejected, body: object) -> bytes:
    reply = pb.ProcessingResponse()
    answer = reply.immediate_response
    answer.status.code = error.status
    answer.body = json.dumps(body).encode()
    verb = "answered" if error.status == 200 else "rejected"
    answer.details = error.reason or f"{verb}-by-endpoint-picker"
    values = {"content-type": "application/json"}
    if error.reason:
        values[headers.DROPPED_REASON] = error.reason
    if error.status == 429:
        values["retry-after"] = "1"
    set_headers(answer.headers, values)
    return reply.SerializeToString()


def longer_timeout(seconds: int) -> bytes:
    reply = pb.ProcessingResponse()
    reply.override_message_timeout.seconds = seconds
    return reply.SerializeToString()
