"""From timings to the engine's constants, and how far off they are on other requests."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, zip_longest
from statistics import median

from epp.base.usage import UsageError

from ..clock import run_in_virtual_time
from ..engine import Engine, EngineModel
from ..engine_file import VERSION, EngineFile
from .least_squares import Row, solve
from .plan import Measurements
from .timings import Ask, DecodeStep, Round, Timing, decode_step, send_round, send_to_engine

_SHORTEST_STEP = 1e-6  # the engine's time must pass
_STEP_SIZES = [base << shift for shift in range(4, 16) for base in (4, 5, 6, 7)]
# A stall that takes more of a prompt's time than this may be all of its prefill.
_MOST_STALLED = 0.8


@dataclass(frozen=True)
class Fit:
    """An engine's constants, and how much of the engine was seen."""

    engine: EngineFile
    outside_seconds: float
    """What each request takes outside the engine, such as on the network."""
    longest_prompt: int
    widest_batch: int


def fit(found: Measurements, cache_tokens: int | None) -> Fit:
    """Raises `UsageError` if the answers show too little."""
    steps = [seen for seen in map(decode_step, found.fitted) if seen and seen.seconds]
    alone = [answers[0] for answers in found.fitted if len(answers) == 1]
    if not steps:
        raise UsageError(
            "no answer came as a stream of 8 tokens or more, so decoding cannot be timed; "
            "name a server that honours ignore_eos, with no proxy that buffers its answers"
        )
    widest = max(seen.batch for seen in steps)
    made_to_wait = any(len(answers) > widest and decode_step(answers) for answers in found.fitted)

    def solved(step_tokens: int | None) -> Fit:
        rows = [*map(_decode_row, steps), *(_prefill_row(answer, step_tokens) for answer in alone)]
        times = {name: float(f"{value:.4g}") for name, value in solve(rows).items()}
        times["step_seconds"] = max(times["step_seconds"], _SHORTEST_STEP)
        outside = times.pop("outside_seconds")
        sizes = {
            "max_step_tokens": step_tokens,
            "max_running": widest if made_to_wait else None,
            "cache_tokens": cache_tokens,
        }
        engine = EngineFile.model_validate({"version": VERSION, **times, **sizes}, by_name=True)
        return Fit(engine, outside, max(answer.prompt_tokens for answer in alone), widest)

    # The size of a step and the times each depend a little on the other.
    return solved(_step_tokens(found.interrupted, solved(None).engine.model()))


def _decode_row(step: DecodeStep) -> Row:
    amounts = {
        "step_seconds": 1,
        "token_seconds": step.batch,
        "decode_request_seconds": step.batch,
        "decode_context_seconds": step.context_tokens,
    }
    return amounts, step.seconds


def _prefill_row(answer: Timing, step_tokens: int | None) -> Row:
    new = max(1, answer.prompt_tokens - answer.cached_tokens)
    amounts = {
        "step_seconds": -(-new // (step_tokens or new)),
        "token_seconds": new,
        "prefill_context_seconds": new * (answer.prompt_tokens - new / 2),
        "outside_seconds": 1,
    }
    return amounts, answer.first_token_seconds


def _step_tokens(interrupted: Sequence[Round], model: EngineModel) -> int | None:
    """The most tokens in a step, from how a prompt's prefill stalls another request's output.

    Each step that holds a chunk of the prompt is one stall, so their number and shares tell.
    """
    seen, ordinary = [], model.step_seconds + model.decode_request_seconds
    for decoding, arriving in interrupted:
        start, end = arriving.sent_at, arriving.chunks_at[0]
        if decoding.chunks_at[0] < start and end < decoding.chunks_at[-1]:
            gaps = [b - a for a, b in pairwise(decoding.chunks_at) if start < b and a < end]
            seen.append(_shares([max(0, gap - ordinary) for gap in gaps]))
    if not seen or not 0 < median(max(stalls, default=0) for stalls in seen) < _MOST_STALLED:
        return None
    prompt = interrupted[0][1].prompt_tokens

    def mismatch(size: int) -> float:
        chunks = [(done, min(size, prompt - done)) for done in range(0, prompt, size)]
        expected = _shares([model.prefill_seconds(*each) for each in chunks])
        return median(
            sum(abs(a - b) for a, b in zip_longest(expected, stalls, fillvalue=0.0))
            for stalls in seen
        )

    best = min(_STEP_SIZES, key=mismatch)
    return best if best < prompt else None


def _shares(seconds: Sequence[float]) -> list[float]:
    """Of their sum, the largest first."""
    total = sum(seconds) or 1
    return sorted((each / total for each in seconds), reverse=True)


@dataclass(frozen=True)
class Errors:
    """For each held-out request, the engine model's miss as a share of the measured time."""

    first_token: list[float]
    per_token: list[float]
    total: list[float]


def held_out_errors(result: Fit, rounds: Sequence[Round]) -> Errors:
    """Replay the rounds against the fitted engine. No event loop may be running."""
    replayed = run_in_virtual_time(_replay(result.engine.model(), rounds))
    pairs = [
        (real, replace(modelled, sent_at=modelled.sent_at - result.outside_seconds))
        for answers, predictions in zip(rounds, replayed, strict=True)
        for real, modelled in zip(answers, predictions, strict=True)
    ]

    def misses(seconds: Callable[[Timing], float]) -> list[float]:
        return [abs(seconds(m) / seconds(real) - 1) for real, m in pairs if seconds(real) > 0]

    return Errors(
        misses(lambda answer: answer.first_token_seconds),
        misses(lambda answer: answer.seconds_per_token),
        misses(lambda answer: answer.total_seconds),
    )


def repeat_differences(rounds: Sequence[Round]) -> list[float]:
    """By what share each round's time differed from that of the same round before: the noise."""
    seconds = defaultdict(list)
    for answers in rounds:
        size = len(answers), answers[0].prompt_tokens
        seconds[size].append(max(answer.total_seconds for answer in answers))
    return [abs(b / a - 1) for repeats in seconds.values() for a, b in pairwise(repeats)]


async def _replay(model: EngineModel, rounds: Sequence[Round]) -> list[Round]:
    # The rounds fitted in the server's memory, whatever is known of its size.
    send = partial(send_to_engine, Engine(replace(model, blocks=1 << 30)))
    replayed = []
    for answers in rounds:
        start = min(answer.sent_at for answer in answers)
        asks = [Ask(a.prompt_tokens, a.output_tokens, a.sent_at - start) for a in answers]
        replayed.append(await send_round(send, asks))
    return replayed
