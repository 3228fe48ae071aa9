"""What the holding of sessions goes by."""

from epp.api import Endpoint, Metric, Plugin


class HoldMetrics:
    """The metrics of one session-hold-policy."""

    def __init__(self, plugin: Plugin) -> None:
        self._name = plugin.name

        def gauge(name: str, text: str, *labels: str) -> Metric:
            name, labels = f"llm_d_epp_session_hold_{name}", ("plugin_name", *labels)
            return plugin.host.metric(Metric("gauge", name, text, labels, max_series=20_000))

        text = "1 while it would hold a request that finds no room."
        self.active = gauge("active", text).labels(self._name)
        text = "Tokens claimed by running requests and pausing sessions, as of the last request."
        self._claimed = gauge("claimed_tokens", text, "endpoint_name", "namespace")
        text = "The learned size of a cache, in the picker's tokens."
        self._capacity = gauge("capacity_tokens", text, "endpoint_name", "namespace")

    def claimed(self, endpoint: Endpoint, tokens: int) -> None:
        self._claimed.labels(self._name, endpoint.name, endpoint.namespace).set(tokens)

    def capacity(self, endpoint: Endpoint, tokens: int) -> None:
        self._capacity.labels(self._name, endpoint.name, endpoint.namespace).set(tokens)

    def forget(self, endpoint: Endpoint) -> None:
        for metric in (self._claimed, self._capacity):
            metric.forget(self._name, endpoint.name, endpoint.namespace)
