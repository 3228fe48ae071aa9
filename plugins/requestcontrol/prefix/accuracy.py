"""Sets what an index predicted beside what the engines report."""

from epp.api import Host, Metric, PrefixMatch, Request, Response, Slot


class Accuracy:
    def __init__(self, host: Host, name: str) -> None:
        self._share = Slot[float]()
        self._prompt, self._predicted, self._reported = (
            host.metric(
                Metric(
                    "counter",
                    f"llm_d_epp_prefix_indexer_{kind}_tokens_total",
                    text,
                    ("plugin_name", "plugin_type"),
                )
            ).labels(name, host.type)
            for kind, text in (
                ("prompt", "Prompt tokens of the responses that report cached tokens."),
                ("predicted_cached", "How many of them the index took to be cached."),
                ("reported_cached", "How many of them the engines had cached."),
            )
        )

    def predicted(self, request: Request, response: Response, match: PrefixMatch) -> None:
        # A share, since the index may count in estimated tokens.
        self._share.set(request, match.matched.get(response.endpoint, 0) / match.total)

    def settle(self, request: Request, response: Response) -> None:
        share, usage = self._share.pop(request), response.usage
        if share is None or response.failed_over:
            return
        if usage.input_tokens and usage.cached_tokens is not None:
            self._prompt.add(usage.input_tokens)
            self._predicted.add(round(share * usage.input_tokens))
            self._reported.add(usage.cached_tokens)
