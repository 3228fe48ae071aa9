"""What the status page shows."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import islice
from math import isfinite

from epp.api import Endpoint
from epp.core.runner import PipelineRunner
from epp.core.scheduling.decisions import Decision
from epp.core.scheduling.pipeline import Pipeline

from .explanation import Json, briefs
from .history import History

LISTED = 50
MODELS_SHOWN = 100


@dataclass
class ReloadState:
    """How the config in use stands to its file. The reloader writes it, and the page shows it."""

    loaded_at: float = field(default_factory=time.time)
    reload_failed: bool = False
    restart_needed: bool = False


@dataclass(slots=True)
class _Tally:
    """The picks and cache hits of some decisions, summed."""

    picks: int = 0
    prompt: int = 0
    matched: int = 0
    reported_prompt: int = 0
    reported_cached: int = 0

    def add(self, decision: Decision) -> None:
        self.picks += 1
        self.prompt += decision.prompt_tokens
        self.matched += decision.matched_tokens
        usage = decision.usage
        if usage and usage.input_tokens and usage.cached_tokens is not None:
            self.reported_prompt += usage.input_tokens
            self.reported_cached += min(usage.cached_tokens, usage.input_tokens)

    def shown(self) -> Json:
        reported = self.reported_prompt
        return {
            "picks": self.picks,
            "expected_hits": self.matched / self.prompt if self.prompt else None,
            "reported_hits": self.reported_cached / reported if reported else None,
        }


class Status:
    """The running picker's state, as JSON for the status page."""

    def __init__(
        self, runner: PipelineRunner, describe: Callable[[Pipeline], str], reloads: ReloadState
    ) -> None:
        """`describe` gives a pipeline's config, without secrets."""
        self.runtime = runner.runtime
        self.history = History(runner.runtime)
        self._runner = runner
        self._discovery = runner.pipeline.discovery  # a reload does not replace it
        self._describe = describe
        self._reloads = reloads
        self._described: tuple[object, str] = None, ""

    async def state(self, match: str) -> Json:
        """It lets requests through between its parts. `match` narrows the decisions listed."""
        runtime = self.runtime
        newest, count = list(reversed(runtime.decisions.recent)), runtime.decisions.count
        overall, tallies = _Tally(), defaultdict[Endpoint, _Tally](_Tally)
        for decision in newest:
            if decision.endpoint and not decision.probe:
                overall.add(decision)
                tallies[decision.endpoint].add(decision)
        await asyncio.sleep(0)
        shown = *runtime.pool.endpoints, *runtime.pool.health.draining()
        endpoints = [self._endpoint(e, tallies[e]) for e in shown]
        await asyncio.sleep(0)
        found = ((count - age, d) for age, d in enumerate(newest) if match.lower() in _words(d))
        listed = dict(islice(found, LISTED))
        rows = await briefs(listed.values(), runtime.now)
        return {
            "pool": runtime.pool_name,
            "kept": len(newest),
            "overall": overall.shown(),
            "endpoints": endpoints,
            "notices": self._notices(),
            "history": list(self.history.points),
            "queues": self._queues(),
            "config": self._config(),
            "decisions": [{"number": n, **row} for n, row in zip(listed, rows, strict=True)],
        }

    def _notices(self) -> list[str]:
        plugins = [self._discovery, *self._runner.pipeline.plugins.values()]
        said = (plugin._page_notice() for plugin in plugins if plugin)
        return list(dict.fromkeys(filter(None, said)))

    def _endpoint(self, e: Endpoint, tally: _Tally) -> Json:
        now = self.runtime.now()
        age = now - e.scraped_at
        return {
            "name": e.name,
            "address": e.address,
            "models": _models(e),
            "base_model": e.base_model or None,
            "in_flight": e.in_flight,
            "running": _finite(e.reading.running),
            "waiting": _finite(e.reading.waiting),
            "kv_usage": _finite(e.reading.kv_usage),
            "metrics_age_s": _finite(age),
            "stale": age > self.runtime.staleness,
            "missing": e.reading.missing,
            "state": e.health.state,
            "cause": e.health.cause,
            "state_age_s": now - e.health.since,
            **tally.shown(),
        }

    def _queues(self) -> Json:
        queue = self._runner.queue
        return {
            "enabled": queue.policy.queues,
            "saturation": _finite(queue.saturation()["effective"]),
            "bands": [self._band(priority) for priority in sorted(queue.bands, reverse=True)],
        }

    def _band(self, priority: int) -> Json:
        bands = self._runner.queue.bands
        (count, size), (held, _) = bands.size(priority), bands.size(priority, held=True)
        flows = len({flow for lane in bands[priority].values() for flow in lane.flows})
        return {
            "priority": priority,
            "requests": count,
            "held": held,
            "bytes": size,
            "flows": flows,
        }

    def _config(self) -> Json:
        pipeline = self._runner.pipeline
        if self._described[0] is not pipeline.config:
            self._described = pipeline.config, self._describe(pipeline)
        return {"yaml": self._described[1], **asdict(self._reloads)}


def _models(endpoint: Endpoint) -> list[str] | None:
    """None while they are unknown."""
    models = endpoint.attributes.get("models")
    return list(map(str, islice(models, MODELS_SHOWN))) if isinstance(models, dict) else None


def _words(d: Decision) -> str:
    status, _, reason = d.refusal or (d.status, "", "")
    return f"{d.id} {d.model} {d.destination} status:{status} {reason}".lower()


def _finite(value: float | None) -> float | None:
    return value if value is not None and isfinite(value) else None
