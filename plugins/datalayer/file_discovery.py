"""Finds the endpoints in a file, and follows its changes."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from pydantic import Field

from epp.api import ConfigError, Discovery, Endpoint, Params, PoolState, load_file

from .endpoints_file import EndpointsFile, PartlyValidFile

# Polling the content survives what file events miss: renames, symlink swaps, network mounts.
POLL_SECONDS = 0.25
_MAX_COMPARED_BYTES = 2 << 20  # over the size that load_file takes


class FileDiscoveryParams(Params):
    path: str = Field(min_length=1)
    """The YAML or JSON file that lists the endpoints."""
    watch_file: bool = False
    """Whether changes to the file take effect without a restart."""


class FileDiscovery(Discovery):
    """Take the endpoints from a YAML or JSON file."""

    params: FileDiscoveryParams

    def setup(self) -> None:
        self._path = Path(self.params.path)
        self._warnings: set[str] = set()

    async def discover(self) -> AsyncIterator[PoolState]:
        loaded = seen = await asyncio.to_thread(self._content)
        file = await asyncio.to_thread(load_file, self._path, EndpointsFile)
        raced = await asyncio.to_thread(self._content) != loaded
        yield self._state(file)
        while self.params.watch_file:
            await asyncio.sleep(POLL_SECONDS)
            before, seen = seen, await asyncio.to_thread(self._content)
            # Content that two polls agree on is taken to be completely written.
            if seen != before or (seen == loaded and not raced):
                continue
            changed, problems = await asyncio.to_thread(self._reload)
            if await asyncio.to_thread(self._content) != seen:
                continue
            loaded, raced = seen, False
            if problems:
                outcome = "leaving out bad entries" if changed else "keeping the endpoints in use"
                self.host.log.error("%s: %s", outcome, problems)
            if changed:
                yield self._state(changed)

    def _content(self) -> bytes | None:
        try:
            with self._path.open("rb") as file:
                return file.read(_MAX_COMPARED_BYTES)
        except OSError:
            return None

    def _reload(self) -> tuple[EndpointsFile | None, str]:
        """What can be used of the file, and what is wrong with it."""
        try:
            return load_file(self._path, EndpointsFile), ""
        except ConfigError as error:
            problems = "; ".join(str(error).splitlines()[:20])
        try:
            return load_file(self._path, PartlyValidFile), problems
        except ConfigError:
            return None, problems

    def _state(self, file: EndpointsFile) -> PoolState:
        warnings = {f"unknown key {key!r} is ignored" for key in file.unknown_keys()}
        endpoints: dict[tuple[str, str], Endpoint] = {}
        for entry in file.endpoints:
            endpoint = entry.endpoint()
            identity = endpoint.namespace, endpoint.name
            if identity in endpoints:
                warnings.add(f"the name {endpoint.name!r} is repeated; only its last entry is used")
            endpoints[identity] = endpoint
        for warning in sorted(warnings - self._warnings):
            self.host.log.warning("%s: %s", self._path, warning)
        self._warnings = warnings
        return PoolState(
            list(endpoints.values()),
            {objective.name: objective.priority for objective in file.objectives},
            {rewrite.name: rewrite.rules for rewrite in file.rewrites},
        )
