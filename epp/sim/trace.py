"""Traces in Mooncake's format: a JSON object a line, with lengths and the ids of prompt blocks."""

import gzip
import io
import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from epp.api import ConfigError
from epp.files.problems import Problem

BLOCK_TOKENS = 512
MAX_LINE_CHARACTERS = 1 << 20
MAX_REQUESTS = 2_000_000
_MAX_PROBLEMS = 10
Length = Annotated[int, Meta(ge=0, le=1 << 24)]


class TraceRequest(Struct, frozen=True, gc=False):
    """One line of a trace."""

    timestamp: Annotated[float, Meta(ge=0, le=1e16)] = -1
    """Milliseconds. The turns of sessions need none."""
    input_length: Length = 0
    output_length: Length = 0
    hash_ids: tuple[int, ...] = ()
    """For each block of 512 tokens, an id that stands for it and all before it."""
    version: int = 1
    session_id: str | int | None = None
    delay: Annotated[float, Meta(ge=0, le=1e16)] = 0
    """Milliseconds from the end of the session's last answer."""


Trace = Sequence[TraceRequest]
_DECODER = msgspec.json.Decoder(TraceRequest, strict=False)


def read_trace(path: Path) -> Trace:
    """In order of arrival. Raises `ConfigError`, which names the bad lines."""
    requests: list[TraceRequest] = []
    problems: list[Problem] = []
    try:
        for number, line in enumerate(_lines(path), 1):
            try:
                if line.strip():
                    requests.append(_parse(line))
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                problems.append(Problem(str(path), number, "", f"{error}; mend or delete the line"))
            if len(problems) == _MAX_PROBLEMS or len(requests) > MAX_REQUESTS:
                break
    except OSError as error:
        problems = [Problem(str(path), 0, "", f"cannot be read: {error.strerror}; check the path")]
    if not problems and not 2 <= len(requests) <= MAX_REQUESTS:
        message = f"a trace needs from 2 to {MAX_REQUESTS} requests, one JSON object to a line"
        problems = [Problem(str(path), 0, "", message)]
    if problems:
        raise ConfigError(problems)
    if any(request.timestamp < 0 for request in requests):
        return requests
    return sorted(requests, key=attrgetter("timestamp"))


def _lines(path: Path) -> Iterator[str]:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace")
        while line := text.readline(MAX_LINE_CHARACTERS):
            yield line


def _parse(line: str) -> TraceRequest:
    if len(line) == MAX_LINE_CHARACTERS:
        raise ValueError(f"the line has over {MAX_LINE_CHARACTERS} characters")
    request = _DECODER.decode(line)
    if request.timestamp < 0 and request.session_id is None:
        raise ValueError("the line needs a timestamp or a session_id")
    if request.version != 1:
        raise ValueError(f"this release reads version 1, not {request.version}")
    blocks = -(-request.input_length // BLOCK_TOKENS)
    if not request.input_length // BLOCK_TOKENS <= len(request.hash_ids) <= blocks:
        raise ValueError(
            f"{request.input_length} tokens are {blocks} blocks of {BLOCK_TOKENS}, and hash_ids "
            f"has {len(request.hash_ids)}"
        )
    return request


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
