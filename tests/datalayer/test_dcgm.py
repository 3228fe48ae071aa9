"""GPU load, from an exporter's page to the pick."""

import asyncio

import pytest

from epp.api import Endpoint
from tests.support.backend import Backend
from tests.support.flights import Rig
from tests.support.internals import dcgm, read_pod
from tests.support.plugins import entry, scraper_of
from tests.support.waiting import until

IDLEST = entry(
    "endpoint-attribute-scorer",
    attributeKey="GPUUtilization",
    producer="dcgm-extractor",
    algorithm={"type": "linear_lower_is_better"},
)


def page(*gpus):
    """Each is a pod's name, or None for a series without one, and a percentage."""
    lines = ["# TYPE DCGM_FI_DEV_GPU_UTIL gauge"]
    for number, (pod, percent) in enumerate(gpus):
        owner = "" if pod is None else f',namespace="llm",pod="{pod}"'
        lines.append(f'DCGM_FI_DEV_GPU_UTIL{{gpu="{number}"{owner}}} {percent}')
    return "\n".join([*lines, 'DCGM_FI_DEV_MEM_COPY_UTIL{gpu="0"} 99', ""])


def rig_of(endpoints, **source):
    listed = {"pluginRef": "dcgm-data-source", "extractors": [{"pluginRef": "dcgm-extractor"}]}
    plugins = entry("dcgm-data-source", **source), "dcgm-extractor", IDLEST
    layer = {"sources": [listed], "injectDefaults": False}
    return Rig(*plugins, endpoints=endpoints, dataLayer=layer)


def use_of(endpoint):
    return endpoint.attributes.get("GPUUtilization")


def pod_on(node, name, ip):
    status = {"podIP": ip, "hostIP": node, "conditions": [{"type": "Ready", "status": "True"}]}
    (found,) = read_pod({"metadata": {}, "status": status}).endpoints(name, "llm", (8000,))
    return found


@pytest.mark.parametrize(("of_node", "expected"), [(True, [0.9, 0.2]), (False, [0.7, 0.7])])
async def test_the_exporter_is_the_nodes_or_a_sidecar(of_node, expected):
    node, sidecar = await Backend().start(), Backend(host="127.0.0.2")
    sidecar.port = node.port
    await sidecar.start()
    node.page = page(("a", 10), ("a", 90), ("b", 20), ("other", 100))
    sidecar.page = page((None, 70))
    pool = [pod_on(node.host, name, sidecar.host) for name in "ab"]
    rig = rig_of(pool, port=node.port, useNodeAddress=of_node)
    scraper = scraper_of(rig.runtime, tick=0.01)
    scraper.use(rig.runner.pipeline.sources)
    scraping = asyncio.create_task(scraper.run())
    try:
        await until(lambda: list(map(use_of, pool)) == expected)
        if of_node:
            assert (await rig.send()).response.endpoint is pool[1]
    finally:
        scraping.cancel()
        await rig.runner.close()
        await asyncio.gather(node.stop(), sidecar.stop())


@pytest.mark.parametrize("gpus", [[], [("other", 5)], [("a", "NaN")], [("a", 2147483632)]])
async def test_a_page_with_no_usable_series_leaves_no_value(gpus):
    server = Endpoint("a", "127.0.0.1", 80)
    extractor = rig_of([server]).runner.pipeline.plugins["dcgm-extractor"]
    extractor.extract(server, page(("a", 50)).encode())
    with pytest.raises(ValueError, match="no DCGM_FI_DEV_GPU_UTIL for the pod a"):
        extractor.extract(server, page(*gpus).encode())
    assert server.attributes == {}


async def test_a_value_lapses_when_its_exporter_falls_silent(monkeypatch):
    monkeypatch.setattr(dcgm, "_SWEEP_SECONDS", 0.001)
    often, seldom = pool = [Endpoint(name, "127.0.0.1", 80) for name in "ab"]
    rig = rig_of(pool)
    extractor = rig.runner.pipeline.plugins["dcgm-extractor"]
    for server in often, often, seldom:
        extractor.extract(server, page((None, 95)).encode())
        rig.runtime.now.time += 10
    rig.runtime.now.time += 20
    await until(lambda: use_of(often) is None)
    assert use_of(seldom) == 0.95
    await rig.runner.close()
