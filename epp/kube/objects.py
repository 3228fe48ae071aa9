"""What routing needs from each kind of object. One that cannot be used raises ValueError."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError

from epp.api import Endpoint, LabelSelector, RewriteRule
from epp.files.validation import describe

M = TypeVar("M", bound=BaseModel)
POOL_GROUP = "inference.networking.k8s.io"
_POOL_KIND = "InferencePool"
_ACTIVE_PORTS = ("llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")
Document = dict[str, Any]


@dataclass(frozen=True)
class PoolSpec:
    """Which pods make a pool, and on which ports and protocol they serve."""

    selector: str
    ports: tuple[int, ...]
    protocol: str = "http"
    labels: Mapping[str, str] = field(default_factory=dict)
    """The InferencePool's own, by which objectives select it."""


@dataclass(frozen=True, slots=True)
class Pod:
    """What routing needs of a pod."""

    ip: str
    """Empty unless the pod is ready."""
    labels: Mapping[str, str]
    active_ports: frozenset[str] | None
    hostname: str
    node_ip: str

    def endpoints(self, name: str, namespace: str, ports: tuple[int, ...]) -> Iterator[Endpoint]:
        for rank, port in enumerate(ports if self.ip else ()):
            if self.active_ports is None or str(port) in self.active_ports:
                yield Endpoint(
                    f"{name}-rank-{rank}",
                    self.ip,
                    port,
                    namespace,
                    self.labels,
                    pod=name,
                    hostname=self.hostname,
                    node_ip=self.node_ip,
                )


@dataclass(frozen=True)
class Objective:
    """An InferenceObjective: a priority, and the pools in which it holds."""

    priority: int
    pools: frozenset[tuple[str, str]]
    """The name and group of each pool that it refers to."""
    selector: LabelSelector | None

    def applies_to(self, pool: str, group: str, labels: Mapping[str, str] | None) -> bool:
        """`labels` are the InferencePool's own, or None if there is no such object."""
        if (pool, group) in self.pools:
            return True
        return self.selector is not None and labels is not None and self.selector.matches(labels)


@dataclass(frozen=True)
class Rewrite:
    """An InferenceModelRewrite's rules, with its age, which orders it among the others."""

    created: str
    rules: list[RewriteRule]


class _Selector(msgspec.Struct, rename="camel"):
    """An InferencePool's `spec.selector`."""

    match_labels: Annotated[dict[str, str], msgspec.Meta(min_length=1)]


class _Port(msgspec.Struct):
    """An item of an InferencePool's `spec.targetPorts`."""

    number: Annotated[int, msgspec.Meta(ge=1, le=65535)]


class _Pool(msgspec.Struct, rename="camel"):
    """An InferencePool's `spec`."""

    selector: _Selector
    target_ports: Annotated[list[_Port], msgspec.Meta(min_length=1)]
    app_protocol: str = ""


class _PoolRef(msgspec.Struct):
    """A pool that an object belongs to."""

    name: str
    group: str = POOL_GROUP
    kind: str = _POOL_KIND


class _Objective(msgspec.Struct, rename="camel"):
    """An InferenceObjective's `spec`, of either version."""

    priority: int | None = None
    pool_ref: _PoolRef | None = None
    pool_refs: list[_PoolRef] | None = None
    pool_selector: Document | None = None


class _Rewrite(msgspec.Struct, rename="camel"):
    """An InferenceModelRewrite's `spec`."""

    pool_ref: _PoolRef
    rules: list[Document] = []


def read_pool(document: Document) -> PoolSpec:
    spec = msgspec.convert(document.get("spec"), _Pool)
    return PoolSpec(
        ",".join(f"{key}={value}" for key, value in sorted(spec.selector.match_labels.items())),
        tuple(dict.fromkeys(port.number for port in spec.target_ports)),
        spec.app_protocol or "http",
        document["metadata"].get("labels") or {},
    )


def read_pod(document: Document) -> Pod:
    metadata, status = document["metadata"], document.get("status") or {}
    conditions = status.get("conditions") or ()
    ready = any(c.get("type") == "Ready" and c.get("status") == "True" for c in conditions)
    # An old kubelet leaves a finished pod Ready, with an IP that another pod may have by now.
    ready &= status.get("phase") not in ("Succeeded", "Failed")
    annotations = metadata.get("annotations") or {}
    listed = next((annotations[key] for key in _ACTIVE_PORTS if key in annotations), None)
    return Pod(
        status.get("podIP", "") if ready else "",
        metadata.get("labels") or {},
        None if listed is None else frozenset(port.strip() for port in listed.split(",")),
        (document.get("spec") or {}).get("hostname", ""),
        status.get("hostIP", ""),
    )


def read_objective(document: Document) -> Objective:
    """One that names no pool is no error: that is how v1 shows an object with a `poolRef`."""
    spec = msgspec.convert(document.get("spec"), _Objective)
    refs = [ref for ref in spec.pool_refs or () if ref.kind == _POOL_KIND]
    if spec.pool_ref:
        refs.append(spec.pool_ref)
    selector = None
    if spec.pool_selector is not None:
        selector = _validated(LabelSelector, spec.pool_selector, "poolSelector")
        if not (selector.match_labels or selector.match_expressions):
            raise ValueError("poolSelector is empty; give it matchLabels or matchExpressions")
    return Objective(spec.priority or 0, frozenset((r.name, r.group) for r in refs), selector)


def read_rewrite(pool: str, group: str, document: Document) -> Rewrite | None:
    spec = msgspec.convert(document.get("spec"), _Rewrite)
    if (spec.pool_ref.name, spec.pool_ref.group) != (pool, group):
        return None
    rules = [_validated(RewriteRule, rule) for rule in spec.rules]
    return Rewrite(document["metadata"]["creationTimestamp"], rules)


def _validated(model: type[M], data: Document, *at: str) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        error = failure.errors()[0]
        where = ".".join(map(str, (*at, *error["loc"])))
        raise ValueError(f"{where}: {describe(error)}") from None
