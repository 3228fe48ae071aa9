"""Spells a Messages or Responses request as the chat request that vLLM makes of it.

It is for servers that can render only chat. What is not known here is not guessed at.
"""

import json
from typing import Any

Json = dict[str, Any]

_PASSED_ON = ("model", "chat_template_kwargs", "mm_processor_kwargs")


def as_chat(api: str, body: Json) -> Json | None:
    """`api` is `messages` or `responses`. None if the body has a part that is not understood."""
    try:
        fields = _from_messages(body) if api == "messages" else _from_responses(body)
    except (LookupError, TypeError, AttributeError):
        return None
    fields |= {key: body.get(key) for key in _PASSED_ON}
    return {key: value for key, value in fields.items() if value}


def _from_messages(body: Json) -> Json:
    texts = [block["text"] for block in _blocks(body.get("system"))]
    system = "".join(text for text in texts if not text.startswith("x-anthropic-billing-header"))
    messages = [{"role": "system", "content": system}] if system else []
    for message in body["messages"]:
        messages += _turn(message["role"], _blocks(message["content"]))
    return {
        "messages": messages,
        "tools": [_tool(tool, tool["input_schema"]) for tool in body.get("tools") or ()],
        "reasoning_effort": (body.get("output_config") or {}).get("effort"),
    }


def _turn(role: str, blocks: list[Json]) -> list[Json]:
    """One Anthropic message. Each tool's result becomes a message of its own, before the rest."""
    results: list[Json] = []
    rest: Json = {}
    for block in blocks:
        match block["type"]:
            case "tool_result":
                results.append(_result(block["tool_use_id"], block.get("content")))
            case "tool_use":
                call = _call(block["id"], block["name"], json.dumps(block["input"]))
                rest.setdefault("tool_calls", []).append(call)
            case "thinking":
                rest["reasoning"] = rest.get("reasoning", "") + block["thinking"]
            case "redacted_thinking":
                pass  # the engine cannot read it either
            case _:
                rest.setdefault("content", []).append(_part(block))
    match rest.get("content"):
        case [{"text": only}]:
            rest["content"] = only
    return [*results, {"role": role, **rest}] if rest else results


def _from_responses(body: Json) -> Json:
    if body.get("previous_response_id") or body.get("conversation"):
        raise LookupError("only the engine has the earlier turns")
    system, items = body.get("instructions"), body["input"]
    messages = [{"role": "system", "content": system}] if system else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        _add_item(messages, item)
    return {
        "messages": messages,
        "tools": [_tool(tool, tool["parameters"]) for tool in body.get("tools") or ()],
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
    }


def _add_item(messages: list[Json], item: Json) -> None:
    match item.get("type", "message"), item.get("role"):
        case "function_call_output", _:
            messages.append(_result(item["call_id"], item["output"]))
        case "function_call", _:
            call = _call(item["call_id"], item["name"], item["arguments"])
            _answer(messages).setdefault("tool_calls", []).append(call)
        case "reasoning", _:
            thought = (item.get("content") or item["summary"])[0]["text"]
            _answer(messages, lacking="reasoning")["reasoning"] = thought
        case "message", "assistant":
            _answer(messages, lacking="content")["content"] = _blocks(item["content"])[0]["text"]
        case _:
            content = item["content"]
            parts = content if isinstance(content, str) else [_part(part) for part in content]
            messages.append({"role": item["role"], "content": parts})


def _answer(messages: list[Json], lacking: str = "") -> Json:
    """The assistant's message to fill in. Its reasoning, text and calls come as separate items."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _part(part: Json) -> Json:
    match part:
        case {"type": "image", "source": {"media_type": kind, "data": data}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
        case {"type": "image", "source": {"url": url}} | {"type": "input_image", "image_url": url}:
            return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "text", "text": part["text"]}


def _tool(tool: Json, parameters: Json) -> Json:
    named = {key: tool[key] for key in ("name", "description") if key in tool}
    return {"type": "function", "function": {**named, "parameters": parameters}}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(call_id: str, content: Any) -> Json:
    text = "\n".join(block["text"] for block in _blocks(content))
    return {"role": "tool", "tool_call_id": call_id, "content": text}
