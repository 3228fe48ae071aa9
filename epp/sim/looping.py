"""Makes a long trace of a short one."""

from collections import Counter
from itertools import count

from msgspec.structs import replace

from .trace import BLOCK_TOKENS, Trace, TraceRequest, arrival_times

_COMMON = 3  # conversations


def looped(trace: Trace, laps: int) -> Trace:
    """Each lap brings new conversations, with fresh block ids, under the same system prompts."""
    if laps == 1:
        return trace
    times = arrival_times(trace)
    lap_seconds = times[-1] * len(times) / (len(times) - 1)
    blocks = {block for request in trace for block in request.hash_ids}
    own, fresh_ids = sorted(blocks - _common_blocks(trace)), count(max(blocks, default=0) + 1)
    requests = []
    for lap in range(laps):
        fresh = dict(zip(own, fresh_ids, strict=False))
        for at, request in zip(times, trace, strict=True):
            ids = tuple(map(fresh.get, request.hash_ids, request.hash_ids))
            at_ms = (lap * lap_seconds + at) * 1000
            requests.append(replace(request, timestamp=at_ms, hash_ids=ids))
    return requests


def _common_blocks(trace: Trace) -> set[int]:
    """Those of several conversations, which later traffic would use as well."""
    conversations: Counter[int] = Counter()
    last_user: dict[int, TraceRequest] = {}
    for request in trace:
        for block in request.hash_ids:
            if block not in last_user or not _continues(request, last_user[block]):
                conversations[block] += 1
            last_user[block] = request
    return {block for block, users in conversations.items() if users >= _COMMON}


def _continues(request: TraceRequest, earlier: TraceRequest) -> bool:
    whole = earlier.input_length // BLOCK_TOKENS
    return request.input_length > earlier.input_length and (
        not whole or request.hash_ids[whole - 1] == earlier.hash_ids[whole - 1]
    )
