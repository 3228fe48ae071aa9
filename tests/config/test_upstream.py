"""Upstream's own configs, where a copy lies beside the repository."""

import asyncio
import csv
import re
from pathlib import Path

import pytest
import yaml

from epp.api import PoolState, Request
from tests.support.internals import (
    Flight,
    Runtime,
    build_pipeline,
    check,
    effective_yaml,
    engines,
    installed,
    load_config_file,
    load_config_text,
)
from tests.support.kv_events import free_port
from tests.support.plugins import endpoint, started_runner

CONFIGS = Path(__file__).parents[3] / "shared/configs"
if not CONFIGS.exists():
    pytest.skip("upstream's configs are not here", allow_module_level=True)
ROWS = list(csv.DictReader((CONFIGS / "index.tsv").read_text().splitlines(), delimiter="\t"))
CAUSES = {r["file"]: r["why refused"].split(": ")[-1] for r in ROWS if r["expect"] == "refuse"}
# The index says what the first release did. A file must load once its plugin exists.
REFUSED = {name: cause for name, cause in CAUSES.items() if cause not in installed()}
LOADING = [r["file"] for r in ROWS if r["file"] not in REFUSED]


def checked(name):
    file = check.read_file(str(CONFIGS / name))
    return file.errors, check.check_configs(file, (), required=True)


@pytest.mark.parametrize("name", LOADING)
def test_it_passes_and_prints_a_config_that_means_the_same(name):
    errors, pipelines = checked(name)
    assert errors == []
    (built,) = pipelines
    again = load_config_text(effective_yaml(built), "printed")
    assert build_pipeline(again, Runtime()).config == built.config
    # The charts declare scorers that their latency profile leaves out.
    assert [w for w in again.report.warnings if "is not used" not in w.message] == []


@pytest.mark.parametrize("name", LOADING)
async def test_it_routes_a_request(name, caplog, monkeypatch):
    # The tokenizers that these configs name are not ours to call.
    monkeypatch.setattr(engines, "MAX_CALLS", 0)
    roles = ("encode", "prefill", "decode")
    pool = {role: endpoint(role, {"role": role, "llm-d.ai/role": role}) for role in roles}
    for role, server in pool.items():
        of_its_set = {"name": "my-set", "revision": "1", "role": role}
        server.labels |= {f"disaggregatedset.x-k8s.io/{k}": v for k, v in of_its_set.items()}
    runtime = Runtime()
    runtime.pool.update(PoolState(list(pool.values())))
    loaded = load_config_file(CONFIGS / name)
    for plugin in loaded.config.plugins:
        if plugin.type == "precise-prefix-cache-producer":
            plugin.parameters["kvEventsConfig"] = {"zmqEndpoint": f"tcp://127.0.0.1:{free_port()}"}
    runner = started_runner(runtime, build_pipeline(loaded, runtime))
    await asyncio.sleep(0)  # for the plugins' `run` to start
    headers = {"test-epp-endpoint-selection": pool["decode"].address}
    body = b'{"model": "m", "prompt": "%b"}' % (b"word " * 200)
    flight = Flight(runner, Request(headers, body, path="/v1/completions"))
    await flight.route()
    busy = {role for role in roles if pool[role].in_flight}
    flight.finish(complete=True)
    await runner.close()

    text = (CONFIGS / name).read_text()
    if "prefill" in [p["name"] for p in yaml.safe_load(text).get("schedulingProfiles", [])]:
        assert busy == {"prefill", "decode"}
    else:
        assert len(busy) == 1
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_a_refusal_names_its_cause(name, cause):
    said = "\n".join(map(str, checked(name)[0]))
    if cause == "custom-scorer":
        assert "unknown plugin type custom-scorer" in said
    else:
        assert re.search(rf"{cause}( is a plugin of the upstream|;)", said)
