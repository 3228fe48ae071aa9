"""A model of one inference engine: continuous batching, chunked prefill and a prefix cache.

It uses only the running loop's `time()` and `call_at()`, so it runs on a virtual clock too.
A request reserves memory for its whole output when it starts, so there is no preemption.
"""

import asyncio
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from .cache import BlockCache


@dataclass(frozen=True)
class EngineModel:
    """An engine's speeds and sizes.

    The defaults resemble an 8B model on an H100. They are plausible, not calibrated.
    """

    step_seconds: float = 6e-3
    token_seconds: float = 25e-6
    """For each token in a step."""
    prefill_context_seconds: float = 1.05e-9
    """For each prefill token times the tokens before it."""
    decode_context_seconds: float = 47e-9
    """For each token of context of the requests that decode."""
    max_step_tokens: int = 8192
    max_running: int = 256
    block_tokens: int = 512
    blocks: int = 880
    speed: float = 1.0
    """0.5 makes every step take twice as long."""
    decode_request_seconds: float = 0.0
    """For each request that decodes in a step, beyond its token: what batching does not save."""

    @property
    def max_tokens(self) -> int:
        return self.blocks * self.block_tokens

    def prefill_seconds(self, done: int, chunk: int) -> float:
        """What a prompt's next `chunk` tokens add to a step, at full speed."""
        return chunk * (self.token_seconds + self.prefill_context_seconds * (done + chunk / 2))


@dataclass(eq=False, slots=True)
class Job:
    """One request. Callbacks run at the end of a step, and none runs after an abort."""

    prompt_tokens: int
    output_tokens: int
    blocks: Sequence[Hashable] = ()
    """An id for each block of the prompt, which stands for that block and all before it."""
    on_first_token: Callable[[], object] | None = None
    on_token: Callable[[], object] | None = None
    """For every token, the first too. It makes the engine wake for every step."""
    on_end: Callable[[], object] | None = None

    cached_tokens: int = field(init=False, default=0)
    arrived_at: float = field(init=False, default=0.0)
    aborted: bool = field(init=False, default=False)
    _prefilled: int = field(init=False, default=0)
    _filled_blocks: int = field(init=False, default=0)
    _last_step: int = field(init=False, default=0)  # 0 until the first token.


@dataclass(frozen=True, slots=True)
class Gauges:
    """The engine as it was when its last step ended."""

    waiting: int = 0
    running: int = 0
    kv_usage: float = 0.0
    prompt_tokens: int = 0
    """Of all the requests that have started, as is `cached_tokens`."""
    cached_tokens: int = 0


