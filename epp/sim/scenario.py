"""What is simulated: the traffic, the engines and the objective."""

from dataclasses import dataclass, field

from .engine import EngineModel
from .results import Slo
from .trace import Trace, arrival_times


@dataclass(frozen=True)
class Scenario:
    """A trace, its rate or its number of sessions, and the fleet of engines that serves it."""

    trace: Trace
    rate: float | None = None
    """Requests a second. None keeps the trace's own times."""
    replicas: int = 8
    slow_replicas: int = 0
    slow_speed: float = 0.5
    engine: EngineModel = field(default_factory=EngineModel)
    seed: int = 0
    observed_share: float = 1.0
    """Of responses whose first token the policy sees: all in full duplex, a sample in lean."""
    slo: Slo = field(default_factory=Slo)

    sessions: int | None = None
    """Keep so many of the trace's sessions running, in place of a rate."""
    max_pause: float | None = None
    """The seconds to which longer pauses between a session's turns are cut."""
    turns: int | None = None
    """How many turns of sessions are measured. None takes enough for steady figures."""

    def arrivals(self) -> list[float]:
        times = arrival_times(self.trace)
        scale = (len(times) - 1) / times[-1] / self.rate if self.rate else 1
        return [at * scale for at in times]
