"""What is asked of a server, when its tokens came, and what a round of requests shows."""

import asyncio
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from statistics import median

from ..engine import Engine, Job

_FEWEST_STEPS = 4
# Tokens of neighbouring steps can be read out of order, so a stream's last few are not used.
_LAST_TOKENS = 2


@dataclass(frozen=True)
class Ask:
    """A request to send, with a prompt that no cache has seen."""

    prompt_tokens: int
    output_tokens: int
    delay: float = 0.0
    """From the start of its round."""


@dataclass(frozen=True)
class Timing:
    """One answer. Its times are the event loop's."""

    sent_at: float
    chunks_at: Sequence[float]
    """When each piece of output came. A server may put several tokens in one."""
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = 0

    @property
    def first_token_seconds(self) -> float:
        return self.chunks_at[0] - self.sent_at

    @property
    def total_seconds(self) -> float:
        return self.chunks_at[-1] - self.sent_at

    @property
    def seconds_per_token(self) -> float:
        return (self.chunks_at[-1] - self.chunks_at[0]) / max(1, self.output_tokens - 1)

    @property
    def tokens_per_chunk(self) -> float:
        """After the first, which holds one."""
        return max(1, self.output_tokens - 1) / max(1, len(self.chunks_at) - 1)

    def context_at(self, moment: float) -> float:
        return self.prompt_tokens + bisect_right(self.chunks_at, moment) * self.tokens_per_chunk


Send = Callable[[Ask], Awaitable[Timing]]
Round = Sequence[Timing]
"""The answers to requests that had the server to themselves."""


async def send_round(send: Send, asks: Sequence[Ask]) -> Round:
    """Send each after its delay. If one fails, the others are given up."""

    async def delayed(ask: Ask) -> Timing:
        await asyncio.sleep(ask.delay)
        return await send(ask)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(delayed(ask)) for ask in asks]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def send_to_engine(engine: Engine, ask: Ask) -> Timing:
    """A `Send` for the engine model."""
    now, ended = asyncio.get_running_loop().time, asyncio.Event()
    tokens_at: list[float] = []
    job = Job(ask.prompt_tokens, ask.output_tokens)
    job.on_token, job.on_end = lambda: tokens_at.append(now()), ended.set
    engine.submit(job)
    await ended.wait()
    return Timing(job.arrived_at, tokens_at, ask.prompt_tokens, ask.output_tokens)


@dataclass(frozen=True)
class DecodeStep:
    """A typical step while a fixed batch decoded, and nothing was prefilled."""

    seconds: float
    batch: int
    context_tokens: float
    """Of the whole batch."""


def decode_step(answers: Round) -> DecodeStep | None:
    """The step between the last request's joining and the first one's end, if that is long enough.

    Its batch is smaller than the round if the server made some requests wait.
    """
    first_to_end = min(answers, key=lambda answer: answer.chunks_at[-1])
    times = first_to_end.chunks_at[:-_LAST_TOKENS]
    if not times:
        return None
    running = [answer for answer in answers if answer.chunks_at[0] <= times[-1]]
    times = times[bisect_right(times, max(answer.chunks_at[0] for answer in running)) :]
    if len(times) <= _FEWEST_STEPS or times[0] == times[-1]:
        return None
    # Single gaps are mostly jitter, and the whole span rests on two readings.
    lag = len(times) // 2
    gap = median(later - earlier for earlier, later in zip(times, times[lag:], strict=False)) / lag
    context = sum(answer.context_at(times[lag]) for answer in running)
    return DecodeStep(gap / first_to_end.tokens_per_chunk, len(running), context)
