"""Routing by the endpoints' labels."""

from pydantic import Field

from epp.api import Endpoints, Filter, LabelSelector, Params, Request, Response, Scorer


class LabelSelectorFilter(Filter):
    """Keep endpoints that match a Kubernetes label selector."""

    params: LabelSelector

    def filter(self, request: Request, endpoints: Endpoints) -> Endpoints:
        return [e for e in endpoints if self.params.matches(e.labels)]


class ByLabelParams(Params):
    """The parameters of by-label."""

    label: str = Field(min_length=1)
    """The label to read."""
    valid_values: list[str] = Field(default=[])
    """The values to keep."""
    allows_no_label: bool = False
    """Also keep endpoints that lack the label."""


class ByLabelFilter(Filter):
    """Keep endpoints whose label has one of some values."""

    params: ByLabelParams

    def setup(self) -> None:
        self._kept: set[str | None] = set(self.params.valid_values)
        if self.params.allows_no_label:
            self._kept.add(None)
        if not self._kept:
            raise ValueError("it would keep nothing; list validValues or set allowsNoLabel")

    def filter(self, request: Request, endpoints: Endpoints) -> Endpoints:
        return [e for e in endpoints if e.labels.get(self.params.label) in self._kept]


class HeaderLabelParams(Params):
    """The parameters of header-label-affinity-scorer."""

    header_name: str = Field(min_length=1)
    """The request header to read."""
    label_key: str = Field(min_length=1)
    """The label to compare it with."""
    stamp_response_header: bool = True
    """Set that header on the response, to the label of the endpoint that answered."""


class HeaderLabelAffinityScorer(Scorer):
    """Prefer endpoints whose label equals a request header."""

    params: HeaderLabelParams

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        wanted = request.headers.get(self.params.header_name.lower())
        key = self.params.label_key
        return [1.0 if wanted and e.labels.get(key) == wanted else 0.0 for e in endpoints]

    def on_response(self, request: Request, response: Response) -> None:
        value = (response.server or response.endpoint).labels.get(self.params.label_key)
        if value and self.params.stamp_response_header:
            response.set_headers[self.params.header_name.lower()] = value
