"""From the text of a config to its validated model."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epp.api import ConfigError
from epp.api.documents import Block, parse_documents, read_text
from epp.api.problems import Problem
from epp.api.validation import KeyPath, Report

from .schema import API_VERSION, KIND, PickerConfig

DEFAULT_FILE = Path(__file__).with_name("default.yaml")
OLD_API_VERSION = "inference.networking.x-k8s.io/v1alpha1"
API_VERSIONS = (API_VERSION, "llm-d.ai/v1", OLD_API_VERSION)


@dataclass
class LoadedConfig:
    """A config and its problems so far. Building its plugins may add more."""

    config: PickerConfig
    report: Report
    directory: Path | None = None
    """Where `module:Class` plugins are looked for, besides the import path."""
    lenient: bool = False
    """Whether unknown plugin parameters are only warnings, as the old apiVersion ignored them."""


def load_config_file(path: Path) -> LoadedConfig:
    return load_config_text(read_text(path), str(path), path.parent)


def load_config_text(text: str, source: str, directory: Path | None = None) -> LoadedConfig:
    documents = parse_documents(text, source)
    if not documents:
        loaded = load_config_file(DEFAULT_FILE)
        loaded.report.warnings.append(Problem(source, 0, "", "is empty; using the default config"))
        return loaded
    if len(documents) > 1:
        message = f"holds {len(documents)} YAML documents; keep only the {KIND}"
        raise ConfigError([Problem(source, getattr(documents[1], "line", 0), "", message)])
    return load_document(documents[0], source, directory)


def load_document(root: Any, source: str, directory: Path | None = None) -> LoadedConfig:
    report = Report(source, root)
    if not isinstance(root, Block) or root.get("kind") not in (KIND, None):
        found = root["kind"] if isinstance(root, Block) else "no keys"
        report.error(("kind",), f"expected {KIND}, found {found}")
        raise ConfigError(report.errors)
    version = root.get("apiVersion")
    if root.get("kind") is None:
        report.error(("kind",), f"is required; add kind: {KIND}")
    if version not in API_VERSIONS:
        report.error(("apiVersion",), f"expected one of {', '.join(API_VERSIONS)} (got {version})")
    if version == OLD_API_VERSION:
        report.warn(("apiVersion",), f"{version} is an old spelling; write {API_VERSION}")
    root["apiVersion"] = API_VERSION
    for path in _empty_values(root, ()):
        report.warn(path, "has no value, so the default applies; give one or remove the key")
    config = report.validate(PickerConfig, root)
    if config is None:
        raise ConfigError(sorted(report.errors))
    return LoadedConfig(config, report, directory, lenient=version == OLD_API_VERSION)


def _empty_values(node: Any, at: KeyPath) -> Iterator[KeyPath]:
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _empty_values(item, (*at, index))
    elif isinstance(node, dict):
        for key, value in node.items():
            if value is None and key != "parameters":
                yield (*at, key)
            yield from _empty_values(value, (*at, key))
