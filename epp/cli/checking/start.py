"""Tries a picker's start with the picker's own code, up to where it would open a port.

The container's files are laid out in a temporary directory, and paths are pointed there.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from epp.api import ConfigError
from epp.base.usage import UsageError, flag
from epp.config.load import LoadedConfig
from epp.core.loading.builder import build_pipeline
from epp.core.runtime import Runtime
from epp.extproc.tls import read_pair
from epp.files.documents import Text, read_text
from epp.files.problems import Problem
from epp.server import configuration, tracing
from epp.server.access import ServerAccess
from epp.server.pool_source import cluster_pool
from epp.server.settings import Settings

from ..commands import flags_class
from .configs import endpoints_file, read_endpoints_file
from .container import Value, absolute
from .pickers import Picker

# The settings that name something which is read only to serve, and which a Secret often holds.
_CREDENTIALS = ("cert_path", "metrics_cert_dir", "server_ca_file", "server_api_key_file")


def try_start(picker: Picker) -> None:
    """What comes of it is left in `picker`."""
    with TemporaryDirectory(prefix="epp-") as root, _environment(picker.container.variables):
        start = _Start(picker, Path(root))
        try:
            start.run()
        except ConfigError as error:
            for problem in error.problems:
                start.report(problem, is_error=True)
        except (UsageError, OSError) as error:
            for line in str(error).splitlines():
                picker.error(line.replace(root, ""))
        finally:
            _forget_modules(root)


def _forget_modules(root: str) -> None:
    """Another picker may mount another plugin under the same name."""
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(root)]
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(root):
            del sys.modules[name]


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    ours = dict(os.environ)
    os.environ.clear()
    try:
        os.environ.update(
            {k: v for k, v in variables.items() if k and "=" not in k and "\0" not in k + v}
        )
        yield
    finally:
        os.environ.clear()
        os.environ.update(ours)


class _Start:
    """One try, with `root` as the container's `/`."""

    def __init__(self, picker: Picker, root: Path) -> None:
        self._picker, self._container, self._root = picker, picker.container, root
        self._written: dict[str, Value] = {}
        """Where each text is in the manifests, by the name that the start knows it under."""

    def run(self) -> None:
        picker = self._picker
        picker.unchecked += [
            f"the variables of {source}, which is not in these files"
            for source in self._container.unknown_sources
        ]
        if (command_line := picker.command_line()) is None:
            return
        command, argv = command_line
        picker.settings = cast(Settings, flags_class(command).parse(argv))
        for warning in picker.settings.warnings():
            picker.warn(warning)
        self._lay_out_files()
        settings = self._with_local_paths(picker.settings)
        self._check_tracing(settings)
        self._check_credentials(settings)
        if (text := self._config_text(settings)) is None:
            return
        loaded = configuration.load(settings, text)
        picker.config = loaded.config
        self._build(loaded)
        picker.pool = cluster_pool(settings, bool(loaded.config.data_layer.discovery), picker.warn)

    def report(self, problem: Problem, is_error: bool) -> None:
        """At its place in the manifests."""
        message = problem.message.replace(str(self._root), "")
        if value := self._written.get(problem.source):
            file, text = value.holder.file, value.text
            whole = (f"{file.source} ({value.holder.kind}/{value.holder.name})", 1)
            source, first = text.place_in(file.source) if isinstance(text, Text) else whole
            placed = Problem(source, first + max(problem.line, 1) - 1, problem.key, message)
            self._picker.add(file, placed, is_error)
        else:
            said = str(replace(problem, message=message)).replace(str(self._root), "")
            (self._picker.error if is_error else self._picker.warn)(said)

    def _local(self, path: str | Path) -> Path:
        return self._root / absolute(str(path)).lstrip("/")

    def _lay_out_files(self) -> None:
        for path, value in self._container.files.items():
            local = self._local(path)
            local.parent.mkdir(parents=True, exist_ok=True)
            local.write_text(value.text, "utf-8")
            self._written[str(local)] = value
        for path in {"/tmp", "/dev", *self._container.mounts} - self._container.files.keys():
            self._local(path).mkdir(parents=True, exist_ok=True)

    def _with_local_paths(self, settings: Settings) -> Settings:
        paths = {name: value for name, value in settings if isinstance(value, Path)}
        local = {name: self._local(path) for name, path in paths.items() if str(path) != "-"}
        return settings.model_copy(update=local)

    def _in_container(self, local: Path) -> str:
        return absolute(str(local.relative_to(self._root)))

    def _check_tracing(self, settings: Settings) -> None:
        try:
            if settings.tracing:
                tracing.named_exporters()
        except ValueError as error:
            self._picker.warn(f"no traces are made: {error}; correct the OTEL_* variables")

    def _check_credentials(self, settings: Settings) -> None:
        unknown: dict[str, Any] = {}
        for name in _CREDENTIALS:
            local = getattr(settings, name)
            if local and not self._container.knows(path := self._in_container(local)):
                self._picker.unchecked.append(f"{flag(name)}: {path} is not in these files")
                unknown[name] = None
        if self._container.may_have(settings.server_api_key_env):
            self._picker.unchecked.append("--server-api-key-env: its value is not in these files")
            unknown["server_api_key_env"] = ""
        known = settings.model_copy(update=unknown)
        ServerAccess(known)
        for directory in known.cert_path if known.secure_serving else None, known.metrics_cert_dir:
            if directory:
                read_pair(directory)

    def _config_text(self, settings: Settings) -> str | None:
        """That of --config-file, if there is one. None if it cannot be had."""
        picker = self._picker
        if settings.config_text:
            for word in self._container.words("command") + self._container.words("args"):
                if word.endswith(settings.config_text):
                    self._written["--config-text"] = Value(word, self._container.workload)
                    picker.config_text = word
        if not settings.config_file:
            return ""
        path = self._in_container(settings.config_file)
        if value := self._container.files.get(path):
            picker.config_text = value.text
            return read_text(settings.config_file)
        if self._container.knows(path):
            there = ", ".join(sorted(self._container.files)) or "nothing"
            picker.error(f"--config-file: no volume has {path}; they have {there}")
        else:
            picker.cannot_tell(f"--config-file: {path} is not in these files; add its ConfigMap")
        return None

    def _build(self, loaded: LoadedConfig) -> None:
        # A plugin reads its secrets as it is set up, so it may fail here and start in the pod.
        excuses: dict[str, str] = {}
        plugins = []
        for entry in loaded.config.plugins:
            named: list[str] = []
            plugins.append(
                entry.model_copy(update={"parameters": self._pointed(entry.parameters, named)})
            )
            if named:
                excuses[entry.name or entry.type] = named[0]
        loaded.config = loaded.config.model_copy(update={"plugins": plugins})
        try:
            pipeline = build_pipeline(loaded, Runtime())
        except ConfigError as error:
            for problem in error.problems:
                plugin = problem.message.partition(": ")[0]
                if plugin in excuses:
                    self._picker.unchecked.append(
                        f"{plugin}: {excuses[plugin]} is not in these files"
                    )
                else:
                    self.report(problem, is_error=True)
            return
        finally:
            for warning in sorted(loaded.report.warnings):
                self.report(warning, is_error=False)
        if path := endpoints_file(pipeline):
            local = (loaded.directory or self._root) / path
            if local.is_relative_to(self._root) and self._container.knows(
                self._in_container(local)
            ):
                read_endpoints_file(pipeline)
            else:
                self._picker.unchecked.append(f"the endpoints file {path} is not in these files")

    def _pointed(self, value: Any, unknown: list[str], key: str = "") -> Any:
        """Parameters, with the container's paths made local. Adds to `unknown` what it lacks."""
        if isinstance(value, dict):
            return {k: self._pointed(inner, unknown, k.lower()) for k, inner in value.items()}
        if not isinstance(value, str):
            return value
        container, names_a_file = self._container, key.endswith(("file", "path"))
        if names_a_file and value.startswith("/") and container.knows(value):
            return str(self._local(value))
        if names_a_file and key != "path":  # which is most often that of a URL
            unknown.append(value)
        elif key.endswith("env") and container.may_have(value):
            unknown.append(f"the value of {value}")
        return value
