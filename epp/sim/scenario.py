"""What is simulated: the traffic, the engines and the objective."""

from dataclasses import dataclass, field
from math import ceil

from .engine import EngineModel
from .trace import Trace, arrival_times

MAX_REPLICAS = 10_000


@dataclass(frozen=True)
class Slo:
    """The objective that each request meets or misses, in seconds. None takes the built-in one."""

    ttft: float | None = None
    tpot: float | None = None

    def ttft_limit(self, prompt_tokens: int, engine: EngineModel) -> float:
        steps = ceil(prompt_tokens / engine.max_step_tokens)
        alone = engine.prefill_seconds(0, prompt_tokens) + engine.step_seconds * steps
        return self.ttft or 0.5 + 2 * alone / engine.speed

    def decode_limit(self, output_tokens: int) -> float:
        """From the first token to the last."""
        return self.tpot * (output_tokens - 1) if self.tpot else 0.5 + 0.04 * output_tokens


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
