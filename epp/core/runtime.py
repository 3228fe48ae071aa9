"""What lives as long as the process, whichever pipeline is in use."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

from .flow.throttle import LargeBodyThrottle
from .metrics.shadow import ShadowTally
from .metrics.telemetry import Telemetry
from .pool.endpoints import Pool
from .pool.metrics import PoolMetrics
from .pool.pods import PodWatches
from .replicas.sync import Replicas
from .scheduling.decisions import RecentDecisions
from .scheduling.tallies import LastMinute


@dataclass
class Runtime:
    """The state that outlives a reload: the pool, the metrics, recent decisions and the peers."""

    pool_name: str = "epp"
    now: Callable[[], float] = time.monotonic
    random: Random = field(default_factory=Random)
    staleness: float = 2.0
    """Seconds after which a scrape no longer counts."""
    kept: dict[tuple[str, str, int], Any] = field(default_factory=dict)
    """What plugins keep, by their name and type and the order they asked in."""
    namespace: str = "default"
    max_held_bytes: int = 1 << 29
    """Of the bodies that a hold policy keeps waiting."""
    shadow: ShadowTally | None = None
    """Set if this picker routes nothing, and compares its picks with another's."""

    def __post_init__(self) -> None:
        self.pool = Pool(self.now, self.staleness)
        self.pods = PodWatches(self.pool)
        self.pool.listeners.append(self.pods.pool_changed)
        self.decisions = RecentDecisions()
        self.last_minute = LastMinute(self.now)
        self.throttle = LargeBodyThrottle()
        self.telemetry = Telemetry(self.now)
        scope = f"{self.namespace}/{self.pool_name}"
        self.replicas = Replicas(scope, self.pool, self.now, self.telemetry)
        pool_metrics = PoolMetrics(self.pool, self.pool_name, self.telemetry)
        self.telemetry.samplers.append(pool_metrics.sample)
        self.pool.listeners += [pool_metrics.pool_changed, self.replicas.inbox.pool_changed]
