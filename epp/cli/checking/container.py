"""What a kubelet would give a container: its command line, its variables and its mounted files."""

import os
import re
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from posixpath import join, normpath
from typing import Any

from epp.files.documents import Block

from .files import Manifest, entries, section

_REFERENCE = re.compile(r"\$\$|\$\(([\w.-]+)\)")


@dataclass(frozen=True)
class Value:
    """A key's text in a ConfigMap or a Secret, or an argument, and the object that holds it."""

    text: str
    holder: Manifest


class Container:
    """One container of a workload, filled in from the ConfigMaps and Secrets among `manifests`."""

    def __init__(self, workload: Manifest, spec: Block, manifests: Sequence[Manifest]) -> None:
        self.workload, self.spec = workload, spec
        self._manifests = manifests
        self.variables: dict[str, str] = {}
        self.unknown_variables: set[str] = set()
        """Those whose values are not in the manifests, nor in this process's environment."""
        self.unknown_sources: list[str] = []
        """The ConfigMaps and Secrets under `envFrom` that are not in the manifests."""
        self.files: dict[str, Value] = {}
        """By their paths in the container."""
        self.mounts: dict[str, bool] = {}
        """For each mount's path, whether `files` has all that is there."""
        self._read_variables()
        for mount in entries(spec, "volumeMounts"):
            self._mount(mount)
        self.command = [self._expanded(word) for word in self.words("command")]
        self.arguments = [self._expanded(word) for word in self.words("args")]

    def words(self, key: str) -> list[str]:
        """`command` or `args`, as written."""
        found = self.spec.get(key)
        return list(map(_text, found)) if isinstance(found, list) else []

    def knows(self, path: str) -> bool:
        """Whether the manifests say what is at a path, if only that nothing is."""
        path = absolute(path)
        above = [mount for mount in self.mounts if f"{path}/".startswith(f"{mount}/")]
        return bool(above) and self.mounts[max(above, key=len)]

    def may_have(self, variable: str) -> bool:
        """Whether a variable may be set in the pod, to a value that is not known here."""
        if not variable or variable in self.variables:
            return False
        return variable in self.unknown_variables or bool(self.unknown_sources)

    def _expanded(self, text: str) -> str:
        """With `$(NAME)` filled in. As in Kubernetes, one that is not set stays as it is."""
        return _REFERENCE.sub(lambda m: self.variables.get(m[1], m[0]) if m[1] else "$", text)

    def _read_variables(self) -> None:
        for source in entries(self.spec, "envFrom"):
            kind, key = _kind_and_key(source, "configMapRef", "secretRef")
            name = section(source, key).get("name")
            if (data := self._data(kind, name)) is None:
                self.unknown_sources.append(f"{kind}/{name}")
            for variable, value in (data or {}).items():
                self.variables[_text(source.get("prefix")) + variable] = value.text
        for entry in entries(self.spec, "env"):
            variable, value_from = _text(entry.get("name")), section(entry, "valueFrom")
            text = self._look_up(value_from) if value_from else _text(entry.get("value"))
            if text is None:
                text = os.environ.get(variable)
            if text is None:
                self.unknown_variables.add(variable)
            else:
                self.variables[variable] = text if value_from else self._expanded(text)

    def _look_up(self, source: Block) -> str | None:
        if field := section(source, "fieldRef").get("fieldPath"):
            namespace = self.workload.namespace or "default"
            return namespace if field == "metadata.namespace" else f"{self.workload.name}-0-0"
        kind, key = _kind_and_key(source, "configMapKeyRef", "secretKeyRef")
        reference = section(source, key)
        value = (self._data(kind, reference.get("name")) or {}).get(_text(reference.get("key")))
        return value.text if value else None

    def _mount(self, mount: Block) -> None:
        at, inner = absolute(_text(mount.get("mountPath"))), _text(mount.get("subPath"))
        volumes = entries(pod_spec(self.workload), "volumes")
        volume = next((v for v in volumes if v.get("name") == mount.get("name")), Block())
        sources = entries(section(volume, "projected"), "sources") or [volume]
        contents = [self._files_of(source) for source in sources]
        self.mounts[at] = None not in contents
        for files in filter(None, contents):
            for name, value in files.items():
                if not inner or f"{name}/".startswith(f"{inner}/"):
                    self.files[absolute(f"{at}/{name.removeprefix(inner)}")] = value

    def _files_of(self, source: Block) -> dict[str, Value] | None:
        kind, key = _kind_and_key(source, "configMap", "secret")
        reference = section(source, key)
        data = self._data(kind, reference.get("name") or reference.get("secretName"))
        if data is None or not (items := entries(reference, "items")):
            return data
        paths = {_text(item.get("path")): _text(item.get("key")) for item in items}
        return {path: data[key] for path, key in paths.items() if key in data}

    def _data(self, kind: str, name: object) -> dict[str, Value] | None:
        """The keys of a ConfigMap or a Secret, or None if it is not in the manifests."""
        for found in self._manifests:
            if (found.kind, found.name) == (kind, name) and found.may_be_in(
                self.workload.namespace
            ):
                return {key: Value(text, found) for key, text in _texts(found)}
        return None


def pod_spec(workload: Manifest) -> Block:
    """That of a Pod, or of anything with a pod template. It is empty for other kinds."""
    keys = ("spec",) if workload.kind == "Pod" else ("spec", "template", "spec")
    return section(workload.document, *keys)


def absolute(path: str) -> str:
    """A path from the container's root, which is its working directory. `..` cannot leave it."""
    return normpath(join("/", path.lstrip("/")))


def _kind_and_key(source: Block, config_map_key: str, secret_key: str) -> tuple[str, str]:
    return ("Secret", secret_key) if secret_key in source else ("ConfigMap", config_map_key)


def _texts(holder: Manifest) -> Iterator[tuple[str, str]]:
    secret = holder.kind == "Secret"
    encoded, plain = ("data", "stringData") if secret else ("binaryData", "data")
    for key, value in section(holder.document, encoded).items():
        with suppress(ValueError):  # the API server will refuse it
            yield key, b64decode(_text(value)).decode(errors="replace")
    for key, value in section(holder.document, plain).items():
        yield key, _text(value)


def _text(value: Any) -> str:
    """Text stays the object that it is, since it may know its line."""
    return value if isinstance(value, str) else "" if value is None else str(value)
