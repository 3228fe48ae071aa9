"""Kubernetes label selectors, as parameters."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from .params import Params

_KEY, _VALUE = r"[\w./-]+", r"[\w.-]*"
_COMMA_BETWEEN_TERMS = re.compile(r",(?![^()]*\))")
# The ways to write one requirement. Each pattern gives the key, then any values.
_TERMS = (
    (rf"({_KEY})()", "Exists"),
    (rf"!\s*({_KEY})()", "DoesNotExist"),
    (rf"({_KEY})\s*==?\s*({_VALUE})", "In"),
    (rf"({_KEY})\s*!=\s*({_VALUE})", "NotIn"),
    (rf"({_KEY})\s+in\s*\(([\w.\s,-]+)\)", "In"),
    (rf"({_KEY})\s+notin\s*\(([\w.\s,-]+)\)", "NotIn"),
)


class Requirement(Params):
    """One expression of a label selector."""

    key: str = Field(min_length=1)
    """The label."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """NotIn also holds where the label is absent."""
    values: list[str] = Field(default=[])
    """For In and NotIn."""

    @model_validator(mode="after")
    def _values_fit(self) -> Self:
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            need = "takes no values; remove them" if self.values else "needs values; list some"
            raise ValueError(f"{self.operator} {need}")
        return self

    def holds(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class LabelSelector(Params):
    """A Kubernetes label selector. An empty one matches everything."""

    match_labels: dict[str, str] = Field(default={})
    """Labels that an endpoint must have, with these values."""
    match_expressions: list[Requirement] = Field(default=[])
    """Further requirements, all of which must hold."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """From kubectl's spelling, such as `app=m,tier in (a,b),!canary`. Raises ValueError."""
        terms = _COMMA_BETWEEN_TERMS.split(text) if text.strip() else []
        return cls.model_validate({"matchExpressions": [_requirement(t.strip()) for t in terms]})

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            rule.holds(labels) for rule in self.match_expressions
        )


def _requirement(term: str) -> Requirement:
    for pattern, operator in _TERMS:
        if found := re.fullmatch(pattern, term, re.ASCII):
            values = [v.strip() for v in found[2].split(",")] if operator.endswith("In") else []
            return Requirement.model_validate(
                {"key": found[1], "operator": operator, "values": values}
            )
    raise ValueError(f"expected a selector such as app=m,tier in (a,b); correct {term[:80]!r}")


def _readable(text: str) -> str:
    LabelSelector.parse(text)
    return text


SelectorText = Annotated[str, AfterValidator(_readable)]
"""A parameter that `LabelSelector.parse` can read."""
