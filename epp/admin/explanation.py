"""A decision as JSON. It shows what was recorded, and runs no plugin again."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from math import isfinite
from typing import Any

from epp.api import Endpoint, Endpoints
from epp.core.scheduling.decisions import Decision
from epp.core.scheduling.profile import ProfileRun

Json = dict[str, Any]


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
        "priority": d.priority,
        "wait_s": d.waited,
        "held_for": d.held_for or None,
        "pick": d.endpoint and d.endpoint.address,
        "runner_up": runner_up and runner_up.address,
        "destination": d.destination,
        "prompt_tokens": d.prompt_tokens,
        "matched_tokens": d.matched_tokens,
        "outcome": _outcome(d),
        "ending": d.outcome,
        "status": status or None,
        "reason": reason or None,
        "message": message or None,
        "served": d.served or None,
        "first_token_s": d.first_token_at and d.first_token_at - d.arrived,
        "duration_s": d.ended_at and d.ended_at - d.arrived,
        "usage": d.usage and asdict(d.usage),
        "summary": _summary(d, runner_up) + _hold(d),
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
            "metrics_age_s": (d.decided_at or now) - scraped if isfinite(scraped) else None,
        }
        for e, metrics, scraped, in_flight in zip(
            d.candidates, d.metrics, d.scraped_at, d.in_flight, strict=True
        )
    ]
    return {
        **brief(d, now),
        "sidelined": _dropped(d.offered, d.candidates) if d.candidates else [],
        "candidates": candidates,
        "profiles": [_profile(run, d) for run in d.runs],
    }


def _profile(run: ProfileRun, decision: Decision) -> Json:
    filters, before = [], decision.candidates
    for name, after in run.survivors:
        filters.append({"name": name, "dropped": _dropped(before, after)})
        before = after
    scores = [
        {
            "address": e.address,
            "values": {name: float(column[i]) for name, _, column in run.columns if column},
            "total": float(run.totals[i]),
        }
        for i, e in sorted(enumerate(run.scored), key=lambda pair: -run.totals[pair[0]])
    ]
    return {
        "name": run.name,
        "primary": run is decision.primary,
        "filters": filters,
        "scorers": [{"name": n, "weight": w, "failed": c is None} for n, w, c in run.columns],
        "scores": scores,
        "picked": [e.address for e in run.picked],
    }


def _dropped(before: Endpoints, after: Endpoints) -> list[str]:
    kept = set(after)
    return [e.address for e in before if e not in kept]


def _outcome(d: Decision) -> str:
    if d.probe:
        return "probe"
    if d.refusal:
        return "refused" if d.refused else "answered"
    if d.ended_at is None:
        return "running"
    if d.failed:
        return "failed"
    return "answered" if d.outcome in ("whole", "unseen") else "abandoned"


def _runner_up(d: Decision) -> Endpoint | None:
    run = d.primary
    if run is None or len(run.scored) < 2:
        return None
    if len(run.picked) > 1:
        return run.picked[1]
    others = (i for i, e in enumerate(run.scored) if e is not run.picked[0])
    best = max(others, key=run.totals.__getitem__, default=None)
    return None if best is None else run.scored[best]


def _summary(d: Decision, runner_up: Endpoint | None) -> str:
    waited = f" after {d.waited:.2f} s in the queue" if d.waited >= 0.005 else ""
    if d.held_for:
        waited = f" after {d.waited:.2f} s held"
    if d.refusal and not d.refused:
        return "Answered by the picker itself."
    if d.refusal:
        return f"Refused with {d.refusal[0]}{waited}: {d.refusal[1]}."
    if d.endpoint is None:
        return f"The client left{waited}, before an endpoint was picked."
    sent = "Would be sent" if d.probe else "Sent"
    sentence = f"{sent} to {d.endpoint.address}{waited} {_why(d, runner_up)}"
    if d.matched_tokens:
        share = d.matched_tokens / d.prompt_tokens
        sentence += f"; it was thought to have {share:.0%} of the prompt cached"
    if d.served and d.served != d.destination.split(",")[0]:
        sentence += f"; Envoy failed over to {d.served}"
    return f"{sentence}."


def _hold(d: Decision) -> str:
    end = ", until its hold ended without any" if d.hold_ran_out else ""
    return f" It waited for {d.held_for}{end}." if d.held_for else ""


def _why(d: Decision, runner_up: Endpoint | None) -> str:
    run = d.primary
    if run is None:
        return "by the profile handler's choice" if d.runs else "at random, since it had no body"
    if run.trial:
        return "as a trial, to see whether it works"
    if runner_up is None:
        narrowed = [name for name, left in run.survivors if len(left) == 1]
        if narrowed and len(d.candidates) > 1:
            return f"because the filter {narrowed[0]} left no other"
        return "because it was the only candidate"
    own, other = run.scored.index(run.picked[0]), run.scored.index(runner_up)
    total, other_total = run.totals[own], run.totals[other]
    if total == other_total:
        return f"by chance: it tied with {runner_up.address} at {total:.3g}"
    scores = f"{total:.3g} against {other_total:.3g} for {runner_up.address}"
    if total < other_total:
        return f"by the picker's draw, though it scored {scores}"
    leads = {name: w * (column[own] - column[other]) for name, w, column in run.columns if column}
    return f"because it scored {scores}, most of all on {max(leads, key=leads.__getitem__)}"
