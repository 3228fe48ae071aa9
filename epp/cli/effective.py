"""A pipeline's config as YAML that loads again to the same."""

from typing import Any

import yaml
from pydantic import BaseModel, SecretStr

from epp.api import Scorer
from epp.core.pipeline import Pipeline


def effective_yaml(pipeline: Pipeline) -> str:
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
    return yaml.safe_dump(data, sort_keys=False)  # in ASCII, which any locale can write


def _shown(value: Any, dumped: Any) -> Any:
    """`dumped`, without the defaults that may have come from the environment or a secret."""
    if isinstance(value, SecretStr):
        return value.get_secret_value()  # the file gave it: one left to its default is omitted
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
