"""Matches prompts against the engines' events, and guesses only where it must."""

from collections import Counter
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

from epp.api import Endpoint, Endpoints, Media, PrefixMatch, Request, Response

from ..approximate import MAX_PROMPTS, ApproxPrefixProducer
from ..blocks import Chain
from .index import Held, Index
from .intake import Intake
from .metrics import IndexMetrics
from .params import PreciseParams
from .speculation import Speculation

if TYPE_CHECKING:
    from .feed import Feed

DOUBT = 600.0
"""Seconds for which the guess also counts, after an engine showed blocks that the index lacks."""


class PrecisePrefixProducer(ApproxPrefixProducer):
    """Know what each endpoint has cached from its engine's KV events.

    It falls back to the approximate index, whose parameters it also takes.
    """

    params: PreciseParams
    _connects_to_engines = True

    def setup(self) -> None:
        events = self.params.kv_events_config
        if not events.connects and not events.zmq_endpoint:
            raise ValueError("no events can arrive; set zmqEndpoint, or remove discoverPods: false")
        if events.pod_discovery_config.pod_label_selector and not events.connects:
            self.host.log.warning("podLabelSelector has no effect without discoverPods; remove it")
        super().setup()
        self._index = self.host.keep(Index)
        self._speculation = self.host.keep(Speculation)
        self._feed: list[Feed] = self.host.keep(list)
        self._metrics = IndexMetrics(self.host, self.name)
        self._weights = self.params.indexer_config.weights()

    async def run(self) -> None:
        from .feed import Feed  # loads ZeroMQ

        if not self._feed:
            self._feed.append(Feed(self._index))
        intake = Intake(self._index, self.params, self.host, self._metrics)
        await self._feed[0].serve(self.params.kv_events_config, intake, lambda: self.host.endpoints)

    def on_endpoint_added(self, endpoint: Endpoint) -> None:
        super().on_endpoint_added(endpoint)
        self._index.streams.setdefault(endpoint, {})
        for feed in self._feed:
            feed.pool_changed.set()

    def on_endpoint_removed(self, endpoint: Endpoint) -> None:
        super().on_endpoint_removed(endpoint)
        self._index.drop(endpoint)
        self._metrics.forget(endpoint)
        for feed in self._feed:
            feed.pool_changed.set()

    def produce(self, request: Request, endpoints: Endpoints) -> None:
        super().produce(request, endpoints)
        tokens, guess = self._tokens.get(request), self._prompts.get(request)
        if not tokens or not guess or self._request_fallback(request):
            return
        started = perf_counter()
        self._speculation.expire(self.host.now())
        known: Counter[Endpoint] = Counter()
        found: list[Held] = []
        for prompt, chain in zip(tokens.prompts[:MAX_PROMPTS], guess.chains, strict=True):
            if chain.ends:
                found.append(self._look_up(request, prompt[: chain.ends[-1] * 4]))
                known.update(self._match(found[-1], chain))
        block_size = guess.match.block_size
        if known:
            best = max(known, key=known.__getitem__)
            block_size = self._unit(best) or block_size
            blocks = known[best] // block_size
            self._metrics.hits.add(blocks)
            self._metrics.best.add(blocks)
        for endpoint, guessed in guess.match.matched.items():
            if guessed > known[endpoint] and self._endpoint_fallback(endpoint):
                known[endpoint] = guessed
        tiers = partial(self._index.tiers, found)
        self._output.set(request, PrefixMatch(guess.match.total, dict(known), block_size, tiers))
        self._metrics.lookups.add()
        self._metrics.latency.observe(perf_counter() - started)

    def on_routed(self, request: Request, response: Response) -> None:
        super().on_routed(request, response)
        guess = self._prompts.get(request)
        if guess is None:
            return
        unfit = self._request_fallback(request)
        if reason := unfit or self._endpoint_fallback(response.endpoint):
            self._metrics.fallback(reason)
        if not unfit and self.params.speculative_indexing:
            until = self.host.now() + self.params.speculative_ttl
            for endpoint in {response.endpoint, *request.picks.get("prefill", ())[:1]}:
                for chain in guess.chains:
                    self._speculation.add(endpoint, chain, until)

    def _look_up(self, request: Request, prompt: bytes) -> Held:
        model = self._index.adapter_among(request.target_model, request.adapter)
        return self._index.look_up(prompt, model, request.cache_salt)

    def _match(self, held: Held, chain: Chain) -> dict[Endpoint, int]:
        matched = self._index.weigh(held, self._weights)
        for endpoint, sent in self._speculation.holders.match(chain).items():
            unit = self._unit(endpoint)
            if unit and (whole := sent // unit * unit) > matched.get(endpoint, 0):
                matched[endpoint] = whole
        return matched

    def _expected_hit(self, match: PrefixMatch, endpoint: Endpoint) -> int:
        """An engine always computes a prompt's last token, and with it that token's block."""
        hit = super()._expected_hit(match, endpoint)
        if hit == match.total and match.tiers(endpoint) and not self._endpoint_fallback(endpoint):
            return max(0, hit - self._unit(endpoint))
        return hit

    def _unit(self, endpoint: Endpoint) -> int:
        streams = self._index.streams.get(endpoint, {}).values()
        return max((stream.cache.unit for stream in streams), default=0)

    def _request_fallback(self, request: Request) -> str:
        """Why the approximate index must match this request. Empty if it need not."""
        # Events name media by a digest that only the engine can compute.
        if any(isinstance(part, Media) for prompt in request.prompts for part in prompt):
            return "media"
        tokens = self._tokens.get(request)
        return "" if tokens and tokens.exact else "no_tokens"

    def _endpoint_fallback(self, endpoint: Endpoint) -> str:
        """Why the approximate index must speak for this endpoint. Empty if it need not."""
        streams = self._index.streams.get(endpoint, {}).values()
        if any(stream.doubted_at > self.host.now() - DOUBT for stream in streams):
            return "incomplete"
        return "" if any(stream.heard for stream in streams) else "no_events"
