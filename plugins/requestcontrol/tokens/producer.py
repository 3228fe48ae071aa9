"""Tokens from an engine, or by an estimate in which four bytes of text are one token."""

from typing import TYPE_CHECKING

from xxhash import xxh3_64_intdigest

from epp.api import TOKENS, Endpoint, Endpoints, Media, Metric, Producer, Request, Tokens

from .params import TokenParams, Vllm
from .routes import TOKEN_MASK, NoTokens, pack

if TYPE_CHECKING:
    from .engines import Engines

# A short URL or a header can claim any size, so what media expand to is bounded.
MAX_ITEM_TOKENS = 1 << 18
MAX_MEDIA_TOKENS = 1 << 20
# Reading an image's size costs about as much as the rest of a request.
_MAX_MEASURED_IMAGES = 64


class TokenProducer(Producer):
    """Estimate each prompt's tokens, or get them from the engine."""

    params: TokenParams

    def setup(self) -> None:
        self._tokens = self.host.writes(TOKENS)
        self._engines: Engines | None = None
        if self.params.vllm or self.params.model_name:
            self._use_engines(self.params.vllm or Vllm())

    def _use_engines(self, vllm: Vllm) -> None:
        from .engines import Engines  # aiohttp is slow to import

        for warning in vllm.warnings():
            self.host.log.warning(warning)
        self._engines = engines = Engines(vllm, self.params.model_name, self.host)
        self.timeout = max(vllm.timeout, vllm.mm_timeout) + 1  # our own deadline comes first
        text = "Requests that needed an engine's tokens: ok, or why they were estimated."
        labels = "plugin_name", "result"
        results = self.host.metric(Metric("counter", "llm_d_epp_tokenizations_total", text, labels))

        async def produce(request: Request, endpoints: Endpoints) -> None:
            estimate = self._estimate(request)
            self._tokens.set(request, estimate)
            if estimate.exact or not estimate.count:
                return
            try:
                self._tokens.set(request, await engines.tokens(request, endpoints))
                results.labels(self.name, "ok").add()
            except NoTokens as error:
                results.labels(self.name, error.reason).add()

        # On the instance, so that a pipeline which only estimates never awaits.
        self.produce = produce  # type: ignore[method-assign,assignment]

    async def run(self) -> None:
        if self._engines:
            await self._engines.run()

    def on_endpoint_added(self, endpoint: Endpoint) -> None:
        if self._engines:
            self._engines.add(endpoint)

    def on_endpoint_removed(self, endpoint: Endpoint) -> None:
        if self._engines:
            self._engines.remove(endpoint)

    def produce(self, request: Request, endpoints: Endpoints) -> None:
        self._tokens.set(request, self._estimate(request))

    def _estimate(self, request: Request) -> Tokens:
        prompts = []
        media: dict[int, str] = {}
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
                    pieces.append(pack(part))
                    continue
                media_seen += 1
                size = self._size(part, request, measure=media_seen <= _MAX_MEASURED_IMAGES)
                run = max(1, int(min(size, MAX_ITEM_TOKENS, budget)))
                budget -= run
                digest = xxh3_64_intdigest(part.source.encode("utf-8", "surrogatepass"))
                media[digest] = part.kind
                pieces.append(pack([digest & TOKEN_MASK]) * run)
                exact = False
            pieces.append(bytes(-length % 4))
            prompts.append(b"".join(pieces))
        return Tokens(prompts, exact, media)

    def _size(self, media: Media, request: Request, *, measure: bool) -> float:
        if media.tokens:
            return media.tokens
        if media.kind == "image":
            return self.params.estimate.image.tokens(media.source if measure else "")
        if media.kind == "video":
            return self.params.estimate.video.tokens(request.headers)
        if audio := self.params.estimate.audio:
            return audio.tokens(media.source, request.headers)
        return len(media.source) / 4
