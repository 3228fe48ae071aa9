"""A picker that finds its pool in a real API server, with Envoy in front."""

import asyncio
import json
from contextlib import asynccontextmanager
from itertools import product

import pytest

from tests.support.backend import Backend
from tests.support.kube import NEW_GROUP, OLD_GROUP, POOL_GROUP, manifest, rule
from tests.support.plugins import config_text, entry
from tests.support.stack import Picker, chat
from tests.support.waiting import until

pytestmark = pytest.mark.one_transport


async def serve(stack, env, *flags):
    flags = [*(flags or ["--pool-name=pool"]), "--metrics-endpoint-auth=false"]
    stack.picker = await stack.start_picker(*flags, f"--eds-file={stack.eds_file}", env=env)
    await stack.start_envoy(stack.picker.grpc_port)
    return stack.picker


async def on_one_port(stack, *names):
    """Backends that differ in their address, as pods do."""
    first = await stack.add_backend(names[0])
    for number, name in enumerate(names[1:], 2):
        backend = Backend(name, host=f"127.0.0.{number}")
        backend.port = first.port
        stack.backends.append(await backend.start())
        stack.push_async_callback(backend.stop)
    return stack.backends


async def routes_to(stack, *names):
    async def so():
        return set(await stack.spread(30)) == set(names)

    await until(so, timeout=40, what=f"requests to reach {names} alone")


@asynccontextmanager
async def traffic(stack):
    """Requests go on throughout, and none may fail."""
    statuses, stop = [], asyncio.Event()

    async def client():
        while not stop.is_set():
            statuses.append((await stack.send()).status)
            await asyncio.sleep(0.02)

    clients = asyncio.gather(client(), client())
    try:
        yield
    finally:
        stop.set()
        await clients
    assert set(statuses) == {200}


async def said_once(picker, text):
    await until(lambda: text in picker.log, what=f"the line {text!r}")
    assert picker.log.count(text) == 1, picker.log


def attached(group, kind, name, pool="pool", **spec):
    spec["poolRef"] = {"group": POOL_GROUP, "name": pool}
    return manifest(f"{group}/v1alpha2", kind, name, spec=spec)


def rewrite(group, name, model, target, **more):
    rules = [{"matches": [{"model": {"value": model}}], "targets": [{"modelRewrite": target}]}]
    return attached(group, "InferenceModelRewrite", name, rules=rules, **more)


async def test_pods_come_and_go_and_the_api_server_restarts_under_traffic(stack, kube):
    a, b, c = await on_one_port(stack, "a", "b", "c")
    kube.pool([a.port])
    kube.pod("a", a.host)
    kube.pod("b", b.host, ready=False)
    kube.pod("c", c.host, labels={"app": "other"})
    picker = await serve(stack, kube.in_cluster(kube.account()))
    await routes_to(stack, "a")
    async with traffic(stack):
        await asyncio.to_thread(kube.pod, "b", b.host)
        await routes_to(stack, "a", "b")
        await asyncio.to_thread(kube.terminate_pod, "a")
        await routes_to(stack, "b")
        await asyncio.to_thread(kube.pool, [a.port], labels={"app": "other"})
        await routes_to(stack, "c")
        await asyncio.to_thread(kube.pod, "b", b.host, labels={"app": "other"})
        await routes_to(stack, "b", "c")

        kube.cluster.kill()
        try:
            await said_once(picker, "no answer from the API server")
            await routes_to(stack, "b", "c")
            assert await picker.serving()
        finally:
            await asyncio.to_thread(kube.cluster.start)
        await asyncio.to_thread(kube.remove_pod, "c")
        await routes_to(stack, "b")
    await said_once(picker, "no answer from the API server")
    assert '"error"' not in picker.log


async def test_a_port_that_leaves_the_pool_gets_no_requests_and_no_scrapes(stack, kube):
    old, kept = await stack.add_backend("old"), await stack.add_backend("kept")
    kube.pool([old.port, kept.port])
    kube.pod("p", "127.0.0.1")
    await serve(stack, kube.kubeconfig())
    await routes_to(stack, "old", "kept")
    async with traffic(stack):
        await asyncio.to_thread(kube.pool, [kept.port])
        await routes_to(stack, "kept")
        await stack.scraped(kept)
        before = old.scrapes, len(old.seen)
        for _ in range(3):
            await stack.scraped(kept)
        assert (old.scrapes, len(old.seen)) == before


async def test_a_selector_needs_only_pods_and_honours_active_ports(stack, kube):
    first, second = await stack.add_backend("first"), await stack.add_backend("second")
    env = kube.in_cluster(kube.account(rules=[rule([""], ["pods"])]))
    picker = await serve(
        stack,
        {**env, "POD_NAME": "my-epp-5d9c7-x2x4k"},
        "--endpoint-selector=app in (m,n),!canary",
        f"--endpoint-target-ports={first.port},{second.port},{first.port}",
    )
    await said_once(picker, "no pod matches app in (m,n),!canary")
    await until(picker.serving)

    kube.pod("p", "127.0.0.1", annotations={"llm-d.ai/active-ports": f"junk, {second.port},1"})
    await routes_to(stack, "second")
    await stack.scraped(second)
    page = (await picker.get("/metrics")).body
    assert b'name="my-epp"' in page and b'"p-rank-1"' in page
    kube.pod("p", "127.0.0.1", annotations={f"{POOL_GROUP}/active-ports": str(first.port)})
    await routes_to(stack, "first")
    kube.pod("p", "127.0.0.1", annotations={"llm-d.ai/active-ports": ""})
    await until(lambda: "none is ready with an active port" in picker.log.splitlines()[-1])

    for _ in range(5):  # ending on an add, with no later event
        kube.remove_pod("p")
        kube.pod("p", "127.0.0.1")
    await routes_to(stack, "first", "second")
    assert '"error"' not in picker.log


