"""Holds requests for a moment, and gives each a full prefix match where it should go."""

import asyncio

from xxhash import xxh3_64_intdigest

from epp import api

from ..blocks import growing_chain, seed_of
from .params import BurstParams
from .placement import Member, place

_DEFAULT_BLOCKS = 2048


class BurstPrefixProducer(api.Producer):
    """Gather requests for a moment, and steer those that share a prompt to one endpoint."""

    params: BurstParams
    _if_unread = "name it in a prefix-cache-scorer's prefixMatchInfoProducerName"

    def setup(self) -> None:
        self._tokens = self.host.reads(api.TOKENS)
        self._match = self.host.writes(api.PREFIX_MATCH)
        self._window = self.params.window_duration_ms / 1000
        self.timeout = self._window + 1
        self._batch: dict[api.Request, Member] = {}
        self._placed: asyncio.Event | None = None
        """Set when the open batch has been placed. None if there is no open batch."""

    async def produce(self, request: api.Request, endpoints: api.Endpoints) -> None:
        if len(self._batch) == self.params.max_batch_size:
            return
        member = self._member(request, endpoints)
        if member is None:
            return
        if self._placed is None:
            self._placed = asyncio.Event()
            asyncio.get_running_loop().call_later(self._window, self._close, self._placed)
        self._batch[request] = member
        try:
            await self._placed.wait()
        finally:
            self._batch.pop(request, None)  # it is still there if its client left
        matched = {member.placed_on: member.tokens} if member.placed_on else {}
        self._match.set(request, api.PrefixMatch(member.tokens, matched))

    def _member(self, request: api.Request, endpoints: api.Endpoints) -> Member | None:
        tokens, size = self._tokens.get(request), self.params.block_size_tokens
        if not tokens or not tokens.count:
            return None
        prompt, seed = b"".join(tokens.prompts), seed_of(request)
        limit = self.params.max_prefix_tokens_to_match or _DEFAULT_BLOCKS * size
        chain = growing_chain(prompt, seed, size, limit)
        # Hashed apart, because the chain's later blocks are larger and may not end there.
        shared = self.params.min_colocate_blocks * size
        has_head = 0 < shared <= chain.ends[-1]
        head = xxh3_64_intdigest(prompt[: shared * 4], seed) if has_head else None
        return Member(chain, head, endpoints)

    def _close(self, placed: asyncio.Event) -> None:
        batch, self._batch, self._placed = self._batch, {}, None
        placed.set()  # the requests go on only after this returns, even if it fails
        place(list(batch.values()), self.params)
