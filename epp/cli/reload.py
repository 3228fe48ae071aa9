"""Swaps in a new pipeline when the config file changes, or when asked to."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from epp.api import ConfigError, Metric
from epp.api.documents import MAX_BYTES
from epp.config.load import DEFAULT_FILE, LoadedConfig
from epp.core.builder import build_pipeline
from epp.core.pipeline import Pipeline
from epp.core.registry import UnknownType, plugin_class
from epp.core.router import Router

from . import configuration
from .flags import UsageError
from .settings import Settings

log = logging.getLogger(__name__)
# Polling the content sees renames and a ConfigMap's symlink swap alike.
POLL_SECONDS = 0.25


class Reloader:
    def __init__(
        self,
        settings: Settings,
        router: Router,
        install: Callable[[Pipeline], Awaitable[None]],
        in_use: bytes | None,
    ) -> None:
        """`in_use` is what `content` gave before the running config was loaded."""
        self._settings = settings
        self._runtime = router.runtime
        self._install = install
        self._tried = in_use
        self._discovery = _discovery(router.pipeline)
        self._asked = False
        add = router.runtime.telemetry.add
        self._reloads = add(
            Metric(
                "counter", "llm_d_epp_config_reloads_total", "Reloads of the config.", ("result",)
            )
        )
        self._ok, self._loaded_at, self._restart = (
            add(Metric("gauge", f"llm_d_epp_config_{name}", text)).labels()
            for name, text in (
                ("last_reload_successful", "0 while the config file is not the one in use."),
                ("loaded_timestamp_seconds", "When the config in use was loaded."),
                ("restart_needed", "1 if the config has a change that only a restart applies."),
            )
        )
        self._ok.set(1)
        self._loaded_at.set(time.time())

    def ask(self) -> None:
        if not self._settings.config_file:
            log.warning("there is nothing to reload without --config-file")
        self._asked = True

    async def run(self) -> None:
        seen = self._tried
        while self._settings.config_file:
            await asyncio.sleep(POLL_SECONDS)
            before, seen = seen, await asyncio.to_thread(content, self._settings)
            # Content that two polls agree on is taken to be completely written.
            if seen == before and (seen != self._tried or self._asked):
                self._tried, self._asked = seen, False
                await self._reload()

    async def _reload(self) -> None:
        try:
            loaded = await asyncio.to_thread(self._load)
            if await asyncio.to_thread(content, self._settings) != self._tried:
                self._asked = True  # it changed under us, and may be half written
                return
            pipeline = build_pipeline(loaded, self._runtime)
        except (ConfigError, UsageError) as error:
            problems = "; ".join(str(error).splitlines()[:20])
            log.error("the config was not reloaded, and the old one stays in use: %s", problems)
            self._reloads.labels("failure").add()
            self._ok.set(0)
            return
        for warning in sorted(loaded.report.warnings):
            log.warning("%s", warning)
        self._restart.set(int(_discovery(pipeline) != self._discovery))
        if self._restart.value:
            log.warning("the change to dataLayer.discovery or its plugin needs a restart")
        await self._install(pipeline)
        self._reloads.labels("success").add()
        self._ok.set(1)
        self._loaded_at.set(time.time())
        log.info("reloaded %s", self._settings.config_file)

    def _load(self) -> LoadedConfig:
        loaded = configuration.load(self._settings)
        if loaded.report.source == str(DEFAULT_FILE) != str(self._settings.config_file):
            # More likely a write that failed than a wish for the default policy.
            raise UsageError(f"{self._settings.config_file} is empty; write a config to it")
        for plugin in loaded.config.plugins:  # importing is slow, so do it in this thread
            with suppress(UnknownType):
                plugin_class(plugin.type, loaded.directory)
        return loaded


def content(settings: Settings) -> bytes | None:
    if settings.config_file:
        with suppress(OSError), settings.config_file.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    return None


def _discovery(pipeline: Pipeline) -> object:
    plugin = pipeline.discovery
    return plugin and (plugin.host.type, plugin.params)
