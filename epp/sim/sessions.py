"""Keeps a number of sessions running, each turn after the last answer and a pause."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from itertools import count, pairwise
from math import inf
from random import Random

from msgspec.structs import replace

from .fleet import Fleet
from .prompts import prompt_text
from .results import WARM_UP, Measured, Outcome, Progress
from .scenario import Scenario
from .trace import Trace, TraceRequest

MIN_TURNS = 12_000
GENERATIONS = 3  # each place sees about so many sessions while we measure, or more
_MAX_WARM_UP = 3  # times the measured turns; one pause of a week must not hold up the run
_BACK_OFF = 1.0  # seconds that a client adds to its pause after a refusal


def sessions_of(trace: Trace) -> list[list[TraceRequest]]:
    """Each session's turns. A request without a session is a session of one turn."""
    sessions: dict[object, list[TraceRequest]] = {}
    for request in trace:
        name = object() if request.session_id is None else request.session_id
        sessions.setdefault(name, []).append(request)
    return list(sessions.values())


def half_of(trace: Trace, half: int) -> Trace:
    """Its even sessions for 0, and its odd ones for 1: one half to tune on, and one to report."""
    return [turn for session in sessions_of(trace)[half::2] for turn in session]


def with_pauses_from_times(trace: Trace) -> Trace:
    """For a trace that has no delays: a turn's pause is the time since the last one arrived."""
    return [
        replace(turn, delay=turn.timestamp - before.timestamp)
        for turns in sessions_of(trace)
        for before, turn in pairwise([turns[0], *turns])
    ]


class ClosedLoop:
    """One run with a fixed number of sessions, measured in its steady state.

    The first sessions join one by one, each at a random turn, and the warm-up lasts until all of
    them have ended. Then we count the turns and sessions that end. A long session is as likely to
    end in that window as a short one, which would not hold if it had to begin there too.
    """

    def __init__(self, scenario: Scenario, fleet: Fleet, progress: Progress) -> None:
        assert scenario.sessions
        self._scenario, self._fleet, self._progress = scenario, fleet, progress
        self._places = scenario.sessions
        self._max_pause = inf if scenario.max_pause is None else scenario.max_pause
        self._random = Random(f"sessions {scenario.seed}")
        sessions = sessions_of(scenario.trace)
        users = Counter(
            block for turns in sessions for block in {b for t in turns for b in t.hash_ids}
        )
        self._shared = {block for block, sharers in users.items() if sharers > 1}
        self._fresh_ids = count(max(users, default=0) + 1)
        self._deck = self._deal(sessions)
        generation = self._places * len(scenario.trace) // len(sessions)
        self._turns = scenario.turns or max(MIN_TURNS, GENERATIONS * generation)
        self._max_warm_up = _MAX_WARM_UP * max(self._turns, generation)

        self._may_join = asyncio.Semaphore(1)
        self._first_sessions_left = self._places
        self._outcomes: list[Outcome] = []
        self._warm_up: int | None = None
        self._measured_from = 0.0
        self._session_seconds: list[float] = []
        self._measured: asyncio.Future[Measured] = asyncio.Future()

    async def run(self) -> Measured:
        async with asyncio.TaskGroup() as group:
            places = [group.create_task(self._keep_one_running()) for _ in range(self._places)]
            measured = await self._measured
            for place in places:
                place.cancel()
        return measured

    def _deal(self, sessions: list[list[TraceRequest]]) -> Iterator[list[TraceRequest]]:
        while True:
            yield from self._random.sample(sessions, len(sessions))

    async def _keep_one_running(self) -> None:
        await self._may_join.acquire()
        turns = next(self._deck)
        await self._play(turns[self._random.randrange(len(turns)) :])
        self._first_sessions_left -= 1
        for turns in self._deck:
            began = self._fleet.now()
            await self._play(turns)
            if self._warm_up is not None and not self._measured.done():
                self._session_seconds.append(self._fleet.now() - began)

    async def _play(self, turns: list[TraceRequest]) -> None:
        # New ids for all that is its own, or a session would find its last playing in the cache.
        own = {block for turn in turns for block in turn.hash_ids} - self._shared
        fresh = dict(zip(sorted(own), self._fresh_ids, strict=False))
        for index, turn in enumerate(turns):
            if index:
                await asyncio.sleep(min(turn.delay / 1000, self._max_pause))
            blocks = turn.hash_ids
            first_own = next((at for at, block in enumerate(blocks) if block in fresh), 0)
            sent = replace(turn, hash_ids=tuple(map(fresh.get, blocks, blocks)))
            outcome = await self._fleet.serve(
                sent, prompt_text(sent, self._scenario.seed, first_own)
            )
            self._count(outcome)
            if outcome.refusal:
                await asyncio.sleep(_BACK_OFF)

    def _count(self, outcome: Outcome) -> None:
        if self._measured.done():
            return
        self._may_join.release()  # at the pool's own pace: a cold rush could tip it into thrashing
        self._outcomes.append(outcome)
        ended, now = len(self._outcomes), self._fleet.now()
        if self._warm_up is None:
            settled = not self._first_sessions_left and ended >= self._turns * WARM_UP
            if settled or ended >= self._max_warm_up:
                self._warm_up, self._measured_from = ended, now
        elif ended >= self._warm_up + self._turns and now > self._measured_from:
            served = sum(not o.refusal for o in self._outcomes[self._warm_up :])
            rate = served / (now - self._measured_from)
            self._measured.set_result(
                Measured(self._outcomes, self._warm_up, rate, self._session_seconds)
            )
        if ended % 200 == 0:
            self._progress(ended / ((self._warm_up or ended) + self._turns))
