"""The chart on a real API server, with its pod's programs run as a kubelet would run them."""

import asyncio
import json
import re
import socket

import pytest

from tests.deploy.chart import MONITORED, Pod, Release
from tests.deploy.prometheus import running_prometheus
from tests.support.backend import USAGE, event, streamed
from tests.support.internals import write_hosts
from tests.support.kube import NEW_GROUP, Refused, manifest
from tests.support.stack import chat
from tests.support.waiting import until

pytestmark = pytest.mark.one_transport

QUIET = (
    "flow_control_queue_size",
    "flow_control_request_queue_duration_seconds",
    "datalayer_poll_errors_total",
    "plugin_errors_total",
)
EVERYTHING = {
    "replicas": 3,
    "metrics": {name: {"enabled": True, "labels": {"team": "a"}} for name in MONITORED},
    "picker": {"extraArgs": ["--v=4"], "env": [{"name": "A", "value": "b"}]},
    "envoy": {"listenAddress": "::", "service": {"type": "NodePort", "annotations": {"a": "b"}}},
    "imagePullSecrets": [{"name": "pull"}],
    "podAnnotations": {"a": "b"},
    "nodeSelector": {"a": "b"},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {"podAntiAffinity": {}},
    "image": {"repository": "epp", "digest": "sha256:" + "0" * 64},
    "podLabels": {"team": "a"},
    "topologySpreadConstraints": [
        {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}
    ],
    "extraFiles": {"ca.crt": "text"},
    "extraVolumes": [{"name": "traces", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "traces", "mountPath": "/traces"}],
}
PLUGIN = """
import sys

from epp.api import Scorer


class Even(Scorer):
    def score(self, request, endpoints):
        print("scored by my plugin", file=sys.stderr, flush=True)
        return [1.0] * len(endpoints)
"""


@pytest.fixture(scope="module", autouse=True)
def operator_kinds(cluster):
    cluster.install(
        *(("monitoring.coreos.com", k, "v1") for k in ("ServiceMonitor", "PrometheusRule"))
    )


async def install(kube, stack, **values):
    """With one model server."""
    backend = await stack.add_backend()
    kube.pod("a", backend.host)
    release = Release(kube.name, pool={"selector": {"app": "m"}, "ports": [backend.port]}, **values)
    kube.apply(*release.objects)
    return release


async def serving_pod(kube, stack, **values):
    pod = Pod(await install(kube, stack, **values), kube, stack)
    await pod.start_picker()
    await until(lambda: pod.passes("readinessProbe"))
    await pod.start_envoy()
    return pod


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"mode": "gateway"},
        {"pool": {"existing": "mine"}},
        EVERYTHING,
        EVERYTHING | {"mode": "gateway", "gateway": {"tlsSecret": "tls"}},
    ],
    ids=["sidecar", "gateway", "existing-pool", "sidecar-all", "gateway-all"],
)
def test_the_api_server_accepts_it_at_the_restricted_level(kube, values):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    kube.apply(manifest("v1", "Namespace", kube.name, metadata={"labels": labels}))
    release = Release(kube.name, **values)
    kube.apply(*release.objects)
    # The level is enforced on pods, and no controller runs to make one.
    kube.apply(manifest("v1", "Pod", "confined", spec=release.pod))
    with pytest.raises(Refused, match="violates PodSecurity"):
        kube.apply(manifest("v1", "Pod", "loose", spec=release.pod | {"securityContext": {}}))


async def test_the_sidecar_pod_routes_and_finishes_its_responses_before_it_stops(kube, stack):
    pod = await serving_pod(kube, stack, metrics={"auth": False}, envoy={"drainDelaySeconds": 0})
    assert await pod.passes("startupProbe") and await pod.passes("livenessProbe")
    finish = asyncio.Event()
    stack.script(streamed(b"first ", finish, b"last"))
    running = stack.launch()
    await until(lambda: stack.seen)
    await pod.picker.reaches("llm_d_epp_request_total", 1)

    def port_is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", pod.port)) != 0

    hook = pod.start_pre_stop()
    await until(port_is_closed)
    await asyncio.sleep(0.5)
    assert hook.poll() is None, "Envoy would be stopped under a running response"
    finish.set()
    assert (await running).body == b"first last"
    await until(lambda: hook.poll() == 0)
    pod.envoy.terminate()
    await until(lambda: pod.envoy.poll() is not None)
    pod.picker.process.terminate()
    assert await pod.picker.exited() == 0
    assert not re.search("warn|error", pod.picker.log, re.IGNORECASE)


