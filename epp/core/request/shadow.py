"""A request that another picker has routed: a shadow decides, compares, and commits that pick."""

from collections.abc import Sequence
from typing import NamedTuple

from epp.api import Endpoint, Endpoints, Rejected, Request
from epp.api.request import PREFILL

from .. import headers
from ..metrics.shadow import Result, ShadowTally, Skip
from ..pool.endpoints import canonical
from ..runner import PipelineRunner
from ..scheduling.profile import Avoided
from . import reading
from .binding import Binding
from .deciding import Decider
from .flight import Flight


class Route(NamedTuple):
    """Where one picker sends a request."""

    destination: Endpoints
    prefiller: Endpoint | None

    @property
    def reads_prompt(self) -> Endpoint:
        """The endpoint whose cache saves work on the prompt."""
        return self.prefiller or self.destination[0]

    def __str__(self) -> str:
        prefill = f" with prefill on {self.prefiller.address}" if self.prefiller else ""
        return self.destination[0].address + prefill


class ShadowFlight(Flight):
    """A request as a shadow sees it, on its way to the addresses that the real picker chose.

    It never waits for room, and `route` never raises `Rejected`. Counts, plugins and the decision
    all get the real pick, since that is where the load and the prompt go. Only the scores and
    the verdict tell of the shadow's own.
    """

    def __init__(
        self, runner: PipelineRunner, request: Request, addresses: str, tally: ShadowTally
    ) -> None:
        """`addresses` is the real picker's list, joined by commas."""
        super().__init__(runner, request)
        self._addresses = addresses
        self._tally = tally

    async def _go_through_phases(self) -> None:
        # A request without a body may go anywhere, so it counts only as load.
        own = await self._decide() if self._has_body() else None
        real = self._real_route()
        if real is None:
            self._tally.skip(Skip.unknown_endpoint)
            return
        self.decision.verdict = f"The real picker sent it to {real}. {self._compare(own, real)}"
        self._follow(real)

    async def _decide(self) -> Route | Rejected:
        """What this picker would have done, had it been asked."""
        picked: list[Endpoint] = []
        try:
            self._check_path()
            await self._read()
            self._accounts.open(rewrite=None)
            await self.pipeline.before_routing(self.request)
            await Binding(self._decider(), self.parser, self._queue, picked.extend).at_once()
        except Rejected as refusal:
            # Refused before the producers ran, yet the plugins must learn where the prompt went.
            if not self.decision.candidates and (endpoints := self._runtime.pool.endpoints):
                await self.pipeline.produce(self.request, endpoints)
            return Rejected(refusal.status, "", refusal.reason)  # its traceback holds the body
        finally:
            self._accounts.scheduled(self.decision)
        return Route(picked, next(iter(self.request.picks.get(PREFILL, ())), None))

    async def _read(self) -> None:
        await self._runtime.throttle.wait(self.request)
        # The body has the real picker's rewrite in it already.
        self.body = reading.read(
            self.request, self.parser, self.pipeline, self._runtime, rewrite=False
        )

    def _record(self) -> None:
        if self.response:  # or the page would show a request that was served as abandoned
            super()._record()

    def _decider(self) -> Decider:
        return _DeciderWithoutTrials(
            self.request, self.pipeline, self._runtime, self.decision, self.subset, retries=0
        )

    def _real_route(self) -> Route | None:
        """None if its first pick is not in our pool."""
        known, sent = {e.address: e for e in self._runtime.pool.endpoints}, self.request.headers
        # With data parallel ranks behind one port, a header names the rank.
        addresses = sent.get(headers.RANK) or self._addresses
        listed = [known.get(canonical(address.strip())) for address in addresses.split(",")]
        if listed[0] is None:
            return None
        named = sent.get(headers.PREFILLER) or sent.get(headers.OTHER_SPELLING[headers.PREFILLER])
        prefiller = known.get(canonical(named or ""))
        return Route(list(dict.fromkeys(filter(None, listed))), prefiller)

    def _compare(self, own: Route | Rejected | None, real: Route) -> str:
        """Count the result, and put it in words."""
        if own is None:
            return "It had no body, so it was not compared."
        if isinstance(own, Rejected):
            self._tally.results["refused"].add()
            reason = f" ({own.reason})" if own.reason else ""
            return f"This shadow would have refused it with {own.status}{reason}."
        result, more = self._result(own, real), self._count_tokens(own, real)
        self._tally.results[result].add()
        if result == "same":
            return "This shadow would have picked the same."
        how = "a tied endpoint" if result == "tied" else "a different endpoint"
        cached = f", where it expected {abs(more)} {'more' if more > 0 else 'fewer'} tokens cached"
        return f"This shadow would have picked {how}, {own}{cached if more else ''}."

    def _result(self, own: Route, real: Route) -> Result:
        pairs = (own.destination[0], real.destination[0]), (own.prefiller, real.prefiller)
        differing = [(ours, theirs) for ours, theirs in pairs if ours is not theirs]
        if not differing:
            return "same"
        return "tied" if all(self._tied(*pair) for pair in differing) else "different"

    def _tied(self, ours: Endpoint | None, theirs: Endpoint | None) -> bool:
        """Whether the profile that picked ours gave theirs the same score."""
        return any(
            run.totals[run.scored.index(ours)] == run.totals[run.scored.index(theirs)]
            for run in self.decision.runs
            if ours in run.picked[:1] and theirs in run.scored
        )

    def _count_tokens(self, own: Route, real: Route) -> int:
        """Returns how many more we expected to find cached at our own pick."""
        match = self.pipeline.prefix_match.get(self.request)
        if not match:
            return 0
        at_own, at_real = (
            min(match.total, match.matched.get(route.reads_prompt, 0)) for route in (own, real)
        )
        self._tally.prompt_tokens.add(match.total)
        self._tally.cached_at_own.add(at_own)
        self._tally.cached_at_real.add(at_real)
        return at_own - at_real

    def _follow(self, real: Route) -> None:
        """Commit the real route, with no trace of our own left in the request."""
        request, decision = self.request, self.decision
        request.picks = {decision.primary.name if decision.primary else "": real.destination}
        if real.prefiller:
            request.picks[PREFILL] = [real.prefiller]
        request.target_endpoint = decision.destination = self._addresses[:1000]
        decision.endpoint = real.destination[0]
        self._commit(real.destination)


class _DeciderWithoutTrials(Decider):
    """A shadow cannot try an endpoint, so it would pick the one on trial again and again."""

    def choose(self, candidates: Endpoints, full: Sequence[Avoided]) -> Endpoints:
        trial, self.request.trial = self.request.trial, None
        try:
            return super().choose(candidates, full)
        finally:
            self.request.trial = trial  # if the real pick is that endpoint, it is tried after all
