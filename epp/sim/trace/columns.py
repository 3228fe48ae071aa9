"""The names that traces give to their fields, as CSV headers or as JSON keys."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

# In lower case and without punctuation. Of two in one file, the earlier one here is taken.
_NAMES = {
    "timestamp": "timestamp arrivaltime arrivaltimestamp arrivedat arrival starttime requesttime "
    "createdat datetime time ts",
    "input_length": "inputlength inputlen inputtokens numinputtokens contexttokens prompttokens "
    "numprompttokens promptlength promptlen requesttokens prefilltokens numprefilltokens isl",
    "output_length": "outputlength outputlen outputtokens numoutputtokens generatedtokens "
    "completiontokens responsetokens responselength decodetokens numdecodetokens osl",
    "hash_ids": "hashids blockhashes blockhashids blockids hashes",
    "session_id": "sessionid conversationid session",
    "delay": "delay pause thinktime",
    "version": "version",
}
_UNITS = {
    "": ("", "utc"),
    "s": ("s", "sec", "secs", "seconds"),
    "ms": ("ms", "millis", "milliseconds"),
    "us": ("us", "micros", "microseconds"),
    "ns": ("ns", "nanos", "nanoseconds"),
}


@dataclass(frozen=True)
class Column:
    """Where a file keeps one field."""

    name: str
    """As the file spells it."""
    unit: str
    """Of a time, if the name gives one, as `arrival_ms` does."""


@lru_cache(maxsize=64)
def find_columns(names: Sequence[str]) -> dict[str, Column]:
    """The fields that are among these names."""
    plain = {re.sub(r"[^a-z0-9]", "", name.lower().replace("µ", "u")): name for name in names}
    found: dict[str, Column] = {}
    for field, usual in _NAMES.items():
        units = _UNITS if field in ("timestamp", "delay") else {"": ("",)}
        for stem in usual.split():
            for unit, endings in units.items():
                for ending in endings:
                    if name := plain.get(stem + ending):
                        found.setdefault(field, Column(name, unit))
    if "requesttokens" in plain and (time := found.get("timestamp")):  # BurstGPT counts seconds
        found["timestamp"] = Column(time.name, time.unit or "s")
    return found
