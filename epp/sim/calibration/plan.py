"""Which requests to send: rounds that each bring out one constant, sized to the server's speed."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from epp.base.usage import UsageError

from .timings import Ask, Round, Send, decode_step, send_round

SHORT_PROMPT = 32
FEWEST_OUTPUT_TOKENS, MOST_OUTPUT_TOKENS = 16, 128
SMALLEST_CONTEXT = 512
_DECODE_SECONDS = 0.4  # long beside the jitter of a network
_PASSES = 3
# The shares of the time that the two ladders may take. The other rounds are sized by theirs.
_LENGTHS_SHARE, _BATCHES_SHARE = 0.2, 0.15
_LONG_BATCHES = (2, 8)
_ROOM_PER_REQUEST = 512  # a short request's memory, if blocks are as large as the simulator's
_HELD_OUT = ((0.7,), (0.3,), (0.15, 0.4, 0.05), (0.1, 0.2, 0.03, 0.35, 0.07))
"""Rounds of prompts, as shares of the longest. None has a size that the fit sees."""


class Refused(UsageError):
    """The server turned a request down, perhaps for its size."""


@dataclass(frozen=True)
class Limits:
    """The most that may be asked of the server."""

    seconds: float
    prompt_tokens: int
    concurrency: int
    context_tokens: int | None = None
    cache_tokens: int | None = None

    @property
    def lengths(self) -> list[int]:
        """The prompts that are sent alone, each about twice the last."""
        longest = self.prompt_tokens
        for room in filter(None, (self.context_tokens, self.cache_tokens)):
            longest = min(longest, room - 2 * MOST_OUTPUT_TOKENS)
        halves = (longest >> shift for shift in reversed(range(longest.bit_length())))
        return [SHORT_PROMPT, *(length for length in halves if length >= 3 * SHORT_PROMPT)]

    @property
    def batches(self) -> list[int]:
        """How many short prompts are sent together, each twice the last."""
        widest = self.concurrency
        if self.cache_tokens:  # or else a full cache would look like a limit on requests
            widest = min(widest, self.cache_tokens // _ROOM_PER_REQUEST)
        return [widest >> shift for shift in reversed(range(widest.bit_length() - 1))]

    @property
    def most_requests(self) -> int:
        warm_up, interrupted = 2, 2
        fitted = len(self.lengths) + sum(self.batches) + sum(_LONG_BATCHES)
        return warm_up + _PASSES * (fitted + interrupted + sum(map(len, _HELD_OUT)))


@dataclass
class Measurements:
    """The rounds that were answered, by their use."""

    fitted: list[Round] = field(default_factory=list)
    """Requests of one size, sent alone or together."""
    interrupted: list[Round] = field(default_factory=list)
    """A request that decodes, and a long prompt that arrives meanwhile."""
    held_out: list[Round] = field(default_factory=list)
    """Mixed requests, kept from the fit to test it."""
    warnings: list[str] = field(default_factory=list)


async def measure(
    send: Send, limits: Limits, on_stage: Callable[[str], object] = lambda stage: None
) -> Measurements:
    """Send the rounds, one at a time and within `limits`. Raises `UsageError`."""
    plan = _Plan(send, limits, on_stage)
    with suppress(TimeoutError):  # the repeats take whatever time is left
        async with asyncio.timeout(limits.seconds):
            await plan.run()
    if not plan.found.held_out:
        raise UsageError(
            f"the server answered too few requests in {limits.seconds:g} s; "
            "give a longer --duration, and check that nothing else uses the server"
        )
    return plan.found


class _Plan:
    """One run's rounds. Each stage is sized by what the ones before it found."""

    def __init__(self, send: Send, limits: Limits, on_stage: Callable[[str], object]) -> None:
        self.found = Measurements()
        self._send, self._limits, self._on_stage = send, limits, on_stage
        self._now = asyncio.get_running_loop().time
        self._output = FEWEST_OUTPUT_TOKENS
        self._repeats: list[tuple[Sequence[Ask], list[Round]]] = []

    async def run(self) -> None:
        self._on_stage("warming up")
        for _ in range(2):  # the first request often loads or compiles something
            short = await self._send(Ask(SHORT_PROMPT, FEWEST_OUTPUT_TOKENS))
        step = max(short.seconds_per_token, _DECODE_SECONDS / MOST_OUTPUT_TOKENS)
        self._output = max(FEWEST_OUTPUT_TOKENS, int(_DECODE_SECONDS / step))

        self._on_stage("one prompt at a time, ever longer")
        alone = [[Ask(length, self._output)] for length in self._limits.lengths]
        longest = (await self._climb(alone, _LENGTHS_SHARE))[0].prompt_tokens
        self._on_stage("short prompts, ever more at once")
        together = [[Ask(SHORT_PROMPT, self._output)] * size for size in self._limits.batches]
        widest = len(await self._climb(together, _BATCHES_SHARE)) if together else 1

        # No round from here on has more tokens than the longest prompt, which the server can hold.
        self._on_stage("long prompts together")
        for size in _LONG_BATCHES:
            if size <= widest and (length := longest // size - self._output) > SHORT_PROMPT:
                await self._record([Ask(length, self._output)] * size, self.found.fitted)
        # It gets one token a step, and must outlast a prefill in steps of as few as 256 tokens.
        decoding = Ask(SHORT_PROMPT, min(MOST_OUTPUT_TOKENS, 2 * self._output + longest // 256))
        arriving = Ask(longest * 7 // 8, 1, delay=short.first_token_seconds + 4 * step)
        await self._record([decoding, arriving], self.found.interrupted)

        self._on_stage("mixed requests, to test the fit")
        for shares in _HELD_OUT:
            asks = [
                Ask(
                    max(1, int(longest * share)),
                    self._output * (3 + order % 3) // 5,
                    order * 5 * step,
                )
                for order, share in enumerate(shares[: self._limits.concurrency])
            ]
            await self._record(asks, self.found.held_out)

        for number in range(2, _PASSES + 1):
            self._on_stage(f"pass {number} of {_PASSES}, while time is left")
            for repeated, results in self._repeats:
                results.append(await send_round(self._send, repeated))

    async def _record(self, asks: Sequence[Ask], results: list[Round]) -> Round:
        results.append(await send_round(self._send, asks))
        self._repeats.append((asks, results))
        return results[-1]

    async def _climb(self, ladder: Sequence[Sequence[Ask]], share: float) -> Sequence[Ask]:
        """Send ever larger rounds until time or the server says stop. Gives the last answered."""
        deadline, last = self._now() + share * self._limits.seconds, ladder[0]
        took = 0.0
        for asks in ladder:
            started, size = self._now(), f"{len(asks)} x {asks[0].prompt_tokens} tokens"
            if started + 2 * took > deadline:
                self.found.warnings.append(f"{size} and more would need a longer --duration")
                break
            try:
                answers = await self._record(asks, self.found.fitted)
            except Refused as refusal:
                if asks is ladder[0]:
                    raise
                self.found.warnings.append(f"{size} and more went unmeasured, since {refusal}")
                break
            last, took = asks, self._now() - started
            if (step := decode_step(answers)) and step.batch < len(asks):
                break  # the server runs no more at once
        return last
