"""Narrows every profile's candidates to one revision."""

from collections import defaultdict

from epp.api import Endpoints, Metric, Plugin, Rejected, Request, Response, Slot

from ...session_bindings import Bindings
from .params import HeaderSelector, RolloutParams
from .revisions import draw, shares_of

DECISION_ID = "x-llm-d-revision-decision-id"
REMEMBER = 180.0
"""Seconds after a request for which others with its id follow it."""

_PREFIX, _LABELS = "llm_d_epp_disaggregatedset", ("plugin_type", "plugin_name")
_Labels = set[tuple[str, str]]


class RolloutScreener(Plugin):
    """Keep all stages of a request on one revision of a DisaggregatedSet."""

    params: RolloutParams
    screens_last = True
    _screens_out = "not of the revision that this request must use"

    def setup(self) -> None:
        host = self.host
        self._gating = gating = self.params.revision_gating
        revision = {"headerName": gating.revision_header_name, "mode": "strict"}
        self._selectors = [
            HeaderSelector.model_validate({**revision, "labelKey": gating.revision_label_key}),
            *self.params.header_selectors,
        ]
        self._shares = host.keep(dict[str, float])
        self._earlier = host.keep(Bindings)
        self._lot = Slot[str]()
        self._unmatched = Slot[bool]()
        name, text = f"{_PREFIX}_strict_revision_no_match_total", "Refusals for a strict header."
        self._refusals = host.metric(Metric("counter", name, text, _LABELS))
        name, text = f"{_PREFIX}_revision_gating_share", "A revision's share of the requests."
        self._gauge = host.metric(Metric("gauge", name, text, (*_LABELS, "mode", "revision")))

    async def run(self) -> None:
        if self._gating.mode == "disabled":
            return
        labels = self.host.type, self.name, self._gating.mode
        shown: list[str] = []
        try:
            async for pods in self.host.watch_pods(self.params.scope.label_selector):
                self._shares.clear()
                self._shares.update(shares_of(pods, self._gating))
                self._forget(labels, shown)
                shown = list(self._shares)
                for revision, share in self._shares.items():
                    self._gauge.labels(*labels, revision).set(share)
        finally:
            self._forget(labels, shown)

    def _forget(self, labels: tuple[str, ...], revisions: list[str]) -> None:
        for revision in revisions:
            self._gauge.forget(*labels, revision)

    def screen(self, request: Request, endpoints: Endpoints) -> Endpoints:
        wanted = self._wanted_labels(request)
        if wanted:
            endpoints = _having(wanted, endpoints)
        if self._gating.mode != "disabled":
            endpoints = self._of_one_revision(request, endpoints, wanted)
        self._unmatched.set(request, bool(wanted) and not endpoints)
        if not endpoints:
            self._refuse_unless_sidelined(wanted)
        return endpoints

    def _wanted_labels(self, request: Request) -> _Labels:
        return {
            (selector.label_key, value)
            for selector in self._selectors
            if selector.mode == "strict" and (value := request.headers.get(selector.header_name))
        }

    def _of_one_revision(
        self, request: Request, endpoints: Endpoints, wanted: _Labels
    ) -> Endpoints:
        covered = self._by_covered_revision(endpoints)
        key, shared_id = self._gating.revision_label_key, self._shared_id(request)
        first = self._earlier.get(shared_id, self.host.now() - REMEMBER) if shared_id else None
        if first and key not in dict(wanted):
            return covered.get(first.labels.get(key, ""), ())
        if len(covered) <= 1:
            return next(iter(covered.values()), ())
        # A revision's pods of one role may all be sidelined, though Kubernetes has them ready.
        roles = {revision: self._count_roles(own) for revision, own in covered.items()}
        most = max(roles.values())
        shares = {revision: self._shares[revision] for revision in roles if roles[revision] == most}
        return covered[draw(shares, shared_id or self._own_lot(request))]

    def _by_covered_revision(self, endpoints: Endpoints) -> dict[str, Endpoints]:
        groups = defaultdict(list)
        for endpoint in endpoints:
            groups[endpoint.labels.get(self._gating.revision_label_key, "")].append(endpoint)
        return {revision: own for revision, own in groups.items() if self._shares.get(revision)}

    def _count_roles(self, endpoints: Endpoints) -> int:
        roles = {e.labels.get(self._gating.role_label_key) for e in endpoints}
        return len(roles.intersection(self._gating.required_roles))

    def _shared_id(self, request: Request) -> str:
        """What ties it to the other requests of one call. Empty unless a rollout is under way."""
        if self._gating.disable_coordination or len(self._shares) < 2:
            return ""
        return request.headers.get(DECISION_ID) or request.headers.get("x-request-id", "")

    def _own_lot(self, request: Request) -> str:
        """Random, but the same each time that the request is screened."""
        lot = self._lot.get(request) or str(self.host.random.random())
        self._lot.set(request, lot)
        return lot

    def _refuse_unless_sidelined(self, wanted: _Labels) -> None:
        """Endpoints that would do may yet be offered, as a last resort."""
        found = _having(wanted, self.host.endpoints)
        if not found:
            message = f"no endpoint has the {' and '.join(sorted(dict(wanted)))} that was asked for"
        elif self._gating.mode != "disabled" and not self._by_covered_revision(found):
            roles = ", ".join(self._gating.required_roles)
            message = (
                f"no revision that could serve this request has a ready pod of each of {roles}"
            )
        else:
            return
        raise Rejected(503, message, "rejected-no-endpoints")

    def on_routed(self, request: Request, response: Response) -> None:
        if self._gating.mode != "disabled" and (shared_id := self._shared_id(request)):
            self._earlier.bind(shared_id, response.endpoint, self.host.now())
        self._earlier.expire(self.host.now() - REMEMBER)

    def on_unrouted(self, request: Request, refusal: Rejected | None) -> None:
        if refusal and self._unmatched.get(request):
            self._refusals.labels(self.host.type, self.name).add()

    def on_response(self, request: Request, response: Response) -> None:
        labels = (response.server or response.endpoint).labels
        for selector in self._selectors:
            if value := labels.get(selector.label_key):
                response.set_headers[selector.header_name] = value


def _having(labels: _Labels, endpoints: Endpoints) -> Endpoints:
    return [e for e in endpoints if e.labels.items() >= labels]
