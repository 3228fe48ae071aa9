"""Whether a request is worth a stage on another endpoint."""

from abc import ABC, abstractmethod

from pydantic import NonNegativeInt

from epp.api import PREFIX_MATCH, TOKENS, Endpoint, Media, Params, Plugin, Request


class Decider(Plugin, ABC):
    """A plugin that says whether a stage runs on another endpoint."""

    @abstractmethod
    def decide(self, request: Request, decode: Endpoint | None) -> bool:
        """Whether to run the stage. `decode` is the first decode pick, if that came first."""


class AlwaysDecider(Decider):
    """Always prefill on another endpoint."""

    def decide(self, request: Request, decode: Endpoint | None) -> bool:
        return True


class MultimodalDecider(Decider):
    """Encode on another endpoint if the prompt has an image, audio or video."""

    def decide(self, request: Request, decode: Endpoint | None) -> bool:
        parts = (part for prompt in request.prompts for part in prompt)
        # A prompt that is already rendered has no source for an encoder to fetch.
        return any(isinstance(part, Media) and not part.tokens for part in parts)


class PrefixDeciderParams(Params):
    """The parameters of prefix-based-pd-decider."""

    non_cached_tokens: NonNegativeInt = 0
    """Prefill if the decode endpoint lacks at least this many tokens. 0 is never."""
    prompt_tokens: NonNegativeInt = 0
    """Never prefill a prompt shorter than this."""
    prefix_match_info_producer_name: str = ""
    """The producer to read. The default is approx-prefix-cache-producer."""
    judge_if_available: bool = False
    """Answer `prefer: if-available` with 412 just when the request would be prefilled."""


class PrefixBasedDecider(Decider):
    """Prefill on another endpoint if the decode endpoint lacks much of the prompt."""

    params: PrefixDeciderParams

    def setup(self) -> None:
        self._tokens = self.host.reads(TOKENS)
        self._match = self.host.reads(PREFIX_MATCH, self.params.prefix_match_info_producer_name)

    def decide(self, request: Request, decode: Endpoint | None) -> bool:
        tokens, match = self._tokens.get(request), self._match.get(request)
        if not (tokens and match and decode) or tokens.count < self.params.prompt_tokens:
            return False
        return 0 < self.params.non_cached_tokens <= tokens.count - match.matched.get(decode, 0)

    def is_available(self, request: Request, endpoint: Endpoint) -> bool | None:
        return not self.decide(request, endpoint) if self.params.judge_if_available else None
