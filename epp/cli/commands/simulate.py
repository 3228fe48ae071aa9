"""`epp simulate`: compare policies on a trace, with no GPU."""

import json
import logging
from collections.abc import Callable, Iterator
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
from epp.sim.results import SLO_SHARE, NothingServed, Result
from epp.sim.scenario import MAX_REPLICAS, Scenario, Slo
from epp.sim.search import Answer, find_rate, find_replicas
from epp.sim.sessions import with_pauses_from_times
from epp.sim.table import results_table
from epp.sim.trace import NO_TIME, Trace, read_trace
from epp.sim.workloads import WORKLOADS, agents

from ..flags import Flags

POLICIES = {
    "default": DEFAULT_FILE,
    **{path.stem: path for path in sorted(Path(sim.__file__).with_name("policies").glob("*.yaml"))},
}
WORKLOAD_RATE = 4.0  # for each replica
AGENT_SESSIONS = 300
_ENGINE = EngineModel()


class SimulateFlags(Flags):
    """Replay a trace through the real plugins against simulated engines, and compare policies."""

    policy: list[str] = Field(default_factory=list)
    """Repeatable: a config file, or default, agents, upstream-default, upstream-affinity,
    lmetric, least-request or round-robin. Without it, all of those."""
    trace: Path | None = None
    """JSON Lines or CSV, gzipped or not, such as `epp --record-trace` writes."""
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    """What the trace's times count. Without it, that is worked out and printed."""
    workload: Literal["multi-turn", "agents", "shared-prefix", "no-sharing", "long-output"] = (
        "multi-turn"
    )
    """A made-up trace, in place of --trace."""
    requests: int = Field(default=4000, ge=10, le=1_000_000)
    """The length of a made-up trace. With --sessions, the turns to measure (12000 or more)."""
    rate: float | None = Field(default=None, ge=1e-3, le=1e6)
    """Requests a second, for the pool. The default is a trace's own, or 4 for each replica."""
    sessions: int | None = Field(default=None, ge=1, le=10_000)
    """Keep so many sessions running, each turn after the last answer and its pause."""
    max_pause: Duration | None = None
    """Cut longer pauses between a session's turns to this."""
    find_rate: bool = False
    """Search for each policy's highest rate at which 90% of requests meet the SLO."""
    find_replicas: bool = False
    """Search for each policy's fewest replicas with which 90% of requests meet the SLO."""
    slo_ttft: Duration | None = Field(default=None, gt=0)
    """The SLO for the first token. The default is 500ms plus twice the prompt's prefill time."""
    slo_tpot: Duration | None = Field(default=None, gt=0)
    """The SLO for a request's mean time for each later token. The default is about 40ms."""
    seed: NonNegativeInt = 0
    """One seed gives one result."""
    replicas: int = Field(default=8, ge=1, le=MAX_REPLICAS)
    """How many engines there are, or where --find-replicas starts."""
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
        if self.trace and "workload" in self.model_fields_set:
            raise ValueError("--workload makes up a trace; leave it out with --trace")
        if self.trace and "requests" in self.model_fields_set and not self.sessions:
            raise ValueError(
                "--requests is the length of a made-up trace; leave it out with --trace"
            )
        if self.time_unit and not self.trace:
            raise ValueError("--time-unit needs --trace")
        if "response_sample_rate" in self.model_fields_set and not self.lean:
            raise ValueError("--response-sample-rate needs --lean")
        if self.plot and self.plot.suffix not in (".png", ".svg"):
            raise ValueError("--plot takes the name of a .png or .svg file")
        return self

    @model_validator(mode="after")
    def _one_load(self) -> Self:
        if self.sessions and (self.rate or self.find_rate):
            raise ValueError("--sessions sets the load; leave out --rate and --find-rate")
        if self.max_pause is not None and not self.sessions:
            raise ValueError("--max-pause needs --sessions")
        if self.find_rate and self.find_replicas:
            raise ValueError(
                "give --find-rate for a given pool, or --find-replicas for a given load"
            )
        if self.trace:
            return self
        if self.workload == "agents" and not self.sessions:
            raise ValueError("--workload agents needs --sessions, such as --sessions 64")
        if self.sessions and self.workload != "agents":
            raise ValueError("--sessions needs --workload agents, or a --trace that has sessions")
        if self.find_replicas and not (self.rate or self.sessions):
            raise ValueError("--find-replicas needs a load: --rate, --sessions or a --trace")
        return self


