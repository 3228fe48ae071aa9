"""`epp probe` against a running picker."""

import asyncio
import json
import socket
import sys

import pytest

from tests.support.backend import fixed, held
from tests.support.internals import ProbeFlags, UsageError, run_command
from tests.support.plugins import config_text, entry
from tests.support.stack import chat
from tests.support.waiting import until

PLAIN = "--secure-serving=false"


def flags_for(picker):
    return (
        f"--address=127.0.0.1:{picker.grpc_port}",
        f"--metrics-url=http://127.0.0.1:{picker.metrics_port}",
    )


@pytest.fixture
def probe(capsys):
    async def run(picker, *flags):
        status = await asyncio.to_thread(run_command, "probe", [*flags_for(picker), *flags])
        return status, capsys.readouterr().out

    return run


@pytest.fixture
def unused():
    """An address that is ours, where nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


async def decision(picker, request_id):
    return (await picker.get(f"/debug/decisions/{request_id}")).json()


async def test_it_finds_a_cached_prompt_and_leaves_no_mark(stack, probe, tmp_path, unused):
    picker, text = (await stack.start()).picker, "word " * 2000
    await stack.scraped()
    asked = ("--model=m", f"--prompt={text}", "--header=x-request-id: a,b")
    for _ in range(2):
        assert (await probe(picker, *asked))[0] == 0
    recorded = await decision(picker, "a,b")
    assert (recorded["outcome"], recorded["matched_tokens"]) == ("probe", 0)
    assert recorded["prompt_tokens"] > 0
    for name in ("request_total", "scheduler_attempts_total", "inflight_requests"):
        assert await picker.metric(f"llm_d_epp_{name}") == 0
    assert stack.seen == []

    # As an HTTP header, the mark means nothing.
    reply = await stack.send(chat(text), headers={"x-epp-probe": "1"})
    for name in ("request_total", "scheduler_attempts_total"):
        await picker.reaches(f"llm_d_epp_{name}", 1)
    [warm] = [b for b in stack.backends if b.name == reply.backend]
    (body := tmp_path / "body.json").write_text(json.dumps(chat(text)))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-Wd::DeprecationWarning", "-m", "epp", "probe"),
        *(*flags_for(picker), f"--body={body}"),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    out, errors = await process.communicate()
    assert (process.returncode, errors) == (0, b"")
    assert out.decode().startswith(f"It would go to {warm.address}")
    assert b"It had 2,502 of 2,502 tokens cached" in out and b"Metrics are" not in out

    body.write_text("{")
    status, out = await probe(picker, f"--body={body}")
    assert status == 1 and "refused with 400" in out
    status, out = await probe(picker, f"--metrics-url=http://{unused}")
    assert status == 0 and "metrics were not checked" in out
    with pytest.raises(UsageError, match=r"speaks TLS.*--secure-serving=true"):
        await probe(picker, PLAIN)
    with pytest.raises(UsageError, match="nothing is listening"):
        await probe(picker, f"--address={unused}")
    for port in (picker.health_port, picker.metrics_port):
        with pytest.raises(UsageError, match="gave no ext_proc answer"):
            await probe(picker, PLAIN, f"--address=127.0.0.1:{port}")


async def test_it_names_an_empty_pool_and_bad_metrics(stack, probe):
    discovery, layer = stack.list_endpoints([])
    config = config_text(discovery, "queue-scorer", dataLayer=layer)
    picker = await stack.start_picker(
        PLAIN, f"--config-text={config}", "--metrics-staleness-threshold=300ms"
    )
    with pytest.raises(UsageError, match=r"speaks plaintext.*--secure-serving=false"):
        await probe(picker)
    for _ in range(20):  # a refusal must not race with the stream's end
        status, out = await probe(picker, PLAIN)
        assert status == 1 and "The pool is empty" in out

    silent, fading = await stack.add_backend(), await stack.add_backend()
    silent.page = fixed(b"", 404)
    stack.list_endpoints([silent, fading])
    await stack.scraped(fading)
    fading.page = fixed(b"", 500)

    async def named():
        out = (await probe(picker, PLAIN))[1]
        return f"stale for {fading.address} (" in out and f"missing for {silent.address}:" in out

    await until(named)


async def test_it_does_not_wait_in_the_queue(stack, probe):
    config = config_text(
        entry("concurrency-detector", maxConcurrency=1),
        "queue-scorer",
        featureGates=["flowControl"],
        flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}},
        schedulingProfiles=[{"name": "default", "plugins": [{"pluginRef": "queue-scorer"}]}],
    )
    await stack.start(backends=1, config=config)
    stack.script(held(release := asyncio.Event()))
    sent = [stack.launch(), stack.launch()]
    await stack.picker.reaches("llm_d_epp_flow_control_queue_size", 1)
    await probe(stack.picker, "--header=x-request-id: p")
    recorded = await decision(stack.picker, "p")
    assert recorded["wait_s"] == 0 and recorded["candidates"][0]["in_flight"] == 1
    release.set()
    assert [reply.status for reply in await asyncio.gather(*sent)] == [200, 200]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--address=nowhere"], "HOST:PORT"),
        (["--header=bare"], "NAME: VALUE"),
        (["--body=b.json", "--prompt=p"], "not both"),
    ],
)
def test_bad_flags(flags, said):
    with pytest.raises(UsageError, match=said):
        ProbeFlags.parse(flags)
