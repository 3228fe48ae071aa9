"""`epp simulate`: compare policies on a trace, with no GPU."""

import json
import logging
import sys
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from epp import sim
from epp.api import Duration
from epp.base.usage import UsageError
from epp.config.load import DEFAULT_FILE, LoadedConfig, load_config_file
from epp.core.loading.builder import build_pipeline
from epp.core.runtime import Runtime
from epp.files.validation import suggest
from epp.sim.clock import Stalled
from epp.sim.engine import EngineModel
from epp.sim.engine_file import read_engine_file
from epp.sim.replay import replay
from epp.sim.results import NothingServed, Result
from epp.sim.scenario import Scenario
from epp.sim.search import highest_rate
from epp.sim.trace import read_trace
from epp.sim.workloads import WORKLOADS, agents

from ..flags import Flags

POLICIES = {
    "default": DEFAULT_FILE,
    **{path.stem: path for path in sorted(Path(sim.__file__).with_name("policies").glob("*.yaml"))},
}
WORKLOAD_RATE = 4.0  # for each replica
_ENGINE = EngineModel()


class SimulateFlags(Flags):
    """Replay a trace through the real plugins against simulated engines, and compare policies."""

    policy: list[str] = Field(default_factory=list)
    """Repeatable: a config file, or default, upstream-default, upstream-affinity, lmetric,
    least-request or round-robin. Without it, all of those."""
    trace: Path | None = None
    """JSON Lines in Mooncake's format, such as `epp --record-trace` writes."""
    workload: Literal["multi-turn", "agents", "shared-prefix", "no-sharing"] = "multi-turn"
    """A made-up trace, in place of --trace."""
    requests: int = Field(default=4000, ge=10, le=1_000_000)
    """The length of a made-up trace."""
    rate: float | None = Field(default=None, ge=1e-3, le=1e6)
    """Requests a second, for the pool. The default is a trace's own, or 4 for each replica."""
    sessions: int | None = Field(default=None, ge=1, le=10_000)
    """Keep so many sessions running, each turn after the last answer and its pause."""
    max_pause: Duration | None = None
    """Cut longer pauses between a session's turns to this."""
    find_rate: bool = False
    """Search for each policy's highest rate at which 90% of requests meet the SLO."""
    seed: NonNegativeInt = 0
    """One seed gives one result."""
    replicas: int = Field(default=8, ge=1, le=10_000)
    """How many engines there are."""
    slow_replicas: NonNegativeInt = 0
    """How many of them are slow."""
    slow_speed: PositiveFloat = 0.5
    """Their speed, as a share of the others'."""
    lean: bool = False
    """Show the policy only a sample of first tokens, as lean mode does."""
    response_sample_rate: float = Field(default=0.05, ge=0, le=1)
    """The size of that sample."""
    json: bool = False  # type: ignore[assignment]
    """Print a JSON list, in the order of the policies."""
    plot: Path | None = None
    """Also draw the results to this .png or .svg file. It needs the `plot` extra."""

    engine: Path | None = None
    """The engine's constants, as epp calibrate wrote them. The flags below win over the file."""
    step_seconds: PositiveFloat = _ENGINE.step_seconds
    """The engine's time for an empty step."""
    token_seconds: NonNegativeFloat = _ENGINE.token_seconds
    """Its time for each token in a step."""
    prefill_context_seconds: NonNegativeFloat = _ENGINE.prefill_context_seconds
    """Its time for each prefill token times the tokens before it."""
    decode_context_seconds: NonNegativeFloat = _ENGINE.decode_context_seconds
    """Its time for each token of context of the requests that decode."""
    max_step_tokens: PositiveInt = _ENGINE.max_step_tokens
    """The tokens in one step."""
    max_running: PositiveInt = _ENGINE.max_running
    """The requests it runs at once."""
    blocks: PositiveInt = _ENGINE.blocks
    """Its KV cache, in blocks of 512 tokens."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.slow_replicas > self.replicas:
            raise ValueError("--slow-replicas counts among --replicas, so it cannot be more")
        if self.trace and self.model_fields_set & {"workload", "requests"}:
            raise ValueError(
                "--workload and --requests make up a trace; leave them out with --trace"
            )
        if self.sessions and (self.rate or self.find_rate):
            raise ValueError("--sessions sets the load; leave out --rate and --find-rate")
        if self.max_pause is not None and not self.sessions:
            raise ValueError("--max-pause needs --sessions")
        if "response_sample_rate" in self.model_fields_set and not self.lean:
            raise ValueError("--response-sample-rate needs --lean")
        if self.plot and self.plot.suffix not in (".png", ".svg"):
            raise ValueError("--plot takes the name of a .png or .svg file")
        return self


def main(flags: SimulateFlags) -> int:
    logging.disable()  # a failing plugin would log for every request; the result counts them
    draw = _plotter() if flags.plot else None
    errors = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    configs = [(name, _policy(name, errors)) for name in flags.policy or POLICIES]
    scenario = _scenario(flags)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        results = [(name, _run(name, c, scenario, flags, progress)) for name, c in configs]
    for name, result in results:
        if result.plugin_errors:
            errors.print(f"warning: the plugins of {name} failed {result.plugin_errors} times")
    if flags.json:
        print(json.dumps([{"policy": name, **asdict(r)} for name, r in results], indent=2))
    else:
        Console(width=max(100, Console().width)).print(_table(results, scenario, flags))
    if draw and flags.plot:
        try:
            draw(results, flags.plot)
        except OSError as error:
            raise UsageError(f"--plot: cannot write {flags.plot}: {error.strerror}") from None
    return 0


def _plotter() -> Callable[[list[tuple[str, Result]], Path], None]:
    try:
        from epp.sim.plot import draw
    except ImportError:
        raise UsageError("--plot needs matplotlib; install epp with its `plot` extra") from None
    return draw


def _policy(name: str, errors: Console) -> LoadedConfig:
    if name not in POLICIES and not Path(name).exists():
        raise UsageError(
            f"--policy: {name} is no file or built-in policy; {suggest(name, POLICIES)}"
        )
    loaded = load_config_file(POLICIES.get(name) or Path(name))
    build_pipeline(loaded, Runtime())  # so that a bad config stops us before the first run
    for warning in sorted(loaded.report.warnings):
        errors.print(f"warning: {warning}")
    return loaded


def _engine(flags: SimulateFlags) -> EngineModel:
    given = {f.name for f in fields(EngineModel)} & flags.model_fields_set
    model = _ENGINE
    if flags.engine:
        calibrated = read_engine_file(flags.engine)
        model = calibrated.model()
        if calibrated.cache_tokens is None and "blocks" not in given:
            print(
                f"warning: {flags.engine} does not know the cache's size, so {model.max_tokens} "
                "tokens are assumed; set cacheTokens there, or give --blocks",
                file=sys.stderr,
            )
    return replace(model, **{name: getattr(flags, name) for name in given})


def _scenario(flags: SimulateFlags) -> Scenario:
    if flags.trace:
        trace, rate = read_trace(flags.trace), flags.rate
    elif flags.workload == "agents":
        trace, rate = agents(300, flags.seed), None
    else:
        trace = WORKLOADS[flags.workload](flags.requests, flags.seed)
        rate = flags.rate or WORKLOAD_RATE * flags.replicas
    if not flags.sessions and any(request.timestamp < 0 for request in trace):
        raise UsageError("this trace has sessions, and no times; add --sessions 64, for example")
    return Scenario(
        trace,
        rate,
        flags.replicas,
        flags.slow_replicas,
        flags.slow_speed,
        _engine(flags),
        flags.seed,
        flags.response_sample_rate if flags.lean else 1,
        sessions=flags.sessions,
        max_pause=flags.max_pause,
    )


def _run(
    name: str, config: LoadedConfig, scenario: Scenario, flags: SimulateFlags, progress: Progress
) -> Result:
    bar = progress.add_task(Path(name).name.replace("[", "\\["), total=1)

    def at(rate: float | None) -> Result:
        return replay(
            replace(scenario, rate=rate), config, lambda sent: progress.update(bar, completed=sent)
        )

    try:
        result = highest_rate(at, scenario.rate) if flags.find_rate else at(scenario.rate)
    except NothingServed as error:
        raise UsageError(f"{name} served no request: {error}") from None
    except Stalled:
        raise UsageError(
            f"{name} has a plugin that waits for I/O, which is not simulated"
        ) from None
    progress.update(bar, completed=1)
    return result


def _table(results: list[tuple[str, Result]], scenario: Scenario, flags: SimulateFlags) -> Table:
    heads = ("Requests/s", "Mean TTFT", "p99 TTFT", "TPOT", "Cache hits", "In SLO", "Refused")
    table = Table(
        Column("Policy", overflow="fold"),
        *(Column(head, justify="right") for head in heads),
        title=f"{len(scenario.trace)} requests on {flags.replicas} simulated engines",
        box=None,
    )
    for name, r in results:
        times = (f"{r.ttft_mean_s * 1000:.0f} ms", f"{r.ttft_p99_s * 1000:.0f} ms")
        shares = (f"{r.hit_rate:.1%}", f"{r.slo_attainment:.1%}")
        tpot = f"{r.tpot_mean_s * 1000:.1f} ms"
        table.add_row(Text(name), f"{r.rate:.2f}", *times, tpot, *shares, str(r.refused))
    return table
