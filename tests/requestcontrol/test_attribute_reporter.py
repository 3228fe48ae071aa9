"""A request's cost, from the server's token counts to the proxy's metadata."""

import json

import pytest

from epp.api import ConfigError, Response, Usage
from tests.support.backend import USAGE, event, streamed
from tests.support.extproc import body, converse, headers, pieces, trailers
from tests.support.flights import Rig
from tests.support.internals import extension
from tests.support.plugins import config_text, endpoint, entry, make, request, warnings_of
from tests.support.stack import CHAT, chat, connection_manager
from tests.support.waiting import until

REPORTER = "request-attribute-reporter"
CACHED = "usage.prompt_tokens_details.cached_tokens"
CACHED_OR_NONE = f"(has(usage.prompt_tokens_details) ? {CACHED} : 0.0)"


def cost(expression, condition="", **key):
    return {"key": {"name": "cost", **key}, "expression": expression, "condition": condition}


def reported(usage, *attributes):
    response = Response(endpoint(), usage=usage)
    make(REPORTER, attributes=attributes).on_done(request(), response)
    return response.set_metadata


@pytest.mark.parametrize(
    ("attribute", "usage", "expected"),
    [
        (cost("usage.total_tokens"), Usage(11, 5), 16),
        (cost("usage.prompt_tokens / 4.0", "has(usage.completion_tokens)"), Usage(11), 2),
        (cost(f"usage.prompt_tokens - {CACHED_OR_NONE}"), Usage(11, 5, 3), 8),
        (cost(f"usage.prompt_tokens - {CACHED_OR_NONE}"), Usage(11, 5), 11),
        (cost("7", "usage.completion_tokens > 5"), Usage(11, 6), 7),
        (cost("7", "usage.completion_tokens > 5"), Usage(11, 5), None),
        (cost("usage.total_tokens"), Usage(), None),
        (cost("-1"), Usage(11, 5), None),
        (cost("1.0 / usage.prompt_tokens"), Usage(), None),
    ],
)
def test_what_is_reported(attribute, usage, expected):
    assert reported(usage, attribute) == ({"envoy.lb": {"cost": expected}} if expected else {})


def test_an_attribute_that_fails_is_logged_and_spares_the_others(caplog):
    other = cost("usage.prompt_tokens", namespace="billing")
    assert reported(Usage(11, 5), cost(CACHED), other) == {"billing": {"cost": 11}}
    assert "did not report cost: there is no field 'prompt_tokens_details'" in caplog.text


@pytest.mark.parametrize(
    ("attribute", "cause"),
    [
        (cost("usage.prompt_tokens * 2"), "float * int"),
        (cost("usage.input_tokens"), "no field 'input_tokens'"),
        (cost("tokens"), "'tokens'"),
        (cost("usage.prompt_tokens > 0"), "make it a number"),
        (cost("1", "usage.prompt_tokens"), "make it true or false"),
    ],
)
def test_an_expression_that_cannot_work_is_warned_of_at_load(attribute, cause):
    (warning,) = warnings_of(entry(REPORTER, attributes=[attribute]))
    assert "will not report cost" in warning
    assert cause in warning


@pytest.mark.parametrize("attribute", [cost("1 +"), cost("1", "("), cost("(" * 1000)])
def test_a_syntax_error_refuses_the_config(attribute):
    with pytest.raises(ConfigError, match="Failed to parse"):
        make(REPORTER, attributes=[attribute])


@pytest.mark.parametrize("has_trailers", [False, True])
async def test_in_full_duplex_only_the_last_reply_has_the_cost(has_trailers):
    answer = json.dumps({"text": "x" * 100_000, "usage": USAGE}).encode()
    sent = [
        headers({":path": CHAT}),
        body(json.dumps(chat()).encode()),
        headers({":status": "200"}, "response_headers"),
        body(answer, "response_body", not has_trailers),
        *([trailers("response_trailers")] if has_trailers else []),
    ]
    rig = Rig(entry(REPORTER, attributes=[cost("usage.total_tokens", namespace="billing")]))
    *earlier, last = replies = await converse(rig.runner, sent)
    assert last.dynamic_metadata["billing"]["cost"] == 16
    assert not any("billing" in reply.dynamic_metadata for reply in earlier)
    assert b"".join(piece.body for piece in pieces(replies, "response_body")) == answer


@pytest.mark.one_transport
async def test_envoy_logs_the_cost_of_a_pinned_request(stack):
    log_file = stack.directory / "access.log"

    def log_cost(config):
        # Padded to fill Envoy's buffer, which is otherwise written out every 10 s.
        line = {"inline_string": "%DYNAMIC_METADATA(envoy.lb:cost)%" + " " * 70_000}
        log = extension(
            "envoy.access_loggers.file",
            "access_loggers.file.v3.FileAccessLog",
            path=str(log_file),
            log_format={"text_format_source": line},
        )
        connection_manager(config)["access_log"].append(log)

    reporter = entry(REPORTER, attributes=[cost("usage.total_tokens")])
    config = config_text(reporter, "endpoint-pin-screener")
    await stack.start("--response-sample-rate=0", config=config, edit=log_cost)
    pinned = stack.backends[1]
    pin = {"x-llm-d-pin-host-port": pinned.address}
    assert (await stack.send(headers=pin)).json()["usage"] == USAGE
    chunks = [event({"text": "a"})] * 3 + [event({"usage": {"prompt_tokens": 7}})]
    pinned.handler = streamed(*chunks, b"data: [DONE]\n\n", pause=0.01)
    assert (await stack.send(chat(stream=True), headers=pin)).body.startswith(b"".join(chunks))
    assert [pin.keys() & seen.headers.keys() for seen in pinned.seen] == [set(), set()]

    await until(lambda: log_file.read_text().split() == ["16", "7"])
