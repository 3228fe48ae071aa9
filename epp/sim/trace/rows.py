"""Reads the lines of a trace file, JSON or CSV, into rows whose units are not yet known."""

import csv
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest

from .columns import Column, find_columns

Length = Annotated[int, Meta(ge=0, le=1 << 24)]
Time = Annotated[float, Meta(ge=0, le=1e19)]
_TYPES: dict[str, tuple[Any, str]] = {
    "timestamp": (Time | None, "a number from 0 up, or a time such as 2024-05-10 13:45:00.25"),
    "input_length": (Length, f"a whole number of tokens, up to {1 << 24}"),
    "output_length": (Length, f"a whole number of tokens, up to {1 << 24}"),
    "hash_ids": (tuple[int, ...], "a list of ids"),
    "session_id": (str | int, "a name or a number"),
    "delay": (Time, "a number from 0 up"),
    "version": (int, "1"),
}
_GROUPED = re.compile(
    r"[1-9]\d{0,2}(?P<mark>[,.'\u2019\s])\d{3}(?P<more>(\1\d{3})*)(?P<fraction>(?!\1)[.,]\d+)?"
)
_BLOCK_ID = re.compile(r"""[^\s,;|\[\](){}"']+""")


class Row(Struct, gc=False):
    """One request, in its file's units."""

    line: int
    input_length: int
    output_length: int
    timestamp: float | None = None
    dated: bool = False
    """The file gave a date and a time, and `timestamp` is in seconds."""
    hash_ids: Sequence[int] = ()
    session_id: str | int | None = None
    delay: float = 0
    version: int | None = None


class Torn(ValueError):
    """A line that may have been cut short."""


class JsonLines:
    """A JSON object to a line."""

    def __init__(self) -> None:
        self.columns: dict[str, Column] = {}
        """Those seen so far."""

    def row(self, number: int, line: str) -> Row | None:
        try:
            values = msgspec.json.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            kind = ValueError if line.rstrip().endswith("}") else Torn
            raise kind(str(error)) from None
        if not isinstance(values, dict):
            raise ValueError("expected one JSON object")
        columns = find_columns(tuple(values))
        self.columns |= columns
        return _row(number, columns, {field: values[c.name] for field, c in columns.items()})


class Csv:
    """The lines under a header."""

    def __init__(self, header: str, delimiter: str) -> None:
        self._delimiter = delimiter
        self._names = self._cells(header)
        self.columns = find_columns(tuple(self._names))

    @classmethod
    def under(cls, line: str) -> "Csv | None":
        """None unless that line is a header, which names at least the prompt's length."""
        tables = (cls(line, delimiter) for delimiter in ",;\t|")
        return next((t for t in tables if "input_length" in t.columns and len(t.columns) > 1), None)

    def row(self, number: int, line: str) -> Row | None:
        cells = self._cells(line)
        if not any(cells) or cells == self._names:  # files that were joined repeat the header
            return None
        if any(cells[len(self._names) :]):
            raise ValueError(f"it has {len(cells)} cells, and the header {len(self._names)}")
        named = dict(zip(self._names, cells, strict=False))
        if line.count('"') % 2 or any(c.name not in named for c in self.columns.values()):
            raise Torn("it ends before its last cell does")
        values = {field: self._plain(field, named[c.name]) for field, c in self.columns.items()}
        return _row(number, self.columns, values)

    def _cells(self, line: str) -> list[str]:
        reader = csv.reader([line], delimiter=self._delimiter, skipinitialspace=True)
        try:
            return [cell.strip() for cell in next(reader)]
        except csv.Error as error:
            raise ValueError(str(error)) from None

    def _plain(self, field: str, cell: str) -> str:
        """A number as a spreadsheet writes it, less its thousands marks, with a decimal point."""
        if field in ("hash_ids", "session_id"):
            return cell
        if field.endswith("length") and self._delimiter != ",":
            decimal_marks = ""  # counts are whole, so 1.100 and 1,100 are both 1100
        else:
            decimal_marks = "." if self._delimiter == "," else ".,"
        grouped = _GROUPED.fullmatch(cell)
        if grouped and (
            grouped["more"] or grouped["fraction"] or grouped["mark"] not in decimal_marks
        ):
            cell = cell.replace(grouped["mark"], "")
        return cell.replace(",", ".")


def _row(number: int, columns: dict[str, Column], values: dict[str, Any]) -> Row:
    fields: dict[str, Any] = {}
    for field, value in values.items():
        if value is None or value == "":
            continue
        kind, expected = _TYPES[field]
        try:
            if field == "hash_ids":
                fields[field] = _block_ids(value)
            elif field == "timestamp" and isinstance(value, str) and _is_date(value):
                fields[field], fields["dated"] = _seconds(value), True
            else:
                fields[field] = msgspec.convert(value, kind, strict=False)
        except (msgspec.ValidationError, ValueError):
            name = columns[field].name
            raise ValueError(f"{name} is {str(value)[:40]!r}, and should be {expected}") from None
    for field in ("input_length", "output_length"):
        if field not in fields:
            raise Torn(f"it has no {columns[field].name if field in columns else field}")
    if "timestamp" not in fields and "session_id" not in fields:
        raise ValueError("it has no timestamp, and no session_id")
    if fields.get("version", 1) != 1:
        raise ValueError(f"this release reads version 1, not {fields['version']}")
    return Row(number, **fields)


def _block_ids(value: object) -> tuple[int, ...]:
    ids = _BLOCK_ID.findall(value) if isinstance(value, str) else value
    try:
        return msgspec.convert(ids, tuple[int, ...], strict=False)
    except msgspec.ValidationError:
        names = msgspec.convert(ids, list[str])
        return tuple(int(n) if n.isdecimal() else xxh3_64_intdigest(n.encode()) for n in names)


def _is_date(text: str) -> bool:
    return bool(re.match(r"\d{4}[-/]\d\d[-/]", text))


def _seconds(text: str) -> float:
    moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
