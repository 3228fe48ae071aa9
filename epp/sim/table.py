"""The results of several policies, as a table for the terminal."""

from collections.abc import Callable, Sequence

from rich.table import Column, Table
from rich.text import Text

from .results import Result
from .scenario import Scenario

_Columns = dict[str, Callable[[Result], str]]

_SHARES: _Columns = {
    "Cache hits": lambda r: f"{r.hit_rate:.1%}",
    "In SLO": lambda r: f"{r.slo_attainment:.1%}",
    "Refused": lambda r: str(r.refused),
}
_FOR_REQUESTS: _Columns = {
    "Requests/s": lambda r: f"{r.rate:.2f}",
    "Mean TTFT": lambda r: f"{r.ttft_mean_s * 1000:.0f} ms",
    "p99 TTFT": lambda r: f"{r.ttft_p99_s * 1000:.0f} ms",
    "TPOT": lambda r: f"{r.tpot_mean_s * 1000:.1f} ms",
    **_SHARES,
}
_FOR_SESSIONS: _Columns = {
    "Turns/s": lambda r: f"{r.rate:.2f}",
    "Mean\nsession": lambda r: _minutes(r.session_mean_s),
    "p99\nsession": lambda r: _minutes(r.session_p99_s),
    "Median\nTTFT": lambda r: f"{r.ttft_median_s:.2f} s",
    "p99\nTTFT": lambda r: f"{r.ttft_p99_s:.1f} s",
    "p99\nwait": lambda r: f"{r.wait_p99_s:.1f} s",
    **_SHARES,
}


def results_table(
    results: Sequence[tuple[str, Result]], scenario: Scenario, found_replicas: bool
) -> Table:
    columns = _FOR_SESSIONS if scenario.sessions else _FOR_REQUESTS
    if found_replicas:
        columns = {"Replicas": lambda r: str(r.replicas) if r.meets_slo else "none", **columns}
    load = (
        f"{scenario.sessions} sessions" if scenario.sessions else f"{len(scenario.trace)} requests"
    )
    pool = "the fewest" if found_replicas else scenario.replicas
    table = Table(
        Column("Policy", overflow="fold"),
        *(Column(head, justify="right") for head in columns),
        title=f"{load} on {pool} simulated engines",
        box=None,
    )
    for name, result in results:
        table.add_row(Text(name), *(cell(result) for cell in columns.values()))
    return table


def _minutes(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds / 60:.1f} min"
