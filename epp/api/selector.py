"""Kubernetes label selectors, as parameters."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field, model_validator

from .params import Params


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

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            rule.holds(labels) for rule in self.match_expressions
        )
