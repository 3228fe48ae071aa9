"""Follows a file's content, and never takes what is half written."""

import asyncio
import fcntl
import logging
import signal
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from .documents import read_text
from .problems import ConfigError
from .validation import load_text

log = logging.getLogger(__name__)
M = TypeVar("M", bound=BaseModel)
# Polling the content survives what file events miss: renames, symlink swaps, network mounts.
POLL_SECONDS = 0.25
_POLLS_UNTIL_WARNING = 4


class WatchedFile:
    """A file that may change while the picker runs. It is first read when it is first needed."""

    def __init__(self, path: Path | str) -> None:
        self._path = Path(path)
        self._content: str | ConfigError | None = None
        self._seen: str | ConfigError | None = None  # at the last poll
        # Some file systems always claim a writer, and some writers never close the file.
        self._seen_closed = False
        self._held_up = 0
        self._polling = asyncio.Lock()

    async def text(self) -> str:
        """Its content, until `changed` returns. Raises `ConfigError` if it cannot be read."""
        if self._content is None:
            self._seen_closed = not await asyncio.to_thread(_has_writer, self._path)
            self._content = self._seen = await asyncio.to_thread(_read, self._path)
        if isinstance(self._content, ConfigError):
            raise ConfigError(self._content.problems)
        return self._content

    async def load(self, model: type[M]) -> M:
        """That text as one YAML or JSON document, or a `ConfigError` with every problem."""
        return await asyncio.to_thread(load_text, await self.text(), str(self._path), model)

    async def changed(self) -> None:
        """Wait until it has other content, which two polls agree on and nobody is writing."""
        with suppress(ConfigError):
            await self.text()
        known = self._content
        while self._content is known:
            async with self._polling:
                if self._content is known:
                    await self._poll()

    async def _poll(self) -> None:
        await asyncio.sleep(POLL_SECONDS)
        before, writing = self._seen, False
        # Asked before reading: a writer that ends in between has then changed the content.
        if not self._seen_closed:
            self._seen_closed = not await asyncio.to_thread(_has_writer, self._path)
        elif not _same(before, self._content):
            writing = await asyncio.to_thread(_has_writer, self._path)
        self._seen = await asyncio.to_thread(self._read_again)
        self._held_up = self._held_up + 1 if writing else 0
        if self._held_up == _POLLS_UNTIL_WARNING:
            log.warning("%s is not read again until its writer closes it", self._path)
        if not writing and _same(self._seen, before) and not _same(before, self._content):
            self._content = before

    def _read_again(self) -> str | ConfigError | None:
        with suppress(OSError):
            if self._path.is_fifo():  # as in --config-file <(...), which can be read only once
                return self._content
        return _read(self._path)


def _read(path: Path) -> str | ConfigError:
    try:
        return read_text(path)
    except ConfigError as error:
        return error


def _same(one: str | ConfigError | None, other: str | ConfigError | None) -> bool:
    return type(one) is type(other) and str(one) == str(other)


def _has_writer(path: Path) -> bool:
    """Linux refuses a read lease while the file is open for writing. It tells only the owner."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            # A writer that came before the file is closed would send SIGIO, which ends a process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except (OSError, AttributeError) as error:
        return isinstance(error, BlockingIOError)
    return False
