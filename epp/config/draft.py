"""An editable copy of a document, whose every part remembers where the user wrote it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from epp.files.validation import KeyPath, Report, find_key, fold, read_key

_DROPPED = object()  # holds a list entry's place, so that those after it keep their index


class Written(NamedTuple):
    """A value, and where the user wrote it."""

    value: Any
    at: KeyPath


class Draft(dict[str, Any]):
    """A mapping whose keys match in any case. Parts of the wrong shape are left for validation."""

    def __init__(self, at: KeyPath, **items: Any) -> None:
        super().__init__(items)
        self.at = at
        self._moved: dict[str, KeyPath] = {}

    def where(self, key: str) -> KeyPath:
        key = find_key(self, key) or key
        return self._moved.get(key, (*self.at, key))

    def read(self, key: str) -> Any:
        return read_key(self, key)

    def text(self, key: str) -> str:
        value = self.read(key)
        return str(value) if isinstance(value, str | int | float) else ""

    def take(self, key: str) -> Written | None:
        """Remove a key. One without a value counts as absent."""
        at = self.where(key)
        value = self.pop(find_key(self, key) or key, None)
        return None if value is None else Written(value, at)

    def put(self, key: str, value: Any, at: KeyPath) -> None:
        key = find_key(self, key) or key
        self[key], self._moved[key] = value, at

    def offer(self, key: str, value: Any, at: KeyPath) -> bool:
        """Set a key unless it has a value, and say whether it was set."""
        if absent := self.read(key) is None:
            self.put(key, value, at)
        return absent

    def section(self, key: str) -> "Draft":
        """The mapping under a key, which is added if absent."""
        self.offer(key, Draft(self.where(key)), self.where(key))
        found = self.read(key)
        return found if isinstance(found, Draft) else Draft(self.where(key))

    def entries(self, key: str) -> list["Draft"]:
        found = self.read(key)
        return [e for e in found if isinstance(e, Draft)] if isinstance(found, list) else []

    def append(self, key: str, entry: "Draft") -> None:
        self.offer(key, [], self.where(key))
        if isinstance(found := self.read(key), list):
            found.append(entry)

    def drop(self, key: str, entry: "Draft") -> None:
        found = self.read(key)
        found[:] = [_DROPPED if each is entry else each for each in found]

    def remove(self, path: KeyPath) -> None:
        node: Any = self
        for step in path[:-1]:
            node = node.read(str(step)) if isinstance(node, Draft) else _item(node, step)
        if isinstance(node, Draft):
            node.take(str(path[-1]))
        elif isinstance(node, list):
            node[int(path[-1])] = _DROPPED

    def finish(self, report: Report) -> Any:
        """Plain data. From now on, the report traces its paths back to the user's."""
        origins: dict[KeyPath, KeyPath] = {}
        data = _plain(self, (), self.at, origins)
        report.origins.append(origins)
        return data


def editable(node: Any, at: KeyPath = ()) -> Any:
    if isinstance(node, list):
        return [editable(item, (*at, index)) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    draft = Draft(at)
    draft.update((key, editable(value, (*at, key))) for key, value in node.items())
    return draft


def walk(node: Any, at: KeyPath = ()) -> Iterator[Written]:
    """Every value of a document, parents first."""
    yield Written(node, at)
    if isinstance(node, list | dict):
        for step, value in enumerate(node) if isinstance(node, list) else node.items():
            yield from walk(value, (*at, step))


def _item(node: Any, index: str | int) -> Any:
    return node[index] if isinstance(node, list) and isinstance(index, int) else None


def _plain(node: Any, path: KeyPath, origin: KeyPath, origins: dict[KeyPath, KeyPath]) -> Any:
    origins[fold(path)] = node.at if isinstance(node, Draft) else origin
    if isinstance(node, Draft):
        return {k: _plain(v, (*path, k), node.where(k), origins) for k, v in node.items()}
    if isinstance(node, list):
        kept = [(was, item) for was, item in enumerate(node) if item is not _DROPPED]
        return [_plain(v, (*path, i), (*origin, was), origins) for i, (was, v) in enumerate(kept)]
    return node
