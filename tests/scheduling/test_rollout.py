"""The rollout screener, on a pool without Kubernetes. tests/kube has it on real pods."""

import asyncio
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from epp.api import ConfigError, LabelSelector, Plugin, Pod, Rejected
from tests.support.flights import Rig
from tests.support.plugins import endpoint, entry, make, pipeline

KIND = "disaggregatedset-rollout-screener"
REVISION, ROLE = "disaggregatedset.x-k8s.io/revision", "disaggregatedset.x-k8s.io/role"
HEADER, SHARE = "x-llm-d-disagg-revision", "disaggregatedset_revision_gating_share"
PROFILES = [
    {"name": role, "plugins": [{"pluginRef": f"{role}-filter"}]} for role in ("decode", "prefill")
]


def pods(revision, prefill, decode, **labels):
    labels = {"set": "s", REVISION: revision, **labels}
    return [
        endpoint(f"{revision}-{role}-{n}", {**labels, ROLE: role, "llm-d.ai/role": role})
        for role, count in (("prefill", prefill), ("decode", decode))
        for n in range(count)
    ]


def parameters(mode="max-role", selectors=(), **gating):
    return {
        "scope": {"labelSelector": "set=s"},
        "revisionGating": {"mode": mode, "requiredRoles": ["prefill", "decode"], **gating},
        "headerSelectors": selectors,
    }


def plugins(*more, **options):
    handler = entry("disagg-profile-handler", stageOrder="prefill-first")
    return entry(KIND, **parameters(**options)), *more, "decode-filter", "prefill-filter", handler


class Rollout(Rig):
    @classmethod
    async def of(cls, endpoints, *more, **options):
        rig = cls(*plugins(*more, **options), endpoints=endpoints, schedulingProfiles=PROFILES)
        await asyncio.sleep(0)
        return rig

    async def becomes(self, endpoints):
        self.set_pool(endpoints)
        await asyncio.sleep(0)

    async def answer(self, **headers):
        """The response's new headers. Both stages must have had one revision."""
        flight = await self.send(headers=headers)
        assert len({picks[0].labels[REVISION] for picks in flight.request.picks.values()}) == 1
        assert len(flight.request.picks) == 2
        flight.respond({":status": "200"}, "", observed=False)
        stamped = flight.response.set_headers
        flight.finish(complete=True)
        return stamped

    async def revisions(self, times=20, **headers):
        return Counter([(await self.answer(**headers))[HEADER] for _ in range(times)])

    async def by_id(self, header="x-llm-d-revision-decision-id"):
        return [(await self.answer(**{header: str(n)}))[HEADER] for n in range(40)]

    def shares(self):
        return {labels[-1]: share for labels, share in self.counts(SHARE).items()}


@pytest.mark.parametrize(
    ("mode", "old", "new", "share"),
    [
        ("max-role", (2, 9), (1, 1), 0.1),
        ("sum", (2, 9), (1, 1), 2 / 13),
        ("max-role", (3, 1), (1, 3), 0.25),  # a tie goes to the first role
    ],
)
async def test_revisions_are_drawn_by_their_ready_pods(mode, old, new, share):
    uncovered, foreign = pods("next", 0, 20), pods("other", 1, 1, set="t")
    pool = [*pods("old", *old), *pods("new", *new), *uncovered, *foreign, endpoint("bare")]
    rig = await Rollout.of(pool, mode=mode)
    assert rig.shares() == approx({"old": 1 - share, "new": share})
    drawn = await rig.revisions(300)
    assert set(drawn) == {"old", "new"}
    assert drawn["new"] / 300 == approx(share, abs=0.05)


async def test_a_rollout_from_start_to_end():
    old, new = pods("old", 1, 1), pods("new", 1, 1)
    rig = await Rollout.of([*old, new[0]])
    assert set(await rig.revisions()) == {"old"}
    await rig.becomes([old[0], new[0]])
    with pytest.raises(Rejected, match="a ready pod of each of prefill, decode") as refusal:
        await rig.send()
    assert refusal.value.status == 503
    await rig.becomes(new)
    assert set(await rig.revisions()) == {"new"}
    assert [key[-1] for key in rig.runtime.telemetry.metrics[f"llm_d_epp_{SHARE}"].series] == [
        "new"
    ]
    await rig.runner.install(pipeline(*plugins(), runtime=rig.runtime, schedulingProfiles=PROFILES))
    assert set(await rig.revisions(1)) == {"new"}  # before the new plugin has listed any pod


