"""Routing to where the prompt is cached."""

from pydantic import Field

from epp.api import PREFIX_MATCH, Endpoints, Params, Request, Scorer


class PrefixCacheParams(Params):
    prefix_match_info_producer_name: str = ""
    """The producer to read. The default is approx-prefix-cache-producer."""
    match_length_weight: float = Field(default=0, ge=0, le=1)
    """How much of the score comes from the match's length, and not from its share."""
    match_length_scale_tokens: int = 8192
    """The length that earns all of that part."""


class PrefixCacheScorer(Scorer):
    """Prefer endpoints that have more of the prompt cached."""

    params: PrefixCacheParams

    def setup(self) -> None:
        if self.params.match_length_weight and self.params.match_length_scale_tokens <= 0:
            raise ValueError("matchLengthScaleTokens must be above 0 when matchLengthWeight is")
        self._match = self.host.reads(PREFIX_MATCH, self.params.prefix_match_info_producer_name)

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        match = self._match.get(request)
        if not match or not match.total:
            return [0.0] * len(endpoints)
        lengths = [match.matched.get(e, 0) for e in endpoints]
        weight, scale = self.params.match_length_weight, self.params.match_length_scale_tokens
        if not weight:
            return [n / match.total for n in lengths]
        return [(1 - weight) * n / match.total + weight * min(1, n / scale) ** 2 for n in lengths]
