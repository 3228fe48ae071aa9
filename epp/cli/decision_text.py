"""A decision's JSON as text for a terminal."""

from collections.abc import Iterator
from typing import Any

from epp.base.text import some

_SHOWN = 10  # endpoints in a table of scores
_COMPARED = 3  # endpoints in a table of terms
Json = dict[str, Any]


def decision_lines(d: Json) -> Iterator[str]:
    model = d["model"] + (f" -> {d['target_model']}" if d["target_model"] != d["model"] else "")
    events = (f"{e['event']} {e['after_s'] * 1000:,.0f} ms" for e in d["timeline"][1:])
    yield f"Request   {d['id']}  {d['path']}  {d['time']}"
    yield f"Model     {model or '-'}"
    yield f"Tenant    {d['tenant'] or '-'}, priority {d['priority']}"
    yield f"Outcome   {_outcome(d)}"
    yield f"Timeline  {', '.join(events)}"
    for group in d["excluded"]:
        yield f"Excluded  {some(group['names'])}: {group['why']}"
    candidates = {c["address"]: c for c in d["candidates"]}
    for profile in d["profiles"]:
        yield from ("", f"Profile {profile['name']}")
        for step in profile["filters"]:
            dropped = [candidates[address]["name"] for address in step["dropped"]]
            yield f"  {step['name']} dropped {some(dropped) or 'none'}"
        if profile["scores"]:
            yield from _scores(profile, candidates)
            yield from _terms(profile, candidates)
    yield from ("", d["summary"])


def _outcome(d: Json) -> str:
    ending = d["ending"] not in ("whole", "unseen", "failed") and d["ending"]
    facts = [
        f"{d['outcome']} ({ending})" if ending else d["outcome"],
        d["status"] and f"status {d['status']}",
        d["server"] and f"on {d['server']}",
        d["passed_over"] and f"after a failover from {some(d['passed_over'])}",
    ]
    return ", ".join(filter(None, facts))


def _pick_first(profile: Json) -> list[Json]:
    return sorted(profile["scores"], key=lambda s: s["address"] not in profile["picked"][:1])


def _scores(profile: Json, candidates: dict[str, Json]) -> Iterator[str]:
    scorers, scores = profile["scorers"], _pick_first(profile)
    titles = [f"{s['name']} x{s['weight']:g}" for s in scorers]
    rows = [["  Endpoint", "In flight", "Waiting", "KV use", "Age", *titles, "Total"]]
    for score in scores[:_SHOWN]:
        c, values = candidates[score["address"]], score["values"]
        rows.append(
            [
                f"{'*' if c['address'] in profile['picked'][:1] else ' '} {c['name']}",
                str(c["in_flight"]),
                f"{c['waiting']:.4g}",
                f"{c['kv_usage']:.0%}",
                "never" if c["metrics_age_s"] is None else f"{c['metrics_age_s']:.2f} s",
                *("failed" if s["failed"] else f"{values[s['name']]:.3f}" for s in scorers),
                f"{score['total']:.3f}",
            ]
        )
    yield from _aligned(rows)
    if len(scores) > _SHOWN:
        yield f"  and {len(scores) - _SHOWN} more; --json has all"


def _terms(profile: Json, candidates: dict[str, Json]) -> Iterator[str]:
    best = _pick_first(profile)[:_COMPARED]
    for scorer in best[0]["terms"]:
        columns = [score["terms"][scorer] for score in best]
        rows = [[f"  {scorer}", *(candidates[score["address"]]["name"] for score in best)]]
        for term in dict.fromkeys(term for column in columns for term in column):
            rows.append([f"    {term}", *(_figure(column.get(term)) for column in columns)])
        yield from ("", *_aligned(rows))


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 10 else f"{round(value, 2):g}"


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
