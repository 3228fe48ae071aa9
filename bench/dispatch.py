"""Prints what it costs to end one request and bind the next, by the length of the queue.

Usage: python -m bench.dispatch
"""

import asyncio
from time import process_time

from tests.support.gate import Gate
from tests.support.internals import run_in_virtual_time
from tests.support.plugins import endpoint

from .table import head, row

ENDPOINTS, TURNS = 100, 1000


async def microseconds(waiting, flows, subsets):
    gate = Gate(defaultRequestTTL="0s", defaultPriorityBand={"maxRequests": 20_000})
    gate.set_pool(pool := [endpoint(f"e{n}") for n in range(ENDPOINTS)])
    spent = 0
    for number in range(ENDPOINTS + waiting + TURNS):
        subset = pool[number % subsets :: subsets] if subsets > 1 else None
        await gate.send(number, flow=f"f{number % flows}", subset=subset)
        if number >= ENDPOINTS + waiting:
            started = process_time()
            await gate.end(gate.order[-len(gate.running)])
            spent += process_time() - started
    gate.runner.queue.close()
    await asyncio.sleep(0)
    return spent / TURNS * 1e6


if __name__ == "__main__":
    head("Waiting", "Flows", "Subsets", "µs")
    for shape in (10, 1, 1), (10_000, 1, 1), (10_000, 1000, 1), (10_000, 1, 50):
        cost = run_in_virtual_time(microseconds(*shape))
        row(*shape, round(cost))
