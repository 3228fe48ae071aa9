"""The base of every settings model, and the Go spellings of time and size."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    WithJsonSchema,
    model_validator,
)
from pydantic.alias_generators import to_camel

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_DURATION_PART = r"(\d+(?:\.\d*)?|\.\d+)(ns|us|µs|ms|s|m|h)"
_MULTIPLES = {
    "": 1,
    **{unit: 1000**power for power, unit in enumerate("kMGTPE", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)},
}


def parse_duration(value: object) -> float:
    text = str(value).strip()
    if text == "0":
        return 0.0
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise ValueError("expected a duration with its unit and no sign, such as 50ms or 1m30s")
    return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_DURATION_PART, text))


def format_duration(seconds: float) -> str:
    amount, unit = (seconds * 1000, "ms") if 0 < seconds < 1 else (seconds, "s")
    return f"{amount:.6f}".rstrip("0").rstrip(".") + unit


def _format_quantity(amount: int) -> int | str:
    for unit in ("Gi", "Mi"):
        if amount and amount % _MULTIPLES[unit] == 0:
            return f"{amount // _MULTIPLES[unit]}{unit}"
    return amount


def _parse_quantity(value: object) -> int:
    found = re.fullmatch(r"(\d+\.?\d*(?:[eE]\d{1,2})?)([A-Za-z]*?)B?", str(value).strip())
    if not found or found[2] not in _MULTIPLES:
        raise ValueError("expected a quantity with no sign, such as 1000, 1k, 500M or 1Gi")
    return int(Decimal(found[1]) * _MULTIPLES[found[2]])


Duration = Annotated[
    float,
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration),
    WithJsonSchema({"type": "string", "format": "go-duration"}),
]
"""Seconds, written as `50ms` or `1m30s`."""

Quantity = Annotated[
    int,
    BeforeValidator(_parse_quantity),
    PlainSerializer(_format_quantity),
    WithJsonSchema({"type": ["string", "number"], "format": "quantity"}),
]
"""A count or a size, written as `1000`, `1k` or `1Gi`."""

Port = Annotated[int, Field(ge=0, le=65535)]
"""A port to listen on. 0 takes a free one."""


class Params(BaseModel):
    """A plugin's parameters: `queue_limit` here is `queueLimit`, in any case, in YAML."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _match_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = {f.alias.lower(): f.alias for f in cls.model_fields.values() if f.alias}
        matched = {}
        for key, value in data.items():
            alias = known.get(str(key).lower(), key)
            if alias in matched:
                raise ValueError(f"{key} is given twice, in different cases; remove one")
            # As in Go, a key without a value leaves the default.
            if value is not None or alias not in known.values():
                matched[alias] = value
        return matched
