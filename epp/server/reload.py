"""Swaps in a new pipeline when the config file changes, or when asked to."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from epp.admin.reload_state import ReloadState
from epp.api import ConfigError, WatchedFile
from epp.base.usage import UsageError
from epp.config.load import DEFAULT_FILE, LoadedConfig
from epp.core.loading.builder import build_pipeline
from epp.core.loading.registry import UnknownType, plugin_class
from epp.core.runner import PipelineRunner
from epp.core.scheduling.pipeline import Pipeline
from epp.core.steps import describe_failure

from . import configuration
from .settings import Settings

log = logging.getLogger(__name__)
# It may be a secret, and the page's readers may have no right to the file.
_QUOTED_VALUE = re.compile(r" \(got .*")


class Reloader:
    """The loop that builds each new config and installs it. A bad one changes nothing."""

    def __init__(
        self,
        settings: Settings,
        runner: PipelineRunner,
        install: Callable[[Pipeline], Awaitable[None]],
        file: WatchedFile | None,
    ) -> None:
        """`file` is --config-file, still holding the text that is in use."""
        self._settings = settings
        self._runtime = runner.runtime
        self._install = install
        self._file = file
        self._discovery = _discovery(runner.pipeline)
        self._asked = asyncio.Event()
        given = settings.config_file or (settings.config_text and "--config-text")
        self.state = ReloadState(str(given or "the built-in default"))
        counter, gauge = runner.runtime.telemetry.counter, runner.runtime.telemetry.gauge
        self._reloads = counter("config_reloads_total", "Reloads of the config.", ("result",))
        text = "0 while the config file is not the one in use."
        self._ok = gauge("config_last_reload_successful", text)
        text = "When the config in use was loaded."
        self._loaded = gauge("config_loaded_timestamp_seconds", text)
        text = "1 if the config has a change that only a restart applies."
        self._restart = gauge("config_restart_needed", text)

    def sample(self) -> None:
        self._ok.labels().set(not self.state.failure)
        self._loaded.labels().set(self.state.loaded_at)
        self._restart.labels().set(self.state.restart_needed)

    def ask(self) -> None:
        if not self._file:
            log.warning("there is nothing to reload without --config-file")
        self._asked.set()

    async def run(self) -> None:
        while self._file and (path := self._settings.config_file):
            waits = [asyncio.create_task(w) for w in (self._file.changed(), self._asked.wait())]
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()
            if self._asked.is_set():  # whoever asks vouches for the file as it is now
                self._asked.clear()
                self._file = WatchedFile(path)
            await self._reload(self._file)

    async def _reload(self, file: WatchedFile) -> None:
        try:
            loaded = await asyncio.to_thread(self._load, await file.text())
            pipeline = build_pipeline(loaded, self._runtime)
        except Exception as error:  # whatever it is, the next edit must get its chance
            expected = isinstance(error, ConfigError | UsageError)
            problems = str(error) if expected else describe_failure(error)
            lines = problems.splitlines()[:20]
            log.error(
                "the config was not reloaded, and the old one stays in use: %s", "; ".join(lines)
            )
            self._reloads.labels("failure").add()
            self.state.failure = "; ".join(_QUOTED_VALUE.sub("", line) for line in lines)
            return
        for warning in sorted(loaded.report.warnings):
            log.warning("%s", warning)
        self.state.restart_needed = _discovery(pipeline) != self._discovery
        if self.state.restart_needed:
            log.warning("the change to dataLayer.discovery or its plugin needs a restart")
        await self._install(pipeline)
        self._reloads.labels("success").add()
        self.state.failure, self.state.loaded_at = "", time.time()
        log.info("reloaded %s", self._settings.config_file)

    def _load(self, text: str) -> LoadedConfig:
        loaded = configuration.load(self._settings, text)
        if loaded.report.source == str(DEFAULT_FILE) != str(self._settings.config_file):
            # More likely a write that failed than a wish for the default policy.
            raise UsageError(f"{self._settings.config_file} is empty; write a config to it")
        for plugin in loaded.config.plugins:  # importing is slow, so do it in this thread
            with suppress(UnknownType):
                plugin_class(plugin.type, loaded.directory)
        return loaded


def _discovery(pipeline: Pipeline) -> object:
    plugin = pipeline.discovery
    return plugin and (plugin.host.type, plugin.params)
