"""Finds the decisions that the page's filter asks for."""

import asyncio
from collections.abc import Mapping

from epp.core.scheduling.decisions import Decision

from .explanation import outcome

_MAX_WORDS = 8
_BETWEEN_PAUSES = 200  # decisions
Fields = dict[str, list[str]]


async def search(decisions: Mapping[int, Decision], query: str) -> list[int]:
    """The keys of those that match every word. `FIELD:word` looks in one field only.

    Whole values win over parts of them, so `vllm-1` finds `vllm-10` only if there is no `vllm-1`.
    """
    if not query.strip():
        return list(decisions)
    if exact := [key for key, d in decisions.items() if d.id == query]:
        return exact
    found: dict[int, Fields] = {}
    for count, (key, decision) in enumerate(decisions.items()):
        found[key] = _fields(decision)
        if count % _BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)
    matching = set(found)
    for word in query.lower().split()[:_MAX_WORDS]:
        matching &= _with_word(found, word)
        await asyncio.sleep(0)
    return [key for key in decisions if key in matching]


def _with_word(found: Mapping[int, Fields], word: str) -> set[int]:
    name, _, rest = word.partition(":")
    whole, part = set(), set()
    for key, fields in found.items():
        if rest and name in fields:
            wanted, values = rest, fields[name]
        else:
            wanted, values = word, [value for each in fields.values() for value in each]
        if wanted in values:
            whole.add(key)
        elif name != "id" and any(wanted in value for value in values):
            part.add(key)
    return whole or part


def _fields(d: Decision) -> Fields:
    status, _, reason = d.refusal or (d.status, "", "")
    tried = [e for e in (d.server or d.endpoint, *d.passed_over) if e]
    if not d.verdict:  # a shadow's own picks got nothing
        tried += [endpoint for _, endpoint in d.other_picks]
    fields = {
        "id": [d.id],
        "model": [d.model, d.target_model],
        "tenant": [d.tenant],
        "server": [d.served, *(e.name for e in tried), *(e.address for e in tried)],
        "outcome": [outcome(d), d.outcome or "", reason, "failover" if d.passed_over else ""],
        "status": [str(status)],
        "shadow": [d.verdict],
    }
    return {name: [value.lower() for value in values] for name, values in fields.items()}
