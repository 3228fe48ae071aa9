"""Checks the configs that no picker in the manifests was seen to read."""

import asyncio
import os
from collections.abc import Container
from pathlib import Path

from epp.api import ConfigError
from epp.config.load import LoadedConfig, load_config_text, load_document, only_document
from epp.config.manifests import Found, find_configs, is_config
from epp.config.schema import KIND
from epp.core.loading.builder import build_pipeline
from epp.core.runtime import Runtime
from epp.core.scheduling.pipeline import Pipeline
from epp.files.problems import Problem

from .files import CheckedFile


def check_configs(file: CheckedFile, skipped: Container[int], required: bool) -> list[Pipeline]:
    """Builds each config in the file, but for the texts whose `id` is in `skipped`.

    With `required`, a file that holds none is an error.
    """
    if file.errors and not file.documents:
        return []
    directory, pipelines = Path(file.name).parent, []
    configs = list(find_configs(file.documents, file.source, skipped))
    # A file with plugins is meant as a config, whatever it lacks.
    is_the_config = any(
        is_config(d) or (isinstance(d, dict) and "plugins" in d) for d in file.documents
    )
    try:
        if not configs and is_the_config:
            configs = [Found(only_document(file.documents, file.source), file.source)]
        elif required and not file.documents:
            return [_build(file, load_config_text("", file.source))]
    except ConfigError as error:
        file.errors += error.problems
    if required and not configs and not is_the_config:
        message = f"holds nothing of the kind {KIND}, and no picker's container"
        file.errors.append(Problem(file.source, 0, "", message))
    for found in configs:
        try:
            if isinstance(found, Problem):
                raise ConfigError([found])
            pipelines.append(_build(file, load_document(found.document, found.source, directory)))
            if is_the_config:
                _check_endpoints_file(file, pipelines[-1])
        except ConfigError as error:
            file.errors += error.problems
    return pipelines


def _build(file: CheckedFile, loaded: LoadedConfig) -> Pipeline:
    try:
        return build_pipeline(loaded, Runtime())
    finally:
        file.warnings += sorted(loaded.report.warnings)


def _check_endpoints_file(file: CheckedFile, pipeline: Pipeline) -> None:
    path = endpoints_file(pipeline)
    if os.path.isabs(path) and not os.path.exists(path):  # it may be meant for another machine
        message = f"{path} is not on this machine, so it is not checked; the start needs it"
        file.warnings.append(Problem(file.source, 0, "", message))
    elif path:
        read_endpoints_file(pipeline)


def endpoints_file(pipeline: Pipeline) -> str:
    """The path that file-discovery reads, if any. Other discovery may need the network."""
    plugin = pipeline.discovery
    is_file = plugin and plugin.host.type == "file-discovery"
    return str(plugin.params.model_dump()["path"]) if plugin and is_file else ""


def read_endpoints_file(pipeline: Pipeline) -> None:
    """As the start does. Raises `ConfigError`."""

    async def first_state() -> None:
        if pipeline.discovery:
            await anext(pipeline.discovery.discover())

    asyncio.run(first_state())
