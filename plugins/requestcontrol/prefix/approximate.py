from collections import Counter
from dataclasses import dataclass
from typing import Any

from msgspec import convert
from pydantic import NonNegativeInt

from epp import api

from .accuracy import Accuracy
from .blocks import Chain, growing_chain, seed_of
from .capacity import Capacity
from .mirror import Mirror, Pin
from .sessions import PREVIOUS_TURN, Sessions, Turn

MIN_BLOCK_SIZE = 64
DEFAULT_CAPACITY = 31_250
MAX_PROMPTS = 256  # of one request; the rest of a batch is not matched
GAUGE_AGE = 1.0  # seconds, past which a KV gauge says too little of what runs now
_PREFIX, _LABELS = "llm_d_epp_prefix_indexer", ("plugin_name", "plugin_type")
_HIT_RATIO_HELP = "Share of a prompt its pick has."
_TENTHS, _BYTES = [n / 10 for n in range(11)], [0, *(2**n for n in range(4, 17))]


class ApproxPrefixParams(api.Params):
    """The parameters of approx-prefix-cache-producer."""

    auto_tune: bool = True
    """Take the block size from the engines' metrics, and learn each cache's size from them."""
    block_size_tokens: NonNegativeInt = 16
    """The smallest unit that is matched. Anything under 64 counts as 64."""
    max_prefix_tokens_to_match: NonNegativeInt = 131_072
    """How much of a prompt is matched. With 0, the next parameter decides."""
    max_prefix_blocks_to_match: NonNegativeInt = 2048
    """The same in blocks. With both 0 there is no limit."""
    lru_capacity_per_server: NonNegativeInt = DEFAULT_CAPACITY
    """The size of an endpoint's cache in blocks, where its metrics do not decide."""


@dataclass(slots=True)
class HashedPrompts:
    """One request's hashed prompts, and how much of them each endpoint had."""

    producer: "ApproxPrefixProducer"
    """It can match the chains again, when the prompts are gone."""
    chains: list[Chain]
    unmatched: int
    """Tokens past the limit. They still take room in the engine's cache."""
    match: api.PrefixMatch
    previous: Turn | None
    pin: Pin | None = None

    @property
    def tokens(self) -> int:
        return self.match.total + self.unmatched


HASHED_PROMPTS = api.Key[HashedPrompts]("hashed prompts", "approx-prefix-cache-producer")


