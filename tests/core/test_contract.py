"""The usual mistakes of a plugin's author each get a cause and a fix."""

import json

import pytest

from epp.api import ConfigError, Discovery, HoldPolicy, Metric, Params, Plugin, Producer, Scorer
from tests.support.flights import Rig
from tests.support.internals import DiscoveryFollower, Runtime, build_pipeline, load_config_text
from tests.support.plugins import config_text, make


class AsyncHook(Plugin):
    async def admit(self, request, endpoints): ...


class AsyncRole(Scorer):
    async def score(self, request, endpoints): ...


class AsyncHold(HoldPolicy):
    async def hold(self, request, endpoints): ...


class BareInit(Plugin):
    def __init__(self): ...


class SwallowingInit(Plugin):
    def __init__(self, *arguments): ...


class Assigns(Plugin):
    params = Params


class Returns(Discovery):
    async def discover(self): ...


class Clashes(Plugin):
    def setup(self):
        self.host.metric(Metric("counter", "llm_d_epp_request", "Help.", ["mine"]))


@pytest.mark.parametrize(
    ("cls", "advice"),
    [
        (AsyncHook, "admit is never awaited; remove async"),
        (AsyncRole, "score is never awaited"),
        (AsyncHold, "hold is never awaited"),
        (BareInit, r"in setup\(\)"),
        (SwallowingInit, r"in setup\(\)"),
        (Assigns, "annotate it"),
        (Returns, "make it yield"),
        (Clashes, "llm_d_epp_request_total exists with another kind or other labels"),
    ],
)
def test_a_class_that_cannot_work_is_refused(cls, advice):
    with pytest.raises(ConfigError, match=advice):
        make(cls)


class Unheard(Plugin):
    def on_reqest(self, request): ...

    def score(self, request, endpoints): ...


def test_methods_that_would_never_be_called_get_a_warning():
    loaded = load_config_text(config_text(f"{__name__}:Unheard"), "c.yaml")
    build_pipeline(loaded, Runtime())
    first, second = (warning.message for warning in loaded.report.warnings)
    assert first.endswith("on_reqest is not a hook; did you mean on_request?")
    assert second.endswith("score is never called; subclass Scorer")


class Gives(Producer):
    def produce(self, request, endpoints):
        return 7


class GivesLater(Producer):
    async def produce(self, request, endpoints):
        return 7


class CallsALibrary(Producer):
    def produce(self, request, endpoints):
        json.loads("{")


@pytest.mark.parametrize(
    ("cls", "said"),
    [(Gives, "host.writes"), (GivesLater, "host.writes"), (CallsALibrary, f"at {__file__}:")],
    ids=["returns", "returns later", "raises"],
)
async def test_the_log_leads_to_the_plugins_own_mistake(cls, said, caplog):
    await Rig(f"{__name__}:{cls.__name__}").send()
    assert said in caplog.text


@pytest.mark.parametrize("states", [[], [[]]], ids=["nothing", "a list"])
async def test_discovery_that_gives_no_state_stops_the_start(states):
    async def discover():
        for state in states:
            yield state

    with pytest.raises(ConfigError, match="must yield a PoolState"):
        await DiscoveryFollower(Runtime().pool).follow(discover())
