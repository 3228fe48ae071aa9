"""Tells vLLM, request by request, not to use its KV cache tiers beyond the GPU."""

from dataclasses import dataclass
from math import inf
from typing import Literal, Self

from pydantic import NonNegativeInt, model_validator

from epp.api import PREFIX_MATCH, Endpoint, Params, Plugin, Request, Response

LOAD, OFFLOAD = "kv_transfer_params.max_load_tokens", "kv_transfer_params.max_offload_tokens"
PATHS = ("/completions", "/responses")  # the OpenAI APIs that take kv_transfer_params
HALF_LIFE = 2.0  # seconds, of the smoothed queue
GAUGE_AGE = 5.0  # seconds, past which a queue's length says too little


class SelectiveKVParams(Params):
    """The parameters of selective-kv-policy."""

    load_policy: Literal["preserve", "disable", "threshold"] = "preserve"
    """Whether to leave loading as the client asked, forbid it, or allow it where it should pay."""
    offload_policy: Literal["preserve", "disable"] = "preserve"
    """Whether to leave offloading as the client asked, or forbid it."""
    min_external_reusable_tokens: NonNegativeInt = 0
    """With threshold, load only if that adds this many tokens to what the GPU has."""
    max_waiting_requests: NonNegativeInt = 0
    """With threshold, stop loading at this smoothed queue, until it has halved. 0 is off."""
    prefix_match_info_producer_name: str = "precise-prefix-cache-producer"
    """With threshold, the producer that says what each tier holds."""

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if self.load_policy == self.offload_policy == "preserve":
            raise ValueError("it would change nothing; set loadPolicy or offloadPolicy")
        if self.load_policy == "threshold" and not self.min_external_reusable_tokens:
            raise ValueError("threshold needs a minExternalReusableTokens above 0, such as 1024")
        return self


@dataclass(slots=True)
class _Queue:
    """One endpoint's smoothed number of waiting requests."""

    length: float = 0.0
    at: float = -inf
    too_long: bool = False

    def update(self, waiting: float, at: float, limit: int) -> None:
        kept = 0.5 ** ((at - self.at) / HALF_LIFE)
        self.length, self.at = kept * self.length + (1 - kept) * waiting, at
        self.too_long = self.length > limit / 2 if self.too_long else self.length >= limit


class SelectiveKVPolicy(Plugin):
    """Stop vLLM from loading or offloading a request's KV cache, always or where it costs more."""

    params: SelectiveKVParams

    def setup(self) -> None:
        params, host = self.params, self.host
        self._queues = host.keep(dict[Endpoint, _Queue])
        if params.load_policy == "threshold":
            name = params.prefix_match_info_producer_name
            self._match = host.reads(PREFIX_MATCH, name)
            if host.plugin(name, Plugin).host.type == PREFIX_MATCH.default_producer:
                host.log.warning(
                    "threshold has no effect: %s knows no tiers; name a precise one", name
                )
        elif params.min_external_reusable_tokens or params.max_waiting_requests:
            host.log.warning("its limits have no effect without loadPolicy: threshold; remove them")

    def on_endpoint_added(self, endpoint: Endpoint) -> None:
        self._queues.setdefault(endpoint, _Queue())

    def on_endpoint_removed(self, endpoint: Endpoint) -> None:
        self._queues.pop(endpoint, None)

    def on_routed(self, request: Request, response: Response) -> None:
        if not request.path.endswith(PATHS):
            return
        if self.params.load_policy == "disable":
            request.set_fields[LOAD] = 0
        elif self.params.load_policy == "threshold":
            self._load_if_it_pays(request, response.endpoint)
        if self.params.offload_policy == "disable":
            request.set_fields[OFFLOAD] = 0

    def _load_if_it_pays(self, request: Request, endpoint: Endpoint) -> None:
        busy, match = self._is_busy(endpoint), self._match.get(request)
        if match and (tiers := match.tiers(endpoint)):
            external = max(tiers.cpu, tiers.storage) - tiers.gpu
            pays = external >= self.params.min_external_reusable_tokens and not busy
            request.set_fields[LOAD] = None if pays else 0

    def _is_busy(self, endpoint: Endpoint) -> bool:
        limit, waiting = self.params.max_waiting_requests, endpoint.reading.waiting
        queue = self._queues.get(endpoint)
        fresh = endpoint.scraped_at >= self.host.fresh_since(GAUGE_AGE)
        if not (limit and queue and fresh) or waiting is None:
            return False
        queue.update(waiting, endpoint.scraped_at, limit)
        return queue.too_long
