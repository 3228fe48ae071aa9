"""Reads the InferencePools, objectives and rewrites in the manifests as the pickers would."""

from collections.abc import Sequence

from epp.kube import objects
from epp.kube.discovery import OBJECTIVES, POOLS, PROTOCOLS, REWRITES

from .files import Manifest, section
from .pickers import Picker

_WATCHED = {
    "InferencePool": [POOLS],
    "InferenceObjective": OBJECTIVES,
    "InferenceModelRewrite": REWRITES,
}


def check_pool_objects(pickers: Sequence[Picker], manifests: Sequence[Manifest]) -> None:
    pools = [each for each in manifests if each.kind == "InferencePool"]
    serving = [picker for picker in pickers if isinstance(picker.pool, str)]
    for picker in serving:
        _check_pool(picker, pools)
    if any(picker.errors or picker.undecided for picker in pickers if not picker.pool):
        return  # one of them may be the picker that an object is meant for
    for each in manifests:
        if each.kind in ("InferenceObjective", "InferenceModelRewrite"):
            try:
                _check_version(each)
                if not [picker for picker in serving if _applies(each, picker, pools)]:
                    each.file.warnings.append(each.problem(_why_unused(serving)))
            except ValueError as error:
                pickers[0].add(each.file, each.problem(f"would be ignored: {error}"), is_error=True)
        elif each.kind == "InferenceModel":
            message = (
                "this kind is not read; write an InferenceObjective or an InferenceModelRewrite"
            )
            pickers[0].add(each.file, each.problem(message), is_error=True)


def _check_pool(picker: Picker, pools: Sequence[Manifest]) -> None:
    if not (pool := _pool_of(picker, pools)):
        picker.unchecked.append(f"the InferencePool {picker.pool} is not in these files")
        return
    try:
        _check_version(pool)
        if (protocol := objects.read_pool(pool.document).protocol) not in PROTOCOLS:
            raise ValueError(f"appProtocol is {protocol}; set it to {' or '.join(PROTOCOLS)}")
    except ValueError as error:
        picker.add(pool.file, pool.problem(f"cannot be served: {error}"), is_error=True)


def _pool_of(picker: Picker, pools: Sequence[Manifest]) -> Manifest | None:
    named = [pool for pool in pools if pool.name == picker.pool and _in_reach(pool, picker)]
    return next(filter(_is_watched, named), named[0] if named else None)


def _in_reach(manifest: Manifest, picker: Picker) -> bool:
    """Where the install chooses the picker's namespace, any may be the one."""
    namespace = picker.settings.pool_namespace if picker.settings else ""
    open_choice = namespace == "default" and not picker.container.workload.namespace
    return open_choice or manifest.may_be_in(namespace)


def _versions(kind: str) -> list[str]:
    return [f"{resource.group}/{resource.version}" for resource in _WATCHED[kind]]


def _is_watched(manifest: Manifest) -> bool:
    return manifest.document.get("apiVersion") in _versions(manifest.kind)


def _check_version(manifest: Manifest) -> None:
    if not _is_watched(manifest):
        given, wanted = manifest.document.get("apiVersion"), " or ".join(_versions(manifest.kind))
        raise ValueError(f"apiVersion {given} is not watched; write {wanted}")


def _applies(manifest: Manifest, picker: Picker, pools: Sequence[Manifest]) -> bool:
    """Whether an objective or a rewrite may hold for the picker. Raises ValueError if it is bad."""
    if not (picker.settings and _in_reach(manifest, picker)):
        return False
    name, group = str(picker.pool), picker.settings.pool_group
    if manifest.kind == "InferenceModelRewrite":
        created = manifest.document | {"metadata": {"creationTimestamp": ""}}
        return objects.read_rewrite(name, group, created) is not None
    objective = objects.read_objective(manifest.document)
    if pool := _pool_of(picker, pools):
        labels = {key: _label(value) for key, value in section(pool.metadata, "labels").items()}
        return objective.applies_to(name, group, labels)
    return bool(objective.selector) or objective.applies_to(name, group, None)


def _label(value: object) -> str:
    return "" if value is None else str(value)


def _why_unused(serving: Sequence[Picker]) -> str:
    if not serving:
        return "has no effect: only a picker that serves an InferencePool reads it"
    names = ", ".join(sorted({str(picker.pool) for picker in serving}))
    return f"has no effect on the pool {names}; check its namespace and the pools it names"
