"""Turns a file's block ids, of any block size or none, into ids for blocks of 512 tokens."""

from collections.abc import Sequence
from itertools import count

from xxhash import xxh3_64_intdigest

from .request import BLOCK_TOKENS
from .rows import Row

_SAMPLE = 2000
_IDS_A_PROMPT = 1 << 16  # more than the longest one has blocks


def blocks_in(tokens: int, size: int = BLOCK_TOKENS) -> int:
    return -(-tokens // size)


def fits(row: Row, size: int) -> bool:
    """Whether it has an id for each block of that size. A last, partial block needs none."""
    return row.input_length // size <= len(row.hash_ids) <= blocks_in(row.input_length, size)


def block_size(rows: Sequence[Row]) -> int:
    """The size that fits most of the rows. Each has ids."""
    if all(fits(row, BLOCK_TOKENS) for row in rows):
        return BLOCK_TOKENS
    sample = rows[:: 1 + len(rows) // _SAMPLE]
    longest = max(sample, key=lambda row: len(row.hash_ids))
    estimate = max(1, round(longest.input_length / len(longest.hash_ids)))
    sizes = [BLOCK_TOKENS, *(1 << n for n in range(14)), *range(estimate, estimate + 4)]
    return max(sizes, key=lambda size: sum(fits(row, size) for row in sample))


def resized(row: Row, size: int) -> tuple[int, ...]:
    """Two prompts share a new block if they share all of the old ones that it touches."""
    ids, chained = [], 0
    for start in range(0, row.input_length, BLOCK_TOKENS):
        end = blocks_in(min(row.input_length, start + BLOCK_TOKENS), size)
        unnamed = row.line if end > len(row.hash_ids) else None
        touched = repr((row.hash_ids[start // size : end], unnamed))
        chained = xxh3_64_intdigest(touched.encode(), chained)
        ids.append(chained)
    return tuple(ids)


def make_up_ids(rows: Sequence[Row]) -> None:
    """A prompt shares nothing, unless it is long enough to extend its session's last one."""
    starts = count(1 << 64, _IDS_A_PROMPT)  # above any hash in the file
    latest: dict[object, Row] = {}
    for row in rows:
        last = latest.get(row.session_id)
        extends = last and last.hash_ids and last.input_length <= row.input_length
        start = last.hash_ids[0] if last and extends else next(starts)
        row.hash_ids = range(start, start + blocks_in(row.input_length))
        if row.session_id is not None:
            latest[row.session_id] = row
