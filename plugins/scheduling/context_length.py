"""Routing by the prompt lengths that each endpoint is meant for."""

import re

from pydantic import Field

from epp.api import TOKENS, Endpoint, Endpoints, Filter, Params, Request, Scorer, Slot

from .p2p import REUSABLE_TOKENS

_RANGE = re.compile(r"\s*(\d{1,18})\s*-\s*(\d{1,18})\s*")


class ContextLengthParams(Params):
    """The parameters of context-length-aware."""

    label: str = Field(default="llm-d.ai/context-length-range", min_length=1)
    """The label that holds `min-max`, in tokens, both included."""
    enable_filtering: bool = False
    """Also drop endpoints whose range is malformed or does not hold the prompt."""
    reusable_tokens_producer_name: str = ""
    """A p2p-source-producer. The tokens that it says need not be computed are then not counted."""


class ContextLengthAware(Filter, Scorer):
    """Prefer endpoints labelled with a narrow range that holds the prompt's length."""

    params: ContextLengthParams

    def setup(self) -> None:
        self._tokens = self.host.reads(TOKENS)
        name = self.params.reusable_tokens_producer_name
        self._reusable = self.host.reads(REUSABLE_TOKENS, name) if name else Slot[int]()

    def filter(self, request: Request, endpoints: Endpoints) -> Endpoints:
        if not self.params.enable_filtering:
            return endpoints
        length = self._length(request)
        return [e for e in endpoints if (span := self._range(e)) is None or length in span]

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        length = self._length(request)
        return [_fit(length, self._range(e)) for e in endpoints]

    def _length(self, request: Request) -> int:
        tokens = self._tokens.get(request)
        return max(0, tokens.count - (self._reusable.get(request) or 0)) if tokens else 0

    def _range(self, endpoint: Endpoint) -> range | None:
        """None without the label, and empty if it is malformed."""
        text = endpoint.labels.get(self.params.label)
        if text is None:
            return None
        found = _RANGE.fullmatch(text)
        return range(int(found[1]), int(found[2]) + 1) if found else range(0)


def _fit(length: int, span: range | None) -> float:
    if span is None:
        return 0.5
    if not span:
        return 0.0
    low, high = span[0], span[-1]
    if length not in span:
        return 0.3 / (1 + max(low - length, length - high) / 1000)
    if low == high:
        return 1.0
    width = high - low
    return 0.3 + 0.7 * (0.7 / (1 + width / 10_000) + 0.3 * (high - length) / width)
