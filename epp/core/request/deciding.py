"""From candidates to a destination. Nothing here awaits, charges an endpoint or counts."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from heapq import nlargest
from itertools import chain
from random import Random
from time import perf_counter

from epp.api import Endpoint, Endpoints, Rejected, Request

from ..runtime import Runtime
from ..scheduling.decisions import Decision
from ..scheduling.pipeline import Pipeline
from ..scheduling.profile import ON_TRIAL, Avoided, NoRoom
from . import reading
from .candidates import Candidates, find_candidates


@dataclass(slots=True)
class Decider:
    """Finds one request's destination, and notes in `decision` what was seen and done.

    It changes nothing outside the request, so it may be asked again.
    """

    request: Request
    pipeline: Pipeline
    runtime: Runtime
    decision: Decision
    subset: Sequence[str] | None
    retries: int

    def candidates(self) -> Candidates:
        found = find_candidates(self.request, self.subset, self.runtime.pool, self.pipeline)
        self.decision.screening = found.screening
        return found

    def shed_if_saturated(self, candidates: Endpoints) -> None:
        """Without a queue, a negative priority is served only while there is room."""
        if self.request.priority < 0 and self.pipeline.flow.saturation(candidates) >= 1:
            message = "the pool is saturated and the request is sheddable; try again later"
            raise Rejected(429, message, "rejected-saturated")

    def choose(self, candidates: Endpoints, full: Sequence[Avoided]) -> Endpoints:
        """Run the admitters and the profiles. Raises `Rejected`, or `NoRoom`."""
        request, pipeline, decision = self.request, self.pipeline, self.decision
        decision.weigh(candidates)
        for step in pipeline.hooks.admit:
            step.call_or_reject(request, candidates)
        destination = self._schedule(candidates, full)
        decision.scheduled = destination[0]
        run = decision.primary = next((r for r in decision.runs if r.picked is destination), None)
        self._require_cached_if_preferred(destination)
        # With a port of its own, the handler names the first pick's rank, which no other host has.
        if run and not pipeline.destination_port:
            destination = self._with_fallbacks(destination, run.scored, run.totals)
            if full and len(destination) <= self.retries:  # a retry is better served late than not
                busy = [e for e in candidates if any(e in each.endpoints for each in full)]
                others = pipeline.profiles[run.name].could_use(request, busy)
                destination = self._with_fallbacks(destination, others, [0.0] * len(others))
        return self._address(destination, pipeline.destination_port)

    def choose_at_random(self) -> Endpoints:
        """The destination of a request with no body to go by, such as GET /health."""
        request, on_trial = self.request, self.runtime.pool.health.on_trial
        if reading.opens_websocket(request):
            reading.read_websocket(request, self.runtime)
        usable = self.candidates().required()
        trusted = [endpoint for endpoint in usable if endpoint not in on_trial] or usable
        picked = request.picks[""] = [self.runtime.random.choice(trusted)]
        return self._address(self._with_fallbacks(picked, trusted, [0.0] * len(trusted)), None)

    def _schedule(self, candidates: Endpoints, avoided: Sequence[Avoided]) -> Endpoints:
        request, decision = self.request, self.decision
        if on_trial := self.runtime.pool.health.on_trial:
            # One is picked only as the request's trial, or if no other will do.
            untried = {e for e in on_trial if e is not request.trial}
            avoided = [Avoided(ON_TRIAL, untried, waits=False), *avoided]
        headers, started = dict(request.set_headers), perf_counter()
        try:
            return self.pipeline.schedule(request, candidates, avoided, decision.runs)
        except NoRoom:
            request.set_headers, request.picks, decision.runs = headers, {}, []
            raise
        finally:
            decision.scheduling_time = perf_counter() - started

    def _require_cached_if_preferred(self, destination: Endpoints) -> None:
        preferences = self.request.headers.get("prefer", "").lower().split(",")
        asked = any(each.partition(";")[0].strip() == "if-available" for each in preferences)
        if asked and not self.pipeline.is_available(self.request, destination[0]):
            raise Rejected(412, "the prompt is not cached, and Prefer: if-available was set")

    def _with_fallbacks(
        self, picks: Endpoints, allowed: Endpoints, scores: Sequence[float]
    ) -> Endpoints:
        on_trial, random = self.runtime.pool.health.on_trial, self.runtime.random
        return with_fallbacks(picks, self.retries, allowed, scores, on_trial, random)

    def _address(self, destination: Endpoints, port: int | None) -> Endpoints:
        """Give the request the list that the proxy will try. `port` replaces the endpoints' own."""
        addresses = (e.address_at(port) if port else e.address for e in destination)
        self.request.target_endpoint = ",".join(dict.fromkeys(addresses))
        self.decision.destination = self.request.target_endpoint
        self.decision.endpoint = destination[0]
        return destination


def with_fallbacks(
    picks: Endpoints,
    retries: int,
    allowed: Endpoints,
    scores: Sequence[float],
    on_trial: Set[Endpoint],
    random: Random,
) -> Endpoints:
    """The picks, then the best of the other allowed endpoints, until each retry has one."""
    if len(picks) > retries or not allowed:
        return picks
    # Ties go to the first, so start anywhere, or one endpoint would take every retry.
    start = random.randrange(len(allowed))
    places = chain(range(start, len(allowed)), range(start))
    best = (allowed[i] for i in nlargest(retries + 1 + len(on_trial), places, scores.__getitem__))
    return [*picks, *(e for e in best if e not in picks and e not in on_trial)][: retries + 1]
