"""Leader election by a Lease, by the rules of client-go, so that Go pickers can take part."""

import asyncio
import logging
import os
import random
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from math import ceil, inf
from time import monotonic
from typing import Any
from uuid import uuid4

from epp.base.notices import Notices

from .client import Api, ApiError

log = logging.getLogger(__name__)
RELEASE_TIMEOUT = 2
JITTER = 1.2  # a pause between tries is at most this many times the retry period
HANDOVER = 6.0  # seconds that a new leader takes to be ready, and so reachable


class Election:
    """One replica's part in the contest for the pool's Lease. Times are in seconds.

    The leader serves. Given a `revision`, a standby also serves, or "stands in", while the leader
    is of another one. That shows a Deployment that a new pod works before it stops the old leader.
    """

    def __init__(
        self,
        api: Api,
        namespace: str,
        pool: str,
        revision: str = "",
        duration: float = 15,
        renew_deadline: float = 10,
        retry: float = 2,
        name: str = "",
    ) -> None:
        self.name = name or f"epp-{namespace}-{pool}.llm-d.ai"
        self.identity = f"{os.environ.get('POD_NAME') or socket.gethostname()}_{uuid4()}"
        if revision:  # not in an annotation, which a Go picker would keep when it takes the Lease
            self.identity += f"@{revision}"
        self._revision = revision
        self._api, self._namespace = api, namespace
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._path = f"{self._leases}/{self.name}"
        self._duration, self._renew_deadline, self._retry = duration, renew_deadline, retry
        self._leads_until = self._stands_in_until = -inf
        self._seen: dict[str, Any] = {}
        self._seen_at = -inf
        self._notices = Notices(log)
        self._resigned = asyncio.Event()
        self.superseded_at = inf
        """Since when a leader has been seen that needs no stand-in, by the monotonic clock."""

    @property
    def leading(self) -> bool:
        return monotonic() < self._leads_until and not self._resigned.is_set()

    @property
    def serving(self) -> bool:
        """Whether this replica leads or stands in."""
        stands_in = monotonic() < self._stands_in_until and not self._resigned.is_set()
        return self.leading or stands_in

    def resign(self) -> None:
        """Stop serving for good, and free the Lease so that a standby need not wait."""
        self._resigned.set()

    @asynccontextmanager
    async def standing(self) -> AsyncIterator[None]:
        """Take part until `resign`, or the end of the block."""
        task = asyncio.create_task(self._run())
        try:
            yield
        finally:
            self.resign()
            await task

    async def _run(self) -> None:
        campaign = asyncio.create_task(self._campaign())
        try:
            await self._resigned.wait()
        finally:
            campaign.cancel()
        await asyncio.wait([campaign])
        with suppress(ApiError, TimeoutError):  # then it expires
            async with asyncio.timeout(RELEASE_TIMEOUT):
                await self._release()

    async def _campaign(self) -> None:
        while True:
            try:
                async with asyncio.timeout(self._renew_deadline / 2):
                    await self._attempt()
            except ApiError as error:
                if error.status != 409:  # another replica wrote first; the next read says who
                    self._failed(error.status, str(error))
            except TimeoutError:
                self._failed(0, "the API server did not answer")
            await asyncio.sleep(self._retry * random.uniform(1, JITTER))

    async def _attempt(self) -> None:
        started = monotonic()
        lease = await self._read()
        spec = lease.get("spec") or {}
        if spec != self._seen:
            self._seen, self._seen_at = spec, monotonic()
        holder = spec.get("holderIdentity")
        if holder != self.identity:
            self._leads_until = -inf
            # Clocks differ between nodes, so what counts is how long we have seen no change.
            if holder and monotonic() < self._seen_at + spec.get("leaseDurationSeconds", 0):
                self._stand_by(holder)
                return
            transitions = spec.get("leaseTransitions", 0) + bool(lease)
            spec = {"acquireTime": _now(), "leaseTransitions": transitions}
        await self._write(lease, spec, self.identity, self._duration)
        self._leads_until, self.superseded_at = started + self._renew_deadline, inf
        self._stands_in_until = -inf
        text = f"leading: this replica holds the Lease {self.name}"
        self._notices.say("state", text, level=logging.INFO)

    def _stand_by(self, holder: str) -> None:
        state = "standing by"
        if self._revision and holder.partition("@")[2] != self._revision:
            state = "standing in beside another revision"
            # It lapses as leading does, or a replica that is cut off would serve for ever.
            self._stands_in_until, self.superseded_at = monotonic() + self._renew_deadline, inf
        elif self.superseded_at == inf:
            self.superseded_at = monotonic()
            if self.serving:
                self._stands_in_until = self.superseded_at + HANDOVER
        text = f"{state}: {holder} holds the Lease {self.name}"
        self._notices.say("state", text, level=logging.INFO)

    async def _release(self) -> None:
        # Twice, since a renewal that was cut short may still land between the read and the write.
        for _ in range(2):
            lease = await self._read()
            if lease.get("spec", {}).get("holderIdentity") != self.identity:
                return
            with suppress(ApiError):
                await self._write(lease, lease["spec"], "", 1)
                log.info("released the Lease %s", self.name)
                return

    async def _read(self) -> dict[str, Any]:
        try:
            return await self._api.request("GET", self._path)
        except ApiError as error:
            if error.status != 404:
                raise
            return {}

    async def _write(
        self, lease: dict[str, Any], spec: dict[str, Any], holder: str, duration: float
    ) -> None:
        body = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            # Its resourceVersion makes the write fail if another replica's came first.
            "metadata": lease.get("metadata") or {"name": self.name},
            "spec": {
                **spec,
                "holderIdentity": holder,
                "leaseDurationSeconds": ceil(duration),
                "renewTime": _now(),
            },
        }
        method, path = ("PUT", self._path) if lease else ("POST", self._leases)
        await self._api.request(method, path, body)

    def _failed(self, status: int, cause: str) -> None:
        if status == 403:
            cause = (
                "allow the service account to get, create and update leases in the group "
                f"coordination.k8s.io, in the namespace {self._namespace}"
            )
        state = "still serving" if self.serving else "not ready"
        problem = f"{state}: cannot take or renew the Lease {self.name}"
        self._notices.say("state", f"{problem}: {cause}", cause=(problem, status))


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")  # six decimals, or it is a 400
