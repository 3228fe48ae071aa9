"""Draws the results of several policies side by side."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .results import Result

_RATE = ("Requests a second", "rate", 1)
_REPLICAS = ("Replicas", "replicas", 1)
_HITS = ("Cache hits, %", "hit_rate", 100)
_SLO = ("Within the SLO, %", "slo_attainment", 100)
_FOR_REQUESTS = (
    ("Mean TTFT, ms", "ttft_mean_s", 1000),
    ("p99 TTFT, s", "ttft_p99_s", 1),
    ("TPOT, ms", "tpot_mean_s", 1000),
    _HITS,
)
_FOR_SESSIONS = (
    ("Turns a second", "rate", 1),
    ("Mean session, min", "session_mean_s", 1 / 60),
    ("p99 TTFT, s", "ttft_p99_s", 1),
    _HITS,
)


def draw(
    results: Sequence[tuple[str, Result]],
    path: Path,
    sessions: int | None = None,
    found_replicas: bool = False,
) -> None:
    panels = [*(_FOR_SESSIONS if sessions else _FOR_REQUESTS), _SLO]
    when = f"with {sessions} sessions" if sessions else f"at {results[0][1].rate:.2f} requests/s"
    if found_replicas:
        panels = [_REPLICAS, *panels]
    elif not sessions and len({f"{result.rate:.2f}" for _, result in results}) > 1:
        panels, when = [_RATE, *_FOR_REQUESTS], "each at its SLO rate"
    figure = Figure(figsize=(12, 1.2 + 0.35 * len(results)), layout="constrained")
    figure.suptitle(f"Simulated engines, {when}")
    rows = range(len(results))
    colours = ["#1f6feb" if name == "default" else "#9aa4b2" for name, _ in results]
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, field, scale) in zip(grid, panels, strict=True):
        values = [(getattr(result, field) or 0) * scale for _, result in results]
        labels = [f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in values]
        axes.bar_label(axes.barh(rows, values, color=colours), labels, padding=2)
        axes.set_title(title, fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    grid[0].set_yticks(rows, [name for name, _ in results], parse_math=False)
    grid[0].invert_yaxis()
    figure.savefig(path, dpi=110)
