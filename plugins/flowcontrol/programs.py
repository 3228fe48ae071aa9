"""Fairness by what each program has had so far. A program is a fairness id."""

import asyncio
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import exp2
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from epp import api

MAX_PROGRAMS = 10_000  # beyond it, the one that was served longest ago is forgotten
OUTPUT_WEIGHT = 2  # an output token counts as this many input tokens
BYTES_PER_TOKEN = 4
TIDY_EVERY = 5.0
_MAX_LABEL_LENGTH = 200


class ProgramParams(api.Params):
    """The parameters of program-aware-fairness."""

    strategy: Literal["las", "turn-priority"] = "las"
    """Who goes first: the program with the least attained service, or with the most turns."""
    las_weight_service: NonNegativeFloat = 0.8
    """For las, the weight of having used few tokens."""
    las_weight_head_wait: NonNegativeFloat = 0.2
    """For las, the weight of having waited long."""
    las_half_life_seconds: NonNegativeFloat = 60
    """For las, used tokens count half after this long. With 0 they never fade."""
    turn_priority_time_weight: NonNegativeFloat = 0.05
    """For turn-priority, how many turns a second of waiting is worth."""
    turn_priority_inactivity_seconds: NonNegativeFloat = 120
    """For turn-priority, a longer pause starts the count of turns again. 0 is never."""
    eviction_ttl_seconds: NonNegativeFloat = 3600
    """A program that is idle for this long is forgotten. With 0, only the oldest of 10,000 is."""
    eviction_sweep_seconds: PositiveFloat = 300
    """Idle programs are looked for at least this often."""


@dataclass(slots=True)
class _Program:
    """What one fairness id has had."""

    label: str = ""
    in_flight: int = 0
    turns: int = 0
    """The requests routed since its last long pause."""
    service: float = 0.0
    """Weighted tokens, as of `ended_at`."""
    ended_at: float = 0.0
    routed: int = 0
    mean_wait: float = 0.0


_UNSEEN = _Program()  # stands in for a program that has not been served yet


class ProgramAwareFairness(api.FairnessPolicy):
    """Serve first the flow that has used the fewest tokens lately, or has had the most turns."""

    params: ProgramParams

    def setup(self) -> None:
        self._programs = self.host.keep(OrderedDict[int, _Program])  # by hash: an id may be long
        self._running = api.Slot[tuple[_Program, int]]()  # with a guess at the prompt's tokens
        self._by_service = self.params.strategy == "las"
        others = "turnPriority" if self._by_service else "las"
        for key in self.params.model_dump(by_alias=True, exclude_defaults=True):
            if key.startswith(others):
                self.host.log.warning("%s has no effect under this strategy; remove it", key)

        def gauge(name: str, text: str, *labels: str) -> api.Metric:
            name = f"llm_d_epp_program_aware_{name}"
            return self.host.metric(api.Metric("gauge", name, text, labels))

        self._waits = gauge("avg_wait_time_milliseconds", "A program's mean wait.", "program_id")
        self._used = gauge("attained_service_tokens", "A program's recent tokens.", "program_id")
        self._equality = gauge("jains_fairness_index", "1 if programs wait alike.").labels()

    def choose(self, priority: int, heads: Mapping[str, api.FlowHead]) -> str:
        now, params = self.host.now(), self.params
        programs = [self._programs.get(hash(flow), _UNSEEN) for flow in heads]
        waits = [now - head.queued_at for head in heads.values()]
        if self._by_service:
            services = _scaled([self._service(program, now) for program in programs])
            scores = [
                params.las_weight_service * (1 - service) + params.las_weight_head_wait * wait
                for service, wait in zip(services, _scaled(waits), strict=True)
            ]
        else:
            scores = [
                self._turns(program, now - wait) + params.turn_priority_time_weight * wait
                for program, wait in zip(programs, waits, strict=True)
            ]
        return max(zip(scores, waits, heads, strict=True))[2]

    def _service(self, program: _Program, now: float) -> float:
        if not (program.service and (half_life := self.params.las_half_life_seconds)):
            return program.service
        return program.service * exp2((program.ended_at - now) / half_life)

    def _turns(self, program: _Program, asked_at: float) -> int:
        """A pause ends when the next request comes. Its wait in the queue is no part of it."""
        longest = self.params.turn_priority_inactivity_seconds
        return 0 if longest and _is_idle(program, asked_at - longest) else program.turns

    def on_routed(self, request: api.Request, response: api.Response) -> None:
        if not request.fairness_id:  # it has no body, and was never queued
            return
        program = self._program(request.fairness_id)
        program.turns = self._turns(program, request.arrived) + 1
        program.in_flight += 1
        program.routed += 1
        wait = response.routed_at - request.arrived
        program.mean_wait += (wait - program.mean_wait) / program.routed
        self._waits.labels(program.label).set(program.mean_wait * 1000)
        self._running.set(request, (program, len(request.body) // BYTES_PER_TOKEN))
        response.observe |= self._by_service  # for its usage

    def _program(self, flow: str) -> _Program:
        program = self._programs.setdefault(hash(flow), _Program(flow[:_MAX_LABEL_LENGTH]))
        self._programs.move_to_end(hash(flow))
        if len(self._programs) > MAX_PROGRAMS:
            self._forget(next(iter(self._programs)))
        return program

    def on_done(self, request: api.Request, response: api.Response) -> None:
        if not (running := self._running.pop(request)):
            return
        (program, guess), now, usage = running, self.host.now(), response.usage
        program.service, program.ended_at = self._service(program, now), now
        program.in_flight -= 1
        if self._by_service and response.status < 400:
            # Without the guesses, a stream that does not ask for its usage would be free.
            output = usage.output_tokens or (response.chunks if response.streaming else 0)
            program.service += (usage.input_tokens or guess) + OUTPUT_WEIGHT * output
            if hash(request.fairness_id) in self._programs:  # or its series would never go
                self._used.labels(program.label).set(program.service)

    async def run(self) -> None:
        while True:
            waits = [program.mean_wait for program in self._programs.values()]
            squares = sum(wait * wait for wait in waits)
            self._equality.set(sum(waits) ** 2 / (len(waits) * squares) if squares else 1)
            await asyncio.sleep(min(TIDY_EVERY, self.params.eviction_sweep_seconds))
            if ttl := self.params.eviction_ttl_seconds:
                since = self.host.now() - ttl
                for key in [key for key, each in self._programs.items() if _is_idle(each, since)]:
                    self._forget(key)

    def _forget(self, key: int) -> None:
        label = self._programs.pop(key).label
        self._waits.forget(label)
        self._used.forget(label)


def _is_idle(program: _Program, since: float) -> bool:
    return not program.in_flight and program.ended_at < since


def _scaled(values: Sequence[float]) -> list[float]:
    """From 0 for the least to 1 for the most."""
    least, most = min(values), max(values)
    return [(value - least) / (most - least) if most > least else 0.5 for value in values]
