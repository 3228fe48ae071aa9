"""Finds the configs in a manifest: a ConfigMap, a container's arguments, Helm values, a List."""

import re
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from epp.api import ConfigError
from epp.files.documents import Block, Text, parse_documents
from epp.files.problems import Problem
from epp.files.validation import read_key

from .load import only_document
from .schema import KIND

# The second form is a config that lacks its kind, which must be reported and not passed over.
LOOKS_LIKE_CONFIG = re.compile(
    rf"""(?i:kind)\\?["']?\s*:\s*\\?["']?{KIND}|^schedulingProfiles:""", re.M
)
_FLAG = re.compile(r"^--?config-?text=", re.IGNORECASE)


class Found(NamedTuple):
    """A config in a manifest, and the name that its problems are reported under."""

    document: Any
    source: str


def find_configs(
    documents: list[Any], source: str, skipped: Container[int] = ()
) -> Iterator[Found | Problem]:
    """Each config at any depth, or why the text that holds one cannot be read.

    `skipped` has the `id` of each text that is to be passed over.
    """
    if not any(map(is_config, documents)):
        yield from _within(documents, source, skipped)
        return
    try:
        yield Found(only_document(documents, source), source)
    except ConfigError as error:
        yield from error.problems


def is_config(node: Any) -> bool:
    if not isinstance(node, Block):
        return False
    return read_key(node, "kind") == KIND or ("schedulingProfiles" in node and "plugins" in node)


def _within(node: Any, source: str, skipped: Container[int]) -> Iterator[Found | Problem]:
    if is_config(node):
        yield Found(node, source)
    elif isinstance(node, dict):
        for key, value in node.items():
            if key != "metadata":  # kubectl keeps an earlier copy in an annotation
                yield from _within(value, source, skipped)
    elif isinstance(node, list):
        for item in node:
            yield from _within(item, source, skipped)
    elif isinstance(node, Text) and id(node) not in skipped and LOOKS_LIKE_CONFIG.search(node):
        yield from _embedded(node, source)


def _embedded(text: Text, source: str) -> Iterator[Found | Problem]:
    source, first_line = text.place_in(source)
    try:
        documents = parse_documents(_FLAG.sub("", text), source, first_line)
    except ConfigError as error:
        yield from error.problems
        return
    yield from find_configs([d for d in documents if not isinstance(d, str)], source)
