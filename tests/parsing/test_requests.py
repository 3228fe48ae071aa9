import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.api import Media, Rejected
from tests.support.plugins import make, request

PARSERS = {
    "/v1/completions": "openai-parser",
    "/v1/chat/completions": "openai-parser",
    "/v1/chat/completions/render": "openai-parser",
    "/v1/completions/render": "openai-parser",
    "/v1/responses": "openai-parser",
    "/v1/conversations": "openai-parser",
    "/v1/embeddings": "openai-parser",
    "/v1/images/generations": "openai-parser",
    "/v1/messages": "anthropic-parser",
    "/v1/messages/count_tokens": "anthropic-parser",
    "/inference/v1/generate": "vllmhttp-parser",
    "/generate": "sglanghttp-parser",
}
CHAT = "/v1/chat/completions"
HELLO = {"role": "user", "content": "hello"}


@pytest.fixture(scope="module")
def parse():
    parsers = {kind: make(kind) for kind in set(PARSERS.values())}

    def parse(path, body):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        parsed = request(path=path, body=raw)
        parsers[PARSERS[path]].parse(parsed)
        return parsed

    return parse


def flat(parsed):
    (prompt,) = parsed.prompts
    return "".join(part if isinstance(part, str) else repr(part) for part in prompt)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a", [["a"]]),
        (["a", "b"], [["a"], ["b"]]),
        ([1, 2], [[[1, 2]]]),
        ([[1, 2], [3]], [[[1, 2]], [[3]]]),
        (["a", [3]], [["a"], [[3]]]),
        ([1, "a", 2], [[[1], "a", [2]]]),
        ([], []),
        (None, []),
    ],
)
def test_each_prompt_of_a_batch_stands_alone(parse, prompt, expected):
    assert parse("/v1/completions", {"prompt": prompt}).prompts == expected
    assert parse("/v1/embeddings", {"input": prompt}).prompts == expected


def test_what_the_engine_may_accept_is_read(parse):
    body = {
        "model": "m",
        "stream": True,
        "cache_salt": "s",
        "max_tokens": 9,
        "max_completion_tokens": 5,
        "stop": ["x"],
        "invented": {"a": 1},
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "messages": [{"role": "assistant", "content": None}, HELLO],
    }
    parsed = parse(CHAT, body)
    assert (parsed.model, parsed.stream, parsed.cache_salt) == ("m", True, "s")
    assert parsed.max_output_tokens == 5
    assert flat(parsed).endswith("hello")


@pytest.mark.parametrize(
    "raw",
    [
        b'\xef\xbb\xbf{"model":"m","prompt":"a"}',
        b'{"model":"m","prompt":"a","max_tokens":NaN,"seed":1e999}',
        b'{"model":"m","prompt":"a\\ud800"}',
        '{"model":"m","prompt":"a"}'.encode("utf-16"),
    ],
)
def test_json_that_only_python_takes(parse, raw):
    parsed = parse("/v1/completions", raw)
    assert (parsed.model, flat(parsed)[0], parsed.max_output_tokens) == ("m", "a", None)


@pytest.mark.parametrize("path", PARSERS)
@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b'{"prompt": "secret', "not valid JSON"),
        (b'{"model": "secret"\xff}', "not valid JSON"),
        (b'{"secret":' + b"[" * 200_000, "nests too deeply"),
    ],
    ids=["cut", "encoding", "deep"],
)
def test_unreadable_bodies_are_refused_without_being_quoted(parse, path, raw, cause):
    with pytest.raises(Rejected, match=cause) as refusal:
        parse(path, raw)
    assert refusal.value.status == 400
    assert "secret" not in refusal.value.message


def test_parts_of_every_type(parse):
    parts = [
        {"type": "text", "text": "look"},
        {"type": "image_url", "image_url": {"url": "u1"}},
        {"image_url": "u2"},
        {"type": "image", "source": {"type": "base64", "data": "d1"}},
        {"type": "input_audio", "input_audio": {"data": "d2", "format": "wav"}},
        {"type": "video_url", "video_url": {"url": "u3"}},
        {"type": "invented", "id": "x1"},
    ]
    messages = [{"role": "user", "content": parts}]
    for parsed in (
        parse(CHAT, {"messages": messages}),
        parse("/v1/embeddings", {"messages": messages}),
        parse("/v1/embeddings", {"input": parts}),
    ):
        media = [(p.kind, p.source) for p in parsed.prompts[0] if isinstance(p, Media)]
        assert [kind for kind, _ in media] == ["image"] * 3 + ["audio", "video"]
        assert [source for _, source in media] == ["u1", "u2", "d1", "d2", "u3"]
        assert "look" in flat(parsed) and "x1" in flat(parsed)


