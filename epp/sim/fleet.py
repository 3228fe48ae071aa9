"""Modelled engines behind the real pipeline: all that a simulated client talks to."""

import asyncio
from dataclasses import replace
from random import Random

from epp.api import Endpoint, PoolState, Reading, Rejected, Request
from epp.config.load import LoadedConfig
from epp.core.loading.builder import build_pipeline
from epp.core.request.flight import Flight
from epp.core.runner import PipelineRunner
from epp.core.runtime import Runtime

from .engine import Engine, EngineModel, Gauges, Job
from .results import Outcome
from .scenario import Scenario
from .trace import TraceRequest

SCRAPE_SECONDS = 0.05
_PATIENCE = 3600  # after the last arrival; then whatever still waits in the picker is refused
_STREAM = {":status": "200", "content-type": "text/event-stream"}


def _scrapes_so_far() -> int:
    return int(asyncio.get_running_loop().time() // SCRAPE_SECONDS)


class _ScrapedEngine(Engine):
    """An engine that knows what the latest scrape would have read, so that none need be timed."""

    def __init__(self, model: EngineModel) -> None:
        self._current = self._earlier = Gauges()
        self._changed_after = -1
        super().__init__(model)

    @property
    def gauges(self) -> Gauges:
        return self._current

    @gauges.setter
    def gauges(self, gauges: Gauges) -> None:
        if (scrape := _scrapes_so_far()) != self._changed_after:
            self._earlier, self._changed_after = self._current, scrape
        self._current = gauges

    def gauges_at(self, latest_scrape: int) -> Gauges:
        return self._earlier if latest_scrape == self._changed_after else self._current


class Fleet:
    """A picker and its engines. Use it with `async with`, on the virtual clock."""

    def __init__(self, scenario: Scenario, config: LoadedConfig) -> None:
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self._observed_share = scenario.observed_share
        # Apart from the policy's generator, so that every policy meets the same world.
        self._random = Random(f"world {scenario.seed}")
        self._runtime = Runtime(now=self.now, random=Random(scenario.seed))
        self.telemetry = self._runtime.telemetry
        slow = replace(scenario.engine, speed=scenario.engine.speed * scenario.slow_speed)
        self._engines = {
            Endpoint(f"replica-{n}", "127.0.0.1", 8000 + n): _ScrapedEngine(
                slow if n < scenario.slow_replicas else scenario.engine
            )
            for n in range(scenario.replicas)
        }
        self._runtime.pool.update(PoolState(list(self._engines)))
        pipeline = build_pipeline(config, self._runtime)
        # Modelled engines publish no events, and whatever is at their addresses is not ours.
        pipeline.hooks.run = [s for s in pipeline.hooks.run if not s.plugin._connects_to_engines]
        self._runner = PipelineRunner(self._runtime, pipeline)
        self._scrapes = 0
        self._reported: dict[Endpoint, Gauges] = {}
        self._next_scrape: asyncio.TimerHandle | None = None
        self._in_picker = 0
        self._last_arrival = 0.0

    async def __aenter__(self) -> "Fleet":
        self._runner.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._runner.queue.close()
        await self._runner.close()

    async def serve(self, traced: TraceRequest, text: str) -> Outcome:
        """Send one request now, and wait for the end of its answer."""
        observed = self._random.random() < self._observed_share
        job = Job(max(1, traced.input_length), max(1, traced.output_length), traced.hash_ids)
        outcome = Outcome(job.prompt_tokens, job.output_tokens, self.now())
        request = Request(model="simulated", stream=True, arrived=self.now())
        request.prompts = [[text]]
        del text  # an overloaded engine has thousands of requests waiting
        flight = Flight(self._runner, request)
        try:
            await self._route(flight)
        except Rejected as error:
            outcome.refusal = error.message
            return outcome
        outcome.waited = flight.decision.waited
        response = flight.response
        assert response is not None

        def first_token() -> None:
            outcome.first_token = self.now()
            if observed:
                self._scrape()
                flight.chunk(b"\n")

        ended = asyncio.Event()
        job.on_first_token, job.on_end = first_token, ended.set
        try:
            self._engines[response.endpoint].submit(job)
        except ValueError as error:
            outcome.refusal = str(error)
            flight.respond({":status": "400"}, "", observed)
        else:
            flight.respond(_STREAM, "", observed)
            await ended.wait()
            outcome.ended, outcome.cached_tokens = self.now(), job.cached_tokens
            response.chunks = job.output_tokens if observed else 0
        self._scrape()
        flight.finish(complete=observed)
        return outcome

    async def _route(self, flight: Flight) -> None:
        self._last_arrival = self.now()
        self._in_picker += 1
        if self._next_scrape is None:
            self._scrape_while_requests_wait()
        self._scrape()
        try:
            await flight.route()
        finally:
            self._in_picker -= 1

    def _scrape_while_requests_wait(self) -> None:
        self._next_scrape = None
        if not self._in_picker:
            return
        self._scrape()
        if self.now() > self._last_arrival + _PATIENCE:
            self._runner.queue.close()
        just_after_the_next = (self._scrapes + 1.001) * SCRAPE_SECONDS
        self._next_scrape = self._loop.call_at(
            just_after_the_next, self._scrape_while_requests_wait
        )

    def _scrape(self) -> None:
        """Give the picker the latest scrape. It is called only when a plugin may look."""
        if (latest := _scrapes_so_far()) == self._scrapes:
            return
        self._scrapes, now = latest, self.now()
        for endpoint, engine in self._engines.items():
            gauges = engine.gauges_at(latest)
            if gauges is self._reported.get(endpoint):
                endpoint.scraped_at = now  # most scrapes bring no news, and need wake nobody
                continue
            self._reported[endpoint] = gauges
            # As vLLM reports its cache: in blocks of 16 tokens.
            blocks = engine.model.max_tokens // 16
            reading = Reading(gauges.waiting, gauges.running, gauges.kv_usage, 16, blocks)
            self._runtime.pool.report(endpoint, reading)