def main(flags: SimulateFlags) -> int:
    logging.disable()  # a failing plugin would log for every request; the result counts them
    draw = _plotter() if flags.plot else None
    errors = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    configs = [(name, _policy(name, errors)) for name in flags.policy or POLICIES]
    if "slow_speed" in flags.model_fields_set and not flags.slow_replicas:
        errors.print("warning: --slow-speed has no effect without --slow-replicas")
    scenario = _scenario(flags, errors)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        answers = [(name, _run(name, c, scenario, flags, progress)) for name, c in configs]
    for name, answer in answers:
        for remark in _remarks(name, answer, flags):
            errors.print(remark)
    results = [(name, answer.result) for name, answer in answers]
    if flags.json:
        print(json.dumps([_as_json(name, result, flags) for name, result in results], indent=2))
    else:
        table = results_table(results, scenario, flags.find_replicas)
        Console(width=max(120, Console().width)).print(table)
    if draw and flags.plot:
        try:
            draw(results, flags.plot, flags.sessions, flags.find_replicas)
        except OSError as error:
            raise UsageError(f"--plot: cannot write {flags.plot}: {error.strerror}") from None
    return 0


def _plotter() -> Callable[[list[tuple[str, Result]], Path, int | None, bool], None]:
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


def _engine(flags: SimulateFlags, errors: Console) -> EngineModel:
    given = {f.name for f in fields(EngineModel)} & flags.model_fields_set
    model = _ENGINE
    if flags.engine:
        calibrated = read_engine_file(flags.engine)
        model = calibrated.model()
        if calibrated.cache_tokens is None and "blocks" not in given:
            errors.print(
                f"warning: {flags.engine} does not know the cache's size, so {model.max_tokens} "
                "tokens are assumed; set cacheTokens there, or give --blocks"
            )
    return replace(model, **{name: getattr(flags, name) for name in given})


def _trace(flags: SimulateFlags, errors: Console) -> Trace:
    if not flags.trace:
        if flags.workload == "agents":
            return agents(AGENT_SESSIONS, flags.seed)
        return WORKLOADS[flags.workload](flags.requests, flags.seed)

    def assume(text: str) -> None:
        errors.print(f"assumed: {text}")

    trace = read_trace(flags.trace, assume, flags.time_unit)
    timed = all(request.timestamp != NO_TIME for request in trace)
    if not flags.sessions:
        if not timed:
            raise UsageError(
                f"{flags.trace} has sessions whose turns have no times; "
                "say how many run at once, such as --sessions 64"
            )
    elif all(request.session_id is None for request in trace):
        raise UsageError(f"--sessions: {flags.trace} has no session_id; give --rate instead")
    elif not any(request.delay for request in trace):
        pause = "the time since its session's last turn arrived" if timed else "0"
        assume(f"no turn has a delay, so its pause is {pause}")
        return with_pauses_from_times(trace) if timed else trace
    return trace


def _scenario(flags: SimulateFlags, errors: Console) -> Scenario:
    rate = flags.rate
    if not (rate or flags.trace or flags.sessions):
        rate = WORKLOAD_RATE * flags.replicas
    return Scenario(
        _trace(flags, errors),
        rate,
        flags.replicas,
        flags.slow_replicas,
        flags.slow_speed,
        _engine(flags, errors),
        flags.seed,
        flags.response_sample_rate if flags.lean else 1,
        Slo(flags.slo_ttft, flags.slo_tpot),
        sessions=flags.sessions,
        max_pause=flags.max_pause,
        turns=flags.requests if "requests" in flags.model_fields_set else None,
    )


def _run(
    name: str, config: LoadedConfig, scenario: Scenario, flags: SimulateFlags, progress: Progress
) -> Answer:
    bar = progress.add_task(Path(name).name.replace("[", "\\["), total=1)

    def run(tried: Scenario) -> Result:
        return replay(tried, config, lambda share: progress.update(bar, completed=share))

    search = find_rate if flags.find_rate else find_replicas if flags.find_replicas else None
    try:
        answer = search(run, scenario) if search else Answer(run(scenario))
    except NothingServed as error:
        raise UsageError(f"{name} served no request: {error}") from None
    except Stalled:
        raise UsageError(
            f"{name} has a plugin that waits for I/O, which is not simulated"
        ) from None
    progress.update(bar, completed=1)
    return answer


def _remarks(name: str, answer: Answer, flags: SimulateFlags) -> Iterator[str]:
    result = answer.result
    if answer.laps > 1:
        yield f"{name}: the trace is short, so it was looped {answer.laps} times, as new prompts"
    if not answer.steady:
        yield f"warning: even so the run of {name} was too short, and its result is too hopeful"
    if (flags.find_rate or flags.find_replicas) and not result.meets_slo:
        yield (
            f"warning: {name} never brings {SLO_SHARE:.0%} of requests within the SLO; the "
            "figures are of the lightest load tried. Loosen --slo-ttft or --slo-tpot"
        )
    if result.plugin_errors:
        yield f"warning: the plugins of {name} failed {result.plugin_errors} times"


def _as_json(name: str, result: Result, flags: SimulateFlags) -> dict[str, object]:
    figures = {"policy": name, **asdict(result)}
    if flags.find_replicas and not result.meets_slo:
        figures["replicas"] = None
    return figures
