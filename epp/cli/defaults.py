"""Shows a setting's default as a user would write it."""

import json
from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo


def format_default(field: FieldInfo) -> str:
    """Empty if it has none worth showing."""
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    if default in (None, "", [], {}):
        return ""
    # The adapter knows, for one, that a duration is written with its unit.
    annotated: Any = Annotated[field.annotation, *field.metadata, None]
    value = TypeAdapter(annotated).dump_python(
        default, mode="json", by_alias=True, exclude_none=True
    )
    return value if isinstance(value, str) else json.dumps(value)
