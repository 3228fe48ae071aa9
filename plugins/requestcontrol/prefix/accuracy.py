"""Sets what an index predicted beside what the engines report."""

from epp.api import Host, Metric, Request, Response, Slot

_PREFIX = "llm_d_epp_prefix_indexer"
_COUNTERS = {
    f"{_PREFIX}_prompt_tokens_total": "Prompt tokens of the responses that report cached tokens.",
    f"{_PREFIX}_predicted_cached_tokens_total": "How many of them the index took to be cached.",
    f"{_PREFIX}_reported_cached_tokens_total": "How many of them the engines had cached.",
}


class Accuracy:
    """Counters of the cached tokens that an index predicted, and that engines reported."""

    def __init__(self, host: Host, name: str) -> None:
        self._share = Slot[float]()
        labels = "plugin_name", "plugin_type"
        self._prompt, self._predicted, self._reported = (
            host.metric(Metric("counter", counter, text, labels)).labels(name, host.type)
            for counter, text in _COUNTERS.items()
        )

    def predicted(self, request: Request, share: float) -> None:
        """A share of the prompt, since the index may count in estimated tokens."""
        self._share.set(request, share)

    def settle(self, request: Request, response: Response) -> None:
        share, usage = self._share.pop(request), response.usage
        if share is None or response.failed_over:
            return
        if usage.input_tokens and usage.cached_tokens is not None:
            self._prompt.add(usage.input_tokens)
            self._predicted.add(round(share * usage.input_tokens))
            self._reported.add(usage.cached_tokens)
