"""How busy each endpoint's GPUs are, from NVIDIA's DCGM exporter."""

import asyncio
from dataclasses import dataclass, field

from pydantic import Field

from epp.api import Endpoint, Extractor

from .http_source import HttpParams, HttpSource
from .metrics.page import Family, Labels

_METRIC = "DCGM_FI_DEV_GPU_UTIL"  # in percent
_ATTRIBUTE = "GPUUtilization"
# A value is dropped once it is this old, and also as old as that many of its source's intervals.
_LASTS_SECONDS, _LASTS_INTERVALS = 30.0, 3
_SWEEP_SECONDS = 5.0


class DcgmParams(HttpParams):
    """The parameters of dcgm-data-source."""

    port: int = Field(9400, ge=1, le=65535)
    """The exporter's port."""
    use_node_address: bool = False
    """Ask the pod's node, for an exporter that is a DaemonSet and not a sidecar."""


class DcgmSource(HttpSource):
    """Fetch the page of each endpoint's DCGM exporter."""

    params: DcgmParams

    def target_for(self, endpoint: Endpoint) -> Endpoint:
        if self.params.use_node_address and endpoint.node_ip:
            return Endpoint(endpoint.name, endpoint.node_ip, self.params.port)
        return endpoint


@dataclass(slots=True)
class _Gpus:
    """One endpoint's series, and when they were read."""

    read_at: float
    interval: float = 0.0
    """The time between the last two reads."""
    family: Family = field(default_factory=lambda: Family(_METRIC))


class DcgmExtractor(Extractor):
    """Store the use of an endpoint's busiest GPU, from 0 to 1, as the attribute GPUUtilization."""

    def setup(self) -> None:
        self._gpus: dict[Endpoint, _Gpus] = {}
        self._keys = _ATTRIBUTE, f"{self.name}/{_ATTRIBUTE}"

    def on_endpoint_added(self, endpoint: Endpoint) -> None:
        self._gpus[endpoint] = _Gpus(self.host.now())

    def on_endpoint_removed(self, endpoint: Endpoint) -> None:
        self._gpus.pop(endpoint, None)

    def extract(self, endpoint: Endpoint, payload: bytes) -> None:
        gpus, now = self._gpus[endpoint], self.host.now()
        gpus.read_at, gpus.interval = now, now - gpus.read_at
        gpus.family.update(payload, thorough=True)
        used = [v for labels, v in gpus.family.samples if 0 <= v <= 100 and _owns(endpoint, labels)]
        if not used:
            self._forget(endpoint)
            raise ValueError(
                f"the page has no {_METRIC} for the pod {endpoint.pod or endpoint.name}"
            )
        endpoint.attributes.update(dict.fromkeys(self._keys, max(used) / 100))

    async def run(self) -> None:
        """Drop old values, or an endpoint whose exporter died while it was busy would stay so."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = self.host.now()
            for endpoint, gpus in self._gpus.items():
                if now - gpus.read_at > max(_LASTS_SECONDS, _LASTS_INTERVALS * gpus.interval):
                    self._forget(endpoint)

    def _forget(self, endpoint: Endpoint) -> None:
        for key in self._keys:
            endpoint.attributes.pop(key, None)


def _owns(endpoint: Endpoint, labels: Labels) -> bool:
    """A node's exporter says which pod has each GPU. A sidecar sees only its own, and does not."""
    return labels.get("pod", "") in ("", endpoint.pod or endpoint.name)
