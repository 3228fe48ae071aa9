"""Plays a trace through the real pipeline, against modelled engines, on a virtual clock."""

import asyncio

from epp.config.load import LoadedConfig

from .clock import run_in_virtual_time
from .fleet import Fleet
from .prompts import prompt_text
from .results import WARM_UP, Measured, NothingServed, Progress, Result, summarise
from .scenario import Scenario
from .sessions import ClosedLoop


def replay(scenario: Scenario, config: LoadedConfig, progress: Progress = lambda _: None) -> Result:
    """Raises `NothingServed`."""
    most = scenario.engine.max_tokens
    if all(request.input_length + request.output_length > most for request in scenario.trace):
        # Sessions would be played for thousands of turns before that showed.
        raise NothingServed(f"the maximum context length is {most} tokens, and each needs more")

    async def play() -> Result:
        async with Fleet(scenario, config) as fleet:
            if scenario.sessions:
                measured = await ClosedLoop(scenario, fleet, progress).run()
            else:
                measured = await _open_loop(scenario, fleet, progress)
        return summarise(measured, scenario, fleet.telemetry)

    return run_in_virtual_time(play())


async def _open_loop(scenario: Scenario, fleet: Fleet, progress: Progress) -> Measured:
    """Send each request at its time, whatever became of those before it."""
    arrivals, requests = scenario.arrivals(), []
    for index, (at, traced) in enumerate(zip(arrivals, scenario.trace, strict=True)):
        await asyncio.sleep(at - fleet.now())
        requests.append(
            asyncio.create_task(fleet.serve(traced, prompt_text(traced, scenario.seed)))
        )
        if index % 200 == 0:
            progress(index / len(arrivals))
    outcomes = await asyncio.gather(*requests)
    rate = (len(arrivals) - 1) / arrivals[-1]
    return Measured(outcomes, int(len(outcomes) * WARM_UP), rate)
