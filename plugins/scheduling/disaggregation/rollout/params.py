"""The parameters of the rollout screener."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from epp.api import Params, SelectorText

Text = Annotated[str, StringConstraints(min_length=1)]
HeaderName = Annotated[str, StringConstraints(pattern=r"^[\w.-]+$", to_lower=True)]


class Scope(Params):
    """The pods that are counted."""

    label_selector: SelectorText = Field(min_length=1)
    """As kubectl spells it. The pods are in the pool's namespace, but need not be in the pool."""


class Gating(Params):
    """Which revisions get requests, and how many."""

    mode: Literal["sum", "max-role", "disabled"]
    """A revision weighs its ready pods of every role, or of the most numerous one."""
    required_roles: list[Text] = Field(default=[])
    """A revision gets requests only while it has a ready pod of each."""
    revision_label_key: Text = "disaggregatedset.x-k8s.io/revision"
    """The label that holds a pod's revision."""
    role_label_key: Text = "disaggregatedset.x-k8s.io/role"
    """The label that holds a pod's role."""
    revision_header_name: HeaderName = "x-llm-d-disagg-revision"
    """On a request, the revision that it must use. On a response, the one that it used."""
    disable_coordination: bool = False
    """Draw for each request alone, even if it has the id of another."""

    @model_validator(mode="after")
    def _roles_fit(self) -> Self:
        if self.mode != "disabled" and not self.required_roles:
            raise ValueError(f"{self.mode} needs requiredRoles, such as [prefill, decode]")
        if len(set(self.required_roles)) < len(self.required_roles):
            raise ValueError("requiredRoles has a role twice; remove one")
        return self


class HeaderSelector(Params):
    """A header that carries a label's value from one stage's response to the next's request."""

    name: str = ""
    """For the config's reader."""
    header_name: HeaderName
    """It is set on the response."""
    label_key: Text
    """The label whose value it carries."""
    mode: Literal["strict", "prefer"]
    """With strict, a request that has the header goes only to endpoints with that value."""


class RolloutParams(Params):
    """The parameters of disaggregatedset-rollout-screener."""

    scope: Scope
    """The pods that are counted."""
    revision_gating: Gating
    """Which revisions get requests, and how many."""
    header_selectors: list[HeaderSelector] = Field(default=[])
    """More headers like the revision's, for any label."""
