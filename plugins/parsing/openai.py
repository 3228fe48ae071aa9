"""The OpenAI APIs, with the fields that vLLM and SGLang add."""

from typing import Any, ClassVar

from msgspec import Struct

from epp.api import Media, Parser, Prompt, Request, Usage

from .json_body import Body, Reader, member, merge_usage
from .prompts import MAX_PROMPTS, batch, canonical, conversation


class _Body(Body):
    """The fields of an OpenAI request that routing reads."""

    prompt: Any = None
    prompt_embeds: Any = None
    messages: Any = None
    input: Any = None
    items: Any = None
    instructions: Any = None
    previous_response_id: Any = None
    conversation: Any = None
    tools: Any = None
    functions: Any = None
    documents: Any = None
    chat_template: Any = None
    chat_template_kwargs: Any = None
    mm_processor_kwargs: Any = None
    reasoning_effort: Any = None
    reasoning: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None


class _Reply(Struct):
    """The fields of a response or an event that may hold usage."""

    usage: Any = None
    response: Any = None


_BODY = Reader(_Body)
_REPLY = Reader(_Reply)
_USAGE_KEYS = ("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens")


class OpenAIParser(Parser):
    """Read OpenAI requests: completions, chat, responses, embeddings and more."""

    paths: ClassVar[tuple[str, ...]] = (
        "completions",
        "completions/render",
        "chat/completions",
        "chat/completions/render",
        "responses",
        "responses/compact",
        "responses/input_tokens",
        "conversations",
        "embeddings",
        "images/generations",
        "images/edits",
        "audio/speech",
    )
    rewrites_model = True
    usage_key = "usage"

    def parse(self, request: Request) -> None:
        is_edit = request.path.endswith("images/edits")
        if is_edit and "json" not in request.headers.get("content-type", ""):
            return  # this API takes forms, which are no malformed JSON
        body = _BODY.request(request)
        body.fill(request, body.max_output_tokens, body.max_completion_tokens, body.max_tokens)
        request.prompts = _prompts(request.path, body)

    def read_usage(self, document: bytes, usage: Usage) -> None:
        reply = _REPLY.response(document)
        counts = reply.usage or member(reply.response, "usage")
        for prompt, output in _USAGE_KEYS:
            merge_usage(
                usage,
                input_tokens=member(counts, prompt),
                output_tokens=member(counts, output),
                cached_tokens=member(member(counts, f"{prompt}_details"), "cached_tokens"),
            )


def _prompts(path: str, body: _Body) -> list[Prompt]:
    if path.endswith("chat/completions"):
        return conversation(_settings(body), body.messages)
    if path.endswith("completions"):
        return batch(body.prompt) + _embedded(body.prompt_embeds)
    if path.endswith("responses"):
        turns = body.input
        if isinstance(turns, str):  # the next turn will spell this as a message
            turns = {"role": "user", "content": turns}
        return conversation(_settings(body), turns)
    if path.endswith("conversations"):
        return conversation({}, body.items)
    if path.endswith("embeddings"):
        return batch(body.input) or conversation(_settings(body), body.messages)
    return []  # the rest fill no KV cache that a later request could use


def _settings(body: _Body) -> dict[str, Any]:
    return {
        "previous_response_id": body.previous_response_id,
        "conversation": body.conversation,
        "chat_template": body.chat_template,
        "chat_template_kwargs": body.chat_template_kwargs,
        "mm_processor_kwargs": body.mm_processor_kwargs,
        "reasoning_effort": body.reasoning_effort or member(body.reasoning, "effort"),
        "instructions": body.instructions,
        "tools": body.tools,
        "functions": body.functions,
        "documents": body.documents,
    }


def _embedded(tensors: Any) -> list[Prompt]:
    """Encoded tensors are not text, so each stands for a fixed run of tokens, as an image does."""
    tensors = tensors[:MAX_PROMPTS] if isinstance(tensors, list) else [tensors]
    return [[Media("image", canonical(tensor))] for tensor in tensors if tensor]