@pytest.mark.parametrize(("mode", "refused"), [("sum", ["gone", "next"]), ("disabled", ["gone"])])
async def test_the_header_is_strict(mode, refused):
    rig = await Rollout.of([*pods("old", 3, 3), *pods("new", 1, 1), *pods("next", 0, 1)], mode=mode)
    assert set(await rig.revisions(**{HEADER: "new"})) == {"new"}
    for revision in refused:
        with pytest.raises(Rejected) as refusal:
            await rig.send(headers={HEADER: revision})
        assert (refusal.value.status, refusal.value.reason) == (503, "rejected-no-endpoints")
    counted = rig.counts("disaggregatedset_strict_revision_no_match_total")
    assert counted == {(KIND, KIND): len(refused)}


@pytest.mark.parametrize("header", ["x-llm-d-revision-decision-id", "x-request-id"])
async def test_one_id_gets_one_revision_in_every_replica_and_as_the_shares_change(header):
    first, second = [await Rollout.of([*pods("old", 1, 1), *pods("new", 1, 1)]) for _ in range(2)]
    await second.revisions(3)  # so that their random numbers differ
    drawn = await first.by_id(header)
    assert set(drawn) == {"old", "new"}
    assert await second.by_id(header) == drawn
    await first.becomes([*pods("old", 1, 1), *pods("new", 1, 20)])
    assert await first.by_id(header) == drawn
    assert set(await first.revisions(1, **{header: str(drawn.index("old")), HEADER: "new"})) == {
        "new"
    }
    first.runtime.now.time += 181
    assert (await first.by_id(header)).count("old") < drawn.count("old")


async def test_without_coordination_an_id_means_nothing():
    rig = await Rollout.of([*pods("old", 1, 1), *pods("new", 1, 1)], disableCoordination=True)
    assert set(await rig.revisions(**{"x-request-id": "same"})) == {"old", "new"}


class NoOldDecoder(Plugin):
    def screen(self, request, endpoints):
        return [e for e in endpoints if e.name != "old-decode-0"]


async def test_a_revision_that_has_lost_a_role_to_a_later_screen_is_not_drawn():
    rig = await Rollout.of([*pods("old", 9, 1), *pods("new", 1, 1)], f"{__name__}:NoOldDecoder")
    assert set(await rig.revisions()) == {"new"}


async def test_header_selectors():
    selectors = [
        {"headerName": "X-Rev", "labelKey": REVISION, "mode": "strict"},
        {"headerName": "x-slice", "labelKey": "slice", "mode": "prefer"},
    ]
    pool = [*pods("old", 9, 9, slice="1"), *pods("new", 1, 1, slice="2")]
    rig = await Rollout.of(
        pool, selectors=selectors, requiredRoles=None, requireRoles={"values": ["decode"]}
    )
    stamped = await rig.answer(**{"x-rev": "new", "x-slice": "1"})
    assert stamped == {HEADER: "new", "x-rev": "new", "x-slice": "2"}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (parameters(requiredRoles=[]), "max-role needs requiredRoles"),
        (parameters(requiredRoles=["a", "a"]), "a role twice"),
        ({**parameters(), "scope": {"labelSelector": "a=b,"}}, "expected a selector"),
    ],
)
def test_bad_parameters(given, cause):
    with pytest.raises(ConfigError, match=cause):
        make(KIND, **given)


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("", True),
        ("a.io/x=1, y == 2", True),
        ("y!=2", False),
        ("z!=2,!z,y", True),
        ("y in (1, 2),a.io/x notin (2,3)", True),
        ("y in (1),y", False),
        ("y=", False),
        ("!y", False),
    ],
)
def test_selectors_in_kubectls_spelling(text, matches):
    assert LabelSelector.parse(text).matches({"a.io/x": "1", "y": "2"}) == matches


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"ab=!,() ", " in ", " notin "])).map("".join))
def test_any_text_is_a_selector_or_is_refused_with_advice(text):
    try:
        outcome = len(LabelSelector.parse(text).match_expressions)
    except ValueError as error:
        outcome = str(error)[:19]
    terms = re.sub(r"\(.*?\)", "", text).count(",") + 1 if text.strip() else 0
    assert outcome in (terms, "expected a selector")


async def test_the_picker_is_not_ready_until_the_pods_are_listed():
    listed = asyncio.Event()

    async def slow_cluster(selector):
        await listed.wait()
        yield [Pod(e.labels, ready=True) for e in rig.endpoints]
        await asyncio.Future()

    rig = Rollout(*plugins(), endpoints=pods("old", 1, 1), schedulingProfiles=PROFILES)
    rig.runtime.pods.source = slow_cluster
    await asyncio.sleep(0)
    assert not rig.runtime.pods.ready
    listed.set()
    await asyncio.sleep(0)
    assert rig.runtime.pods.ready
    assert set(await rig.revisions(1)) == {"old"}
