import asyncio

from zone_scorer import ZoneScorer

from epp.testing import make_endpoint, make_plugin, make_request, route

CONFIG = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - {type: zone-scorer, parameters: {zone: west}}
"""
EAST, WEST = (make_endpoint(zone, {"zone": zone}) for zone in ("east", "west"))


def test_only_its_zone_scores():
    scorer = make_plugin(ZoneScorer, zone="west")
    assert scorer.score(make_request(), [EAST, WEST, make_endpoint()]) == [0, 1, 0]


def test_a_config_finds_it_by_name():
    assert asyncio.run(route(CONFIG, [EAST, WEST])) is WEST
