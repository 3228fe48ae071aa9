"""The choice of a peer to pull cached blocks from."""

from collections import Counter

import pytest

from epp.api import PREFIX_MATCH, CacheTiers, ConfigError, PrefixMatch, Producer
from tests.support.flights import Clock, Rig
from tests.support.plugins import endpoint, entry, make

KIND, HEADER = "p2p-source-producer", "x-llm-d-kv-cache-source-host-port"
PROMPT = [1] * 2000
COSTS = {"prefillMicrosecondsPerToken": 30, "transferMicrosecondsPerToken": 10}


class Reported(Producer):
    """Matches as the precise index gives them, from each endpoint's attribute `tiers`."""

    def setup(self):
        self.output = self.host.writes(PREFIX_MATCH)

    def produce(self, request, endpoints):
        tiers = {e: e.attributes["tiers"] for e in endpoints}
        weighed = {e: held.anywhere // 2 for e, held in tiers.items()}
        self.output.set(request, PrefixMatch(len(PROMPT), weighed, 64, tiers.get))


def server(name, gpu=0, cpu=0, labels=None, **load):
    made = endpoint(name, {"name": name, **(labels or {})}, **load)
    made.scraped_at = Clock.time
    made.attributes["tiers"] = CacheTiers(gpu, cpu, 0, max(gpu, cpu))
    return made


def only(name):
    return entry("label-selector-filter", f"only-{name}", matchLabels={"name": name})


def reading_tiers(**parameters):
    source = entry(KIND, prefixMatchInfoProducerName="index", **parameters)
    return entry(f"{__name__}:Reported", "index"), source


async def sources(rig, times=1):
    names, found = {e.address: e.name for e in rig.endpoints}, Counter()
    for _ in range(times):
        flight = await rig.send(PROMPT)
        found[names.get(flight.request.set_headers.get(HEADER))] += 1
        flight.finish()
    return found


def rig_of(*servers, **parameters):
    """It always picks `here`."""
    return Rig(*reading_tiers(**parameters), only("here"), endpoints=servers)


@pytest.mark.parametrize(
    ("here", "peer", "pulls"),
    [
        ({}, {"cpu": 256}, True),
        ({}, {"gpu": 1024}, False),  # only host memory can be pulled from
        ({"gpu": 768}, {"cpu": 1024}, True),
        ({"gpu": 769}, {"cpu": 1024}, False),  # its own tokens are not weighed
        ({"cpu": 1024}, {"cpu": 256}, False),
    ],
)
async def test_a_peer_must_have_enough_more(here, peer, pulls):
    rig = rig_of(server("here", **here), server("peer", **peer), minCachedTokenDelta=256)
    assert await sources(rig) == {"peer" if pulls else None: 1}


async def test_pulls_are_spread_over_the_nearly_best_by_their_queues():
    peers = server("busy", cpu=1024, waiting=3), server("idle", cpu=960), server("far", cpu=896)
    found = await sources(rig_of(server("here"), *peers), 200)
    assert set(found) == {"busy", "idle"}
    assert found["idle"] / 200 == pytest.approx(0.8, abs=0.08)


async def test_the_prefill_pick_is_the_one_that_pulls():
    handler = entry("disagg-profile-handler", stageOrder="prefill-first", profiles={"prefill": "p"})
    rig = Rig(
        *reading_tiers(prefillProfileName="p"),
        only("p"),
        only("decode"),
        handler,
        endpoints=[server("p"), server("decode", cpu=512)],
        schedulingProfiles=[
            {"name": name, "plugins": [{"pluginRef": f"only-{name}"}]} for name in ("p", "decode")
        ],
    )
    assert await sources(rig) == {"decode": 1}


@pytest.mark.parametrize(
    ("costs", "here", "peer", "pulls"),
    [  # The pull saves 20 ms of 30.
        ({"transferFixedMs": 19}, {}, {}, True),
        ({"transferFixedMs": 20}, {}, {}, False),
        ({"requeueMs": 20}, {}, {"waiting": 1}, True),
        ({"requeueMs": 20}, {"waiting": 1}, {}, False),
        ({"sourceWaitMs": 20}, {}, {"waiting": 1}, False),
        ({"sourceWaitMs": 20, "busyQueueThreshold": 2}, {}, {"waiting": 1}, True),
        ({"transferFixedMs": 49, "fleetWeight": 0.5}, {"running": 2}, {}, True),
        ({"transferFixedMs": 50, "fleetWeight": 0.5}, {"running": 2}, {}, False),
    ],
)
async def test_with_a_cost_model_a_pull_must_pay(costs, here, peer, pulls):
    rig = rig_of(server("here", **here), server("peer", cpu=1000, **peer), costModel=COSTS | costs)
    assert await sources(rig) == {"peer" if pulls else None: 1}


@pytest.mark.parametrize(("wait", "used"), [(1, {"busy"}), (10, {"busy", "idle"}), (15, {"idle"})])
async def test_with_a_cost_model_a_wait_is_set_against_a_shorter_prefix(wait, used):
    peers = server("busy", cpu=1500, waiting=9), server("idle", cpu=1000)
    rig = rig_of(server("here"), *peers, costModel=COSTS | {"sourceWaitMs": wait})
    assert set(await sources(rig, 20)) == used


def by_length(*plugins, **held):
    key = "llm-d.ai/context-length-range"
    ranges = {"short": "0-1255", "long": "1256-9999"}
    lengths = entry("context-length-aware", enableFiltering=True, reusableTokensProducerName=KIND)
    servers = [server(name, labels={key: span}, **held) for name, span in ranges.items()]
    return Rig(*plugins, lengths, endpoints=servers)


@pytest.mark.parametrize(("cpu", "picked"), [(1000, "short"), (999, "long"), (0, "long")])
async def test_context_length_counts_only_what_must_be_computed(cpu, picked):
    rig = by_length(*reading_tiers(minCachedTokenDelta=256), cpu=cpu)
    assert (await rig.send(PROMPT)).response.endpoint.name == picked


async def test_a_guess_names_a_source_but_is_not_planned_on():
    rig = by_length(KIND)
    (await rig.send(PROMPT[:1200])).finish()
    flight = await rig.send(PROMPT)
    assert flight.response.endpoint.name == "long"
    assert flight.request.set_headers[HEADER] == rig.endpoints[0].address


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"costModel": COSTS | {"transferMicrosecondsPerToken": 30}}, "must be below"),
        ({"prefillProfileName": "p"}, "there is no such profile"),
    ],
)
def test_bad_parameters(parameters, cause):
    with pytest.raises(ConfigError, match=cause):
        make(KIND, **parameters)