class ApproxPrefixProducer(api.Producer):
    """Guess what each endpoint has cached from the prompts that were sent to it."""

    params: ApproxPrefixParams

    def setup(self) -> None:
        if not self.params.auto_tune and not self.params.block_size_tokens:
            raise ValueError("blockSizeTokens must be above 0 when autoTune is off")
        self._tokens = self.host.reads(api.TOKENS)
        self._output = self.host.writes(api.PREFIX_MATCH)
        self._previous = self.host.writes(PREVIOUS_TURN)
        self._hashed = self.host.writes(HASHED_PROMPTS)
        self._prompts = api.Slot[HashedPrompts]()  # the same, kept until the request ends
        self._mirror = self.host.keep(Mirror)
        self._tuned = self.host.keep(list[int])
        self._capacities = self.host.keep(dict[api.Endpoint, Capacity])
        self._sessions = self.host.keep(Sessions)
        self._accuracy = Accuracy(self.host, self.name)
        metrics = (
            api.Metric("gauge", f"{_PREFIX}_size", "Blocks in the prefix index.", _LABELS),
            api.Metric("histogram", f"{_PREFIX}_hit_ratio", _HIT_RATIO_HELP, _LABELS, _TENTHS),
            api.Metric("histogram", f"{_PREFIX}_hit_bytes", "The same in bytes.", _LABELS, _BYTES),
        )
        self._size, self._hit_ratio, self._hit_bytes = (
            self.host.metric(metric).labels(self.name, self.host.type) for metric in metrics
        )

    def produce(self, request: api.Request, endpoints: api.Endpoints) -> None:
        tokens = self._tokens.get(request)
        if not tokens or not tokens.prompts:
            return
        params, size = self.params, self._block_size(endpoints)
        limit = params.max_prefix_tokens_to_match or params.max_prefix_blocks_to_match * size
        seed = seed_of(request)
        chains = [growing_chain(p, seed, size, limit) for p in tokens.prompts[:MAX_PROMPTS]]
        total = sum(chain.ends[-1] for chain in chains if chain.ends)
        match = api.PrefixMatch(total, self.match(chains), size)
        previous = self._sessions.previous(chains[0])
        self._output.set(request, match)
        prompts = HashedPrompts(self, chains, tokens.count - total, match, previous)
        self._prompts.set(request, prompts)
        self._hashed.set(request, prompts)
        if previous:
            self._previous.set(request, previous)
        else:
            self._previous.pop(request)  # from before the request waited

    def match(self, chains: list[Chain]) -> dict[api.Endpoint, int]:
        """How many of their tokens each endpoint is thought to have now."""
        matched = self._mirror.holders.match(chains[0])
        if len(chains) > 1:
            matched = Counter(matched)
            for chain in chains[1:]:
                matched.update(self._mirror.holders.match(chain))
        return matched

    def capacity(self, endpoint: api.Endpoint) -> Capacity:
        """The size of its cache. Learning starts again when the stated size changes."""
        reading = endpoint.reading
        if self.params.auto_tune and reading.block_size and reading.block_count:
            stated = reading.block_size * reading.block_count
        else:
            blocks = self.params.lru_capacity_per_server or DEFAULT_CAPACITY
            stated = blocks * max(MIN_BLOCK_SIZE, self.params.block_size_tokens)
        known = self._capacities.get(endpoint)
        if known and known.stated == stated:
            return known
        capacity = Capacity(stated)
        if known:  # or it has left the pool
            self._capacities[endpoint] = capacity
        return capacity

    def on_routed(self, request: api.Request, response: api.Response) -> None:
        prompts = self._prompts.get(request)
        if prompts is None or not prompts.match.total:
            return
        match = self._output.get(request) or prompts.match  # a subclass may know better
        hit = self._expected_hit(match, response.endpoint)
        self._accuracy.predicted(request, hit / match.total)
        self._hit_ratio.observe(hit / prompts.match.total)
        self._hit_bytes.observe(hit * 4)
        endpoint = response.endpoint
        capacity = self.capacity(endpoint).tokens
        prompts.pin = self._mirror.pin(endpoint, prompts.chains, prompts.unmatched, capacity)
        self._publish(endpoint, prompts.chains, capacity)
        # A prefill server is done with the blocks long before the answer ends, so it gets no pin.
        for prefiller in request.picks.get("prefill", ())[:1]:
            if prefiller is not endpoint:
                self._store(prefiller, prompts.chains)
        self._size.set(len(self._mirror.holders))

    def _expected_hit(self, match: api.PrefixMatch, endpoint: api.Endpoint) -> int:
        """The tokens that its engine should report as cached."""
        return match.matched.get(endpoint, 0)

    def on_done(self, request: api.Request, response: api.Response) -> None:
        prompts = self._prompts.pop(request)
        if prompts and prompts.pin:
            self._release(prompts, prompts.pin, response)
        self._accuracy.settle(request, response)

    def _release(self, prompts: HashedPrompts, pin: Pin, response: api.Response) -> None:
        """The engine held these blocks until now, and frees them with its output behind them."""
        endpoint, chains = pin.endpoint, prompts.chains
        capacity = self.capacity(endpoint)
        output = response.usage.output_tokens or (response.chunks if response.streaming else 0)
        filler = prompts.unmatched + output
        if response.status == 200 and not response.failed_over:
            self._learn(endpoint, capacity, output)
            self._mirror.unpin(pin, capacity.tokens, filler)
            self._publish(endpoint, chains, capacity.tokens, filler)
        else:
            self._mirror.unpin(pin, capacity.tokens)
            if response.status != 200 or not response.server:
                return
            endpoint = response.server
            self._store(endpoint, chains, filler)
        self._sessions.record(chains[0], endpoint, self.host.now(), prompts.previous)

    def _learn(self, endpoint: api.Endpoint, capacity: Capacity, output: int) -> None:
        if 0 < output < capacity.stated:
            capacity.learn_output(output)
        if self.params.auto_tune and endpoint.scraped_at >= self.host.fresh_since(GAUGE_AGE):
            capacity.learn(endpoint.reading, *self._mirror.running(endpoint))

    def on_endpoint_added(self, endpoint: api.Endpoint) -> None:
        self._mirror.track(endpoint)
        self._capacities.setdefault(endpoint, Capacity(0))

    def on_endpoint_removed(self, endpoint: api.Endpoint) -> None:
        self._mirror.drop(endpoint)
        self._capacities.pop(endpoint, None)

    def on_peer_event(self, endpoint: api.Endpoint, data: Any) -> None:
        hashes, ends, capacity, filler = convert(data, tuple[list[int], list[int], int, int])
        if len(hashes) != len(ends) or ends != sorted(ends) or min(capacity, filler, *ends) < 0:
            raise ValueError("not a chain of blocks")
        self._mirror.store(endpoint, Chain(hashes, ends), capacity, filler)
        self._size.set(len(self._mirror.holders))

    def _store(self, endpoint: api.Endpoint, chains: list[Chain], filler: int = 0) -> None:
        capacity = self.capacity(endpoint).tokens
        for index, chain in enumerate(chains):
            self._mirror.store(endpoint, chain, capacity, 0 if index else filler)
        self._publish(endpoint, chains, capacity, filler)

    def _publish(
        self, endpoint: api.Endpoint, chains: list[Chain], capacity: int, filler: int = 0
    ) -> None:
        """Peers store these without a pin: the event that would release it may be lost."""
        for chain in chains:
            self.host.publish(endpoint, (*chain, capacity, filler))
            filler = 0

    def _block_size(self, endpoints: api.Endpoints) -> int:
        size = self.params.block_size_tokens
        if self.params.auto_tune:
            # Tuned once: another size would make every hash in the index useless.
            reading = endpoints[0].reading
            if not self._tuned and (reported := reading.match_unit or reading.block_size):
                self._tuned.append(reported)
            size = self._tuned[0] if self._tuned else size
        return max(MIN_BLOCK_SIZE, size)
