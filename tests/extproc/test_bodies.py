"""The three readers that work on raw bytes: the rewrite, its reversal, and usage."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.internals import (
    MAX_EVENT_BYTES,
    MAX_JSON_BYTES,
    EventStream,
    JsonUsage,
    Renamer,
    with_field,
)

CAPTURES = Path(__file__).parents[3] / "shared/captures"
words = st.sampled_from(["model", "message", "réal/v2", '"model":"réal/v2"', "\\", "{", "x" * 40])
values = st.recursive(
    st.none() | st.integers() | words | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)
documents = st.dictionaries(words, values, max_size=5)
styles = st.fixed_dictionaries(
    {"ensure_ascii": st.booleans(), "separators": st.sampled_from([(",", ":"), (" , ", " : ")])}
)
cut_points = st.lists(st.integers(0, 10_000), max_size=30)


def split(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


def dumps(document, style):
    return json.dumps(document, **style).encode()


@given(documents, styles)
def test_a_rewrite_changes_only_the_top_level_model(document, style):
    rewritten = with_field(dumps(document, style), "model", "new")
    if "model" in document:
        assert rewritten == dumps({**document, "model": "new"}, style)
    assert json.loads(rewritten) == {**document, "model": "new"}


@given(documents, documents, styles, st.sampled_from([0, None]))
def test_an_inner_field_is_set_or_removed_and_all_around_it_stays(document, inner, style, value):
    body = dumps({**document, "message": inner}, style)
    edited = with_field(body, "message.model", value)
    expected = {key: each for key, each in inner.items() if key != "model"}
    expected |= {} if value is None else {"model": value}
    assert json.loads(edited) == {**document, "message": expected}
    before, after = dumps({**document, "message": "<here>"}, style).split(b'"<here>"')
    assert edited.startswith(before)
    assert edited.endswith(after)


@pytest.mark.parametrize(
    ("body", "value", "expected"),
    [
        (b'{ "n":1.0 }', 0, b'{ "o_":{"i":0},"n":1.0 }'),
        (b'{"o_":null}', 0, b'{"o_":{"i":0}}'),
        (b'{"o_":{ "n":NaN }}', 0, b'{"o_":{ "i":0,"n":NaN }}'),
        (b'{"o_":{},"o\\u005f":{"i":7}}', 0, b'{"o_":{},"o\\u005f":{"i":0}}'),
        (b'{"o_":"text"}', 0, None),
        (b'{"o_":null}', None, b'{"o_":null}'),
        (b'{"o_":{"i":1}}', None, b'{"o_":{}}'),
        (b'{"o_":{"i":1, "n":1e3, "i":2, "i":3 }}', None, b'{"o_":{"n":1e3 }}'),
    ],
)
def test_unusual_inner_fields(body, value, expected):
    assert with_field(body, "o_.i", value) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b'{"model":"a","mod\\u0065l":"b"}', b'{"model":"new","mod\\u0065l":"new"}'),
        (b'\xef\xbb\xbf {"t":NaN,"model":null}\n', b'\xef\xbb\xbf {"t":NaN,"model":"new"}\n'),
        (b"[1]", None),
        (b'{"model":', None),
    ],
)
def test_unusual_bodies(body, expected):
    assert with_field(body, "model", "new") == expected


def restored(document, events, top=True):
    result = dict(document)
    for key, value in document.items():
        if (key, value) == ("model", "réal/v2"):
            result[key] = "asked"
            if not events:
                break  # a whole response states its model once
        elif top and key == "message" and isinstance(value, dict):
            result[key] = restored(value, events, top=False)
    return result


named = st.builds(
    lambda d, inner: {**d, "model": "réal/v2", "message": inner}, documents, documents
)


@given(st.lists(documents | named, min_size=1, max_size=3), styles, cut_points, st.booleans())
def test_the_name_is_restored_however_the_response_is_cut(found, style, cuts, events):
    def render(each):
        if not events:
            return dumps(each[0], {**style, "indent": 1})
        return b"".join(b': "ping\r\ndata: %b\r\n\r\n' % dumps(d, style) for d in each)

    renamer = Renamer("réal/v2", "asked", events=events)
    out = b"".join(map(renamer.feed, split(render(found), cuts))) + renamer.flush()
    assert out == render([restored(d, events) for d in found])


def test_only_a_cut_name_is_held_back():
    renamer = Renamer("real", "asked", events=True)
    assert renamer.feed(b'data: {"text":"cut he') == b'data: {"text":"cut he'
    assert renamer.feed(b're","model":"re') == b're","model":'
    assert renamer.flush() == b'"re'


@given(st.lists(st.booleans(), max_size=12), st.sampled_from([b"\n", b"\r\n", b"\r"]), cut_points)
def test_usage_events_are_found_however_the_stream_is_cut(has_usage, newline, cuts):
    events = [
        json.dumps({"text": 'é "usage": {', "usage": {"n": n} if present else None}).encode()
        for n, present in enumerate(has_usage)
    ]
    reader = EventStream("usage")
    for chunk in split((newline * 2).join(b"data: " + e for e in events), cuts):
        reader.feed(chunk)
    wanted = [e for e, present in zip(events, has_usage, strict=True) if present]
    assert reader.documents() == wanted[:3] + wanted[3:][-3:]


def test_an_endless_line_is_passed_over():
    reader = EventStream("usage")
    for chunk in (b"data: " + b"x" * MAX_EVENT_BYTES, b'data: {"usage":{"n":1}}\n'):
        reader.feed(chunk)
    reader.feed(b'data: {"usage":{"n":2}}\n')
    assert reader.documents() == [b'{"usage":{"n":2}}']


def test_usage_is_found_at_the_end_of_a_huge_document():
    reader = JsonUsage("usage")
    for chunk in (b'{"data":[', b"0," * MAX_JSON_BYTES, b'0],"usage": {"n"', b":1}}"):
        reader.feed(chunk)
    assert [json.loads(document) for document in reader.documents()] == [{"usage": {"n": 1}}]


ROLE_ONLY = b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
TOKEN = b'data: {"choices":[{"delta":{"content":"\\"error\\": {\\nevent: error\\n"}}]}\n\n'
CREATED = b'event: response.created\ndata: {"tools":{"error":{}},"type":"response.created"}\n\n'


@pytest.mark.parametrize(
    ("stream", "seen"),
    [
        (b": ping\n\n" + ROLE_ONLY + CREATED, (False, False, False)),
        (ROLE_ONLY + TOKEN, (True, False, False)),
        (TOKEN + b"data: [DONE]\n\n", (True, False, True)),
        (CREATED + TOKEN + b"event: response.completed\r\n", (True, False, True)),
        (b'data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n', (False, True, True)),
        (TOKEN + b'data: {"object":"error","code":500}\n\n', (True, True, False)),
        (TOKEN + b'data: {"choices":[{"finish_reason":"error"}]}\n\n', (True, True, False)),
        (TOKEN + b"event: error\n", (True, True, False)),
        (TOKEN + b"event: response.failed\n", (True, True, False)),
        (TOKEN + b'data: {"error":null}\n\n', (True, False, False)),
    ],
)
@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_output_an_error_and_the_end_are_found_however_a_stream_is_cut(stream, seen, size):
    events = EventStream("usage")
    for start in range(0, len(stream), size):
        events.feed(stream[start : start + size])
    assert (events.has_output, events.failed, events.finished) == seen


@pytest.mark.skipif(not CAPTURES.exists(), reason="the captures are not here")
@pytest.mark.parametrize(
    "name",
    ["vllm/responses-stream", "vllm/messages-stream", "vllm/chat-stream", "llamacpp/chat-stream"],
)
def test_a_real_streams_output_begins_with_its_first_word(name):
    path = CAPTURES / f"{name}.sse"
    events = EventStream("usage")
    first = next(
        line
        for line in path.read_bytes().splitlines(True)
        if events.feed(line) or events.has_output
    )
    assert b'"The"' in first
    events.feed(path.read_bytes())
    assert (events.failed, events.finished) == (False, True)
