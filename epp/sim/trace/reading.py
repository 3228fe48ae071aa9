"""Reads a trace file, and says what it had to assume."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from epp.api import ConfigError
from epp.files.problems import Problem

from . import blocks, units
from .request import BLOCK_TOKENS, NO_TIME, Trace, TraceRequest
from .rows import Csv, JsonLines, Row, Torn

MAX_LINE_CHARACTERS = 1 << 20
MAX_REQUESTS = 2_000_000
_MAX_PROBLEMS = 10
_LINES_ABOVE_HEADER = 20
_GZIP = b"\x1f\x8b"


def read_trace(
    path: Path, assume: Callable[[str], object] = lambda _: None, time_unit: str | None = None
) -> Trace:
    """In order of arrival, or the file's if turns have no times.

    `assume` is told each assumption. Raises `ConfigError`, which names the bad lines.
    """
    return _Reader(path, assume, time_unit).read()


class _Reader:
    """The reading of one file."""

    def __init__(self, path: Path, assume: Callable[[str], object], time_unit: str | None) -> None:
        self._path, self._assume, self._time_unit = path, assume, time_unit
        self._format: JsonLines | Csv = JsonLines()
        self._problems: list[Problem] = []

    def read(self) -> Trace:
        try:
            rows = self._rows()
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self._error(f"cannot be unpacked: {error}; copy or pack it again") from None
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}; check the path") from None
        size = self._block_size(rows)
        if self._problems:
            raise ConfigError(sorted(self._problems)[:_MAX_PROBLEMS])
        if not 2 <= len(rows) <= MAX_REQUESTS:
            raise self._error(f"a trace needs from 2 to {MAX_REQUESTS} requests, one to a line")
        if all(row.timestamp is not None for row in rows):
            rows.sort(key=lambda row: row.timestamp or 0)
        time_scale, delay_scale = self._scales(rows, size)
        self._settle_blocks(rows, size)
        return [
            TraceRequest(
                NO_TIME if row.timestamp is None else row.timestamp * time_scale,
                row.input_length,
                row.output_length,
                row.hash_ids,
                None if row.session_id is None else str(row.session_id),
                row.delay * delay_scale,
            )
            for row in rows
        ]

    def _error(self, message: str, line: int = 0) -> ConfigError:
        return ConfigError([Problem(str(self._path), line, "", message)])

    def _bad_line(self, number: int, cause: object) -> None:
        self._problems.append(
            Problem(str(self._path), number, "", f"{cause}; mend or delete the line")
        )

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Those that are not blank, with their numbers."""
        with self._path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
            try:
                encoding = json.detect_encoding(file.peek(4)[:4])
                text = io.TextIOWrapper(file, encoding, errors="replace")
                lines = iter(lambda: text.readline(MAX_LINE_CHARACTERS), "")
                for number, line in enumerate(lines, 1):
                    if len(line) == MAX_LINE_CHARACTERS:
                        message = f"the line has over {MAX_LINE_CHARACTERS} characters"
                        raise self._error(f"{message}; a trace has one request to a line", number)
                    if line.strip():
                        yield number, line.lstrip("\ufeff").rstrip("\n")
            except EOFError:
                self._assume("the gzip file is cut short; what it holds is used")

    def _rows(self) -> list[Row]:
        rows: list[Row] = []
        torn = 0
        for number, line in self._past_header(self._lines()):
            torn = 0
            try:
                if row := self._format.row(number, line):
                    rows.append(row)
            except ValueError as error:
                self._bad_line(number, error)
                torn = number if isinstance(error, Torn) else 0
            if len(self._problems) > _MAX_PROBLEMS or len(rows) > MAX_REQUESTS:
                return rows
        if torn and rows:  # its writer was stopped, or is still at work
            self._problems.pop()
            self._assume(f"the last line, {torn}, is incomplete and left out")
        return rows

    def _past_header(self, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        """Settle the format, and give the lines that hold requests."""
        top = list(islice(lines, _LINES_ABOVE_HEADER))
        if top and top[0][1].lstrip().startswith("["):
            raise self._error("this is a JSON list; `jq -c '.[]'` puts one request on each line", 1)
        if not top or any(line.lstrip().startswith("{") for _, line in top):
            return chain(top, lines)
        for index, (number, line) in enumerate(top):
            with suppress(ValueError):
                if table := Csv.under(line):
                    self._check_header(table, number)
                    self._format = table
                    return chain(top[index + 1 :], lines)
        raise self._error(
            "expected a JSON object on each line, or CSV under a header such as "
            "timestamp,input_length,output_length",
            top[0][0],
        )

    def _check_header(self, table: Csv, number: int) -> None:
        for choices in (["output_length"], ["timestamp", "session_id"]):
            if not table.columns.keys() & choices:
                raise self._error(f"the header needs a column named {' or '.join(choices)}", number)

    def _block_size(self, rows: Sequence[Row]) -> int:
        hashed = [row for row in rows if row.hash_ids]
        size = blocks.block_size(hashed)
        for row in islice((row for row in hashed if not blocks.fits(row, size)), _MAX_PROBLEMS):
            needed = blocks.blocks_in(row.input_length, size)
            self._bad_line(
                row.line,
                f"{row.input_length} tokens are {needed} blocks of {size}, and "
                f"{self._format.columns['hash_ids'].name} has {len(row.hash_ids)}",
            )
        return size

    def _settle_blocks(self, rows: Sequence[Row], size: int) -> None:
        # In Mooncake's format, a prompt of less than a block needs no id.
        shortest = BLOCK_TOKENS if "hash_ids" in self._format.columns else 0
        bare = [row for row in rows if not row.hash_ids and row.input_length >= shortest]
        if size != BLOCK_TOKENS:
            self._assume(
                f"each block id stands for {size} tokens; "
                f"only whole blocks of {BLOCK_TOKENS} are cached here"
            )
            for row in rows:
                row.hash_ids = blocks.resized(row, size)
        if bare:
            blocks.make_up_ids(bare)
            sessions = any(row.session_id is not None for row in bare)
            self._assume(
                f"{len(bare)} requests have no block hashes, so their prompts share nothing"
                + (", except that a turn extends its session's last one" if sessions else "")
            )

    def _scales(self, rows: Sequence[Row], size: int) -> tuple[float, float]:
        """The milliseconds in one unit of the timestamps, and in one of the delays."""
        columns = self._format.columns
        times = [row.timestamp for row in rows if row.timestamp is not None]
        dated = [row for row in rows if row.dated]
        if dated and len(dated) < len(times):
            raise self._error(
                "some times are dates and some are numbers; make them alike", dated[0].line
            )
        counted = "" if dated or not times else self._unit_of_times(rows, times, size)
        pauses = columns["delay"].unit if "delay" in columns else "ms"
        if self._time_unit and not counted and pauses:
            raise self._error("its times need no unit; leave out --time-unit")
        if not pauses:
            pauses = self._time_unit or counted or "ms"
            if not self._time_unit and (pauses != "ms" or max(row.delay for row in rows) < 1000):
                self._assume(_read_as(columns["delay"].name, pauses))
        return units.MILLISECONDS[counted or "s"], units.MILLISECONDS[pauses]

    def _unit_of_times(self, rows: Sequence[Row], times: Sequence[float], size: int) -> str:
        columns = self._format.columns
        if given := self._time_unit or columns["timestamp"].unit:
            return given
        if any(row.version for row in rows):
            return "ms"
        mooncake = (
            isinstance(self._format, JsonLines) and "hash_ids" in columns and size == BLOCK_TOKENS
        )
        unit = units.likely_unit(times, mooncake)
        gap = units.mean_gap(times) * units.MILLISECONDS[unit]
        if gap and not (mooncake and unit == "ms" and gap >= 10):
            rate = f", which gives {1000 / gap:.4g} requests a second"
            self._assume(_read_as(columns["timestamp"].name, unit, rate))
        return unit


def _read_as(name: str, unit: str, consequence: str = "") -> str:
    return f"{name} is read as {units.NAMES[unit]}{consequence}; if it is not, give --time-unit"
