"""`epp up` and `epp envoy-config` with TLS on both sides, and a key for the servers."""

import asyncio
import json
import ssl
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import pytest
import yaml
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    PrivateFormat,
)

from tests.cli.commands import epp, eventually
from tests.support.backend import Backend, listing, vllm_page
from tests.support.certificates import Authority
from tests.support.internals import UsageError, run_command, running_envoy
from tests.support.stack import CHAT, Stack, chat

pytestmark = pytest.mark.one_transport
KEY = "sk-open-sesame"


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
async def serve():
    """Starts a backend, which notes the headers of the picker's own calls in `asked`."""

    async def start(name, tls=None, host="127.0.0.1"):
        async def page(request):
            backend.asked[request.path] = request.headers
            return web.Response(text=vllm_page())

        backend = await Backend(name, host).start(tls)
        backend.asked, backend.page, backend.health = {}, page, page
        backend.models = listing("m", (name, "m"), key=KEY)
        stack.push_async_callback(backend.stop)
        return backend

    async with AsyncExitStack() as stack:
        yield start


async def test_up_serves_https_and_sends_the_key_only_to_verified_servers(ca, serve, tmp_path):
    newest_only = ca.serving("127.0.0.1")
    newest_only.minimum_version = ssl.TLSVersion.TLSv1_3
    named, numbered = await serve("named", ca.serving("localhost")), await serve("ip", newest_only)
    plain = await serve("plain")
    # Each of these has a name that is right for another server of the pool.
    wrong_name = await serve("wrong name", ca.serving("127.0.0.1"))
    wrong_ip = await serve("wrong ip", ca.serving("localhost"))
    stranger = await serve("stranger", Authority(tmp_path, "other").serving("localhost"))
    endpoints = [
        *(f"https://localhost:{b.port}" for b in (named, wrong_name, stranger)),
        *(f"https://{b.address}" for b in (numbered, wrong_ip)),
        plain.address,
    ]
    (key_file := tmp_path / "key").write_text(f"{KEY}\n")
    certificate, private = ca.issue("127.0.0.1")
    config = {
        "apiVersion": "llm-d.ai/v1alpha1",
        "kind": "EndpointPickerConfig",
        "plugins": [
            {"type": "random-picker"},
            {"type": "token-producer", "parameters": {"vllm": {}}},
            {"type": "prefix-cache-scorer"},
        ],
    }
    async with (
        epp(
            *("up", "--port=0", "--retries=5", f"--endpoints={','.join(endpoints)}", "--v=4"),
            *(f"--tls-cert={certificate}", f"--tls-key={private}", f"--server-ca-file={ca.file}"),
            *(f"--server-api-key-file={key_file}", f"--config-text={json.dumps(config)}"),
        ) as command,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=ca.trusting())) as client,
    ):
        url, port = (await command.says(r"Send requests to (https://127.0.0.1:(\d+))")).groups()
        answered = set()
        for _ in range(200):
            reply = await client.post(url + CHAT, json=chat(), headers={"authorization": "mine"})
            assert reply.status == 200, await reply.text()
            answered.add(reply.headers["x-backend"])
            if len(answered) == 3 and f"{CHAT}/render" in {seen.path for seen in named.seen}:
                break
        assert answered == {"named", "ip", "plain"}
        assert f"{CHAT}/render" in {seen.path for seen in named.seen}
        listed = await (await client.get(f"{url}/v1/models")).json()
        assert {model["id"] for model in listed["data"]} == {"m", *answered}
        for backend in named, numbered, plain:
            await eventually(lambda b=backend: len(b.asked) == 2)
            calls = [*backend.asked.values(), *(seen.headers for seen in backend.seen)]
            assert {headers["authorization"] for headers in calls} == {f"Bearer {KEY}"}
            if backend is named:
                assert {headers["host"] for headers in calls} == {f"localhost:{named.port}"}
        assert [b.name for b in (wrong_name, wrong_ip, stranger) if b.seen or b.asked] == []
        await command.says("TLS failed: Hostname mismatch")

        offering = ca.trusting()
        offering.set_alpn_protocols(["h2", "http/1.1"])
        _, writer = await asyncio.open_connection("127.0.0.1", int(port), ssl=offering)
        assert writer.get_extra_info("ssl_object").selected_alpn_protocol() == "h2"
        writer.transport.abort()

        line = subprocess.check_output(
            ["ps", "-ww", "-o", "args=", str(command.children()["envoy"])], text=True
        )
        directory = Path(line.split("--config-path ")[1].split()[0]).parent
        admin = (directory / "envoy-admin-address").read_text().strip()
        dump = await (await client.get(f"http://{admin}/config_dump")).text()
        assert "server-api-key" in dump
        files = [path.read_text() for path in directory.iterdir() if path.is_file()]
        assert KEY not in "".join([line, dump, command.output, *files])


