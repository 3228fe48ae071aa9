from collections.abc import Callable
from typing import Literal

from pydantic import Field

from epp.api import Endpoints, Metric, Params, ProfileHandler, Rejected, Request

from ..data_parallel import RANK_HEADER
from ..profiles import PREFILL, mark_as_prefill, require_profile
from .deciders import Decider

Run = Callable[[str], Endpoints]


class Profiles(Params):
    """The profile of each stage."""

    decode: str = "decode"
    """Picks the destination."""
    prefill: str = "prefill"
    """Picks the endpoint for x-prefiller-host-port."""
    encode: str = "encode"
    """Picks the endpoints for x-encoder-hosts-ports."""


class Deciders(Params):
    """The decider of each optional stage."""

    prefill: str = ""
    """The name of the plugin that says when to prefill."""
    encode: str = ""
    """The name of the plugin that says when to encode."""


class DisaggParams(Params):
    """The parameters of disagg-profile-handler."""

    profiles: Profiles = Field(default_factory=Profiles)
    """The profile of each stage."""
    deciders: Deciders = Field(default_factory=Deciders)
    """A stage without one never runs."""
    stage_order: Literal["decode-first", "prefill-first"] = "decode-first"
    """With prefill-first, every request is prefilled, and prefill takes no decider."""
    primary_port: int = Field(default=0, ge=0, le=65535)
    """Send to this port, and name the decode pick in x-data-parallel-host-port. 0 is off."""
    require_prefill: bool = False
    """Refuse a request whose prefill stage finds no endpoint. Otherwise the decoder does it."""


class DisaggProfileHandler(ProfileHandler):
    """Pick a decode endpoint and, where deciders agree, endpoints to prefill and encode."""

    params: DisaggParams

    def setup(self) -> None:
        params, host = self.params, self.host
        self._prefill_first = params.stage_order == "prefill-first"
        if self._prefill_first and params.deciders.prefill:
            raise ValueError("prefill-first always prefills; remove deciders.prefill")
        self._prefill_decider, self._encode_decider = (
            host.plugin(name, Decider) if name else None
            for name in (params.deciders.prefill, params.deciders.encode)
        )
        if params.require_prefill and not (self._prefill_first or self._prefill_decider):
            host.log.warning("requirePrefill has no effect: nothing prefills; set deciders.prefill")
        self._check_profiles()
        self.destination_port = params.primary_port or None
        labels = "plugin_name", "plugin_type", "model_name", "decision_type"
        self._decisions, self._pd_decisions = (
            host.metric(Metric("counter", f"llm_d_epp_{name}_decision_total", text, labels))
            for name, text in (
                ("disagg", "Requests, by the stages that were picked."),
                ("pd", "Requests, by whether a prefill endpoint was picked."),
            )
        )

    def _check_profiles(self) -> None:
        profiles = self.params.profiles
        stages = {"decode": profiles.decode}
        if self._prefill_first or self._prefill_decider:
            stages["prefill"] = profiles.prefill
        if self._encode_decider:
            stages["encode"] = profiles.encode
        for stage, name in stages.items():
            require_profile(self.host, f"profiles.{stage}", name)
            # Each stage's picks are kept by name, and the prefill stage's as "prefill".
            if stage != "prefill" and "prefill" in stages and name in (PREFILL, profiles.prefill):
                raise ValueError(f"profiles.{stage} cannot be {name}; give it its own profile")

    def route(self, request: Request, run: Run) -> Endpoints:
        if self._prefill_first:
            prefilled = self._prefill(request, run)
            encoded = self._encode(request, run, ())
            decode = run(self.params.profiles.decode)
        else:
            decode = run(self.params.profiles.decode)
            encoded = self._encode(request, run, decode)
            wanted = _agrees(self._prefill_decider, request, decode)
            prefilled = wanted and self._prefill(request, run)
        if self.destination_port:
            request.set_headers[RANK_HEADER] = decode[0].address
        self._count(request, encoded, prefilled)
        return decode

    def _prefill(self, request: Request, run: Run) -> bool:
        profile = self.params.profiles.prefill
        picks = run(profile) if self.params.require_prefill else _attempt(run, profile)
        if picks:
            mark_as_prefill(request, profile)
            request.set_headers["x-prefiller-host-port"] = picks[0].address
        return bool(picks)

    def _encode(self, request: Request, run: Run, decode: Endpoints) -> bool:
        if not _agrees(self._encode_decider, request, decode):
            return False
        if picks := _attempt(run, self.params.profiles.encode):
            request.set_headers["x-encoder-hosts-ports"] = ",".join(e.address for e in picks)
        return bool(picks)

    def _count(self, request: Request, encoded: bool, prefilled: bool) -> None:
        labels = self.name, self.host.type, request.target_model or "unknown"
        split = "prefill-decode" if prefilled else "decode-only"
        stages = f"encode-{split.removesuffix('-only')}" if encoded else split
        self._decisions.labels(*labels, stages).add()
        self._pd_decisions.labels(*labels, split).add()


def _agrees(decider: Decider | None, request: Request, decode: Endpoints) -> bool:
    return decider is not None and decider.decide(request, decode[0] if decode else None)


def _attempt(run: Run, profile: str) -> Endpoints:
    try:
        return run(profile)
    except Rejected:  # the decode endpoint can do the stage itself
        return ()
