"""The files that are being checked, and the Kubernetes objects in them."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epp.api import ConfigError
from epp.files.documents import MAX_BYTES, Block, decode, parse_documents, read_text
from epp.files.problems import Problem


@dataclass
class CheckedFile:
    """A file from the command line, its documents, and what has been found wrong with them."""

    name: str
    documents: list[Any] = field(default_factory=list)
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    @property
    def source(self) -> str:
        return "<stdin>" if self.name == "-" else self.name


@dataclass
class Manifest:
    """One Kubernetes object."""

    file: CheckedFile
    document: Block

    @property
    def kind(self) -> str:
        return str(self.document["kind"])

    @property
    def metadata(self) -> Block:
        return section(self.document, "metadata")

    @property
    def name(self) -> str:
        return str(self.metadata.get("name", ""))

    @property
    def namespace(self) -> str:
        """Empty where it is left to the install."""
        return str(self.metadata.get("namespace") or "")

    def may_be_in(self, namespace: str) -> bool:
        return not namespace or self.namespace in ("", namespace)

    def problem(self, message: str, line: int = 0) -> Problem:
        place = line or self.document.line
        return Problem(self.file.source, place, f"{self.kind}/{self.name}", message)


def read_file(name: str) -> CheckedFile:
    file = CheckedFile(name)
    try:
        if name == "-":
            text = decode(sys.stdin.buffer.read(MAX_BYTES + 1), file.source)
        else:
            text = read_text(Path(name))
        file.documents = parse_documents(text, file.source)
        if name == "-" and not file.documents:
            file.errors.append(
                Problem(file.source, 0, "", "is empty; did the command before fail?")
            )
    except ConfigError as error:
        file.errors += error.problems
    return file


def manifests_in(file: CheckedFile, documents: list[Any]) -> Iterator[Manifest]:
    """The objects among a file's documents, with a List's items in place of the List."""
    for document in documents:
        if isinstance(document, Block) and isinstance(document.get("items"), list):
            yield from manifests_in(file, document["items"])
        elif isinstance(document, Block) and "kind" in document:
            yield Manifest(file, document)


def section(node: Any, *keys: str) -> Block:
    """The mapping at those keys. It is empty if there is none."""
    for key in keys:
        node = node.get(key) if isinstance(node, Block) else None
    return node if isinstance(node, Block) else Block()


def entries(node: Block, key: str) -> list[Block]:
    """The mappings in the list at that key."""
    found = node.get(key)
    return [each for each in found if isinstance(each, Block)] if isinstance(found, list) else []
