"""A decision as JSON. It shows what was recorded, and scores nothing again."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from math import isfinite
from typing import Any

from epp.api import Endpoint, Endpoints
from epp.api.scores import Terms
from epp.core.scheduling.decisions import Decision
from epp.core.scheduling.profile import ProfileRun
from epp.core.steps import describe_failure

from .summary import NOTICEABLE, summary

Json = dict[str, Any]
_WITH_TERMS = 10  # the best endpoints of a profile, beside its first pick


def brief(decision: Decision, now: float) -> Json:
    d, runner_up = decision, _runner_up(decision)
    status, message, reason = d.refusal or (d.status, "", "")
    arrived = datetime.fromtimestamp(time.time() - (now - d.arrived), UTC)
    return {
        "id": d.id,
        "time": arrived.isoformat(timespec="milliseconds"),
        "path": d.path,
        "model": d.model,
        "target_model": d.target_model,
        "tenant": d.tenant,
        "priority": d.priority,
        "wait_s": d.waited,
        "held_for": d.held_for or None,
        "pick": d.endpoint and d.endpoint.address,
        "runner_up": runner_up and runner_up.address,
        "destination": d.destination,
        "prompt_tokens": d.prompt_tokens,
        "matched_tokens": d.matched_tokens,
        "outcome": outcome(d),
        "ending": d.outcome,
        "status": status or None,
        "reason": reason or None,
        "message": message or None,
        "served": d.served or None,
        "server": d.server_name or None,
        "passed_over": [e.name for e in d.passed_over],
        "first_token_s": d.first_token_at and d.first_token_at - d.arrived,
        "duration_s": d.ended_at and d.ended_at - d.arrived,
        "usage": d.usage and asdict(d.usage),
        "summary": d.verdict or summary(d, runner_up),
    }


async def briefs(decisions: Iterable[Decision], now: Callable[[], float]) -> list[Json]:
    rows = []
    for decision in decisions:
        rows.append(brief(decision, now()))
        await asyncio.sleep(0)  # each looks at every endpoint's score, so let requests through
    return rows


def full(decision: Decision, now: float) -> Json:
    d = decision
    candidates = [
        {
            "address": e.address,
            "name": e.name,
            "waiting": metrics.waiting,
            "running": metrics.running,
            "kv_usage": metrics.kv_usage,
            "in_flight": in_flight,
            "metrics_age_s": finite((d.decided_at or now) - scraped),
        }
        for e, metrics, scraped, in_flight in zip(
            d.candidates, d.metrics, d.scraped_at, d.in_flight, strict=True
        )
    ]
    return {
        **brief(d, now),
        "timeline": _timeline(d),
        "sidelined": _dropped(d.screening.offered, d.candidates) if d.candidates else [],
        "excluded": _excluded(d),
        "candidates": candidates,
        "profiles": [_profile(run, d) for run in d.runs],
    }


def outcome(d: Decision) -> str:
    if d.probe:
        return "probe"
    if d.refusal:
        return "refused" if d.refused else "answered"
    if d.ended_at is None:
        return "running"
    if d.failed:
        return "failed"
    return "answered" if d.outcome in ("whole", "unseen") else "abandoned"


def finite(value: float | None) -> float | None:
    """JSON has no infinity and no NaN."""
    return value if value is not None and isfinite(value) else None


def _timeline(d: Decision) -> list[Json]:
    """Each event has the seconds since the request's headers arrived."""
    assert d.decided_at is not None
    queued_at = d.decided_at - d.waited
    before_any_hold = d.held_at - queued_at if d.held_for else d.waited
    events = {
        "arrived": d.arrived,
        "queued": queued_at if before_any_hold >= NOTICEABLE else None,
        "held": d.held_at if d.held_for else None,
        "hold ended": d.held_at + d.held_seconds if d.hold_ran_out else None,
        "picked" if d.endpoint else outcome(d): d.decided_at,
        "response began": d.responded_at,
        "first token": d.first_token_at,
        "last seen" if d.outcome == "unseen" else "ended": d.ended_at if d.outcome else None,
    }
    return [
        {"event": event, "after_s": max(0.0, at - d.arrived)}
        for event, at in events.items()
        if at is not None
    ]


def _excluded(d: Decision) -> list[Json]:
    """The endpoints that were no candidates, grouped by the reason."""
    names = defaultdict[str, list[str]](list)
    for endpoint, why in d.screening.excluded().items():
        names[why].append(endpoint.name)
    return [{"why": why, "names": group} for why, group in names.items()]


def _profile(run: ProfileRun, decision: Decision) -> Json:
    filters, before = [], decision.candidates
    for name, after in run.survivors:
        filters.append({"name": name, "dropped": _dropped(before, after)})
        before = after
    scores = []
    for rank, place in enumerate(sorted(range(len(run.scored)), key=lambda i: -run.totals[i])):
        score: Json = {
            "address": run.scored[place].address,
            "values": {name: float(column[place]) for name, _, column in run.columns if column},
            "total": float(run.totals[place]),
        }
        if rank < _WITH_TERMS or run.scored[place] in run.picked[:1]:
            score["terms"] = {n: _terms(terms, place) for n, (terms, _) in run.explainers.items()}
        scores.append(score)
    return {
        "name": run.name,
        "primary": run is decision.primary,
        "filters": filters,
        "scorers": [{"name": n, "weight": w, "failed": c is None} for n, w, c in run.columns],
        "scores": scores,
        "picked": [e.address for e in run.picked],
    }


def _terms(terms: Terms, place: int) -> dict[str, float | None]:
    try:
        return {str(name): finite(float(value)) for name, value in terms(place).items()}
    except Exception as error:
        return {f"its terms failed: {describe_failure(error)}": None}


def _dropped(before: Endpoints, after: Endpoints) -> list[str]:
    kept = set(after)
    return [e.address for e in before if e not in kept]


def _runner_up(d: Decision) -> Endpoint | None:
    """The best of the others by score. Of several, it is the one that the picker listed next."""
    run = d.primary
    if run is None:
        return None
    totals = dict(zip(run.scored, run.totals, strict=True))
    others = (e for e in (*run.picked, *run.scored) if e is not run.picked[0])
    return max(others, key=totals.__getitem__, default=None)
