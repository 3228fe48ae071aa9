"""Reads YAML and JSON as people save them, keeping the line of every key."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from .problems import ConfigError, Problem

MAX_BYTES = 1 << 20
MAX_VALUES = 200_000  # counted with aliases expanded
MAX_DEPTH = 64
_CHARACTERS_PER_VALUE = 64  # each alias of a text may become a copy of it
_BEFORE_VALUE = re.compile(r"^\s*(?:-\s+)*(?:[\w./-]+:\s+)?")
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Block(dict[str, Any]):
    """A mapping that knows where it and its keys were written."""

    def __init__(self, line: int = 0, /, **items: Any) -> None:
        super().__init__(items)
        self.line = line
        self.lines: dict[str, int] = {}


class Text(str):
    """A value that may be a document itself, and so knows where it was written."""

    line = 0
    literal = False
    """Whether it is a `|` block, whose lines are the file's own, from the next one on."""

    def place_in(self, source: str) -> tuple[str, int]:
        """The name under which its problems are reported, and the number of its first line."""
        return (source, self.line + 1) if self.literal else (f"{source}:{self.line} (text)", 1)


def read_text(path: Path) -> str:
    """A file's text, in any encoding that an editor marks."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _error(str(path), 0, f"cannot be read: {error.strerror}; check the path") from None
    return decode(raw, str(path))


def decode(raw: bytes, source: str) -> str:
    if len(raw) > MAX_BYTES:
        raise _error(source, 0, "is over the limit of 1 MiB; make it smaller")
    encoding = json.detect_encoding(raw)
    try:
        # A name with a byte order is a guess from where the zeros are, and not from a mark.
        return raw.decode("utf-8" if encoding.endswith(("-le", "-be")) else encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise _error(source, line, "is not valid Unicode text; save it as UTF-8") from None


def parse_documents(text: str, source: str, first_line: int = 1) -> list[Any]:
    """The documents that are not empty, with mappings as `Block`s."""
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    if "\xa0" in text:  # as pasted from a web page or a chat
        text = "\n".join(map(_with_plain_spaces, text.split("\n")))
    converter = _Converter(source, first_line)
    try:
        converter.check_depth(text)
        documents = [converter.convert(node, 0) for node in yaml.compose_all(text, _Loader)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + first_line if error.problem_mark else 0
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if re.search("^```", text, re.MULTILINE):
            cause = "it has the ``` of a Markdown code block; remove those lines"
        elif "cannot start any token" in cause:
            cause += "; indent with spaces, and quote values that start with a symbol"
        if "\xa0" in text:
            found = text.count("\n", 0, text.index("\xa0")) + first_line
            cause += f"; line {found} has a no-break space, which YAML does not take for a space"
        raise _error(source, line, f"is not valid YAML: {cause}") from None
    except (yaml.YAMLError, UnicodeError):
        raise _error(source, 0, "holds control characters; save it as UTF-8 text") from None
    return [document for document in documents if document is not None]


def _with_plain_spaces(line: str) -> str:
    """With spaces for the no-break spaces around a line's value. Those within it stay."""
    return _BEFORE_VALUE.sub(lambda m: m[0].replace("\xa0", " "), line.rstrip("\xa0\r"))


def _error(source: str, line: int, message: str, key: str = "") -> ConfigError:
    return ConfigError([Problem(source, line, key, message)])


class _Converter:
    """Turns YAML nodes into plain values, within the limits on size and depth."""

    def __init__(self, source: str, first_line: int) -> None:
        self._source = source
        self._first_line = first_line
        self._budget = MAX_VALUES

    def check_depth(self, text: str) -> None:
        # libyaml's composer recurses in C, so deep nesting would crash it, not raise.
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise self._fail(event, f"nests deeper than {MAX_DEPTH} levels; flatten it")

    def convert(self, node: yaml.Node, depth: int) -> Any:
        length = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        self._budget -= 1 + length // _CHARACTERS_PER_VALUE
        if self._budget < 0 or depth > MAX_DEPTH:
            limits = f"{MAX_VALUES} values or {MAX_DEPTH} levels"
            raise self._fail(node, f"expands to over {limits}; use fewer YAML aliases")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        if ":" in node.value:
            text = Text(node.value)
            text.line, text.literal = self._line(node), getattr(node, "style", "") == "|"
            return text
        return _scalar(node.tag.rpartition(":")[2], node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> Block:
        block = Block(self._line(node))
        merged: list[Any] = []
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._fail(key_node, "a key must be plain text; is this a raw template?")
            key, value = key_node.value, self.convert(value_node, depth)
            if key_node.tag.endswith(":merge"):
                merged += value if isinstance(value, list) else [value]
            elif key in block:
                message = f"is given twice, first on line {block.lines[key]}; remove one"
                raise self._fail(key_node, message, key)
            else:
                block[key], block.lines[key] = value, self._line(key_node)
        for other in merged:
            if not isinstance(other, Block):
                raise self._fail(node, "can merge only mappings", "<<")
            for key in other:
                block.setdefault(key, other[key])
                block.lines.setdefault(key, other.lines[key])
        return block

    def _line(self, place: Any) -> int:
        return int(place.start_mark.line) + self._first_line

    def _fail(self, place: Any, message: str, key: str = "") -> ConfigError:
        return _error(self._source, self._line(place), message, key)


def _scalar(tag: str, text: str) -> Any:
    """Convert only what reads back the same, so that a label `1.10` or `no` keeps its spelling.

    The rest stays text, which pydantic converts where a field wants a number or a boolean.
    """
    if tag == "null":
        return None
    if tag == "bool" and text in ("true", "false"):
        return text == "true"
    if tag == "int" and re.fullmatch(r"0|-?[1-9]\d{0,30}", text):
        return int(text)
    if tag == "float" and re.fullmatch(r"-?\d+\.\d+", text) and repr(float(text)) == text:
        return float(text)
    return text
