import asyncio
import json
import logging
import random
import re
import signal
import socket
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from epp.api import ConfigError
from tests.support.certificates import Authority
from tests.support.internals import (
    Engine,
    EngineModel,
    Job,
    Limits,
    ModelServer,
    Refused,
    UsageError,
    fit,
    held_out_errors,
    measure,
    read_engine_file,
    read_gauges,
    run_command,
    run_in_virtual_time,
    send_to_engine,
)
from tests.support.waiting import until

CAPTURES = Path(__file__).parents[3] / "shared/captures"
TIMES = ("step_seconds", "token_seconds", "prefill_context_seconds", "decode_context_seconds")
LARGE = EngineModel(22e-3, 110e-6, 3e-9, 90e-9, max_step_tokens=2048, max_running=24, blocks=300)
SMALL = EngineModel(3e-3, 12e-6, 0.6e-9, 20e-9, max_step_tokens=512, max_running=8)
CPU = EngineModel(
    30e-3, 3e-3, 2e-6, 40e-6, max_step_tokens=256, max_running=4, blocks=8,
    decode_request_seconds=50e-3,
)  # fmt: skip
FAST = EngineModel(2e-3, 5e-6, block_tokens=16, blocks=4096)
BRIEF = ("--max-prompt-tokens=256", "--max-concurrency=2", "--duration=1m")
FILE = """version: 1
stepSeconds: 0.02
tokenSeconds: 1e-4
prefillContextSeconds: 2.0e-09
decodeContextSeconds: 0
"""


def measured(model, limits, change=lambda ask, timing: timing):
    """The plan's results in virtual time, across a network that delays each token by 2 to 4 ms."""
    asked, jitter = [], random.Random(0)

    async def send(engine, ask):
        asked.append(ask)
        timing = await send_to_engine(engine, ask)
        late = sorted(at + jitter.uniform(2e-3, 4e-3) for at in timing.chunks_at)
        return change(ask, replace(timing, chunks_at=late))

    async def run():
        found = await measure(partial(send, Engine(model)), limits)
        assert asyncio.get_running_loop().time() <= limits.seconds + 1e-6
        return found

    found = run_in_virtual_time(run())
    assert len(asked) <= limits.most_requests
    assert max(ask.prompt_tokens for ask in asked) <= limits.prompt_tokens
    assert max(ask.output_tokens for ask in asked) <= 128
    return found


def assert_recovered(engine, model):
    for name in TIMES:
        assert getattr(engine, name) == pytest.approx(getattr(model, name), rel=0.15), name


@pytest.mark.parametrize("model", [EngineModel(), LARGE, SMALL, CPU])
def test_an_engines_constants_are_recovered_within_15_percent(model):
    found = measured(model, Limits(120, 32768, 64, cache_tokens=model.max_tokens))
    result = fit(found, model.max_tokens)
    engine = result.engine.model()

    assert_recovered(engine, model)
    extra = pytest.approx(model.decode_request_seconds, rel=0.15, abs=0.15 * model.token_seconds)
    assert engine.decode_request_seconds == extra
    assert (engine.max_step_tokens, engine.blocks) == (model.max_step_tokens, model.blocks)
    assert result.engine.max_running == (model.max_running if model.max_running < 64 else None)
    assert max(held_out_errors(result, found.held_out).total) < 0.05


def test_the_error_is_that_of_requests_which_the_fit_never_saw():
    found = measured(LARGE, Limits(120, 4096, 8))
    found.held_out = measured(replace(LARGE, speed=0.5), Limits(120, 4096, 8)).held_out
    result = fit(found, None)
    assert_recovered(result.engine, LARGE)
    assert median(held_out_errors(result, found.held_out).total) == pytest.approx(0.5, abs=0.05)


def test_some_slow_answers_do_not_move_the_fit():
    luck = random.Random(1)

    def delayed(ask, timing):
        return replace(timing, sent_at=timing.sent_at - (0.3 if luck.random() < 0.1 else 0))

    assert_recovered(fit(measured(LARGE, Limits(120, 16384, 16), delayed), None).engine, LARGE)


def test_a_stream_with_two_tokens_in_each_chunk_is_timed_by_its_usage():
    def paired(ask, timing):
        return replace(timing, chunks_at=timing.chunks_at[::2])

    engine = fit(measured(LARGE, Limits(120, 8192, 8), paired), None).engine
    assert engine.step_seconds == pytest.approx(LARGE.step_seconds, rel=0.05)