async def test_a_printed_bootstrap_does_the_same(ca, serve, tmp_path, capsys):
    known = await serve("known", ca.serving("localhost"))
    unknown = await serve("unknown", ca.serving("127.0.0.1"))
    (key_file := tmp_path / "key").write_text(f"{KEY}\n")
    async with Stack(tmp_path) as stack:
        shared = [
            f"--endpoints=https://localhost:{known.port}",
            f"--eds-file={stack.eds_file}",
            f"--server-ca-file={ca.file}",
            f"--server-api-key-file={key_file}",
        ]
        picker = await stack.start_picker(*shared, f"--endpoints=https://{unknown.address}")
        ports = ["--port=0", "--admin-port=0", f"--grpc-port={picker.grpc_port}"]
        run_command("envoy-config", [*shared, *ports])
        text = capsys.readouterr().out
        assert KEY not in text + stack.eds_file.read_text()
        assert f"epp --endpoints=https://localhost:{known.port} --eds-file" in text
        envoy = await stack.enter_async_context(running_envoy(yaml.safe_load(text), tmp_path))
        for _ in range(10):
            url = f"http://127.0.0.1:{envoy.port}{CHAT}"
            async with aiohttp.request("POST", url, json=chat()) as reply:
                assert reply.headers.get("x-backend") == "known", await reply.text()
        assert {seen.headers["authorization"] for seen in known.seen} == {f"Bearer {KEY}"}
        assert KEY not in picker.log


def test_bad_flags_are_named(ca, tmp_path, monkeypatch):
    certificate, key = ca.issue("localhost")
    edwards = ed25519.Ed25519PrivateKey.generate()
    (locked := tmp_path / "locked").write_bytes(
        edwards.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(b"x"))
    )
    pair, secure = "--tls-cert={} --tls-key={}".format, "--endpoints=https://localhost"
    monkeypatch.setenv("TWO_LINES", f"{KEY}\n{KEY}")
    (tmp_path / "marked").write_text(KEY, "utf-8-sig")
    cases = {
        f"--server-api-key-file={tmp_path}/marked": "byte order mark; save it as ASCII",
        f"--tls-cert={certificate}": "--tls-cert and --tls-key go together",
        pair(tmp_path / "none", key): "--tls-cert: .* is not a file",
        pair(key, key): "--tls-cert: .* holds no PEM certificate",
        pair(certificate, certificate): "--tls-key: .* holds no PEM private key",
        pair(ca.file, key): "--tls-key: .* is not the key of the first certificate",
        pair(certificate, locked): "--tls-key: .* is encrypted",
        pair(*ca.issue("localhost", edwards)): "--tls-key: Envoy takes only RSA",
        f"--server-ca-file={ca.file}": "--server-ca-file needs --endpoints that start with https",
        f"{secure} --server-ca-file={key}": "--server-ca-file: .* holds no certificate",
        f"{secure} --server-ca-file={tmp_path}/none": "--server-ca-file: .* No such file",
        f"{secure},localhost:443": "--endpoints: .*with and without https",
        f"{secure}/llm/v1": "--endpoints: .* has a path",
        f"--endpoints=https://me:{KEY}@localhost": "--endpoints: .*no user or password",
        f"--server-api-key-file={KEY}": "--server-api-key-file: the file cannot be read",
        f"--server-api-key-file={key}": "--server-api-key-file: the file holds no key",
        f"--server-api-key-env={KEY}": "--server-api-key-env: the variable is not set.*its name",
        "--server-api-key-env=TWO_LINES": "--server-api-key-env: the variable holds no key",
        f"--server-api-key-env=A --server-api-key-file={key}": "not both",
    }
    for flags, message in cases.items():
        with pytest.raises(UsageError, match=message) as raised:
            run_command("envoy-config", flags.split())
        assert KEY not in str(raised.value)
