import asyncio
import json

import pytest

from tests.support.internals import (
    POLICIES,
    ClosedLoop,
    EngineModel,
    Fleet,
    NothingServed,
    Scenario,
    SimulateFlags,
    TraceRequest,
    UsageError,
    agents,
    half_of,
    load_config_file,
    load_config_text,
    replay,
    run_in_virtual_time,
    simulate,
)
from tests.support.plugins import config_text, entry


def session(name, turns, delay=1000):
    """Each prompt is the block that all share, and one of the session's own."""
    return [TraceRequest(-1, 1025, 1, (0, name), str(name), delay)] * turns


def play(trace, config=None, **settings):
    config = config or load_config_file(POLICIES["round-robin"])
    return replay(Scenario(trace, replicas=1, **settings), config)


def test_long_sessions_count_as_often_as_short_ones():
    trace = session(1, 2, delay=600_000) + session(2, 20, delay=600_000)
    result = play(trace, sessions=8, max_pause=10, turns=600)
    assert result.session_mean_s == pytest.approx((10 + 190) / 2, rel=0.1)
    assert result.session_p99_s == pytest.approx(190, rel=0.01)
    assert result.rate == pytest.approx(8 * 11 / 100, rel=0.03)


def test_a_session_that_is_played_again_finds_only_shared_blocks_cached():
    result = play(session(1, 2) + session(2, 2), sessions=1, turns=100)
    assert result.hit_rate == pytest.approx((512 + 1024) / 2 / 1025)


def test_sessions_that_no_engine_could_hold_are_not_played():
    with pytest.raises(NothingServed, match="512 tokens, and each needs more"):
        play(session(1, 2), sessions=1, engine=EngineModel(blocks=1))


def test_requests_that_wait_in_the_picker_see_gauges_move():
    flow = {"saturationDetector": {"pluginRef": "utilization-detector"}}
    detector = entry("utilization-detector", kvCacheUtilThreshold=0.001)
    text = config_text(detector, featureGates=["flowControl"], flowControl=flow)
    trace = [TraceRequest(-1, 1025, 100, (0, 1), "a", 100)] * 5
    result = play(trace, load_config_text(text, "test"), sessions=4, turns=40)
    assert result.refused == 0
    assert 0.3 < result.wait_p99_s <= result.ttft_p99_s < 5


@pytest.mark.parametrize(
    ("policy", "sessions", "thrashes"),
    [("default", 3, False), ("default", 12, True), ("agents", 12, False)],
)
def test_thrashing_is_noticed_in_a_collapse_and_holding_ends_it(policy, sessions, thrashes):
    """A context is 20 blocks, so the cache keeps six."""
    trace = [TraceRequest(-1, 20 * 512, 20, tuple(range(20)), "a", 200)] * 12
    engine = EngineModel(blocks=128)
    scenario = Scenario(trace, replicas=1, engine=engine, sessions=sessions, turns=150)

    async def run():
        async with Fleet(scenario, load_config_file(POLICIES[policy])) as fleet:
            measured = await ClosedLoop(scenario, fleet, float).run()
        return measured.outcomes, fleet.telemetry.metrics["llm_d_epp_returning_turns_total"]

    outcomes, counter = run_in_virtual_time(run())
    turns = {prefix: series.value for (prefix,), series in counter.series.items()}
    missed = sum(not outcome.cached_tokens for outcome in outcomes) / len(outcomes)
    evicted = turns["evicted"] / sum(turns.values())
    assert (evicted > 0.25) == (missed > 0.5) == thrashes  # the alert's share, and the truth


def test_pauses_of_months_do_not_stop_the_clock():
    async def pause():
        await asyncio.sleep(1e8)
        await asyncio.sleep(1)
        return asyncio.get_running_loop().time()

    assert run_in_virtual_time(pause()) == pytest.approx(1e8 + 1, abs=1e-3)


def test_the_halves_of_a_trace_part_its_sessions():
    trace = agents(5, seed=0)
    even, odd = half_of(trace, 0), half_of(trace, 1)
    assert [{turn.session_id for turn in half} for half in (even, odd)] == [{*"024"}, {*"13"}]
    assert len(even) + len(odd) == len(trace)


def test_the_command_plays_a_file_of_sessions(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("logging.disable", lambda: None)
    path = tmp_path / "sessions.csv"
    path.write_text("session_id,delay,isl,osl\na,,600,2\na,60000,1200,2\n")
    flags = ["--trace", str(path), "--policy=default"]
    with pytest.raises(UsageError, match="--sessions 64"):
        simulate.main(SimulateFlags.parse(flags))
    flags += ["--sessions=2", "--max-pause=2s", "--requests=20", "--find-replicas"]
    simulate.main(SimulateFlags.parse([*flags, "--json"]))
    printed = capsys.readouterr()
    [result] = json.loads(printed.out)
    assert (result["replicas"], result["session_mean_s"]) == (1, pytest.approx(2, abs=0.2))
    assert "assumed: 2 requests have no block hashes" in printed.err
    simulate.main(SimulateFlags.parse(flags))
    assert "2 sessions on the fewest simulated engines" in capsys.readouterr().out
