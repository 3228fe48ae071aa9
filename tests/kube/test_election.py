"""Leader election, on a real API server."""

import asyncio
import re
from contextlib import AsyncExitStack
from math import inf

import pytest
from hyperframe.frame import Frame, GoAwayFrame, SettingsFrame

from tests.support.internals import Election, connect
from tests.support.kube import DISCOVERY_RULES, LEASES, manifest
from tests.support.waiting import until


def lease(kube, name="", **spec):
    name = name or f"epp-{kube.name}-pool.llm-d.ai"
    return manifest("coordination.k8s.io/v1", "Lease", name, spec=spec)


def stored(kube, name=""):
    return kube.cluster.call("GET", kube.cluster.path(lease(kube, name), kube.name))["spec"]


@pytest.fixture
async def candidate(kube, monkeypatch):
    for name, value in kube.in_cluster(kube.account(rules=[LEASES])).items():
        monkeypatch.setenv(name, value)
    async with AsyncExitStack() as stack:
        api = await stack.enter_async_context(connect())

        async def stand(duration=3, revision=""):
            election = Election(
                api, kube.name, "pool", revision, duration, duration * 2 / 3, retry=0.1
            )
            await stack.enter_async_context(election.standing())
            return election

        yield stand


async def test_one_leads_at_a_time_and_resigning_hands_over(kube, candidate):
    standing = [await candidate(duration=600) for _ in range(3)]
    for transitions in range(3):
        (leader,) = await until(lambda: [each for each in standing if each.leading])
        assert stored(kube)["holderIdentity"] == leader.identity
        assert stored(kube)["leaseTransitions"] == transitions
        leader.resign()
        assert not leader.leading
    await until(lambda: not stored(kube).get("holderIdentity"))


@pytest.mark.parametrize("year", [2001, 2999])
async def test_the_holders_clock_plays_no_part(kube, candidate, year):
    def renew(second):
        when = f"{year}-01-01T00:00:{second:02}.000000Z"
        kube.apply(lease(kube, holderIdentity="other", leaseDurationSeconds=2, renewTime=when))

    renew(0)
    election = await candidate()
    for second in range(1, 6):
        await asyncio.sleep(0.1)
        assert not election.leading
        renew(second)
    await until(lambda: election.leading)


async def test_a_leader_that_cannot_renew_steps_down_and_wins_again(kube, candidate, caplog):
    election = await candidate()
    await until(lambda: election.leading)
    caplog.clear()
    kube.account(rules=DISCOVERY_RULES)
    await until(lambda: not election.leading)
    await until(lambda: re.search("not ready: .* get, create and update leases", caplog.text))
    assert caplog.text.count("update leases") < 5  # a line for each change, not each attempt
    kube.account(rules=[LEASES])
    await until(lambda: election.leading)


@pytest.mark.parametrize(
    ("revision", "holder", "serves"),
    [
        ("b", "pod_1@a", True),
        ("b", "pod_1@ab", True),
        ("b", "go-picker_1", True),
        ("b", "pod_1@b", False),
        ("", "pod_1@a", False),
        ("", "go-picker_1", False),
    ],
)
async def test_a_standby_serves_only_beside_another_revision(
    kube, candidate, caplog, revision, holder, serves
):
    caplog.set_level("INFO")
    kube.apply(lease(kube, holderIdentity=holder, leaseDurationSeconds=600))
    election = await candidate(revision=revision)
    await until(lambda: f"{holder} holds the Lease" in caplog.text)
    assert (election.serving, election.leading) == (serves, False)
    election.resign()
    assert not election.serving


async def test_an_old_standby_stands_in_while_it_can_see_a_new_leader(kube, candidate):
    kube.apply(lease(kube, holderIdentity="pod_1@old", leaseDurationSeconds=600))
    election = await candidate(revision="old")
    await until(lambda: election.superseded_at < inf)
    kube.apply(lease(kube, holderIdentity="pod_2@new", leaseDurationSeconds=600))
    await until(lambda: election.serving)
    assert election.superseded_at == inf
    kube.account(rules=DISCOVERY_RULES)
    await until(lambda: not election.serving)
    kube.account(rules=[LEASES])
    await until(lambda: election.serving)


