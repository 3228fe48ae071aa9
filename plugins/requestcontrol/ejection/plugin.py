"""The ejector's hooks: they bring outcomes to the judge, and arrange its trial requests."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Literal

from pydantic import Field, PositiveInt

from epp.api import Duration, Endpoint, Endpoints, Params, Plugin, Request, Response, Slot

from .evidence import PASSED_OVER, Evidence, Kind, evidence_of
from .judge import Case, Peers, Rules
from .watch import Watch


class EjectionParams(Params):
    """The parameters of endpoint-ejector."""

    enabled: bool = True
    """This plugin is added to every config, so this is how to turn it off."""
    consecutive_failures: PositiveInt = 3
    """No endpoint is ejected for fewer failures. Errors put it on trial one sooner."""
    base_time: Duration = Field(default=2, gt=0)
    """The wait before an ejected endpoint gets a trial request. Each failed trial doubles that."""
    max_time: Duration = Field(default=30, gt=0)
    """The longest such wait."""


class _State:
    """What is known of the endpoints, which a reload keeps."""

    def __init__(self) -> None:
        self.groups = defaultdict[tuple[str, str], Peers](Peers)
        """By role and base model."""
        self.peers_of: dict[Endpoint, Peers] = {}
        self.watches: dict[Endpoint, Watch] = {}


class EndpointEjector(Plugin):
    """Sideline an endpoint that fails where its peers do not, and try it again. In every config."""

    params: EjectionParams

    def setup(self) -> None:
        params = self.params
        self._state = self.host.keep(_State)
        self._rules = Rules(
            params.consecutive_failures, params.base_time, params.max_time, self._announce
        )
        self._has_body = Slot[bool]()

    def _announce(
        self, endpoint: Endpoint, state: Literal["ready", "on trial", "failing"], cause: str
    ) -> None:
        self.host.set_health(endpoint, state, cause)
        if state == "failing":
            endpoint.attributes["ejected"] = cause
        elif state == "ready":
            endpoint.attributes.pop("ejected", None)

    def _cases(self) -> Iterator[tuple[Endpoint, Case]]:
        for peers in self._state.groups.values():
            yield from peers.cases.items()

    def on_request(self, request: Request) -> None:
        # Only such a request is evidence, or a trial: a broken engine still lists its models.
        self._has_body.set(request, True)
        now = self.host.now()
        for endpoint, case in self._cases():
            if case.wait and now >= case.next_trial:
                self._announce(endpoint, "on trial", case.charge.cause)

    def screen(self, request: Request, endpoints: Endpoints) -> Endpoints:
        now = self.host.now()
        due = [e for e, case in self._cases() if self._is_due(e, case, now) and e in endpoints]
        drawn = due and self._has_body.get(request)
        request.trial = self.host.random.choice(due) if drawn else None
        return endpoints

    def _is_due(self, endpoint: Endpoint, case: Case, now: float) -> bool:
        if endpoint.health.state != "on trial":
            return False
        if case.wait:
            return now >= case.next_trial
        peers = self._state.peers_of[endpoint].latest
        if self.host.random.random() >= 1 / len(peers):  # its fair share
            return False
        if not case.failed_trials and endpoint.in_flight <= fmean(e.in_flight for e in peers):
            return True  # it may be well, and needed
        return now >= case.next_trial + case.awaits_controls * self.params.max_time

    def on_routed(self, request: Request, response: Response) -> None:
        state = self._state
        for endpoint in (response.endpoint, *_other_stages(request, response)):
            peers = state.peers_of.get(endpoint)
            if not (peers and peers.cases):
                continue
            case = peers.cases.get(endpoint)
            # A suspect's peers too, or the failures that only a body shows would all be its own.
            response.observe |= bool(case) or peers.has_suspect
            if case and endpoint is request.trial:  # one at a time, unless it takes long
                case.next_trial = response.routed_at + (case.wait or self.params.base_time)
        if self._has_body.get(request) and (watch := state.watches.get(response.endpoint)):
            response.observe |= watch.is_due()

    def on_done(self, request: Request, response: Response) -> None:
        if not self._has_body.pop(request):
            return
        for endpoint in response.passed_over:
            self._hear(request, response, endpoint, PASSED_OVER)
        server = response.server if response.status else response.endpoint
        if server:
            # A decoder relays the failure of another stage, so each is heard. Only the one at
            # fault fails more than its peers.
            evidence = evidence_of(response)
            for endpoint in (server, *_other_stages(request, response)):
                self._hear(request, response, endpoint, evidence)
            self._watch(server, response, evidence)

    def _hear(
        self, request: Request, response: Response, endpoint: Endpoint, evidence: Evidence | None
    ) -> None:
        state = self._state
        failed = evidence and evidence.kind is not Kind.SUCCESS
        # A failure is weighed against the peers, so first they must be the right ones.
        if failed or self._has_moved(endpoint):
            for moved in [e for e in state.peers_of if self._has_moved(e)]:
                self.on_endpoint_removed(moved)
                self.on_endpoint_added(moved)
        peers = state.peers_of.get(endpoint)
        if peers and endpoint is request.trial:
            peers.hear_trial(endpoint, evidence, self._rules, self.host.now())
        elif peers and evidence:
            peers.hear(endpoint, evidence, response.routed_at, self._rules, self.host.now())

    def _has_moved(self, endpoint: Endpoint) -> bool:
        """Whether its role or its model has changed, which voids what was held against it."""
        peers = self._state.peers_of.get(endpoint)
        return peers is not None and peers is not self._state.groups.get(endpoint._peer_group)

    def _watch(self, server: Endpoint, response: Response, evidence: Evidence | None) -> None:
        if not (evidence and (watch := self._state.watches.get(server))):
            return
        if evidence.kind is Kind.SUCCESS:
            usual = self._state.peers_of[server].duration
            short = usual.is_short(self.host.now() - response.routed_at)
            watch.saw_success(response.observed, short)
        elif response.outcome in ("stream error", "incomplete") and response.status:
            watch.saw_trouble()  # of a kind that only an observed body shows

    def on_endpoint_added(self, endpoint: Endpoint) -> None:
        state = self._state
        if not self.params.enabled:
            self.on_endpoint_removed(endpoint)
        elif endpoint not in state.peers_of:
            peers = state.peers_of[endpoint] = state.groups[endpoint._peer_group]
            peers.add(endpoint)
            state.watches[endpoint] = Watch()

    def on_endpoint_removed(self, endpoint: Endpoint) -> None:
        state = self._state
        if peers := state.peers_of.pop(endpoint, None):
            peers.remove(endpoint)
            del state.watches[endpoint]
            self._announce(endpoint, "ready", "")
            if not peers.latest:
                del state.groups[next(k for k, group in state.groups.items() if group is peers)]


def _other_stages(request: Request, response: Response) -> list[Endpoint]:
    """The endpoints that prefill or encode for a request."""
    firsts = dict.fromkeys(picks[0] for picks in request.picks.values())
    return [endpoint for endpoint in firsts if endpoint is not response.endpoint]
