"""Routing to where the prompt is cached."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field, NonNegativeFloat

from epp import api


class PrefixCacheParams(api.Params):
    """The parameters of prefix-cache-scorer."""

    prefix_match_info_producer_name: str = ""
    """The producer to read. The default is approx-prefix-cache-producer."""
    match_length_weight: float = Field(default=0, ge=0, le=1)
    """How much of the score comes from the match's length, and not from its share."""
    match_length_scale_tokens: int = 8192
    """The length that earns all of that part."""


class PrefixCacheScorer(api.Scorer):
    """Prefer endpoints that have more of the prompt cached."""

    params: PrefixCacheParams

    def setup(self) -> None:
        if self.params.match_length_weight and self.params.match_length_scale_tokens <= 0:
            raise ValueError("matchLengthScaleTokens must be above 0 when matchLengthWeight is")
        self._match = self.host.reads(api.PREFIX_MATCH, self.params.prefix_match_info_producer_name)

    def score(self, request: api.Request, endpoints: api.Endpoints) -> list[float]:
        match = self._match.get(request)
        if not match or not match.total:
            return [0.0] * len(endpoints)
        lengths = [match.matched.get(e, 0) for e in endpoints]
        weight, scale = self.params.match_length_weight, self.params.match_length_scale_tokens
        if not weight:
            return [n / match.total for n in lengths]
        return [(1 - weight) * n / match.total + weight * min(1, n / scale) ** 2 for n in lengths]


class PrefixAffinityParams(api.Params):
    """The parameters of prefix-cache-affinity-filter."""

    affinity_threshold: float = Field(default=0.8, le=1)
    """The share of the prompt that makes an endpoint warm. With 0 or less, all are kept."""
    exploration_probability: float = Field(default=0, ge=0, le=1)
    """How often to keep all, so that others can warm up."""
    max_ttft_penalty_ms: NonNegativeFloat = Field(default=18_000, alias="maxTTFTPenaltyMs")
    """Keep all if the best warm endpoint is this much slower than the best other. 0 is never."""
    ttft_source: Literal["prefillThroughput", "latencyPredictor"] = "prefillThroughput"
    """Whether the time to a first token comes from tokens in flight, or from a prediction."""
    peak_prefill_throughput: NonNegativeFloat = 15_928
    """The tokens that an endpoint prefills in a second."""
    prefix_match_info_producer_name: str = ""
    """Whose matches to read. The default is approx-prefix-cache-producer."""
    in_flight_load_producer_name: str = ""
    """Whose load to read. The default is inflight-load-producer."""
    latency_prediction_info_producer_name: str = ""
    """Whose predictions to read. The default is predicted-latency-producer."""


class PrefixAffinityFilter(api.Filter):
    """Keep endpoints that have most of the prompt cached, unless they are much slower."""

    params: PrefixAffinityParams

    def setup(self) -> None:
        params, reads = self.params, self.host.reads
        name = "llm_d_epp_prefix_cache_affinity_filter_decisions_total"
        text = "Routed requests, by what the affinity filter did."
        self._decisions = self.host.metric(
            api.Metric("counter", name, text, ("plugin_name", "outcome"))
        )
        self._outcome = api.Slot[str]()
        self._match = reads(api.PREFIX_MATCH, params.prefix_match_info_producer_name)
        if not params.max_ttft_penalty_ms:
            return
        if params.ttft_source == "latencyPredictor":
            self._latency = reads(api.LATENCY, params.latency_prediction_info_producer_name)
        elif params.peak_prefill_throughput:
            self._load = reads(api.IN_FLIGHT_LOAD, params.in_flight_load_producer_name)
        else:
            raise ValueError("peakPrefillThroughput must be above 0, unless maxTTFTPenaltyMs is 0")

    def filter(self, request: api.Request, endpoints: api.Endpoints) -> api.Endpoints:
        kept, outcome = self._decide(request, endpoints)
        self._outcome.set(request, outcome)
        return kept

    def on_routed(self, request: api.Request, response: api.Response) -> None:
        """Counts here, since a probe is filtered too, and a waiting request many times."""
        if outcome := self._outcome.pop(request):
            self._decisions.labels(self.name, outcome).add()

    def _decide(self, request: api.Request, endpoints: api.Endpoints) -> tuple[api.Endpoints, str]:
        """Those to keep, and the outcome in the Go picker's words."""
        params, match = self.params, self._match.get(request)
        threshold = params.affinity_threshold
        if len(endpoints) <= 1 or threshold <= 0:
            return endpoints, "not_applicable"
        if not match or not match.total:
            return endpoints, "no_match"
        if self.host.random.random() < params.exploration_probability:
            return endpoints, "exploration"
        warm = [e for e in endpoints if match.matched.get(e, 0) / match.total >= threshold]
        if not warm:
            return endpoints, "no_match"
        if params.max_ttft_penalty_ms and len(warm) < len(endpoints):
            ttft = self._ttft(request)
            if ttft is None:
                return warm, "missing_signal"
            cold = set(endpoints).difference(warm)
            penalty = min(map(ttft, warm)) - min(map(ttft, cold))
            if penalty * 1000 > params.max_ttft_penalty_ms:
                return endpoints, "load_override"
        return warm, "sticky"

    def _ttft(self, request: api.Request) -> Callable[[api.Endpoint], float] | None:
        """What gives an endpoint's seconds to a first token. None if its producer had nothing."""
        if self.params.ttft_source == "latencyPredictor":
            latency = self._latency.get(request)
            return latency.ttft if latency else None
        if load := self._load.get(request):
            return lambda e: load.tokens.get(e, 0) / self.params.peak_prefill_throughput
        return None
