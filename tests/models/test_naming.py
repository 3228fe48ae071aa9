"""Wherever a request names its model, that is read and rewritten, and nothing else changes."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.api import PoolState, Request, RewriteRule
from tests.support.flights import Rig
from tests.support.internals import Flight, Runtime, read_request
from tests.support.plugins import pipeline

FORM = {"content-type": 'multipart/form-data; charset=utf-8; boundary="b 1"'}
CATCH_ALL = {"r": [RewriteRule.model_validate({"targets": [{"modelRewrite": "org/m é"}]})]}


async def routed(path, body=b"", headers=None):
    rig = Rig(requestHandler={"propagatePriority": True})
    rig.runtime.pool.update(PoolState(rig.endpoints, rewrites=CATCH_ALL))
    flight = Flight(rig.runner, Request(dict(headers or {}), body, path=path))
    await flight.route()
    assert rig.counts("plugin_errors_total") == {}
    return flight


def form(*parts):
    opened = (b"--b 1\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % part for part in parts)
    return b"".join(opened) + b"--b 1--\r\n"


@pytest.mark.parametrize(
    "path", ["/v1/rerank", "/v1/score", "/tokenize", "/pooling", "/classify", "/v2/embed"]
)
async def test_json_on_any_path(path):
    body = b'{"a": {"model": "inner"}, "b": NaN,\n "model" : %b, "c": 1.50}'
    flight = await routed(path, body % b'"ali\\u0061s"')
    assert (flight.request.model, flight.request.target_model) == ("alias", "org/m é")
    assert flight.body.data == body % json.dumps("org/m é").encode()


@pytest.mark.parametrize(
    "body",
    [b"\x00\xff", b"{", b"[]", b"{}", b'{"model": 7}', b'{"model": "%b"}' % (b"m" * 1025)],
    ids=lambda body: repr(body[:12]),
)
async def test_a_body_on_an_unknown_path_that_names_no_model_is_forwarded_as_it_is(body):
    flight = await routed("/v1/other", body)
    assert (flight.request.target_model, flight.body.data) == ("", body)


async def test_a_multipart_form():
    audio = b'\xff\x00\r\n--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nno\r\n'
    others = [
        (b'name="file"; filename="model"\r\nContent-Type: audio/wav', audio),
        (b'name="model"; filename="weights"', b"no"),
        (b'name="models"', b"no"),
    ]
    sent = form(*others, (b'name="model"', b"alias"), (b"name=language", b"en"))
    flight = await routed("/v1/audio/transcriptions", sent, FORM)
    assert (flight.request.model, flight.request.target_model) == ("alias", "org/m é")
    assert flight.body.data == sent.replace(b"alias", "org/m é".encode())
    for unnamed in (form(*others), sent[: sent.index(b"alias") + 2]):
        assert (await routed("/v1/audio/transcriptions", unnamed, FORM)).body.data == unnamed


@pytest.mark.parametrize(
    ("query", "rewritten"),
    [("?a=%7e+b&model=ali%61s&c", "?a=%7e+b&model=org%2Fm%20%C3%A9&c"), ("?a=b", ""), ("", "")],
)
async def test_a_websockets_query(query, rewritten):
    headers = {":path": f"/v1/realtime{query}", "upgrade": "WebSocket"}
    request = (await routed("/v1/realtime", headers=headers)).request
    assert request.model == (rewritten and "alias")
    assert request.set_headers == ({":path": f"/v1/realtime{rewritten}"} if rewritten else {})


PIECES = [b"{", b"}", b'"model"', b":", b",", b'"', b"\\ud", b"\\", b"800", b"\xff", b"\r\n", b"m"]
PIECES += [b'{"model":"', b'"}', b"--b 1", b"--", b"\r\nContent-Disposition: ;name=model\r\n\r\n"]


@pytest.fixture(scope="module")
def reader():
    runtime = Runtime()
    runtime.pool.update(PoolState(rewrites=CATCH_ALL))
    built = pipeline(runtime=runtime)
    return lambda request: read_request(request, built.parser_for("/other"), built, runtime)


@settings(max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map(b"".join), st.sampled_from([{}, FORM]))
def test_no_body_on_an_unknown_path_is_refused(reader, body, headers):
    request = Request(dict(headers), body, path="/other")
    sent = reader(request).data
    assert request.model.encode() or sent == body