async def test_behind_a_gateway_the_leader_serves_the_pool_and_hands_over(kube, stack):
    release = await install(kube, stack, mode="gateway", replicas=2)
    spec = {"poolRef": {"name": "llm"}, "rules": [{"targets": [{"modelRewrite": "other"}]}]}
    kube.apply(manifest(f"{NEW_GROUP}/v1alpha2", "InferenceModelRewrite", "all", spec=spec))
    leader, standby = (Pod(release, kube, stack, f"llm-epp-5d4f8-{name}") for name in "ab")
    await leader.start_picker()
    await until(lambda: leader.passes("readinessProbe"))
    await standby.start_picker()
    assert await standby.passes("livenessProbe") and not await standby.passes("readinessProbe")

    stack.full_duplex = True
    write_hosts(stack.eds_file, [(b.host, b.port) for b in stack.backends])
    await stack.start_envoy(leader.picker.grpc_port)
    assert (await stack.send()).status == 200
    assert json.loads(stack.seen[0].body)["model"] == "other"
    assert not re.search("warn|error", leader.picker.log, re.IGNORECASE)

    leader.picker.process.terminate()
    await until(lambda: standby.passes("readinessProbe"))


async def test_it_runs_a_plugin_from_extra_files_under_an_existing_account(kube, stack):
    kube.apply(manifest("v1", "ServiceAccount", "ours"))
    plugins = [{"type": "mine:Even"}]
    pod = await serving_pod(
        kube,
        stack,
        serviceAccount={"existing": "ours"},
        extraFiles={"mine.py": PLUGIN},
        config={
            "apiVersion": "llm-d.ai/v1alpha1",
            "kind": "EndpointPickerConfig",
            "plugins": plugins,
        },
    )
    assert pod.spec["serviceAccountName"] == "ours"
    assert "ServiceAccount" not in pod.release.kinds
    assert (await stack.send()).status == 200
    assert "scored by my plugin" in pod.picker.log
    # Not 500: the account may review a scraper's token.
    headers = {"authorization": f"Bearer {kube.token('ours')}"}
    assert (await pod.picker.get("/metrics", headers=headers)).status == 403


async def test_prometheus_scrapes_it_and_answers_every_query(kube, stack):
    picker = {"extraArgs": ["--response-sample-rate=1", "--hold-sessions"]}
    pod = await serving_pod(kube, stack, metrics=MONITORED, picker=picker)
    stack.script(streamed(event({}), event({"usage": USAGE}), b"data: [DONE]\n\n", pause=0.01))
    await stack.spread(2, chat("word " * 400, stream=True))
    assert (await stack.send(b"{")).status == 400
    assert (await pod.picker.get("/metrics")).status == 401

    [endpoint] = pod.release.find("ServiceMonitor")["spec"]["endpoints"]
    secret = pod.release.find("Secret", endpoint["authorization"]["credentials"]["name"])
    token = kube.token(secret["metadata"]["annotations"]["kubernetes.io/service-account.name"])
    # The Operator names the job after the Service.
    labels = {"namespace": kube.name, "job": "llm-epp-metrics"}
    query = await running_prometheus(stack, pod.picker.metrics_port, token, labels)

    text = pod.release.find("ConfigMap", "llm-epp-dashboard")["data"]["epp.json"]
    for name, value in {**labels, "__rate_interval": "1m"}.items():
        text = text.replace(f"${name}", value)
    dashboard = json.loads(text)
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += re.findall(r"label_values\((\w+)", text)
    [group] = pod.release.find("PrometheusRule")["spec"]["groups"]
    alerts = [rule["expr"] for rule in group["rules"]]

    # A healthy picker declares these, and has no series of them.
    quiet = {f"llm_d_epp_{name}" for name in QUIET}
    for expression in queries:
        if not any(name in expression for name in quiet):
            await until(lambda e=expression: query(e), what=expression)
    page = await pod.picker.get("/metrics", headers={"authorization": f"Bearer {token}"})
    for expression in queries + alerts:
        await query(expression)
        for name, matchers in re.findall(r"(\w+)(\{.*?\})", expression):
            if (family := name.removesuffix("_bucket")) in quiet:
                assert f"# TYPE {family} " in page.body.decode()
            else:
                assert await query(name + matchers.replace("!=", "=")), expression
    assert [alert for alert in alerts if "busy_ratio" not in alert and await query(alert)] == []

    kube.remove_pod("a")
    [no_endpoints] = [rule["expr"] for rule in group["rules"] if rule["alert"] == "EppNoEndpoints"]
    await until(lambda: query(no_endpoints))
