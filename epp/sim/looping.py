"""Makes a long trace of a short one."""

from collections import Counter
from collections.abc import Sequence
from itertools import count, pairwise
from random import Random
from statistics import NormalDist, fmean, pstdev

from msgspec.structs import replace

from .trace import BLOCK_TOKENS, Trace, TraceRequest, arrival_times

_COMMON = 3  # conversations
_MAX_SPREAD = 0.2


def looped(trace: Trace, laps: int, seed: int = 0) -> Trace:
    """Each lap brings new conversations, with fresh block ids, under the same system prompts."""
    if laps == 1:
        return trace
    times = arrival_times(trace)
    lap_seconds = times[-1] * len(times) / (len(times) - 1)
    blocks = {block for request in trace for block in request.hash_ids}
    own, fresh_ids = sorted(blocks - _common_blocks(trace)), count(max(blocks, default=0) + 1)
    requests, start = [], 0.0
    for stretch in _stretches(trace, times, laps, seed):
        fresh = dict(zip(own, fresh_ids, strict=False))
        for at, request in zip(times, trace, strict=True):
            ids = tuple(map(fresh.get, request.hash_ids, request.hash_ids))
            at_ms = (start + at * stretch) * 1000
            requests.append(replace(request, timestamp=at_ms, hash_ids=ids))
        start += lap_seconds * stretch
    return requests


def _stretches(trace: Trace, times: Sequence[float], laps: int, seed: int) -> list[float]:
    """How long each lap takes, with a mean of 1.

    By chance, real traffic brings more work in one such period than in the next, and queues come
    of that. Equal laps would overrate a pool. So they vary as a sum of these gaps and sizes would.
    """
    gaps = [later - earlier for earlier, later in pairwise(times)]
    sizes = [1 + request.input_length + request.output_length for request in trace]
    variance = sum((pstdev(values) / fmean(values)) ** 2 for values in (gaps, sizes))
    spread = min(_MAX_SPREAD, (variance / len(trace)) ** 0.5)
    stretches = [1 + spread * NormalDist().inv_cdf((lap + 0.5) / laps) for lap in range(laps)]
    return Random(f"laps {seed}").sample(stretches, laps)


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
