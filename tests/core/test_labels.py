import pytest
from prometheus_client.parser import text_string_to_metric_families

from epp.api import Metric
from tests.support.flights import Rig
from tests.support.internals import MAX_COMBINATIONS, MAX_FLOWS, Exposition


def test_series_past_the_cap_are_counted_together():
    metric = Metric("counter", "n", "Help.", ("who",), max_series=2)
    for who in "abcda":
        metric.labels(who).add()
    totals = {labels[0]: series.value for labels, series in metric.series.items()}
    assert totals == {"a": 2, "b": 1, "other": 2}


def test_labels_are_short_and_can_be_encoded():
    metric = Metric("counter", "n", "Help.", ("who",))
    metric.labels("\ud800" + "x" * 999)
    assert list(metric.series) == [("?" + "x" * 199,)]


async def test_clients_cannot_grow_the_request_metrics_and_none_is_lost():
    rig, sent = Rig(), MAX_COMBINATIONS + 100
    flights = [
        await rig.send(model=f"m{n}", headers={"x-llm-d-inference-fairness-id": f"f{n}"})
        for n in range(sent)
    ]
    totals = rig.counts("request_total")
    assert (len(totals), sum(totals.values())) == (MAX_COMBINATIONS + 1, sent)
    assert len({labels[2] for labels in totals}) == MAX_FLOWS + 1
    for flight in flights:
        flight.finish()
    assert rig.counts("request_running") == rig.counts("inflight_requests") == {}


async def test_a_departed_endpoints_series_go_with_it():
    rig = Rig("inflight-load-producer", "least-delay-scorer")
    flights = [await rig.send(to=e) for e in rig.endpoints * 2]
    for number, flight in enumerate(flights):
        if number == 2:  # the last is answered after its endpoint has left
            rig.set_pool(rig.endpoints[:1])
        flight.respond({":status": "200", "content-type": "text/event-stream"}, "", observed=True)
        flight.chunk(b"token")
        flight.finish(complete=True)
    telemetry = rig.runtime.telemetry
    for sample in telemetry.samplers:
        sample()
    values = {v for m in telemetry.metrics.values() for labels in m.series for v in labels}
    assert values & {"a", "b"} == {"a"}


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        (("summary", "n", "Help."), "expected the kind"),
        (("gauge", "my-metric", "Help."), "cannot name"),
        (("gauge", "n", "Help.", ["a b"]), "cannot name"),
        (("gauge", "n", "Help.", "who"), "as a list"),
        (("gauge", "n", ("who",)), "help as text"),
        (("gauge", "n", "Help.", ["__name__"]), "cannot name"),
        (("histogram", "n", "Help.", ["le"]), "called le"),
        (("histogram", "n", "Help.", (), (2, 1)), "rising order"),
        (("histogram", "n", "Help.", (), (1, float("inf"))), "finite"),
    ],
)
def test_a_metric_that_would_spoil_the_page_is_refused(fields, problem):
    with pytest.raises(ValueError, match=problem):
        Metric(*fields)


async def test_a_page_rendered_in_slices_has_each_family_once_and_whole():
    rig, sent = Rig(), 150
    for n in range(sent):
        await rig.send(model=f"m{n % 3}", headers={"x-llm-d-inference-fairness-id": f"f{n}"})
    page = (await Exposition(rig.runtime.telemetry).render()).decode()
    families = list(text_string_to_metric_families(page))
    assert len({family.name for family in families}) == len(families) == page.count("# TYPE")
    samples = [sample for family in families for sample in family.samples]
    for name, counts in (
        ("llm_d_epp_request_size_bytes_count", [1] * sent),
        ("inference_objective_request_sizes_count", [50] * 3),
    ):
        assert [sample.value for sample in samples if sample.name == name] == counts


@pytest.mark.parametrize(("limit", "shown"), [(0, {"other": 4}), (2, {"a": 2, "b": 1, "other": 1})])
async def test_the_operator_can_limit_fairness_ids(limit, shown):
    rig = Rig()
    rig.runtime.telemetry.names.max_fairness_ids = limit
    for flow in "abca":
        await rig.send(headers={"x-llm-d-inference-fairness-id": flow})
    assert {labels[2]: count for labels, count in rig.counts("request_total").items()} == shown


async def test_an_empty_queue_reads_zero():
    rig = Rig(featureGates=["flowControl"])

    def sizes_by_model():
        assert rig.counts_now("flow_control_queue_size") == {}
        gauge = rig.runtime.telemetry.metrics["llm_d_epp_flow_control_queue_size"]
        return {labels[0]: series.value for labels, series in gauge.series.items()}

    assert sizes_by_model() == {"": 0}
    await rig.send()
    assert sizes_by_model() == {"": 0, "m": 0}
