"""A model server that answers as vLLM does, with the timing of the engine model."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import msgspec
from aiohttp import web

from .completions import Answer, ChatBody, TextBody, job_for
from .engine import Engine, EngineModel, Job

MODEL_NAME = "simulated"
SLOWDOWN = 5
_MAX_BODY_BYTES = 64 << 20
_CONDITION_AFTER = {"break": "broken", "slow": "slow", "repair": "well"}


class ModelServer:
    """The HTTP side of one engine. A POST to /break, /slow or /repair sets its condition."""

    def __init__(self, model: EngineModel, model_name: str = MODEL_NAME) -> None:
        self.engine = Engine(model)
        self.model_name = model_name
        self.address = ""
        self.requests = 0
        """How many the engine has accepted."""
        self.condition = "well"
        """When `broken` it fails every completion, though its health check and metrics answer."""
        self._usual = model
        self._created = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_post("/v1/chat/completions", partial(self._complete, ChatBody))
        app.router.add_post("/v1/completions", partial(self._complete, TextBody))
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/health", self._health)
        for action, condition in _CONDITION_AFTER.items():
            app.router.add_post(f"/{action}", partial(self._become, condition))
        return app

    async def _become(self, condition: str, request: web.Request) -> web.Response:
        self.condition = condition
        speed = self._usual.speed / (SLOWDOWN if condition == "slow" else 1)
        self.engine.model = replace(self._usual, speed=speed)
        return web.Response(text=f"{self.address} is {condition} now\n")

    async def _complete(
        self, shape: type[ChatBody] | type[TextBody], request: web.Request
    ) -> web.StreamResponse:
        try:
            ask: ChatBody | TextBody = msgspec.json.Decoder(shape).decode(await request.read())
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return _error(400, "Bad Request", str(error), "body")
        if ask.model and ask.model != self.model_name:
            message = f"There is no model `{ask.model}` here, only `{self.model_name}`."
            return _error(404, "NotFoundError", message, "model")
        if self.condition == "broken":
            return _error(500, "InternalServerError", "This server was broken on request.", "")

        job = job_for(ask, self.engine.model.block_tokens)
        progress = asyncio.Semaphore(0)
        if ask.stream:
            job.on_token = progress.release
        else:
            job.on_end = progress.release
        try:
            self.engine.submit(job)
        except ValueError as error:
            return _error(400, "BadRequestError", str(error), "input_tokens")
        self.requests += 1
        answer = Answer(ask, job, self.model_name, request.headers.get("x-request-id"))
        try:
            if ask.stream:
                return await _stream(request, job, answer, progress)
            await progress.acquire()
            return web.json_response(answer.whole())
        finally:
            self.engine.abort(job)

    async def _models(self, request: web.Request) -> web.Response:
        entry = {
            "id": self.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "epp",
            "max_model_len": self.engine.model.max_tokens,
        }
        return web.json_response({"object": "list", "data": [entry]})

    async def _metrics(self, request: web.Request) -> web.Response:
        gauges, model = self.engine.gauges, self.engine.model
        labels = f'engine="0",model_name="{self.model_name}"'
        cache = (
            f'block_size="{model.block_tokens}",enable_prefix_caching="True",engine="0",'
            f'num_gpu_blocks="{model.blocks}"'
        )
        series = (
            ("num_requests_running", "gauge", labels, gauges.running),
            ("num_requests_waiting", "gauge", labels, gauges.waiting),
            ("kv_cache_usage_perc", "gauge", labels, gauges.kv_usage),
            ("prompt_tokens_total", "counter", labels, gauges.prompt_tokens),
            ("prefix_cache_queries_total", "counter", labels, gauges.prompt_tokens),
            ("prefix_cache_hits_total", "counter", labels, gauges.cached_tokens),
            ("cache_config_info", "gauge", cache, 1),
        )
        page = "".join(
            f"# TYPE vllm:{name} {kind}\nvllm:{name}{{{tags}}} {float(value)}\n"
            for name, kind, tags, value in series
        )
        return web.Response(text=page)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()


async def _stream(
    request: web.Request, job: Job, answer: Answer, tokens: asyncio.Semaphore
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):
        # Like vLLM's, the headers do not wait for the first token.
        await response.prepare(request)
        for index in range(job.output_tokens):
            await tokens.acquire()
            await response.write(answer.events(index))
    return response


def _error(status: int, kind: str, message: str, param: str) -> web.Response:
    error = {"message": message, "type": kind, "param": param, "code": status}
    return web.json_response({"error": error}, status=status)


@asynccontextmanager
async def running_server(
    model: EngineModel, model_name: str = MODEL_NAME
) -> AsyncIterator[ModelServer]:
    """Serve on a free loopback port."""
    server = ModelServer(model, model_name)
    runner = web.AppRunner(
        server.application(), handler_cancellation=True, access_log=None, shutdown_timeout=0.1
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server.address = f"127.0.0.1:{runner.addresses[0][1]}"
        yield server
    finally:
        await runner.cleanup()
