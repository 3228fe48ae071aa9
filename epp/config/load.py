"""From the text of a config to its validated model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from epp.api import ConfigError
from epp.files.documents import Block, parse_documents, read_text
from epp.files.problems import Problem
from epp.files.validation import Report, find_key, read_key

from .draft import editable, walk
from .schema import API_VERSION, KIND, PickerConfig
from .upgrade import upgrade
from .upgrade.config import name_of

DEFAULT_FILE = Path(__file__).with_name("default.yaml")
OLD_API_VERSION = "inference.networking.x-k8s.io/v1alpha1"
V1_API_VERSION = "llm-d.ai/v1"
API_VERSIONS = (API_VERSION, V1_API_VERSION, OLD_API_VERSION)
# No picker ever had this one, but it is in a GIE 1.5 example that people copy.
_MISPRINTED_API_VERSION = "config.apix.gateway-api-inference-extension.sigs.k8s.io/v1alpha1"
OldFlags = Mapping[str, Any] | None
_VARIABLE = re.compile(r"\$\{\w[^{}]{0,80}\}")
_SALVAGE_ROUNDS = 4  # a bad key goes, then the entry that needed it


@dataclass
class LoadedConfig:
    """A config and its problems so far. Building its plugins may add more."""

    config: PickerConfig
    report: Report
    directory: Path | None = None
    """Where the file is. `module:Class` plugins are looked for there, after the import path."""
    lenient: bool = False
    """Whether unknown plugin parameters are only warnings, as the old apiVersion ignored them."""
    rejected: set[str] = field(default_factory=set)
    """Plugins left out for an error that the report has. References to them are not errors too."""
    detector_filters: bool = False
    """Whether the saturation detector joins the profiles, as it does under llm-d.ai/v1."""


def load_config_file(path: Path, old_flags: OldFlags = None) -> LoadedConfig:
    return load_config_text(read_text(path), str(path), path.parent, old_flags)


def load_config_text(
    text: str, source: str, directory: Path | None = None, old_flags: OldFlags = None
) -> LoadedConfig:
    documents = parse_documents(text, source)
    if not documents:
        loaded = load_config_file(DEFAULT_FILE, old_flags)
        loaded.report.warnings.append(Problem(source, 0, "", "is empty; using the default config"))
        return loaded
    return load_document(only_document(documents, source), source, directory, old_flags)


def only_document(documents: list[Any], source: str) -> Any:
    """A config has its file to itself."""
    if len(documents) > 1:
        message = f"holds {len(documents)} YAML documents; keep only the {KIND}"
        raise ConfigError([Problem(source, getattr(documents[1], "line", 0), "", message)])
    return documents[0]


def load_document(
    root: Any, source: str, directory: Path | None = None, old_flags: OldFlags = None
) -> LoadedConfig:
    report = Report(source, root)
    kind, version = read_key(root, "kind"), read_key(root, "apiVersion")
    if not isinstance(root, Block) or kind not in (KIND, None):
        report.error(("kind",), f"expected {KIND}, found {kind or 'no keys'}")
        raise ConfigError(report.errors)
    is_old = version in (OLD_API_VERSION, _MISPRINTED_API_VERSION)
    if kind is None:
        report.error(("kind",), f"is required; add kind: {KIND}")
    if version is None:
        report.error(("apiVersion",), f"is required; add apiVersion: {API_VERSION}")
    elif is_old:
        report.warn(("apiVersion",), f"{version} is an old spelling; write {API_VERSION}")
    elif version not in API_VERSIONS:
        report.error(("apiVersion",), f"expected one of {', '.join(API_VERSIONS)} (got {version})")
    _check_values(report)
    data = upgrade(report, is_old, old_flags or {})
    data[find_key(data, "apiVersion") or "apiVersion"] = API_VERSION
    config = report.validate(PickerConfig, data) or _salvage(report, data)
    names = {plugin.name or plugin.type for plugin in config.plugins}
    rejected = {name_of(plugin) for plugin in editable(data).entries("plugins")} - names
    is_v1 = version == V1_API_VERSION
    return LoadedConfig(
        config, report, directory, lenient=is_old, rejected=rejected, detector_filters=is_v1
    )


def _check_values(report: Report) -> None:
    for value, at in walk(report.root):
        if value is None and isinstance(at[-1], str) and at[-1] != "parameters":
            report.warn(at, "has no value, so the default applies; give one or remove the key")
        elif isinstance(value, str) and (variable := _VARIABLE.search(value)):
            message = "is an unexpanded template variable; fill it in, as envsubst does"
            report.error(at, f"{variable[0]} {message}")


def _salvage(report: Report, data: Any) -> PickerConfig:
    """The config without the parts already reported, so that the rest is checked too."""
    for _ in range(_SALVAGE_ROUNDS):
        try:
            return PickerConfig.model_validate(data)
        except ValidationError as failure:
            draft = editable(data)
            for error in failure.errors():
                if path := error["loc"][: -1 if error["type"] == "missing" else None]:
                    draft.remove(path)
            data = draft.finish(report)
    raise ConfigError(sorted(report.errors))
