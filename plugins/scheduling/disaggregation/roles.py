"""Filters on the label that says which stages an endpoint runs."""

from typing import ClassVar

from epp.api import ROLE_LABEL, Endpoints, Filter, Request


class _RoleFilter(Filter):
    """The base of the filters that go by the label llm-d.ai/role."""

    roles: ClassVar[tuple[str | None, ...]]

    def filter(self, request: Request, endpoints: Endpoints) -> Endpoints:
        return [e for e in endpoints if e.labels.get(ROLE_LABEL) in self.roles]


class DecodeFilter(_RoleFilter):
    """Keep endpoints whose llm-d.ai/role includes decode, and those without that label."""

    roles = (None, "decode", "prefill-decode", "both", "encode-prefill-decode")


class PrefillFilter(_RoleFilter):
    """Keep endpoints whose llm-d.ai/role includes prefill."""

    roles = ("prefill", "encode-prefill", "prefill-decode", "both", "encode-prefill-decode")


class EncodeFilter(_RoleFilter):
    """Keep endpoints whose llm-d.ai/role includes encode."""

    roles = ("encode", "encode-prefill", "encode-prefill-decode")
