from epp.api import Endpoints, Params, Request, Scorer


class ZoneParams(Params):
    zone: str
    """The value of the label `zone` to prefer."""


class ZoneScorer(Scorer):
    """Prefer the endpoints in one zone."""

    params: ZoneParams

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        return [float(e.labels.get("zone") == self.params.zone) for e in endpoints]
