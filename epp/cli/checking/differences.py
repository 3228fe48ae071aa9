"""What a deployment would do differently on our image. docs/migration.md has the whole list."""

import re
from collections.abc import Iterator

from epp.config.defaults import EJECTOR
from epp.config.schema import PickerConfig
from epp.server.settings import Settings

from .container import Container

_ALWAYS = (
    "The picker's own errors are JSON in the API's shape, not plain text.",
    "An endpoint with no fresh metrics counts as average, not as idle or saturated.",
    'Whole histogram bounds are written le="1.0", not le="1", which matters to Prometheus 2.',
    "The picker uses about one core, however many the pod has.",
)
# By the start of a plugin's type.
_OF_PLUGINS = {
    "prefix-cache-scorer": "Prefix scores are shares of a prompt's tokens, not of its blocks.",
    "precise-prefix-cache": "The precise index falls back to the approximate one.",
    "token-producer": "Without a tokenizer sidecar, the pool's engines give the tokens.",
    "predicted-latency": "Latency is predicted in the picker, so no sidecar is called for it.",
    "latency-slo-admitter": "An admitter's refusal is 429.",
    "disagg-profile-handler": "A missing prefill endpoint refuses only with requirePrefill.",
    "prefix-based-pd-decider": "The decider judges if-available only with judgeIfAvailable.",
    "redis": "Replicas share state with ours only, not with Go pickers.",
    "model-router": "A request goes only to the endpoints that serve its model.",
}
_UNREAD_VARIABLE = re.compile(
    r"GO(MAXPROCS|MEMLIMIT|GC|DEBUG)|(PREDICTION|TRAINING)_SERVER_URL|LATENCY_\w+"
)


def differences(container: Container, settings: Settings, config: PickerConfig) -> Iterator[str]:
    if not settings.config_file and not settings.config_text:
        yield "With no config, our default policy routes, not the Go picker's."
    elif not config.feature_gates:
        yield (
            "Without flow control, the saturation detector is added as a filter only under "
            "apiVersion llm-d.ai/v1. Since v0.11 the Go picker always adds it."
        )
    ejectors = [plugin.parameters for plugin in config.plugins if plugin.type == EJECTOR]
    if all(parameters.get("enabled") is not False for parameters in ejectors):
        yield "An endpoint whose requests keep failing is ejected for a while."
    for start, sentence in _OF_PLUGINS.items():
        if any(plugin.type.startswith(start) for plugin in config.plugins):
            yield sentence
    if not config.request_handler.parsers:
        yield "A request that no parser understands is forwarded, and routed by load."
    elif config.request_handler.unclaimed_paths == "forward":
        yield "A path that none of the listed parsers claims is forwarded, not refused with 400."
    if settings.ha_enable_leader_election:
        yield "A leader that loses the Lease stands again, and does not exit."
    if unread := list(filter(_UNREAD_VARIABLE.fullmatch, container.variables)):
        yield f"These variables are not read: {', '.join(unread)}."
    yield from _ALWAYS