def test_a_context_limit_that_was_not_announced_ends_the_longer_prompts():
    def refusing(ask, timing):
        if ask.prompt_tokens > 3000:
            raise Refused("too long")
        return timing

    found = measured(LARGE, Limits(120, 32768, 4), refusing)
    assert found.warnings == ["1 x 4096 tokens and more went unmeasured, since too long"]
    result = fit(found, None)
    assert (result.longest_prompt, result.engine.max_step_tokens) == (2048, None)


def test_a_slow_server_gets_smaller_requests_or_is_said_to_need_longer():
    found = measured(CPU, Limits(40, 2048, 64))
    assert fit(found, None).longest_prompt < 2048
    assert "would need a longer --duration" in found.warnings[0]
    with pytest.raises(UsageError, match="too few requests in 3 s; give a longer --duration"):
        measured(CPU, Limits(3, 2048, 64))


def test_answers_too_short_to_time_are_named():
    def stopping(ask, timing):
        return replace(timing, chunks_at=timing.chunks_at[:2], output_tokens=2)

    with pytest.raises(UsageError, match="honours ignore_eos"):
        fit(measured(LARGE, Limits(120, 256, 2), stopping), None)


@pytest.mark.skipif(not CAPTURES.is_dir(), reason="no captures of real servers here")
@pytest.mark.parametrize(("server", "cache_tokens"), [("vllm", 8672), ("llamacpp", None)])
def test_real_metrics_pages_give_the_cache_and_the_traffic(server, cache_tokens):
    idle, busy = (
        read_gauges((CAPTURES / server / f"metrics-{state}.prom").read_text())
        for state in ("idle", "load")
    )
    assert (idle.busy, busy.busy, idle.cache_tokens) == (False, True, cache_tokens)
    assert idle.prompt_tokens > 0


def test_sglangs_cache_is_counted_once_for_each_engine_and_bad_lines_are_passed_over():
    gauges = read_gauges(
        'sglang:max_total_num_tokens{dp_rank="0",tp_rank="0"} 9000.0\n'
        'sglang:max_total_num_tokens{dp_rank="0",tp_rank="1"} 9000.0\n'
        'sglang:max_total_num_tokens{dp_rank="1",tp_rank="0"} 9000.0\n'
        'sglang:max_total_num_tokens{dp_rank="2"} NaN\n'
        'sglang:num_running_reqs{torn="\n'
        'vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1.0\n'
    )
    assert (gauges.cache_tokens, gauges.engines, gauges.busy) == (9000, 2, None)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (FILE.replace("version: 1", "version: 2"), "1: version: this epp reads version 1"),
        (FILE.replace("0.02", "0"), "2: stepSeconds: expected greater than 0"),
        (FILE + "cacheToken: 9\n", "6: cacheToken: unknown key; did you mean cacheTokens"),
        ("version: 1\n", "stepSeconds: is required"),
    ],
)
def test_a_mistake_in_an_engine_file_is_named_by_its_line(tmp_path, text, problem):
    (path := tmp_path / "engine.yaml").write_text(text)
    with pytest.raises(ConfigError, match=problem):
        read_engine_file(path)


def test_simulate_takes_the_file_and_its_flags_win(tmp_path, capsys):
    def simulated(*flags):
        small = "--json", "--requests=10", "--replicas=1", "--policy=round-robin"
        try:
            run_command("simulate", [*small, *flags])
        finally:
            logging.disable(logging.NOTSET)
        return capsys.readouterr()

    (path := tmp_path / "engine.yaml").write_text(FILE)
    times = "--token-seconds=1e-4", "--prefill-context-seconds=2e-9", "--decode-context-seconds=0"
    unsized = simulated(f"--engine={path}")
    assert unsized.out == simulated("--step-seconds=0.02", *times).out
    assert "does not know the cache's size" in unsized.err

    path.write_text(FILE + "cacheTokens: 10240\n")
    # The flag wins though it names the default.
    overridden = simulated(f"--engine={path}", "--step-seconds=0.006")
    assert overridden == simulated("--blocks=20", *times)


@asynccontextmanager
async def serving(meddle=None, tls=None):
    """A simulated server and its address. What `meddle` gives for a request replaces the answer."""
    server = ModelServer(FAST)
    app = server.application()

    @web.middleware
    async def meddling(request, handler):
        answer = meddle and meddle(request)
        return await handler(request) if answer is None else answer

    app.middlewares.append(meddling)
    listener = TestServer(app)
    await listener.start_server(ssl=tls)
    try:
        yield server, f"{'https://' if tls else ''}127.0.0.1:{listener.port}"
    finally:
        await listener.close()


