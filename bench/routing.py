"""Prints the policies' tables of docs/benchmarks.md, and draws the plot. The engines are simulated.

Usage: python bench/routing.py TRACE [PLOT]
"""

import sys
from dataclasses import fields, replace
from pathlib import Path
from statistics import fmean

from epp.cli.commands.simulate import POLICIES
from epp.config.load import load_config_file
from epp.sim.plot import draw
from epp.sim.replay import replay
from epp.sim.results import Result
from epp.sim.scenario import Scenario
from epp.sim.search import highest_rate
from epp.sim.trace import read_trace
from epp.sim.workloads import WORKLOADS

SEEDS = (1, 2, 3)  # tuning used 0
LEAN = "default, lean"
# Holding has its own benchmark, agents.py.
NAMES = ["default", LEAN, *(name for name in POLICIES if name not in ("default", "agents"))]


def run(name, scenario, rate):
    config = load_config_file(POLICIES[name.removesuffix(", lean")])
    return replay(replace(scenario, rate=rate, observed_share=0.05 if name == LEAN else 1), config)


def slo_rate(name, scenarios, start):
    return fmean(highest_rate(lambda rate, s=s: run(name, s, rate), start).rate for s in scenarios)


def mean_result(name, scenarios, rate):
    results = [run(name, scenario, rate) for scenario in scenarios]
    return Result(*(fmean(getattr(r, f.name) or 0 for r in results) for f in fields(Result)))


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def recorded(trace_file, plot=None):
    trace = read_trace(Path(trace_file))
    even = [Scenario(trace[len(trace) // 2 :], seed=seed) for seed in SEEDS]
    uneven = [replace(scenario, slow_replicas=2) for scenario in even]
    base = slo_rate("upstream-default", even, 8)
    print(f"At {base:.2f} requests/s, the SLO rate of upstream-default:")
    row("Policy", "Mean TTFT ms", "p99 ms", "TPOT ms", "Hits", "SLO rate", "With 2 slow", "Errors")
    results = []
    for name in NAMES:
        r = mean_result(name, even, base)
        results.append((name, r))
        row(
            name,
            *(f"{seconds * 1000:.0f}" for seconds in (r.ttft_mean_s, r.ttft_p99_s)),
            f"{r.tpot_mean_s * 1000:.1f}",
            f"{r.hit_rate:.1%}",
            f"{base if name == 'upstream-default' else slo_rate(name, even, 8):.2f}",
            f"{slo_rate(name, uneven, 7):.2f}",
            f"{r.prediction_error_s * 1000:.0f} against {r.running_mean_error_s * 1000:.0f} ms",
        )
    if plot:
        draw(results, Path(plot))


def made_up():
    print("\nSLO rate, and mean TTFT in ms at 32 requests/s:")
    row("Policy", *WORKLOADS)
    for name in NAMES:
        cells = []
        for make in WORKLOADS.values():
            made = [Scenario(make(4000, SEEDS[0]), seed=SEEDS[0])]
            ttft = mean_result(name, made, 32).ttft_mean_s
            cells.append(f"{slo_rate(name, made, 36):.1f}; {ttft * 1000:.0f}")
        row(name, *cells)


if __name__ == "__main__":
    recorded(*sys.argv[1:])
    made_up()
