"""vllmgrpc-parser, on messages that are encoded here from vLLM's field numbers."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.api import TOKENS, Media, Rejected, Usage
from tests.support.extproc import body, converse, headers, pieces, trailers
from tests.support.flights import Rig
from tests.support.plugins import make, request, written

GENERATE, EMBED = (f"/vllm.grpc.engine.VllmEngine/{call}" for call in ("Generate", "Embed"))
GRPC = {"content-type": "application/grpc"}
PARSER = make("vllmgrpc-parser")
UINT32 = st.integers(0, 2**32 - 1)


def varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def frame(message, compressed=False):
    return bytes([compressed]) + len(message).to_bytes(4, "big") + message


def tokenized(*ids):
    return field(2, field(1, b"for debugging") + field(2, b"".join(map(varint, ids))))


def parse(data, path=GENERATE):
    parsed = request(path=path, body=data, prompts=[])
    PARSER.parse(parsed)
    return parsed


@settings(max_examples=40)
@given(st.lists(UINT32, min_size=1), UINT32, st.booleans(), st.randoms(), st.binary())
def test_a_request_is_read_whatever_the_order_and_the_other_fields(
    ids, limit, stream, random, junk
):
    sampling = field(4, field(3, 40) + field(8, limit))
    fields = [field(1, b"id"), tokenized(*ids), sampling, field(5, stream), field(99, junk)]
    random.shuffle(fields)
    found = parse(frame(b"".join(fields)) + junk)
    assert (found.prompts, found.max_output_tokens) == ([[ids]], limit or None)
    assert (found.stream, found.model) == (stream, "")


@given(st.binary(), st.sampled_from([2, 4, 7]))
def test_any_bytes_are_read_or_refused(junk, number):
    for data in junk, frame(junk), frame(field(number, junk)):
        with suppress(Rejected):
            assert len(parse(data).prompts) <= 1
    usage = Usage()
    PARSER.read_usage(junk, usage)
    assert (usage.input_tokens or 0) < 2**32


def test_text_embeddings_and_what_is_left_to_the_engine():
    assert parse(frame(field(3, "dé".encode() + b"\xff"))).prompts == [["dé\ufffd"]]
    assert parse(frame(tokenized(1, 2)), EMBED).prompts == [[[1, 2]]]
    assert parse(frame(b"")).prompts == []
    assert parse(frame(b"\x1f\x8b", compressed=True)).prompts == []
    assert parse(frame(field(2, field(2, bytes(4 << 20))))).prompts == []


@pytest.mark.parametrize("data", [b"\0\0", frame(tokenized(1))[:-1], frame(b"\x12\x05"), b"{}" * 9])
def test_a_broken_message_is_refused(data):
    with pytest.raises(Rejected) as refusal:
        parse(data)
    assert refusal.value.status == 400


def test_media_stand_in_for_their_placeholders():
    places = field(5, field(1, 1) + field(2, 3)) + field(6, b"hash")
    ids = tokenized(1, 9, 9, 9, 2)
    found = parse(frame(ids + field(7, field(2, bytes(2 << 20)) + places)))
    assert found.prompts == [[[1], Media("image", "hash", 3), [2]]]
    producer = make("token-producer")
    producer.produce(found, [])
    tokens = written(producer, TOKENS, found)
    assert (tokens.count, list(tokens.media.values())) == (5, ["image"])
    assert not make("always-disagg-multimodal-decider").decide(found, None)
    assert parse(frame(ids + field(7, places * 100_000))).prompts == [[[1, 9, 9, 9, 2]]]


CHUNK = frame(field(1, field(1, b"\7") + field(2, 11) + field(3, 1) + field(4, 8)))
COMPLETE = frame(field(2, field(2, b"stop") + field(3, 11) + field(4, 5) + field(5, 8)))


async def call(answer, status, path=GENERATE):
    """One call through ext_proc. With no answer, its status is in the headers."""
    rig = Rig("vllmgrpc-parser", requestHandler={"parsers": [{"pluginRef": "vllmgrpc-parser"}]})
    asked = frame(tokenized(1, 2) + field(5, 1))
    messages = [headers({":path": path, **GRPC}), body(asked)]
    if answer:
        ending = trailers("response_trailers")
        ending.response_trailers.trailers.headers.add(key="grpc-status", raw_value=b"%d" % status)
        messages.append(headers({":status": "200", **GRPC}, "response_headers"))
        parts = (answer[start : start + 7] for start in range(0, len(answer), 7))
        messages += [*(body(part, "response_body", end=False) for part in parts), ending]
    else:
        sent = {":status": "200", "grpc-status": str(status), **GRPC}
        messages.append(headers(sent, "response_headers", end=True))
    replies = await converse(rig.runner, messages)
    await rig.runner.close()
    for kind, data in ("request_body", asked), ("response_body", answer):
        assert b"".join(piece.body for piece in pieces(replies, kind)) == data
    assert not rig.counts("plugin_errors_total")
    (decision,) = rig.runtime.decisions.recent
    return decision, sum(rig.counts("request_error_total").values())


@pytest.mark.parametrize(
    ("path", "answer", "usage"),
    [
        (GENERATE, CHUNK + COMPLETE, Usage(11, 5, 8)),
        (GENERATE, CHUNK, Usage(11, 1, 8)),
        (GENERATE, frame(field(1, field(1, b"\7"))), Usage()),
        (GENERATE, CHUNK + frame(b"\x1f\x8b", compressed=True), Usage()),
        (EMBED, frame(field(1, b"\xff" * 16) + field(2, 7)), Usage(7)),
    ],
)
async def test_usage_is_read_from_the_last_message_however_it_is_cut(path, answer, usage):
    decision, errors = await call(answer, 0, path)
    assert (decision.usage, decision.outcome, errors) == (usage, "whole", 0)


@pytest.mark.parametrize("answer", [CHUNK, b""])
@pytest.mark.parametrize(
    ("code", "status", "outcome"), [(3, 400, "failed"), (4, 504, "timed out"), (13, 500, "failed")]
)
async def test_a_status_other_than_zero_is_an_error(answer, code, status, outcome):
    decision, errors = await call(answer, code)
    assert (decision.status, decision.outcome, errors) == (status, outcome, 1)
