"""Names a peer from which the endpoint that computes a prompt can pull its cached blocks."""

from typing import NamedTuple, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from epp.api import (
    PREFIX_MATCH,
    Endpoint,
    Endpoints,
    Key,
    Params,
    PrefixMatch,
    Producer,
    Request,
    Response,
    Slot,
)

from .profiles import PREFILL, picks_of, require_profile

SOURCE_HEADER = "x-llm-d-kv-cache-source-host-port"
REUSABLE_TOKENS = Key[int]("reusable tokens", "p2p-source-producer")
"""How many of the prompt's tokens any endpoint will either have or pull."""


class CostModel(Params):
    """What it costs to pull a prefix, and to compute it again."""

    prefill_microseconds_per_token: PositiveFloat
    """The time to compute a token."""
    transfer_microseconds_per_token: NonNegativeFloat
    """The time to pull one, which must be less."""
    transfer_fixed_ms: NonNegativeFloat = 0
    """What any pull costs."""
    source_wait_ms: NonNegativeFloat = 0
    """What a busy source adds."""
    requeue_ms: NonNegativeFloat = 0
    """What a busy computing endpoint adds, since the request joins its queue again."""
    fleet_weight: NonNegativeFloat = 0
    """The share of the saved prefill time that counts again for each request running there."""
    busy_queue_threshold: PositiveInt = 1
    """How many waiting requests make an endpoint busy."""

    @model_validator(mode="after")
    def _pulling_can_pay(self) -> Self:
        if self.saving(1) <= 0:
            raise ValueError("transferMicrosecondsPerToken must be below the time to prefill one")
        return self

    def saving(self, tokens: int) -> float:
        """The milliseconds that a request saves by pulling these, before the fixed costs."""
        each = self.prefill_microseconds_per_token - self.transfer_microseconds_per_token
        return tokens * each / 1000

    def wait_at(self, source: Endpoint) -> float:
        return self.source_wait_ms if self._is_busy(source) else 0

    def pays(self, tokens: int, source: Endpoint, computing: Endpoint) -> bool:
        prefill_ms = tokens * self.prefill_microseconds_per_token / 1000
        gain = self.saving(tokens) + self.fleet_weight * computing.metrics.running * prefill_ms
        requeue = self.requeue_ms if self._is_busy(computing) else 0
        return gain > self.transfer_fixed_ms + self.wait_at(source) + requeue

    def _is_busy(self, endpoint: Endpoint) -> bool:
        return endpoint.metrics.waiting >= self.busy_queue_threshold


class P2PSourceParams(Params):
    """The parameters of p2p-source-producer."""

    prefix_match_info_producer_name: str = ""
    """The producer to read. The default is approx-prefix-cache-producer."""
    min_cached_token_delta: PositiveInt = 1
    """Pull only from a peer that has at least this many tokens more."""
    prefill_profile_name: str = PREFILL
    """The profile whose pick computes the prompt. If it has none, the destination does."""
    cost_model: CostModel | None = None
    """If given, pull only where that is expected to be quicker."""


class _Source(NamedTuple):
    """An endpoint, and how many of the prompt's tokens can be pulled from it."""

    endpoint: Endpoint
    tokens: int


class P2PSourceProducer(Producer):
    """Name a peer from which the sidecar can pull the prompt's cached blocks."""

    params: P2PSourceParams

    def setup(self) -> None:
        if self.params.prefill_profile_name != PREFILL:
            require_profile(self.host, "prefillProfileName", self.params.prefill_profile_name)
        self._match = self.host.reads(PREFIX_MATCH, self.params.prefix_match_info_producer_name)
        self._reusable = self.host.writes(REUSABLE_TOKENS)
        self._source = Slot[_Source]()

    def produce(self, request: Request, endpoints: Endpoints) -> None:
        self._source.pop(request)  # from before the request waited
        match = self._match.get(request)
        offers = {e: n for e in endpoints if (n := _offer(match, e))} if match else {}
        if not (match and offers):
            return
        source = self._choose(offers, match.block_size)
        self._source.set(request, _Source(source, offers[source]))
        reusable = offers[source] - self.params.min_cached_token_delta + 1
        if reusable > 0 and match.tiers(source):  # a guess is not enough to plan on
            self._reusable.set(request, reusable)

    def _choose(self, offers: dict[Endpoint, int], block: int) -> Endpoint:
        """At random among the nearly best, so that one peer does not serve every pull."""
        best, model = max(offers.values()), self.params.cost_model
        if model is None:
            close = [e for e, tokens in offers.items() if tokens >= best - block]
            return self.host.random.choices(close, [1 / (1 + e.metrics.waiting) for e in close])[0]
        costs = {e: model.saving(best - tokens) + model.wait_at(e) for e, tokens in offers.items()}
        most = min(costs.values()) + model.saving(block)
        return self.host.random.choice([e for e, cost in costs.items() if cost <= most])

    def on_routed(self, request: Request, response: Response) -> None:
        source, match = self._source.pop(request), self._match.get(request)
        prefill = picks_of(request, self.params.prefill_profile_name)
        computing = prefill[0] if prefill else response.endpoint
        if not (source and match) or source.endpoint is computing:
            return
        lacking, model = source.tokens - _own(match, computing), self.params.cost_model
        if lacking < self.params.min_cached_token_delta:
            return
        if model is None or model.pays(lacking, source.endpoint, computing):
            request.set_headers[SOURCE_HEADER] = source.endpoint.address


def _offer(match: PrefixMatch, endpoint: Endpoint) -> int:
    """The tokens that can be pulled from it. An engine serves pulls from host memory only."""
    tiers = match.tiers(endpoint)
    return tiers.cpu if tiers else match.matched.get(endpoint, 0)


def _own(match: PrefixMatch, endpoint: Endpoint) -> int:
    """The tokens that it holds itself, in any tier."""
    tiers = match.tiers(endpoint)
    return tiers.anywhere if tiers else match.matched.get(endpoint, 0)
