"""A pipeline's config as YAML that loads again to the same."""

import re
from typing import Any

import yaml
from pydantic import BaseModel, SecretStr

from epp.api import Scorer
from epp.core.scheduling.pipeline import Pipeline

_HIDDEN = "***"
_SECRET_KEY = re.compile(
    r"(password|secret|token|(api|access|private|secret).?key|credentials?|authorization)$", re.I
)
_URL_SECRETS = re.compile(r"(?<=://).*(?=@)|(?<=\?).+", re.DOTALL)


def effective_yaml(pipeline: Pipeline) -> str:
    return yaml.safe_dump(_effective(pipeline), sort_keys=False)  # ASCII suits any locale


def public_yaml(pipeline: Pipeline, restart_needed: bool = False) -> str:
    """For the status page, whose readers may have no right to the file."""
    data = _masked(_effective(pipeline))
    text = yaml.safe_dump(data, sort_keys=False)
    if not restart_needed:
        return text
    # Only discovery outlives a reload.
    name = pipeline.discovery and pipeline.discovery.name
    entries = [entry for entry in data["plugins"] if entry.get("name", entry["type"]) == name]
    awaiting = yaml.safe_dump(entries, sort_keys=False) if entries else "dataLayer:\n"
    return text.replace(awaiting, awaiting.replace("\n", "  # awaits a restart\n"), 1)


class _Secret(str):
    """Text that a plugin declared as a `SecretStr`."""


yaml.SafeDumper.add_representer(_Secret, lambda dumper, text: dumper.represent_str(str(text)))


def _masked(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _masked(inner, str(name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [_masked(inner, key) for inner in value]
    if not (value and isinstance(value, str)):
        return value
    if isinstance(value, _Secret) or _SECRET_KEY.search(key):
        return _HIDDEN
    return _URL_SECRETS.sub(_HIDDEN, value) if "://" in value else value


def _effective(pipeline: Pipeline) -> dict[str, Any]:
    data = pipeline.config.model_dump(mode="json", by_alias=True, exclude_none=True)
    for entry in data["plugins"]:
        entry["parameters"] = _shown(pipeline.plugins[entry["name"]].params, entry["parameters"])
        if entry["name"] == entry["type"]:
            del entry["name"]
        if not entry["parameters"]:
            del entry["parameters"]
    for profile in data["schedulingProfiles"]:
        for member in profile["plugins"]:
            if not isinstance(pipeline.plugins[member["pluginRef"]], Scorer):
                del member["weight"]
    return data


def _shown(value: Any, dumped: Any) -> Any:
    """`dumped`, without the defaults that may have come from the environment or a secret."""
    if isinstance(value, SecretStr):
        return _Secret(value.get_secret_value())  # from the file: a default is omitted
    if isinstance(value, list) and isinstance(dumped, list):
        return list(map(_shown, value, dumped))
    if not (isinstance(value, BaseModel) and isinstance(dumped, dict)):
        return dumped
    shown = {}
    for name, field in type(value).model_fields.items():
        key, inner = field.alias or name, getattr(value, name)
        computed = field.default_factory and inner and not isinstance(inner, BaseModel)
        private = computed or isinstance(inner, SecretStr)
        if key in dumped and (name in value.model_fields_set or not private):
            shown[key] = _shown(inner, dumped[key])
    return shown