def said(*parts):
    return {"messages": [{"role": "assistant", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"tools": [{"function": {"name": "@"}}]}),
        (CHAT, {"documents": [{"text": "@"}]}),
        (CHAT, {"chat_template_kwargs": {"mode": "@"}}),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"function": {"a": "@"}}]}]}),
        (CHAT, {"messages": [{"role": "assistant", "reasoning": "@", "content": "x"}]}),
        ("/v1/responses", {"instructions": "@"}),
        ("/v1/responses", {"previous_response_id": "@"}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": "@"}]}),
        ("/v1/completions", {"prompt_embeds": "@"}),
        ("/v1/messages", {"system": [{"type": "text", "text": "@"}]}),
        ("/v1/messages", {"thinking": {"type": "@"}}),
        ("/v1/messages", said({"type": "thinking", "thinking": "@"})),
        ("/v1/messages", said({"type": "tool_use", "input": {"q": "@"}})),
        ("/v1/messages", said({"type": "tool_result", "content": [{"text": "@"}]})),
        ("/v1/messages", said({"type": "document", "source": {"type": "text", "data": "@"}})),
        ("/generate", {"text": "x", "image_data": ["@"]}),
    ],
)
def test_all_that_decides_the_cache_is_in_the_prompt(parse, path, body):
    one, other = (json.dumps(body).replace("@", word).encode() for word in ("one", "other"))
    assert flat(parse(path, one)) != flat(parse(path, other))


def test_markers_that_move_between_turns_are_ignored(parse):
    def turn(number, *messages):
        mark = {"cache_control": {"type": "ephemeral"}}
        last = {"role": "user", "content": [{"type": "text", "text": "hello", **mark}]}
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {number}"}, {"text": "s"}]
        tools = [{"name": "f", **(mark if number == 1 else {})}]
        body = {"system": system, "tools": tools, "messages": [*messages, last]}
        return flat(parse("/v1/messages", body))

    assert turn(2, HELLO, {"role": "assistant", "content": "hi"}).startswith(turn(1))


def test_a_response_input_is_the_same_as_text_and_as_a_message(parse):
    parts = [{"type": "input_text", "text": "hello"}]
    item = {"type": "message", "id": "m1", "role": "user", "content": parts}
    as_text, as_item = (flat(parse("/v1/responses", {"input": i})) for i in ("hello", [item]))
    assert as_text == as_item


@pytest.mark.parametrize(
    "path", [p for p in PARSERS if p.endswith(("render", "tokens", "rations"))]
)
def test_paths_that_fill_no_cache_have_no_prompts(parse, path):
    parsed = parse(path, {"model": "m", "prompt": "a", "messages": [HELLO]})
    assert (parsed.model, parsed.prompts) == ("m", [])


def test_native_apis(parse):
    sampling = {"max_tokens": 3, "max_new_tokens": 4}
    vllm = parse("/inference/v1/generate", {"token_ids": [1, 2], "sampling_params": sampling})
    assert (vllm.prompts, vllm.max_output_tokens) == ([[[1, 2]]], 3)
    spans = {"image": [{"offset": 1, "length": 2}]}
    features = {"mm_hashes": {"image": ["h"]}, "mm_placeholders": spans}
    vllm = parse("/inference/v1/generate", {"token_ids": [1, 9, 9, 2], "features": features})
    assert vllm.prompts == [[[1], Media("image", "h", 2), [2]]]
    sglang = parse("/generate", {"input_ids": [1], "extra_key": "k", "sampling_params": sampling})
    assert (sglang.prompts, sglang.cache_salt, sglang.max_output_tokens) == ([[[1]]], "k", 4)


WORDS = st.sampled_from(
    [
        "model",
        "prompt",
        "messages",
        "input",
        "items",
        "system",
        "tools",
        "role",
        "content",
        "type",
        "text",
        "image_url",
        "url",
        "source",
        "image",
        "document",
        "token_ids",
        "input_ids",
        "image_data",
        "features",
        "sampling_params",
        "max_tokens",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text('aé\ud800"\n😀'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(VALUES | st.dictionaries(WORDS, VALUES, max_size=5))
def test_any_json_is_taken_and_its_spelling_does_not_matter(parse, body):
    respelled = json.dumps(body, indent=2, sort_keys=True, ensure_ascii=False)
    for path in PARSERS:
        other = parse(path, respelled.encode("utf-8", "surrogatepass"))
        assert parse(path, body).prompts == other.prompts


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.fixed_dictionaries({"role": WORDS, "content": VALUES}), max_size=3), VALUES)
def test_a_turn_is_a_prefix_of_the_next(parse, history, more):
    for path, key in (
        (CHAT, "messages"),
        ("/v1/messages", "messages"),
        ("/v1/responses", "input"),
        ("/v1/conversations", "items"),
    ):
        first, second = (
            flat(parse(path, {key: [HELLO, *turns], "tools": [{"name": "f"}], "system": "s"}))
            for turns in (history, [*history, more])
        )
        assert second.startswith(first)