async def test_objectives_and_rewrites_of_both_groups(stack, kube):
    backend = await stack.add_backend("a")
    kube.pool([backend.port])
    kube.pod("a", backend.host)
    winner = rewrite(NEW_GROUP, "clash", "both", "from-new")
    kube.apply(
        winner,
        rewrite(OLD_GROUP, "clash", "both", "from-old"),
        rewrite(OLD_GROUP, "only-old", "old", "renamed"),
        rewrite(NEW_GROUP, "elsewhere", "other", "wrong", pool="another"),
        attached(OLD_GROUP, "InferenceModelRewrite", "bad", rules=[{"targets": []}]),
        attached(OLD_GROUP, "InferenceObjective", "batch", priority=-3),
        attached(OLD_GROUP, "InferenceObjective", "chat", priority=1),
        attached(NEW_GROUP, "InferenceObjective", "chat", priority=7),
    )
    picker = await serve(stack, kube.in_cluster(kube.account()))
    await until(picker.serving)
    await routes_to(stack, "a")

    async def becomes(model, target):
        await stack.send(chat(model=model))
        return json.loads(backend.seen[-1].body)["model"] == target

    assert await becomes("both", "from-new")
    assert await becomes("old", "renamed")
    assert await becomes("other", "other")
    for objective, priority in {"batch": "-3", "chat": "7"}.items():
        await stack.send(headers={"x-llm-d-inference-objective": objective})
        await picker.reaches("llm_d_epp_request_total", 1, priority=priority)
    kube.delete(winner)
    await until(lambda: becomes("both", "from-old"))
    await said_once(picker, "bad is skipped until it is mended: targets")


async def test_it_is_ready_only_with_a_pool_and_leave_to_list_its_pods(stack, kube):
    backend = await stack.add_backend("a")
    kube.pod("a", backend.host)
    token = kube.account(rules=[rule([POOL_GROUP, NEW_GROUP, OLD_GROUP], ["*"])])
    picker = await serve(stack, kube.in_cluster(token))
    await said_once(picker, "there is no InferencePool pool")
    assert stack.eds_file.exists()
    assert not await picker.serving()

    pool = kube.pool([backend.port], appProtocol="kubernetes.io/h2c")
    await said_once(picker, "cannot list pods in the namespace")
    assert not await picker.serving()
    kube.account()
    await until(picker.serving)
    await routes_to(stack, "a")
    await said_once(picker, "a Role with get, list and watch")

    async def unready():
        return not await picker.serving()

    kube.delete(pool)
    await until(unready)
    assert (await stack.send()).status == 503
    kube.pool([backend.port])
    await until(picker.serving)
    await routes_to(stack, "a")


async def test_a_picker_that_starts_again_leaves_envoy_its_hosts_until_it_knows_better(stack, kube):
    a, b = await on_one_port(stack, "a", "b")
    kube.pool([a.port])
    kube.pod("a", a.host)
    env = kube.in_cluster(kube.account())
    crashed = await serve(stack, env)
    await routes_to(stack, "a")
    crashed.kill()
    kube.account(rules=[rule([POOL_GROUP, NEW_GROUP, OLD_GROUP], ["*"])])
    flags = f"--eds-file={stack.eds_file}", f"--grpc-port={crashed.grpc_port}"
    async with traffic(stack):
        again = Picker(stack.directory, "--pool-name=pool", *flags, env=env)
        stack.callback(again.kill)
        await said_once(again, "cannot list pods")
        await routes_to(stack, "a")
        await asyncio.to_thread(kube.pod, "b", b.host)
        await asyncio.to_thread(kube.account)
        await routes_to(stack, "a", "b")
    assert await (await again.started()).serving()


async def test_the_rollout_screener_counts_pods_outside_the_pool(stack, kube):
    def pod(revision, role, ready=True):
        labels = {"set": "s", "rev": revision, "role": role}
        kube.pod(f"{revision}-{role}", "127.0.0.1", ready, labels)

    async def shares(**revisions):
        name = "llm_d_epp_disaggregatedset_revision_gating_share"
        for revision, share in revisions.items():
            await picker.reaches(name, share, revision=revision)

    kube.pool([8000])
    for revision, role in product(("old", "new"), ("prefill", "decode")):
        pod(revision, role, ready=(revision, role) != ("new", "prefill"))
    keys = {"revisionLabelKey": "rev", "roleLabelKey": "role"}
    screener = entry(
        "disaggregatedset-rollout-screener",
        scope={"labelSelector": "set in (s)"},
        revisionGating={"mode": "sum", "requiredRoles": ["prefill", "decode"], **keys},
    )
    flags = f"--config-text={config_text(screener)}", "--metrics-endpoint-auth=false"
    env = kube.in_cluster(kube.account())
    picker = await stack.start_picker("--pool-name=pool", *flags, env=env)
    await until(picker.serving)
    await shares(old=1, new=0)
    pod("new", "prefill")
    await shares(old=0.5, new=0.5)
    kube.terminate_pod("old-prefill")
    await shares(old=0, new=1)
