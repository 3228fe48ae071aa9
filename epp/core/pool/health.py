"""One state for each endpoint, drawn from what every witness says of it."""

import logging
from collections.abc import Callable, Mapping
from typing import get_args

from epp.api import Endpoint, Endpoints
from epp.api.endpoint import ROLE_LABEL, Health, State

from .marks import DrainMarks

log = logging.getLogger(__name__)
STATES: tuple[State, ...] = get_args(State)
EJECTED = ("failing", "unreachable")
SERVING = ("ready", "on trial")
_LAST_RESORT = ("failing", "unreachable", "loading")  # these may work after all
_OPERATOR = "operator"  # the witness that reports the marks


class HealthBoard:
    """Where witnesses, such as the scraper and plugins, report. The gravest report is the state."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.ejected: set[Endpoint] = set()
        """Those that have been failing or unreachable, and not ready since."""
        self.ejections = 0
        self.on_trial: set[Endpoint] = set()
        self.sidelined: Mapping[Endpoint, Health] = {}
        """Those that are not serving. It is replaced, never changed, so decisions can keep it."""
        self.marks = DrainMarks()
        self.on_drain_change: Callable[[], None] = lambda: None
        """Called when an endpoint of the pool starts or stops draining."""
        self.on_change: Callable[[Endpoint], None] = lambda _: None
        """Called when an endpoint has a new state."""
        self._now = now
        self._reports: dict[Endpoint, dict[str, tuple[State, str]]] = {}
        self._draining: list[Endpoint] = []

    def pool_changed(self, added: Endpoints, removed: Endpoints) -> None:
        for endpoint in removed:
            del self._reports[endpoint]
            self.ejected.discard(endpoint)
            self.on_trial.discard(endpoint)
            if endpoint.in_flight:
                endpoint.health = Health("draining", "it has left the pool", self._now())
                self._draining.append(endpoint)
        self.sidelined = {e: health for e, health in self.sidelined.items() if e in self._reports}
        for endpoint in added:
            self._reports[endpoint] = {}
            endpoint.health = Health(since=self._now())
        back = {e.address for e in added}
        self._draining = [e for e in self.draining() if e.address not in back]
        self._report_marks()  # of all, since labels change too

    def drain(self, endpoints: Endpoints) -> None:
        self.marks.add(set(endpoints), self._reports)
        self._report_marks()

    def undrain(self, endpoints: Endpoints) -> None:
        self.marks.remove(set(endpoints), self._reports)
        self._report_marks()

    def _report_marks(self) -> None:
        for endpoint in self._reports:
            cause = self.marks.cause(endpoint)
            self.report(_OPERATOR, endpoint, "draining" if cause else "ready", cause)

    def warning_if_last(self, draining: Endpoint) -> str:
        """What to tell the operator if no other endpoint can do its work. Otherwise empty."""
        role, model = draining.labels.get(ROLE_LABEL), draining.base_model
        serving = self._reports.keys() - self.sidelined.keys()
        models = {e.base_model for e in serving if e.labels.get(ROLE_LABEL) == role}
        if model in models or (models and not model):
            return ""
        work = (f" with the role {role}" if role else "") + (model and f" of the model {model}")
        return (
            f"{draining.address} is draining, and no other endpoint{work} is ready; "
            "requests that need one will fail until there is one"
        )

    def draining(self) -> Endpoints:
        """Those that have left the pool and still have requests."""
        self._draining = [e for e in self._draining if e.in_flight]
        return self._draining

    def last_report(self, witness: str, endpoint: Endpoint) -> tuple[State, str]:
        return self._reports[endpoint].get(witness, ("ready", ""))

    def report(self, witness: str, endpoint: Endpoint, state: State, cause: str = "") -> None:
        """It replaces that witness's last report. `ready` says that it knows of no trouble."""
        if state not in STATES:
            raise ValueError(f"expected one of the states {', '.join(STATES)}")
        reports = self._reports.get(endpoint)
        if reports is None or reports.get(witness, ("ready", "")) == (state, cause):
            return
        reports[witness] = state, cause
        if state == "ready":
            del reports[witness]
        self._update(endpoint)

    def dismiss(self, witness: str) -> None:
        """Drop all its reports."""
        for endpoint in self._reports:
            self.report(witness, endpoint, "ready")

    def _update(self, endpoint: Endpoint) -> None:
        reports, before = self._reports[endpoint].values(), endpoint.health
        state, cause = max(reports, key=lambda r: STATES.index(r[0]), default=("ready", ""))
        changed = state != before.state
        endpoint.health = Health(state, cause, self._now() if changed else before.since)
        self._update_sidelined(endpoint)
        if not changed:
            return
        ejecting = state in EJECTED and endpoint not in self.ejected
        self.ejections += ejecting
        _set_membership(
            self.ejected, endpoint, ejecting or (endpoint in self.ejected and state != "ready")
        )
        _set_membership(self.on_trial, endpoint, state == "on trial")
        level = logging.WARNING if ejecting else logging.INFO
        log.log(level, "%s is %s%s", endpoint.address, state, cause and f": {cause}")
        if state == "draining" and (warning := self.warning_if_last(endpoint)):
            log.warning("%s", warning)
        if "draining" in (state, before.state):
            self.on_drain_change()
        self.on_change(endpoint)

    def _update_sidelined(self, endpoint: Endpoint) -> None:
        sidelined = dict(self.sidelined)
        sidelined[endpoint] = endpoint.health
        if endpoint.health.state in SERVING:
            del sidelined[endpoint]
        self.sidelined = sidelined

    def usable(self, endpoints: Endpoints) -> Endpoints:
        """Those that serve. A stage that has none keeps those that might."""
        if not self.sidelined:
            return endpoints
        staffed = {e.labels.get(ROLE_LABEL) for e in endpoints if e not in self.sidelined}
        return [
            e
            for e in endpoints
            if e not in self.sidelined
            or (e.labels.get(ROLE_LABEL) not in staffed and e.health.state in _LAST_RESORT)
        ]

    def ejected_for(self, kept: Endpoints, offered: Endpoints) -> Endpoints:
        """The failing ones among `offered`, of the stages that `kept` has none for."""
        if not self.ejected:
            return ()
        staffed = {e.labels.get(ROLE_LABEL) for e in kept}
        return [
            e
            for e in offered
            if e.health.state == "failing" and e.labels.get(ROLE_LABEL) not in staffed
        ]


def _set_membership(listed: set[Endpoint], endpoint: Endpoint, belongs: bool) -> None:
    (listed.add if belongs else listed.discard)(endpoint)
