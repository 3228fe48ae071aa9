"""Made-up traces. Arrivals are random, about one a second until a rate is chosen."""

from collections.abc import Callable, Iterator
from itertools import accumulate, count, islice
from math import ceil, log
from operator import attrgetter
from random import Random

from .trace import BLOCK_TOKENS, NO_TIME, Trace, TraceRequest


class _TraceMaker:
    """The random lengths, block ids and arrivals that a made-up trace is built from."""

    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self._ids = count()

    def lognormal(self, median: float, sigma: float) -> float:
        return self.random.lognormvariate(log(median), sigma)

    def length(self, median: int) -> int:
        return max(1, min(8 * median, round(self.lognormal(median, 0.7))))

    def extend(self, blocks: list[int], tokens: int) -> list[int]:
        return [*blocks, *islice(self._ids, tokens // BLOCK_TOKENS - len(blocks))]

    def arrivals(self, requests: int) -> Iterator[float]:
        return accumulate(self.random.expovariate(1) for _ in range(requests))


def _request(seconds: float, size: int, output: int, blocks: list[int]) -> TraceRequest:
    return TraceRequest(seconds * 1000, size, output, tuple(blocks))


def multi_turn(requests: int, seed: int) -> Trace:
    """Chats of 2 to 10 turns under one system prompt; each turn resends the history."""
    make, trace, start = _TraceMaker(seed), [], 0.0
    system = make.extend([], 512)
    while start < requests:
        start += make.random.expovariate(1 / 6)
        at, size, blocks = start, 512 + make.length(2000), system
        for _ in range(make.random.randint(2, 10)):
            blocks, output = make.extend(blocks, size), make.length(200)
            trace.append(_request(at, size, output, blocks))
            size += output + make.length(300)
            at += 200 + make.random.expovariate(1 / 200)  # some 400 other requests later
    return sorted(trace, key=attrgetter("timestamp"))[:requests]


def shared_prefix(requests: int, seed: int) -> Trace:
    """200 system prompts of 8,192 tokens, a few of them very popular, and a short question."""
    make = _TraceMaker(seed)
    systems = [make.extend([], 8192) for _ in range(200)]
    popularity = [1 / rank for rank in range(1, len(systems) + 1)]
    trace = []
    for at in make.arrivals(requests):
        size, output = 8192 + make.length(300), make.length(200)
        [system] = make.random.choices(systems, popularity)
        trace.append(_request(at, size, output, make.extend(system, size)))
    return trace


def no_sharing(requests: int, seed: int, prompt: int = 3000, output: int = 200) -> Trace:
    """Prompts that have nothing in common. The lengths are medians."""
    make, trace = _TraceMaker(seed), []
    for at in make.arrivals(requests):
        size = make.length(prompt)
        trace.append(_request(at, size, make.length(output), make.extend([], size)))
    return trace


def long_output(requests: int, seed: int) -> Trace:
    """Short prompts with nothing in common, whose answers are most of the load."""
    return no_sharing(requests, seed, prompt=300, output=700)


def agents(sessions: int, seed: int) -> Trace:
    """Coding agents: 20 to 70 turns under shared tool definitions, each adding a tool's result.

    It has no times, and is played with a number of sessions.
    """
    make, trace = _TraceMaker(seed), []
    tools = make.extend([], 8192)
    for session in range(sessions):
        size, blocks = 8192 + ceil(make.lognormal(3000, 0.8)), tools
        for _ in range(make.random.randint(20, 70)):
            blocks, output = make.extend(blocks, size), ceil(make.lognormal(220, 0.9))
            pause = min(30, max(0.5, make.lognormal(2, 1.2)))
            turn = TraceRequest(NO_TIME, size, output, tuple(blocks), str(session), pause * 1000)
            trace.append(turn)
            size += output + ceil(make.lognormal(600, 1.2))
            if size > 100_000:
                break
    return trace


WORKLOADS: dict[str, Callable[[int, int], Trace]] = {
    "multi-turn": multi_turn,
    "shared-prefix": shared_prefix,
    "no-sharing": no_sharing,
    "long-output": long_output,
}