@pytest.fixture
def calibrate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: asyncio.to_thread(run_command, "calibrate", [*BRIEF, *map(str, words)])


async def test_the_command_measures_over_https_with_a_key_and_notices_other_traffic(
    calibrate, tmp_path, monkeypatch, capsys
):
    def meddle(request):
        if request.headers.get("authorization") != "Bearer right":
            return web.Response(status=401, text=f"bad {request.headers.get('authorization')}")
        if server.requests == 1:
            server.engine.submit(Job(5000, 1))
        return None

    authority = Authority(tmp_path)
    flags = f"--server-ca-file={authority.file}", "--server-api-key-env=KEY"
    async with serving(meddle, authority.serving("127.0.0.1")) as (server, address):
        monkeypatch.setenv("KEY", "wrong")
        with pytest.raises(UsageError, match=r"401: bad Bearer \*\*\*; give its key with"):
            await calibrate(address, *flags)
        with pytest.raises(UsageError, match=r"is not trusted.*--server-ca-file"):
            await calibrate(address, f"--server-ca-file={Authority(tmp_path, 'other').file}")
        monkeypatch.setenv("KEY", "right")
        assert await calibrate(address, *flags) == 0

    out, err = capsys.readouterr()
    announced = re.search(r"at most (\d+) requests in at most 60 s", err)
    assert server.requests <= int(announced[1])
    assert "others sent the server 5000 prompt tokens" in err
    assert "requests that were not fitted" in out
    assert read_engine_file(tmp_path / "engine.yaml").cache_tokens == FAST.max_tokens


def models(*entries):
    return lambda: web.json_response({"data": entries})


def stream(*events):
    return lambda: web.Response(text="".join(f"data: {json.dumps(e)}\n\n" for e in events))


@pytest.mark.parametrize(
    ("path", "answer", "problem"),
    [
        ("/v1/models", lambda: web.Response(text="<html>"), "lists no models; check the port"),
        ("/v1/models", models({"id": "a"}, {"id": "b"}), "lists a, b; name one with --model"),
        ("/v1/models", models({"id": "a"}, {"id": "b", "parent": "a"}), "404.*no model `a`"),
        ("/v1/models", models({"id": "a", "meta": {"n_ctx": 256}}), "holds 256 tokens"),
        ("/metrics", lambda: web.Response(text="sglang:num_queue_reqs 2"), "serving other"),
        ("/v1/completions", lambda: web.Response(status=307, headers={"location": "/"}), "307"),
        ("/v1/completions", lambda: web.json_response({}), "streamed no tokens"),
        ("/v1/completions", stream({"error": "full\x1b"}), "failed in the middle of an answer"),
        ("/v1/completions", stream([1]), "no OpenAI completion"),
        ("/v1/completions", stream(*[{"choices": [{"text": "a"}]}] * 99), "ignores max_tokens"),
        ("/v1/completions", lambda: web.Response(text="x" * (4 << 20)), "the call to .* failed"),
    ],
)
async def test_a_server_that_cannot_be_measured_is_told_why(calibrate, path, answer, problem):
    async with serving(lambda request: answer() if request.path == path else None) as (_, address):
        with pytest.raises(UsageError, match=problem):
            await calibrate(address)
    assert not Path("engine.yaml").exists()


async def test_mistakes_in_the_command_are_named(calibrate):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for words, problem in (
            ([], "name one model server"),
            ([address, address], "name one model server"),
            (["127.0.0.1"], "is not HOST:PORT"),
            ([address, "--output=missing/engine.yaml"], "--output: cannot write"),
            ([address, "--server-ca-file=ca.crt"], "needs an address that starts with https://"),
            ([address], "check that the server runs there"),
        ):
            with pytest.raises(UsageError, match=problem):
                await calibrate(*words)


async def test_ctrl_c_stops_it_and_writes_nothing(tmp_path):
    async with serving() as (server, address):
        command = sys.executable, "-m", "epp", "calibrate", address
        process = await asyncio.create_subprocess_exec(
            *command, cwd=tmp_path, stderr=asyncio.subprocess.PIPE
        )
        await until(lambda: server.requests, 60)
        process.send_signal(signal.SIGINT)
        _, said = await process.communicate()
    assert process.returncode == 130
    assert said.endswith(b"no file was written.\n")
    assert not list(tmp_path.iterdir())
