"""A shadow's part of the status page, as JSON."""

from epp.core.metrics.shadow import ShadowTally

from .explanation import Json


def shadow_state(tally: ShadowTally | None) -> Json | None:
    """Its counts since it started. None for a picker that routes."""
    if tally is None:
        return None
    return {
        "results": {result: int(series.value) for result, series in tally.results.items()},
        "prompt_tokens": int(tally.prompt_tokens.value),
        "cached_at_real_pick": int(tally.cached_at_real.value),
        "cached_at_own_pick": int(tally.cached_at_own.value),
        "skipped": [
            {"reason": reason.name, "requests": int(series.value), "cause": reason.value}
            for reason, series in tally.skipped.items()
            if series.value
        ],
    }