class Engine:
    """A modelled engine, which serves jobs first come, first served.

    Create it while a loop runs.
    """

    def __init__(self, model: EngineModel) -> None:
        self.model = model
        self.gauges = Gauges()
        self._loop = asyncio.get_running_loop()
        self._cache = BlockCache(model.blocks)
        self._waiting: deque[Job] = deque()
        self._prefilling: list[Job] = []
        self._decoding: list[Job] = []  # The first to end is first.
        self._leaving: list[Job] = []
        self._watched: list[Job] = []
        self._decode_context = 0
        self._prompt_tokens = self._cached_tokens = 0
        self._steps_done = 0
        # One timer covers a run: a step with prefill, or any number of steps that only decode.
        self._timer: asyncio.TimerHandle | None = None
        self._run_start = 0.0
        self._run_steps = 0

    def submit(self, job: Job) -> None:
        if min(job.prompt_tokens, job.output_tokens) < 1:
            raise ValueError("a request needs at least one prompt token and one output token")
        if job.prompt_tokens + job.output_tokens > self.model.max_tokens:
            raise ValueError(
                f"the maximum context length is {self.model.max_tokens} tokens, and this request"
                f" needs {job.prompt_tokens + job.output_tokens}"
            )
        job.arrived_at = self._loop.time()
        self._waiting.append(job)
        if self._timer is None:
            self._start_run(job.arrived_at)
        else:
            self._shorten_run()

    def abort(self, job: Job) -> None:
        """The client left. The job's memory is free after this step. Harmless once it has ended."""
        if job.aborted:
            return
        if job in self._waiting:
            self._waiting.remove(job)
        elif job in self._prefilling or job in self._decoding:
            self._leaving.append(job)
        else:
            return
        job.aborted = True
        self._shorten_run()

    def _start_run(self, now: float) -> None:
        model = self.model
        budget = model.max_step_tokens - len(self._decoding)
        prefill_seconds = 0.0
        job = self._prefilling[0] if self._prefilling else None  # At most one is part done.
        while budget > 0 and (job := job or self._admit()):
            now = max(now, job.arrived_at)  # A real loop runs timers late.
            chunk = min(budget, job.prompt_tokens - job._prefilled)
            prefill_seconds += model.prefill_seconds(job._prefilled, chunk)
            budget -= chunk
            job._prefilled += chunk
            filled = job.blocks[job._filled_blocks : job._prefilled // model.block_tokens]
            self._cache.fill(filled)
            job._filled_blocks += len(filled)
            job = None
        if self._prefilling or self._watched:
            self._plan(now, 1, prefill_seconds / model.speed)
        elif self._decoding:
            self._plan(now, self._decoding[0]._last_step - self._steps_done)
        else:
            self._timer = None

    def _admit(self) -> Job | None:
        running = len(self._prefilling) + len(self._decoding)
        if not self._waiting or running >= self.model.max_running:
            return None
        job = self._waiting[0]
        # The last token is always computed, because the first output token comes from it.
        reusable = job.blocks[: (job.prompt_tokens - 1) // self.model.block_tokens]
        hits = self._cache.admit(reusable, self._blocks_needed(job))
        if hits is None:
            return None
        job._filled_blocks = hits
        job._prefilled = job.cached_tokens = hits * self.model.block_tokens
        self._prompt_tokens += job.prompt_tokens
        self._cached_tokens += job.cached_tokens
        self._prefilling.append(self._waiting.popleft())
        return job

    def _blocks_needed(self, job: Job) -> int:
        return -(-(job.prompt_tokens + job.output_tokens) // self.model.block_tokens)

    def _decode_seconds(self, steps: int) -> float:
        """How long the next steps take, given that each one lengthens every context."""
        model, batch = self.model, len(self._decoding)
        mean_context = self._decode_context + batch * (steps - 1) / 2
        step = model.step_seconds + (model.token_seconds + model.decode_request_seconds) * batch
        return steps * (step + model.decode_context_seconds * mean_context) / model.speed

    def _plan(self, start: float, steps: int, prefill_seconds: float = 0.0) -> None:
        self._run_start, self._run_steps = start, steps
        end = start + prefill_seconds + self._decode_seconds(steps)
        self._timer = self._loop.call_at(end, self._end_run, end)

    def _shorten_run(self) -> None:
        """Make the step under way the last of its run."""
        if self._timer is None or self._run_steps <= 1:
            return
        elapsed = self._loop.time() - self._run_start
        steps = bisect_left(range(self._run_steps), elapsed, lo=1, key=self._decode_seconds)
        self._timer.cancel()
        self._plan(self._run_start, steps)

    def _end_run(self, now: float) -> None:
        self._steps_done += self._run_steps
        self._decode_context += self._run_steps * len(self._decoding)
        self._run_steps = 0
        for job in self._leaving:
            self._retire(job)
        self._leaving.clear()

        callbacks = []
        while self._prefilling and (job := self._prefilling[0])._prefilled == job.prompt_tokens:
            self._begin_decoding(job)
            callbacks.append((job, job.on_first_token))
        callbacks += [(job, job.on_token) for job in self._watched]
        while self._decoding and (job := self._decoding[0])._last_step == self._steps_done:
            self._retire(job)
            callbacks.append((job, job.on_end))

        self.gauges = Gauges(
            len(self._waiting),
            len(self._prefilling) + len(self._decoding),
            self._cache.in_use / self.model.blocks,
            self._prompt_tokens,
            self._cached_tokens,
        )
        self._start_run(now)
        # Last, when the engine is in order again: a callback may submit or abort.
        for job, callback in callbacks:
            if callback and not job.aborted:
                callback()

    def _begin_decoding(self, job: Job) -> None:
        self._prefilling.remove(job)
        job._last_step = self._steps_done + job.output_tokens - 1
        insort(self._decoding, job, key=attrgetter("_last_step"))
        self._decode_context += job.prompt_tokens + 1
        if job.on_token:
            self._watched.append(job)

    def _retire(self, job: Job) -> None:
        context = job._prefilled
        if job._last_step:
            context += job.output_tokens - (job._last_step - self._steps_done)
            self._decoding.remove(job)
            self._decode_context -= context
            if job.on_token:
                self._watched.remove(job)
        else:
            self._prefilling.remove(job)
        # Full blocks of output stay in the cache and push others out, though no prompt names them.
        unnamed = [object() for _ in range(context // self.model.block_tokens - job._filled_blocks)]
        self._cache.fill(unnamed)
        blocks = [*job.blocks[: job._filled_blocks], *unnamed]
        self._cache.release(blocks, unfilled=self._blocks_needed(job) - len(blocks))
