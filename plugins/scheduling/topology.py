"""Keeping the stages of a request near each other, so that its KV cache has a short way to go."""

from typing import Literal

from pydantic import Field

from epp import api

from .declared import find_plugin
from .profiles import picks_of, require_profile

Level = Literal["host", "rack", "zone", "region"]
Place = dict[str, str]
"""Where an endpoint is, by level. Levels that are unknown are absent."""

_SCORES: dict[Level, float] = {"host": 1.0, "rack": 0.2, "zone": 0.05, "region": 0.02}
"""From the nearest level to the farthest."""
_EXTRACTOR = "topology-extractor"
_HEADER = "x-llm-d-peer-topology"
_THAT_HEADER_OR_NONE = f"(?i)^({_HEADER})?$"  # llm-d's coordinator forwards no other


class ExtractorParams(api.Params):
    """The parameters of topology-extractor."""

    hostname: str = Field(default="kubernetes.io/hostname", min_length=1)
    """The label that names an endpoint's host. Without it, the pod's spec.hostname does."""
    rack: str = Field(default="topology.kubernetes.io/rack", min_length=1)
    """The label that names its rack."""
    zone: str = Field(default="topology.kubernetes.io/zone", min_length=1)
    """The label that names its zone."""
    region: str = Field(default="topology.kubernetes.io/region", min_length=1)
    """The label that names its region."""


class TopologyExtractor(api.Plugin):
    """Say which labels give an endpoint's host, rack, zone and region."""

    params: ExtractorParams

    def setup(self) -> None:
        self._notices = api.Notices(self.host.log, self.host.now)

    def place_of(self, endpoint: api.Endpoint) -> Place:
        params, label = self.params, endpoint.labels.get
        host = label(params.hostname) or endpoint.hostname
        names = host, label(params.rack), label(params.zone), label(params.region)
        return {level: name for level, name in zip(_SCORES, names, strict=True) if name}

    def on_endpoint_added(self, endpoint: api.Endpoint) -> None:
        if not self.place_of(endpoint):
            labels = ", ".join(self.params.model_dump().values())
            text = f"{endpoint.name} has none of {labels}; a node's labels are not its pods'"
            self._notices.say("unplaced", text, cause="no labels")


class _ReaderParams(api.Params):
    """The parameter of every plugin that asks where an endpoint is."""

    topology_producer_name: str = ""
    """The topology-extractor's name, if it is not its type."""


class _Reader(api.Plugin):
    """The base of the plugins that ask a topology-extractor."""

    params: _ReaderParams

    def setup(self) -> None:
        name = self.params.topology_producer_name or _EXTRACTOR
        self._extractor = find_plugin(self.host, name, TopologyExtractor)
        if not self._extractor:
            message = "%s has no effect; declare a %s called %s"
            self.host.log.warning(message, self.name, _EXTRACTOR, name)

    def _place_of(self, endpoint: api.Endpoint) -> Place:
        return self._extractor.place_of(endpoint) if self._extractor else {}


class AffinityParams(_ReaderParams):
    """The parameters of topology-affinity-scorer."""

    peer_topology_header: str = Field(default="", pattern=_THAT_HEADER_OR_NONE)
    """Set it to x-llm-d-peer-topology where another picker chose the earlier stage."""


class _Affinity(_Reader):
    """The base of the scorer and the filter. The peer is the pick of the stage that ran first."""

    params: AffinityParams

    def _closeness(self, request: api.Request, endpoints: api.Endpoints) -> list[float]:
        """For each endpoint, the score of the nearest level that it shares with the peer."""
        peer = self._peer(request)
        return [_nearest_shared(peer, self._place_of(e)) if peer else 0.0 for e in endpoints]

    def _peer(self, request: api.Request) -> Place:
        picks = next(iter(request.picks.values()), ())
        if picks and (place := self._place_of(picks[0])):
            return place
        return _decode(request.headers.get(_HEADER, "")) if self.params.peer_topology_header else {}


class TopologyAffinityScorer(_Affinity, api.Scorer):
    """Prefer endpoints near the one that was picked for the request's other stage."""

    def score(self, request: api.Request, endpoints: api.Endpoints) -> list[float]:
        return self._closeness(request, endpoints)


class AffinityFilterParams(AffinityParams):
    """The parameters of topology-affinity-filter."""

    min_affinity: Level = "host"
    """The farthest level that an endpoint may share with the peer and be kept."""


class TopologyAffinityFilter(_Affinity, api.Filter):
    """Keep endpoints near the one that was picked for the request's other stage, if any is."""

    params: AffinityFilterParams

    def filter(self, request: api.Request, endpoints: api.Endpoints) -> api.Endpoints:
        least = _SCORES[self.params.min_affinity]
        scored = zip(endpoints, self._closeness(request, endpoints), strict=True)
        return [e for e, closeness in scored if closeness >= least] or endpoints


class StampParams(_ReaderParams):
    """The parameters of topology-stamp-handler."""

    profile_name: str = ""
    """The profile whose pick is described. The default is the endpoint that answered."""
    header_name: str = Field(default=_HEADER, pattern=_THAT_HEADER_OR_NONE)
    """The response header. No other name is taken."""


class TopologyStampHandler(_Reader):
    """Tell the caller where the picked endpoint is, in x-llm-d-peer-topology."""

    params: StampParams

    def setup(self) -> None:
        super().setup()
        if self.params.profile_name:
            require_profile(self.host, "profileName", self.params.profile_name)

    def on_response(self, request: api.Request, response: api.Response) -> None:
        profile = self.params.profile_name
        picks = picks_of(request, profile) if profile else [response.endpoint]
        if not picks:
            return
        # After a failover, the KV cache is on the endpoint that answered.
        served = response.server if picks[0] is response.endpoint else None
        if text := _encode(self._place_of(served or picks[0])):
            response.set_headers[_HEADER] = text


def _nearest_shared(one: Place, other: Place) -> float:
    shared = (score for at, score in _SCORES.items() if at in other and other[at] == one.get(at))
    return next(shared, 0.0)


def _encode(place: Place) -> str:
    """As in `host=node12,zone=east`. The format has no escapes, so some names are left out."""
    return ",".join(f"{at}={name}" for at, name in place.items() if not {",", "="} & set(name))


def _decode(text: str) -> Place:
    pairs = (pair.partition("=") for pair in text.split(","))
    return {level: name for level, _, name in pairs if level in _SCORES}
