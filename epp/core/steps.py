"""Calls into plugins: each is timed, and a failure is contained, counted and named."""

import logging
import traceback
from collections.abc import Callable
from time import perf_counter
from typing import Any

from epp.api import Plugin, Rejected

from .telemetry import Telemetry

log = logging.getLogger(__name__)


class BadResult(Exception):
    """A plugin broke its role's contract. The text is ours, so it is safe to log."""


class Step:
    """One method of one plugin."""

    __slots__ = ("_errors", "_point", "_time", "method", "name", "plugin")

    def __init__(self, plugin: Plugin, method: str, point: str, telemetry: Telemetry) -> None:
        self.plugin = plugin
        self.name = plugin.name
        self.method: Callable[..., Any] = getattr(plugin, method)
        self._point = point
        self._time = telemetry.plugin_time.labels(point, plugin.name, plugin.host.type)
        self._errors = telemetry.plugin_errors.labels(point, plugin.name, plugin.host.type)

    def call(self, *arguments: Any) -> Any:
        started = perf_counter()
        try:
            return self.method(*arguments)
        finally:
            self._time.observe(perf_counter() - started)

    def attempt(self, *arguments: Any) -> Any:
        """Call it, and give None if it fails."""
        try:
            return self.call(*arguments)
        except Exception as error:
            self.failed(error)
            return None

    def consult(self, *arguments: Any) -> Any:
        """As `attempt`, but it may refuse the request."""
        try:
            return self.call(*arguments)
        except Rejected:
            raise
        except Exception as error:
            self.failed(error)
            return None

    def fatal(self, error: Exception) -> Rejected:
        """The answer to a request that cannot go on without this step."""
        if isinstance(error, Rejected):
            return error
        self.failed(error)
        return Rejected(500, f"the endpoint picker's plugin {self.name} failed; see its log")

    def failed(self, error: BaseException) -> None:
        self._errors.add()
        log.error("plugin %s failed in %s: %s", self.name, self._point, explain(error))
        log.debug("plugin %s raised", self.name, exc_info=error)


def explain(error: BaseException) -> str:
    """What was raised and where. Its text might quote a prompt, so only debug logs have that."""
    if isinstance(error, BadResult):
        return str(error)
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        place = f" at {frame.f_code.co_filename}:{line}"
    return f"{type(error).__name__}{place} (run with -v 4 for the traceback)"
