"""Checks a document against a model, and reports every problem by line and key."""

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from .documents import Block, parse_documents
from .problems import ConfigError, Problem

M = TypeVar("M", bound=BaseModel)
KeyPath = tuple[str | int, ...]
MAX_ERRORS = 50
_LIKENESS = 0.75  # that of two swapped letters in four
# Comparing is slow, and a reload does it on the event loop.
_MAX_NAMES, _MAX_WORD = 250, 80
_PLAIN_WORDS = {
    "missing": "is required; add it",
    "model_type": "expected keys and values",
    "dict_type": "expected keys and values",
    "list_type": "expected a list",
}


def load_text(text: str, source: str, model: type[M]) -> M:
    """Read one YAML or JSON document, or raise `ConfigError`."""
    documents = parse_documents(text, source)
    report = Report(source, documents[0] if documents else Block())
    if len(documents) > 1:
        report.error((), f"holds {len(documents)} YAML documents; merge them into one")
    result = report.validate(model, report.root)
    if result is None or report.errors:
        raise ConfigError(sorted(report.errors))
    return result


def closest(word: str, known: Iterable[str]) -> str | None:
    """The known name of which the word is a likely misspelling, if there is one."""
    names = {name.lower(): name for name in known}
    if len(names) > _MAX_NAMES or len(word) > _MAX_WORD:
        return None
    close = get_close_matches(word.lower(), names, 1, _LIKENESS)
    return names[close[0]] if close else None


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    shown = sorted(set(known))
    if close := closest(word, shown):
        return f"did you mean {close}?"
    if not shown:
        return "remove it"
    return f"expected one of {', '.join(shown[:20])}{', ...' if len(shown) > 20 else ''}"


def describe(error: ErrorDetails) -> str:
    """One of pydantic's errors, in words for a user."""
    message = _PLAIN_WORDS.get(error["type"]) or error["msg"].removeprefix("Value error, ")
    message = message.replace("Input should be", "expected")
    if isinstance(error["input"], dict | list):
        return message
    given = re.sub(r"://.*@", "://***@", repr(error["input"])[:4096])  # a URL may hold a password
    return f"{message} (got {given[:80]})"


class Report:
    """The errors and warnings of one document."""

    def __init__(self, source: str, root: Any) -> None:
        self.source = source
        self.root = root
        self.errors: list[Problem] = []
        self.warnings: list[Problem] = []
        self.origins: list[dict[KeyPath, KeyPath]] = []
        """For each rewriting of the document, where its paths were before."""

    def error(self, path: KeyPath, message: str) -> None:
        """Raises `ConfigError` at the last one allowed, so that a hopeless file is soon refused."""
        if len(self.errors) < MAX_ERRORS:
            self._add(self.errors, path, message)
        if len(self.errors) >= MAX_ERRORS:
            more = Problem(self.source, 0, "", f"stopped at {MAX_ERRORS} errors; mend those first")
            raise ConfigError([*sorted(self.errors), more])

    def warn(self, path: KeyPath, message: str) -> None:
        self._add(self.warnings, path, message)

    def validate(
        self, model: type[M], data: Any, at: KeyPath = (), *, lenient: bool = False
    ) -> M | None:
        """Report what is wrong, and return the model without those keys if that is possible.

        So one mistake does not hide the next. `lenient` makes unknown keys warnings.
        """
        try:
            return model.model_validate(data)
        except ValidationError as failure:
            errors = failure.errors()
        for error in errors:
            path = error["loc"]
            if error["type"] != "extra_forbidden":
                self.error(at + path, describe(error))
                continue
            hint = suggest(str(path[-1]), _keys_at(model, path[:-1]))
            if lenient:
                self.warn(at + path, f"unknown key, ignored as that apiVersion did; {hint}")
            else:
                self.error(at + path, f"unknown key; {hint}")
        try:
            return model.model_validate(_without(data, [error["loc"] for error in errors]))
        except ValidationError:
            return None

    def _add(self, problems: list[Problem], path: KeyPath, message: str) -> None:
        for origins in reversed(self.origins):
            known = max(n for n in range(len(path) + 1) if fold(path[:n]) in origins)
            path = origins[fold(path[:known])] + path[known:]
        node, line, key = self.root, getattr(self.root, "line", 0), ""
        for step in path:
            if isinstance(step, int):
                key += f"[{step}]"
                node = node[step] if isinstance(node, list) and step < len(node) else None
                line = getattr(node, "line", 0) or line
                continue
            written = find_key(node, step)
            key += f".{written or step}"
            line = getattr(node, "lines", {}).get(written) or line
            node = node[written] if written else None
        problem = Problem(self.source, line, key.removeprefix("."), message)
        if key.startswith(".--"):  # a flag that stands for a key is in no file
            problem = Problem("", 0, str(path[0]), message)
        if problem not in problems:
            problems.append(problem)


def fold(path: KeyPath) -> KeyPath:
    return tuple(step.lower() if isinstance(step, str) else step for step in path)


def find_key(node: Any, key: str) -> str | None:
    if not isinstance(node, dict):
        return None
    return key if key in node else next((k for k in node if k.lower() == key.lower()), None)


def read_key(node: Any, key: str) -> Any:
    """The value of a key that is written in any case, or None."""
    return node[written] if (written := find_key(node, key)) else None


def _without(data: Any, paths: list[KeyPath]) -> Any:
    if not paths:
        return data
    if isinstance(data, list):
        return [_without(v, [p[1:] for p in paths if p[:1] == (i,)]) for i, v in enumerate(data)]
    if not isinstance(data, dict):
        return data
    kept = {}
    for key, value in data.items():
        below = [p[1:] for p in paths if p and str(p[0]).lower() == key.lower()]
        if () not in below:
            kept[key] = _without(value, below)
    return kept


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from models_in(argument)


def _keys_at(model: type[BaseModel], path: KeyPath) -> list[str]:
    fields = {f.alias or name: f for name, f in model.model_fields.items()}
    for index, step in enumerate(path):
        if isinstance(step, str) and step in fields:
            inner = next(models_in(fields[step].annotation), None)
            return _keys_at(inner, path[index + 1 :]) if inner else []
    return list(fields)
