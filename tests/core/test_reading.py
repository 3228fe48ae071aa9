"""What is refused before a request is routed, and what is left to the engine."""

import pytest

from epp.api import Rejected, Request
from tests.support.flights import Rig
from tests.support.internals import Flight

BODY = b'{"model": "m", "prompt": "a"}'


async def route(rig, path, body=b"", method="POST", **headers):
    flight = Flight(rig.runner, Request({":method": method, **headers}, body, path=path))
    await flight.route()
    return flight


def only_openai(**more):
    return Rig(requestHandler={"parsers": [{"pluginRef": "openai-parser"}], **more})


@pytest.mark.parametrize(("path", "body"), [("/v1/load_lora_adapter", BODY), ("/sleep", b"")])
async def test_unclaimed_paths_are_closed_only_on_request(path, body):
    assert (await route(only_openai(), path, body)).response
    closed = only_openai(unclaimedPaths="refuse")
    with pytest.raises(Rejected, match="path is not served") as refusal:
        await route(closed, path, body)
    assert refusal.value.status == 400
    assert (await route(closed, "/v1/completions", BODY)).response
    assert (await route(closed, "/v1/models", method="GET")).response


@pytest.mark.parametrize("padding", [b"0", b"[%b0]" % (b"[]," * 300_000)], ids=["small", "huge"])
async def test_invalid_utf8_is_forwarded_byte_for_byte(padding):
    body = b'{"prompt": "caf\xe9 \xf0\x9f", "x": %b, "model": "m"}' % padding
    rig = Rig("prefix-cache-scorer")
    flight = await route(rig, "/v1/completions", body)
    assert (flight.body.data, flight.request.model) == (body, "m")
    flight = await route(rig, "/v1/completions", body, **{"x-llm-d-model-name-rewrite": "n"})
    assert flight.body.data == body.replace(b'"m"', b'"n"')


async def test_a_request_that_cannot_be_read_is_counted_under_its_flow():
    rig = Rig()
    for headers in ({}, {"x-llm-d-inference-fairness-id": "team"}):
        with pytest.raises(Rejected):
            await route(rig, "/v1/completions", b"{", **headers)
    assert {labels[2] for labels in rig.counts("request_error_total")} == {"default-flow", "team"}


FORM = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b--\r\n'


@pytest.mark.parametrize(
    ("path", "content_type", "body", "model"),
    [
        ("/v1/audio/speech", "application/json", b'{"model": "m", "input": "a"}', "m"),
        ("/v1/images/edits", "application/json", BODY, "m"),
        ("/v1/images/edits", "multipart/form-data; boundary=b", FORM, "m"),
        ("/v1/images/edits", "application/x-www-form-urlencoded", b"prompt=a", ""),
    ],
)
async def test_speech_and_image_edits_are_openais(path, content_type, body, model):
    rig = only_openai(unclaimedPaths="refuse")
    flight = await route(rig, path, body, **{"content-type": content_type})
    assert (flight.request.model, flight.body.data) == (model, body)