async def goaway(stack, picker):
    """Connect as a proxy does, and give a task that ends with the error code of a GOAWAY."""
    reader, writer = await asyncio.open_connection("127.0.0.1", picker.grpc_port)
    stack.callback(writer.close)
    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + SettingsFrame().serialize())

    async def listen():
        while True:
            frame, length = Frame.parse_frame_header(memoryview(await reader.readexactly(9)))
            frame.parse_body(memoryview(await reader.readexactly(length)))
            if isinstance(frame, GoAwayFrame):
                return frame.error_code

    task = asyncio.create_task(listen())
    stack.callback(task.cancel)
    return task


@pytest.mark.one_transport("nghttp2")  # grpcio sends GOAWAY by age alone
async def test_a_leader_whose_lease_is_taken_sends_its_proxies_away(stack, kube):
    kube.pool([1])
    env = kube.in_cluster(kube.account(rules=[*DISCOVERY_RULES, LEASES]))
    flags = "--pool-name=pool", "--ha-enable-leader-election", "--secure-serving=false"
    own_lease = "--ha-lease-name=ours", "--ha-lease-duration=1m", "--ha-retry-period=200ms"
    picker = await stack.start_picker(*flags, *own_lease, env=env)
    await until(picker.serving)
    assert stored(kube, "ours")["leaseDurationSeconds"] == 60
    told = await goaway(stack, picker)

    kube.apply(lease(kube, "ours", holderIdentity="other", leaseDurationSeconds=600))
    await until(lambda: "standing by" in picker.log)
    assert not await picker.serving("readiness")
    await asyncio.sleep(1)
    assert not told.done(), "the Service does not lead to the new leader yet"
    assert await asyncio.wait_for(told, 20) == 0
    assert await picker.serving("liveness")


@pytest.mark.one_transport("nghttp2")
async def test_a_new_revision_serves_until_one_of_its_own_has_taken_over(stack, kube):
    kube.pool([1])
    env = kube.in_cluster(kube.account(rules=[*DISCOVERY_RULES, LEASES]))
    flags = "--pool-name=pool", "--ha-enable-leader-election", "--secure-serving=false"
    old = await stack.start_picker(*flags, env=env)  # with no revision, as the Go picker
    await until(old.serving)
    told = {}
    for _ in range(2):
        picker = await stack.start_picker(*flags, "--ha-revision=new", env=env)
        await until(picker.serving)
        told[picker] = await goaway(stack, picker)

    async def throughout(seconds):
        for _ in range(seconds * 10):
            assert all([await picker.serving("readiness") for picker in told])
            assert not any(task.done() for task in told.values())
            await asyncio.sleep(0.1)

    await throughout(7)  # longer than a superseded picker waits with its GOAWAY
    assert await old.serving("readiness")
    old.process.terminate()
    await throughout(3)
    [standby] = await until(lambda: [picker for picker in told if "standing by" in picker.log])
    assert await asyncio.wait_for(told.pop(standby), 20) == 0
    assert not await standby.serving("readiness")
    await throughout(1)
    assert stored(kube)["holderIdentity"].endswith("@new")


async def test_a_standby_routes_and_takes_over_after_sigterm_and_after_a_crash(stack, kube):
    backend = await stack.add_backend()
    kube.pool([backend.port])
    kube.pod("a", backend.host)
    env = kube.in_cluster(kube.account(rules=[*DISCOVERY_RULES, LEASES]))
    flags = ["--pool-name=pool", "--ha-enable-leader-election", "--drain-timeout=5m"]
    first = await stack.start_picker(*flags, env=env)
    await until(first.serving)
    second = await stack.start_picker(*flags, f"--eds-file={stack.eds_file}", env=env)
    await until(lambda: "standing by" in second.log)
    assert not await second.serving("readiness")
    assert await second.serving("liveness")
    await stack.start_envoy(second.grpc_port)

    async def routed():
        await stack.send()
        return backend.seen and "x-gateway-destination-endpoint" in backend.seen[-1].headers

    await until(routed)

    first.process.terminate()
    await until(second.serving)
    assert "released the Lease" in first.log
    assert not await first.serving("readiness")
    assert await first.serving("liveness")

    third = await stack.start_picker(*flags, env=env)
    await until(lambda: "standing by" in third.log)
    second.kill()
    assert stored(kube)["leaseDurationSeconds"] == 15
    await until(third.serving, timeout=60)
    assert stored(kube)["leaseTransitions"] == 2
    assert await first.serving("liveness")  # idle all this while, and still in its drain window
