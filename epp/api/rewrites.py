"""A rule of an InferenceModelRewrite, in that resource's spelling."""

from typing import Literal

from pydantic import Field

from .params import Params


class ModelMatch(Params):
    type: Literal["Exact"] = "Exact"
    value: str = Field(min_length=1)


class Match(Params):
    model: ModelMatch


class Target(Params):
    model_rewrite: str = Field(min_length=1)
    weight: int | None = Field(default=None, ge=0, le=1_000_000)


class RewriteRule(Params):
    matches: list[Match] = Field(default_factory=list)
    """With none, it matches every model."""
    targets: list[Target] = Field(min_length=1)
