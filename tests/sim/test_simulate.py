import json
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, pstdev

import pytest

from tests.support.internals import (
    POLICIES,
    WORKLOADS,
    Scenario,
    SimulateFlags,
    Slo,
    TraceRequest,
    UsageError,
    find_rate,
    find_replicas,
    highest_rate,
    load_config_file,
    load_config_text,
    looped,
    replay,
)
from tests.support.plugins import config_text, entry

LINE = '{"timestamp": %s, "input_length": 1100, "output_length": 3, "hash_ids": [1, 2, 3]}'


def simulate(*flags):
    command = [sys.executable, "-m", "epp", "simulate", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_every_policy_runs_and_one_seed_gives_one_result(tmp_path):
    flags = ["--json", "--requests=300", "--replicas=3", "--slow-replicas=1", "--lean"]
    first = simulate(*flags, f"--plot={tmp_path}/plot.png")
    results = json.loads(first.stdout)
    assert [result["policy"] for result in results] == list(POLICIES)
    assert results[0].keys() >= {"ttft_mean_s", "ttft_p99_s", "tpot_mean_s", "hit_rate"}
    assert not any(result["plugin_errors"] or result["refused"] for result in results)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert simulate(*flags).stdout == first.stdout
    assert json.loads(simulate(*flags, "--seed=1", "--policy=default").stdout) != results[:1]


def test_a_config_file_is_a_policy_and_mistakes_are_named(tmp_path):
    config, trace = tmp_path / "mine.yaml", tmp_path / "trace.jsonl"
    config.write_text(config_text("prefix-cache-scorer"))
    trace.write_text("\n".join(LINE % (n * 1000) for n in range(10)))
    table = simulate("--trace", trace, "--policy", config, "--policy", "round-robin").stdout
    assert "simulated" in table
    assert "93.1%" in table  # two whole blocks of 1,100 tokens
    for flags, cause in (
        (["--policy=lmetrik"], "did you mean lmetric"),
        (["--trace", config], "mine.yaml:1:"),
        (["--trace", trace, "--blocks=1"], "maximum context length"),
    ):
        refused = simulate(*flags)
        assert (refused.returncode, "Traceback" in refused.stderr) == (1, False)
        assert cause in refused.stderr


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_default_policy_beats_upstreams_on_each_workload(workload):
    scenario = Scenario(WORKLOADS[workload](1200, 5), rate=18, replicas=4)
    ours, theirs = (
        replay(scenario, load_config_file(POLICIES[name]))
        for name in ("default", "upstream-default")
    )
    assert ours.ttft_mean_s < theirs.ttft_mean_s
    assert ours.prediction_error_s < ours.running_mean_error_s


def test_short_prompts_with_long_answers_do_not_crowd_onto_some_engines():
    scenario = Scenario(WORKLOADS["long-output"](1500, 0), rate=36, replicas=3)
    ours, theirs = (
        replay(scenario, load_config_file(POLICIES[name]))
        for name in ("default", "upstream-default")
    )
    assert ours.ttft_mean_s < theirs.ttft_mean_s
    assert ours.ttft_p99_s < theirs.ttft_p99_s


def test_the_search_ends_at_the_edge_of_the_slo():
    trace, config = WORKLOADS["no-sharing"](300, 0), load_config_file(POLICIES["round-robin"])

    def at(rate):
        return replay(Scenario(trace, rate, replicas=1), config)

    for start in (1, 30):
        found = highest_rate(at, start)
        assert found.slo_attainment >= 0.9 > at(found.rate * 1.1).slo_attainment


def test_flow_control_runs_on_the_virtual_clock():
    flow = {"saturationDetector": {"pluginRef": "concurrency-detector"}, "defaultRequestTTL": "5s"}
    text = config_text(
        entry("concurrency-detector", maxConcurrency=2),
        featureGates=["flowControl"],
        flowControl=flow,
    )
    result = replay(Scenario(WORKLOADS["no-sharing"](200, 0), 4, 2), load_config_text(text, "test"))
    assert result.refused > 0
    assert 4 < result.ttft_p99_s < 7


def test_a_short_trace_is_looped_until_its_rate_is_that_of_a_long_one():
    def requests(count):
        return [TraceRequest(n, 2000, 20, range(4 * n, 4 * n + 4)) for n in range(count)]

    config = load_config_file(POLICIES["round-robin"])
    found = find_rate(lambda s: replay(s, config), Scenario(requests(8), 17, replicas=1))
    assert found.laps > 1
    assert found.result.hit_rate == 0
    # Their prefill alone takes 52 ms, though all eight at once would be served in time.
    assert 16 < found.result.rate < 1 / 0.052
    assert replay(Scenario(requests(8), 1000, replicas=1), config).meets_slo


def test_a_lap_keeps_system_prompts_and_renews_conversations():
    chats = [(0, 1), (0, 2), (0, 3), (0, 1, 4), (0, 1, 4, 5), (0, 1, 4, 5, 6)]
    trace = [TraceRequest(1000 * n, 512 * len(ids), 1, ids) for n, ids in enumerate(chats)]
    twice = looped(trace, 2)
    first, second = ({b for r in lap for b in r.hash_ids} for lap in (twice[:6], twice[6:]))
    assert (first & second, len(second)) == ({0}, 7)


def test_laps_of_uneven_traffic_differ_in_length_and_keep_its_rate():
    trace = WORKLOADS["no-sharing"](100, 0)
    starts = [request.timestamp for request in looped(trace, 21)[::100]]
    lengths = [later - earlier for earlier, later in pairwise(starts)]
    assert fmean(lengths) == pytest.approx(trace[-1].timestamp - trace[0].timestamp, rel=0.03)
    assert 0.08 < pstdev(lengths) / fmean(lengths) < 0.16


def test_the_fewest_replicas_meet_the_users_own_slo_or_none_do():
    # Each request keeps an engine busy for 0.24 s, and one comes every 0.1 s.
    trace = [TraceRequest(100 * n, 8000, 1, range(16 * n, 16 * n + 16)) for n in range(100)]
    config = load_config_file(POLICIES["round-robin"])

    def fewest(ttft):
        scenario = Scenario(trace, replicas=3, slo=Slo(ttft=ttft))
        # A tenth of the looped trace is enough for traffic as even as this.
        return find_replicas(lambda s: replay(replace(s, trace=s.trace[:200]), config), scenario)

    found = fewest(0.3).result
    assert (found.replicas, found.meets_slo) == (3, True)
    assert not fewest(0.2).result.meets_slo


def test_a_burst_in_a_quiet_trace_gets_the_replicas_that_it_needs():
    times = [*range(30), 10_000_000]
    trace = [TraceRequest(at, 8000, 1, range(16 * at, 16 * at + 16)) for at in times]
    config = load_config_file(POLICIES["round-robin"])
    scenario = Scenario(trace, replicas=1, slo=Slo(ttft=0.3))
    found = find_replicas(lambda s: replay(replace(s, trace=trace), config), scenario).result
    assert found.meets_slo
    assert 26 <= found.replicas <= 30


@pytest.mark.parametrize(("slo", "share"), [(Slo(tpot=0.007), 1), (Slo(tpot=0.006), 0)])
def test_the_slo_for_later_tokens_is_the_users_own(slo, share):
    trace = [TraceRequest(1000 * n, 100, 10, ()) for n in range(10)]
    result = replay(Scenario(trace, slo=slo), load_config_file(POLICIES["round-robin"]))
    assert result.slo_attainment == share


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--workload=agents", "needs --sessions"),
        ("--sessions=4", "needs --workload agents"),
        ("--workload=agents --sessions=4 --rate=1", "sets the load"),
        ("--workload=agents --sessions=4 --find-rate", "sets the load"),
        ("--max-pause=1s", "needs --sessions"),
        ("--find-replicas", "needs a load"),
        ("--find-replicas --find-rate --rate=1", "for a given pool"),
        ("--time-unit=s", "needs --trace"),
        ("--trace=t --requests=100", "made-up trace"),
    ],
)
def test_no_flag_is_ignored(flags, cause):
    with pytest.raises(UsageError, match=cause):
        SimulateFlags.parse(flags.split())
