"""A request as the simulator replays it."""

from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct

BLOCK_TOKENS = 512
NO_TIME = -1


class TraceRequest(Struct, frozen=True, gc=False):
    """One request of a trace."""

    timestamp: float
    """Milliseconds. The turn of a session may have `NO_TIME`."""
    input_length: int
    output_length: int
    hash_ids: Sequence[int]
    """For each block of 512 tokens, an id that stands for it and all before it."""
    session_id: str | None = None
    delay: float = 0
    """Milliseconds from the end of its session's last answer."""


Trace = Sequence[TraceRequest]


def arrival_times(trace: Trace) -> list[float]:
    """Seconds from the start. Requests that share a timestamp are spread up to the next one."""
    clumps = [(at, len(list(same))) for at, same in groupby(r.timestamp for r in trace)]
    start, last = clumps[0][0], clumps[-1][0]
    end = last + ((last - start) / (len(clumps) - 1) if len(clumps) > 1 else 1000)
    ends = [*(at for at, _ in clumps[1:]), end]
    return [
        (at - start + (until - at) * index / size) / 1000
        for (at, size), until in zip(clumps, ends, strict=True)
        for index in range(size)
    ]
