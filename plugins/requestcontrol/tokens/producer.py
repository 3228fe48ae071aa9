"""Estimates tokens with no tokenizer: four bytes of text are one token."""

import struct

from xxhash import xxh3_64_intdigest

from epp.api import TOKENS, Endpoints, Media, Params, Producer, Request, Tokens

from .media import Estimate

# A short URL or a header can claim any size, so what media expand to is bounded.
MAX_ITEM_TOKENS = 1 << 18
MAX_MEDIA_TOKENS = 1 << 20
# Reading an image's size costs about as much as the rest of a request.
_MAX_MEASURED_IMAGES = 64
_TOKEN_MASK = 0xFFFFFFFF


class TokenParams(Params):
    estimate: Estimate = Estimate()
    """How many tokens images and videos count for."""


class TokenProducer(Producer):
    """Estimate each prompt's tokens, without a tokenizer."""

    params: TokenParams

    def setup(self) -> None:
        self._tokens = self.host.writes(TOKENS)

    def produce(self, request: Request, endpoints: Endpoints) -> None:
        prompts = []
        exact = bool(request.prompts)
        budget, media_seen = MAX_MEDIA_TOKENS, 0
        for prompt in request.prompts:
            pieces: list[bytes] = []
            length = 0  # of the text since the last token boundary
            for part in prompt:
                if isinstance(part, str):
                    encoded = part.encode("utf-8", "surrogatepass")
                    pieces.append(encoded)
                    length += len(encoded)
                    exact = False
                    continue
                pieces.append(bytes(-length % 4))
                length = 0
                if isinstance(part, list):
                    pieces.append(_pack(part))
                    continue
                media_seen += 1
                size = self._size(part, request, measure=media_seen <= _MAX_MEASURED_IMAGES)
                run = max(1, int(min(size, MAX_ITEM_TOKENS, budget)))
                budget -= run
                digest = xxh3_64_intdigest(part.source.encode("utf-8", "surrogatepass"))
                pieces.append(_pack([digest & _TOKEN_MASK]) * run)
                exact = False
            pieces.append(bytes(-length % 4))
            prompts.append(b"".join(pieces))
        self._tokens.set(request, Tokens(prompts, exact))

    def _size(self, media: Media, request: Request, *, measure: bool) -> float:
        if media.kind == "image":
            return self.params.estimate.image.tokens(media.source if measure else "")
        if media.kind == "video":
            return self.params.estimate.video.tokens(request.headers)
        return len(media.source) / 4


def _pack(ids: list[int]) -> bytes:
    layout = struct.Struct(f"<{len(ids)}I")
    try:
        return layout.pack(*ids)
    except struct.error:  # refusing an id that is out of range is the engine's job
        return layout.pack(*[token & _TOKEN_MASK for token in ids])
