import json
from pathlib import Path

import pytest

from epp.api import Rejected, Usage
from tests.support.plugins import make

CAPTURES = Path(__file__).parents[3] / "shared/captures"


def usage_of(kind, *documents):
    parser, usage = make(f"{kind}-parser"), Usage()
    for document in documents:
        raw = document if isinstance(document, bytes) else json.dumps(document).encode()
        parser.read_usage(raw, usage)
    return usage


def test_counts_merge_by_field():
    first = {"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}}
    last = {"usage": {"prompt_tokens": 0, "completion_tokens": 3}}
    assert usage_of("openai", first, last, b"[DONE]") == Usage(9, 3, 4)
    assert usage_of("vllmhttp", first, last) == Usage(9, 3, 4)


def test_anthropic_input_includes_the_cache():
    counts = {"input_tokens": 5, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 7}
    last = {"usage": {"input_tokens": 5, "output_tokens": 3}}
    assert usage_of("anthropic", {"message": {"usage": counts}}, last) == Usage(32, 3, 20)


def test_sglang_counts():
    counts = {"prompt_tokens": 9, "completion_tokens": 3, "cached_tokens": 0}
    assert usage_of("sglanghttp", {"meta_info": counts}) == Usage(9, 3, 0)


@pytest.mark.parametrize("kind", ["openai", "anthropic", "vllmhttp", "sglanghttp"])
@pytest.mark.parametrize("odd", ["7", -1, True, 1.5, float("nan"), 10**400, [1], None], ids=type)
def test_unreadable_counts_are_skipped(kind, odd):
    counts = dict.fromkeys(["prompt_tokens", "input_tokens", "prompt_tokens_details"], odd)
    counts |= {"completion_tokens": 2, "output_tokens": 2}
    documents = [{"usage": value, "meta_info": value} for value in (counts, odd)]
    assert usage_of(kind, *documents, odd, b'{"usage": {', b"[" * 200_000) == Usage(None, 2, None)


@pytest.mark.skipif(not CAPTURES.exists(), reason="no captures")
@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        ("anthropic", "vllm/messages.json", Usage(94, 8, 64)),
        ("anthropic", "vllm/messages-stream.sse", Usage(94, 8, 64)),
        ("openai", "vllm/responses-stream.sse", Usage(94, 8, 64)),
        ("openai", "vllm/chat-stream.sse", Usage()),
        ("openai", "llamacpp/chat-stream-usage.sse", Usage(37, 8, 36)),
    ],
)
def test_real_responses(kind, name, expected):
    raw = (CAPTURES / name).read_bytes()
    events = [line[6:] for line in raw.splitlines() if line.startswith(b"data: ")]
    assert usage_of(kind, *(events or [raw])) == expected


def test_anthropic_errors_have_its_shape():
    body = make("anthropic-parser").error_body(Rejected(429, "busy"))
    assert body == {"type": "error", "error": {"type": "rate_limit_error", "message": "busy"}}
