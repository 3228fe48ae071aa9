"""Finds the endpoints in a file, and follows its changes."""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path

from pydantic import Field

from epp.api import ConfigError, Discovery, Endpoint, Notices, Params, PoolState, WatchedFile

from .endpoints_file import EndpointsFile, PartlyValidFile


class FileDiscoveryParams(Params):
    """The parameters of file-discovery."""

    path: str = Field(min_length=1)
    """The YAML or JSON file that lists the endpoints. A relative path is also tried beside the
    config."""
    watch_file: bool = False
    """Whether changes to the file take effect without a restart."""


class FileDiscovery(Discovery):
    """Take the endpoints from a YAML or JSON file."""

    params: FileDiscoveryParams

    def setup(self) -> None:
        self._notices = Notices(self.host.log)
        self._problem = ""

    def _page_notice(self) -> str:
        return self._problem

    async def discover(self) -> AsyncIterator[PoolState]:
        file = WatchedFile(await asyncio.to_thread(self._find))
        yield self._state(await file.load(EndpointsFile))
        while self.params.watch_file:
            await file.changed()
            if usable := await self._reload(file):
                yield self._state(usable)

    def _find(self) -> Path:
        path = Path(self.params.path)
        beside = (self.host.directory or Path()) / path
        return beside if os.path.exists(beside) and not os.path.exists(path) else path

    async def _reload(self, file: WatchedFile) -> EndpointsFile | None:
        self._problem = ""
        try:
            return await file.load(EndpointsFile)
        except ConfigError as error:
            problems = "; ".join(str(error).splitlines()[:20])
        try:
            usable = await file.load(PartlyValidFile)
        except ConfigError:
            self.host.log.error("keeping the endpoints in use: %s", problems)
            self._problem = (
                f"The endpoints file did not load, so the old list is in use: {problems}"
            )
            return None
        self.host.log.error("leaving out bad entries: %s", problems)
        self._problem = f"Bad entries of the endpoints file are left out: {problems}"
        return usable

    def _state(self, file: EndpointsFile) -> PoolState:
        warnings = {f"unknown key {key!r} is ignored" for key in file.unknown_keys()}
        endpoints: dict[tuple[str, str], Endpoint] = {}
        for entry in file.endpoints:
            endpoint = entry.endpoint()
            identity = endpoint.namespace, endpoint.name
            if identity in endpoints:
                warnings.add(f"the name {endpoint.name!r} is repeated; only its last entry is used")
            endpoints[identity] = endpoint
        self._notices.end_all_but(warnings)
        for warning in sorted(warnings):
            self._notices.say(warning, f"{self.params.path}: {warning}")
        return PoolState(
            list(endpoints.values()),
            {objective.name: objective.priority for objective in file.objectives},
            {rewrite.name: rewrite.rules for rewrite in file.rewrites},
        )
