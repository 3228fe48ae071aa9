"""What the status page shows."""

import asyncio
from collections.abc import Callable
from itertools import islice

from epp.api import Endpoint
from epp.core.runner import PipelineRunner
from epp.core.scheduling.pipeline import Pipeline
from epp.core.scheduling.tallies import Tallies, Tally

from . import banners
from .explanation import Json, briefs, finite
from .history import History
from .reload_state import ReloadState
from .search import search
from .shadow import shadow_state

LISTED = 50
MODELS_SHOWN = 100
Describe = Callable[[Pipeline, bool], str]
"""Gives a pipeline's config without secrets, and marks what awaits a restart if told to."""


class Status:
    """The running picker's state, as JSON for the status page."""

    def __init__(self, runner: PipelineRunner, describe: Describe, reloads: ReloadState) -> None:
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
        overall, tallies = await self._last_minute()
        shown = *runtime.pool.endpoints, *runtime.pool.health.draining()
        endpoints = [self._endpoint(e, tallies[e]) for e in shown]
        await asyncio.sleep(0)
        return {
            "pool": runtime.pool_name,
            "banners": [banner._asdict() for banner in self._banners(overall)],
            "overall": {**_rates(overall), **self.history.first_tokens_of_last_minute()},
            "endpoints": endpoints,
            "history": list(self.history.points),
            "queues": self._queues(),
            "config": self._config(),
            "shadow": shadow_state(runtime.shadow),
            "decisions": await self._decisions(match),
        }

    async def _last_minute(self) -> tuple[Tally, Tallies]:
        overall, sums = Tally(), Tallies(Tally)
        for slot in self.runtime.last_minute.slots():
            for endpoint, tally in slot.items():
                sums[endpoint].add(tally)
            await asyncio.sleep(0)
        for tally in sums.values():
            overall.add(tally)
        return overall, sums

    async def _decisions(self, match: str) -> list[Json]:
        decisions = self.runtime.decisions
        kept = {decisions.count - age: d for age, d in enumerate(reversed(decisions.recent))}
        numbers = (await search(kept, match))[:LISTED]
        rows = await briefs([kept[number] for number in numbers], self.runtime.now)
        return [{"number": number, **row} for number, row in zip(numbers, rows, strict=True)]

    def _banners(self, overall: Tally) -> list[banners.Banner]:
        return [
            *banners.about_requests(overall),
            *banners.about_queue(self._runner.queue.bands.size()[0], overall),
            *banners.about_endpoints(self.runtime.pool.endpoints),
            *banners.about_config(self._reloads),
            *(banners.Banner("warn", notice) for notice in self._notices()),
        ]

    def _notices(self) -> list[str]:
        plugins = [self._discovery, *self._runner.pipeline.plugins.values()]
        said = (plugin._page_notice() for plugin in plugins if plugin)
        return list(dict.fromkeys(filter(None, said)))

    def _endpoint(self, e: Endpoint, tally: Tally) -> Json:
        now = self.runtime.now()
        age = now - e.scraped_at
        return {
            "name": e.name,
            "address": e.address,
            "models": _models(e),
            "base_model": e.base_model or None,
            "in_flight": e.in_flight,
            "running": e.reading.running,
            "waiting": e.reading.waiting,
            "kv_usage": e.reading.kv_usage,
            "metrics_age_s": finite(age),
            "stale": age > self.runtime.staleness,
            "missing": e.reading.missing,
            "state": e.health.state,
            "cause": e.health.cause,
            "state_age_s": now - e.health.since,
            "passed_over": tally.passed_over,
            **_rates(tally),
        }

    def _queues(self) -> Json:
        queue = self._runner.queue
        return {
            "enabled": queue.policy.queues,
            "saturation": finite(queue.saturation()["effective"]),
            "at_servers": sum(e.reading.waiting or 0 for e in self.runtime.pool.fresh()),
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
        pipeline, reloads = self._runner.pipeline, self._reloads
        if self._described[0] is not pipeline.config:
            self._described = pipeline.config, self._describe(pipeline, reloads.restart_needed)
        return {
            "yaml": self._described[1],
            "source": reloads.source,
            "loaded_at": reloads.loaded_at,
        }


def _models(endpoint: Endpoint) -> list[str] | None:
    """None while they are unknown."""
    models = endpoint.attributes.get("models")
    return list(map(str, islice(models, MODELS_SHOWN))) if isinstance(models, dict) else None


def _rates(tally: Tally) -> Json:
    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    return {
        "picks": tally.picks,
        "ended": tally.ended,
        "errors": tally.errors.total(),
        "expected_hits": share(tally.matched_tokens, tally.prompt_tokens),
        "reported_hits": share(tally.reported_cached_tokens, tally.reported_prompt_tokens),
    }
