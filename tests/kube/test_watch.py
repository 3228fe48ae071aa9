"""The client and the watch loop, against a real API server that starts with no CRDs."""

import asyncio
import json
import logging
import shutil
import sys
from base64 import b64encode
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from epp.api import Notices
from tests.support.backend import streamed
from tests.support.certificates import verify_strictly, write_old_chain
from tests.support.internals import (
    PODS,
    POOLS,
    ApiError,
    ClusterPool,
    NoCluster,
    client,
    connect,
    read_pod,
    watch,
)
from tests.support.kube import NEW_GROUP, POOL_GROUP, Cluster, crd, manifest, rule
from tests.support.waiting import until


def write_admin_certificate(directory):
    key, now, day = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), timedelta(1)
    name = x509.Name.from_rfc4514_string("CN=admin,O=system:masters")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (directory / "admin.crt").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (directory / "admin.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        write_admin_certificate(made.directory)
        made.api_flags = ["--client-ca-file=admin.crt"]
        made.ca_file, certificate, key = write_old_chain(made.directory)
        made.api_flags += [f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"]
        made.start()
        yield made


@pytest.fixture
async def api_of(monkeypatch):
    async with AsyncExitStack() as stack:

        async def api_of(env):
            for name, value in env.items():
                monkeypatch.setenv(name, value)
            return await stack.enter_async_context(connect())

        yield api_of


@pytest.fixture
async def launch(api_of):
    """Tasks that end before the client does."""
    tasks = []
    yield lambda work: tasks.append(asyncio.create_task(work))
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def pods_of(api, kube, **selectors):
    scope = watch.Scope(api, kube.name, Notices(logging.getLogger("epp.kube")), asyncio.Event())
    return watch.Watch(scope, PODS, read_pod, **selectors)


async def test_an_old_clusters_certificates_are_verified_and_accepted(
    kube, api_of, monkeypatch, tmp_path
):
    verify_strictly(monkeypatch)
    pod = kube.in_cluster(kube.cluster.token)
    for env in (kube.kubeconfig(), pod):
        assert (await (await api_of(env)).request("GET", kube.pods))["kind"] == "PodList"

    other_ca, *_ = write_old_chain(tmp_path)
    shutil.copy(other_ca, f"{pod['EPP_SERVICE_ACCOUNT_DIR']}/ca.crt")
    with pytest.raises(ApiError, match="certificate verify failed"):
        await (await api_of(pod)).request("GET", kube.pods)


async def test_pages_and_a_deletion_missed_in_a_restart(kube, api_of, launch, monkeypatch, caplog):
    monkeypatch.setattr(watch, "PAGE", 2)
    for name in "abcde":
        kube.pod(name, "127.0.0.1")
    pods = pods_of(await api_of(kube.kubeconfig()), kube)
    launch(pods.run())
    await until(lambda: pods.listed)
    assert set(pods.items) == set("abcde")

    kube.cluster.kill()
    try:
        # A watch that had yet to connect would otherwise meet only the new server.
        await until(lambda: "no answer from the API server" in caplog.text)
    finally:
        kube.cluster.start()  # this and the deletion block, so the watch sees neither
    kube.remove_pod("a")
    await until(lambda: set(pods.items) == set("bcde"))
    assert caplog.text.count("no answer from the API server") == 1


async def test_a_version_that_is_too_old_leads_to_a_new_list(kube, api_of, launch, caplog):
    kube.pod("a", "127.0.0.1")
    api = await api_of(kube.kubeconfig())
    real, statuses = api.watch, []

    async def late_once(path, **query):
        if not statuses:
            kube.remove_pod("a")
            query["resourceVersion"] = "1"
        try:
            async for event in real(path, **query):
                yield event
        except ApiError as error:
            statuses.append(error.status)
            raise

    api.watch = late_once
    pods = pods_of(api, kube)
    launch(pods.run())
    await until(lambda: statuses and not pods.items)
    assert statuses == [410]
    assert not caplog.records


async def test_a_watch_that_ends_goes_on_without_a_list(kube, api_of, launch, monkeypatch):
    monkeypatch.setattr(client, "WATCH_SECONDS", 1)
    api = await api_of(kube.kubeconfig())
    calls = []
    for name in ("request", "watch"):
        real = getattr(api, name)
        setattr(api, name, lambda *a, n=name, f=real, **k: calls.append(n) or f(*a, **k))
    pods = pods_of(api, kube)
    launch(pods.run())
    await until(lambda: calls.count("watch") >= 2)
    kube.pod("a", "127.0.0.1")
    await until(lambda: "a" in pods.items)
    assert calls.count("request") == 1


async def test_a_bookmark_keeps_a_quiet_watch_current(kube, api_of, launch, monkeypatch):
    monkeypatch.setattr(client, "WATCH_SECONDS", 4)  # one comes two seconds before the end
    api = await api_of(kube.kubeconfig())
    real, versions = api.watch, []

    def recording(path, **query):
        versions.append(int(query["resourceVersion"]))
        return real(path, **query)

    api.watch = recording
    pods = pods_of(api, kube, labelSelector="app=m")
    launch(pods.run())
    await until(lambda: versions)
    kube.pod("unseen", "127.0.0.1", labels={"app": "other"})
    await until(lambda: versions[-1] > versions[0])
    assert pods.items == {}


async def test_a_pod_that_has_ended_or_left_the_selector_does_not_count(kube, api_of, launch):
    for name in "ab":
        kube.pod(name, "127.0.0.1")
    pods = pods_of(await api_of(kube.kubeconfig()), kube, labelSelector="app=m")
    launch(pods.run())
    await until(lambda: pods.listed)
    assert [pod.ip for pod in pods.items.values()] == ["127.0.0.1"] * 2
    ended = {"status": {"phase": "Failed"}}
    kube.cluster.call("PATCH", f"{kube.pods}/a/status", ended, "application/merge-patch+json")
    kube.pod("b", "127.0.0.1", labels={"app": "other"})
    await until(lambda: {name: pod.ip for name, pod in pods.items.items()} == {"a": ""})


def test_a_404_is_believed_only_from_lists_that_keep_giving_it(monkeypatch):
    now = 0
    monkeypatch.setattr(watch.time, "monotonic", lambda: now)
    pools = watch.Watch(
        watch.Scope(None, "ns", Notices(logging.getLogger("epp.kube")), asyncio.Event()),
        POOLS,
        dict,
    )
    pools.items, pools.listed = {"pool": {}}, True
    steps = [(0, "watch", 404), (1, "list", 503), (20, "list", 503), (21, "list", 404)]
    for now, verb, status in [*steps, (21 + watch.DOUBT_FOR, "list", 404)]:
        assert pools.items, now
        pools.failed(verb, ApiError(status, "refused"))
    assert pools.undefined and not pools.items


async def test_a_bad_selector_is_named(kube, api_of, launch, caplog):
    launch(pods_of(await api_of(kube.kubeconfig()), kube, labelSelector="a in b").run())
    await until(lambda: "mend the selector" in caplog.text)


async def test_crds_that_come_later_and_an_unknown_protocol(kube, api_of, launch, caplog):
    caplog.set_level(logging.INFO, "epp")
    pool = ClusterPool(await api_of(kube.in_cluster(kube.account())), kube.name, "pool")
    states = []

    async def follow():
        async for state in pool.states():
            states.append(state)

    launch(follow())
    await until(lambda: "no CRD inferencepools" in caplog.text)
    assert not pool.ready

    definition = crd(POOL_GROUP, "InferencePool", "v1")  # loosened, as a later release might be
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    definition["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": anything}
    kube.apply(definition)
    kube.cluster.wait_for("GET", f"/apis/{POOL_GROUP}/v1", good=lambda r: r["resources"])
    kube.pod("a", "127.0.0.1")
    kube.pool([8000], appProtocol="smtp")
    await until(lambda: states[-1].endpoints)
    assert not pool.ready
    kube.pool([8000])
    await until(lambda: pool.ready)
    (found,) = states[-1].endpoints
    assert (found.name, found.pod, found.labels) == ("a-rank-0", "a", {"app": "m"})

    kube.cluster.install((NEW_GROUP, "InferenceObjective", "v1alpha2"))
    spec = {"poolRef": {"name": "pool"}, "priority": 4}
    kube.apply(manifest(f"{NEW_GROUP}/v1alpha2", "InferenceObjective", "late", spec=spec))
    await until(lambda: states[-1].objectives == {"late": 4})
    for line in ("no CRD inferencepools", "no CRD inferenceobjectives", "appProtocol smtp"):
        assert caplog.text.count(line) == 1


async def test_objectives_follow_the_pools_labels_and_outlive_v1alpha2(kube, api_of, launch):
    def version(name, served, *fields):
        kept = {"x-kubernetes-preserve-unknown-fields": True}
        spec = {"type": "object", "properties": dict.fromkeys(("priority", *fields), kept)}
        schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
        return {"name": name, "served": served, "storage": name == "v1alpha2", "schema": schema}

    def define(serves_v1alpha2):
        definition = crd(NEW_GROUP, "InferenceObjective", "v1alpha2")
        definition["spec"]["versions"] = [
            version("v1alpha2", serves_v1alpha2, "poolRef", "poolRefs", "poolSelector"),
            version("v1", True, "poolRefs", "poolSelector"),
        ]
        kube.apply(definition)
        kube.cluster.wait_for("GET", f"/apis/{NEW_GROUP}/v1", good=lambda r: r["resources"])

    def objective(version, name, **spec):
        kube.apply(manifest(f"{NEW_GROUP}/{version}", "InferenceObjective", name, spec=spec))

    async def discover():
        pool, states = ClusterPool(api, kube.name, "pool"), []

        async def follow():
            async for state in pool.states():
                states.append(state)

        launch(follow())
        await until(lambda: pool.ready)
        return lambda: states[-1].objectives

    kube.cluster.install((POOL_GROUP, "InferencePool", "v1"))
    define(serves_v1alpha2=True)
    path = kube.cluster.path(kube.pool([8000]))
    objective("v1alpha2", "old", priority=1, poolRef={"name": "pool"})
    objective("v1", "listed", priority=2, poolRefs=[{"name": "another"}, {"name": "pool"}])
    objective("v1", "selects", priority=3, poolSelector={"matchLabels": {"tier": "gold"}})
    api = await api_of(kube.in_cluster(kube.account()))
    priorities = await discover()
    assert priorities() == {"old": 1, "listed": 2}
    for tier, more in (("gold", {"selects": 3}), ("tin", {})):
        labelled = {"metadata": {"labels": {"tier": tier}}}
        kube.cluster.call("PATCH", path, labelled, "application/merge-patch+json")
        await until(lambda more=more: priorities() == {"old": 1, "listed": 2, **more})

    define(serves_v1alpha2=False)
    kube.cluster.wait_for("GET", f"/apis/{NEW_GROUP}", good=lambda r: len(r["versions"]) == 1)
    assert (await discover())() == {"listed": 2}


async def test_the_token_is_read_again_when_refused_and_when_old(kube, api_of, monkeypatch):
    good, weak = kube.account(), kube.account("weak", [rule([""], ["services"])])
    api = await api_of(kube.in_cluster("revoked"))
    with pytest.raises(ApiError) as refusal:
        await api.request("GET", kube.pods)
    assert refusal.value.status == 401

    kube.in_cluster(good)
    assert (await api.request("GET", kube.pods))["kind"] == "PodList"

    kube.in_cluster(weak)
    monkeypatch.setattr(client, "TOKEN_AGE", 0.0)
    with pytest.raises(ApiError, match=r":weak.* cannot list"):
        await api.request("GET", kube.pods)


async def test_a_client_certificate(kube, api_of):
    key = b64encode((kube.cluster.directory / "admin.key").read_bytes()).decode()
    user = {"client-certificate": "../admin.crt", "client-key-data": key}
    api = await api_of(kube.kubeconfig(**user))
    assert (await api.request("GET", kube.pods))["kind"] == "PodList"


@pytest.mark.parametrize(
    ("sent", "cause"),
    [(b" ", "timed out"), (b"x" * (2 << 20), "over 1 MiB"), (b"<\n", "JSON")],
    ids=["silence", "endless line", "not JSON"],
)
@pytest.mark.one_transport
async def test_a_watch_through_a_broken_proxy_ends(sent, cause, stack, api_of, monkeypatch):
    monkeypatch.setattr(client, "MAX_LINE", 1 << 20)
    if cause == "timed out":
        monkeypatch.setattr(client, "WATCH_SECONDS", 0)
        monkeypatch.setattr(client, "CONNECT_TIMEOUT", 0.5)
    proxy = await stack.add_backend()
    proxy.handler = streamed(sent, asyncio.Event())
    config = {
        "current-context": "x",
        "clusters": [{"name": "c", "cluster": {"server": f"http://{proxy.address}"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c"}}],
    }
    (stack.directory / "config").write_text(json.dumps(config))
    api = await api_of({"KUBECONFIG": str(stack.directory / "config")})
    with pytest.raises(ApiError, match=cause):
        await anext(api.watch("/api/v1/pods"))


async def test_an_answer_over_the_limit_is_refused(kube, api_of, monkeypatch):
    monkeypatch.setattr(client, "MAX_ANSWER", 100)
    kube.pod("a", "127.0.0.1")
    with pytest.raises(ApiError, match="pods is over"):
        await (await api_of(kube.kubeconfig())).request("GET", kube.pods)


async def test_an_exec_plugin_gives_the_token(kube, api_of):
    def plugin(code):
        version = "client.authentication.k8s.io/v1"
        return {"apiVersion": version, "command": sys.executable, "args": ["-c", code]}

    answer = json.dumps({"status": {"token": kube.cluster.token}})
    api = await api_of(kube.kubeconfig(exec=plugin(f"print({answer!r})")))
    assert (await api.request("GET", kube.pods))["kind"] == "PodList"

    api = await api_of(kube.kubeconfig(exec=plugin("raise SystemExit('log in first')")))
    with pytest.raises(ApiError, match="failed: log in first"):
        await api.request("GET", kube.pods)


@pytest.mark.parametrize("text", [None, "", "{", "[]", "a: b", "{clusters: [], contexts: []}"])
async def test_an_unusable_kubeconfig_is_named(text, tmp_path, api_of):
    if text is not None:
        (tmp_path / "config").write_text(text)
    with pytest.raises(NoCluster, match=r"cannot use the kubeconfig .* change KUBECONFIG"):
        await api_of({"KUBECONFIG": str(tmp_path / "config")})


async def test_no_credentials_at_all(tmp_path, api_of):
    with pytest.raises(NoCluster, match="this is not a pod"):
        await api_of({"KUBECONFIG": "", "HOME": str(tmp_path)})
    with pytest.raises(NoCluster, match="automountServiceAccountToken"):
        await api_of({"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
