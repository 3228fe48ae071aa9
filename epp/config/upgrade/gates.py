"""Feature gates. Of all there have been, only flowControl still switches anything."""

import os

from epp.files.validation import suggest

from .config import OldConfig

FLOW_CONTROL = "flowControl"
_VARIABLE = "ENABLE_EXPERIMENTAL_FLOW_CONTROL_LAYER"
_NO_EFFECT = {
    "dataLayer": "the data layer is always on",
    "enableLegacyMetrics": "there is one scraper, which dataLayer configures",
    "prepareDataPlugins": "producers always run",
    "haPopulateNonLeaderDatastore": "every replica follows the pool",
}
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def normalise(config: OldConfig) -> None:
    at, gates = config.root.where("featureGates"), config.root.read("featureGates")
    if not isinstance(gates, list | None):
        return
    on = _BOOLEANS.get(os.environ.get(_VARIABLE, "").lower(), False)
    if on:
        config.warn((_VARIABLE,), f"is an old spelling; write featureGates: [{FLOW_CONTROL}]")
    for index, gate in enumerate(gates or ()):
        name, equals, text = (part.strip() for part in str(gate).partition("="))
        value = _BOOLEANS.get(text.lower()) if equals else True
        if name != FLOW_CONTROL and name not in _NO_EFFECT:
            hint = suggest(name, [FLOW_CONTROL])
            config.error((*at, index), f"unknown feature gate {name[:80]}; {hint}")
        elif value is None:
            config.error((*at, index), f"expected {name}=true or {name}=false (got {text[:80]!r})")
        elif name == FLOW_CONTROL:
            on = value
        else:
            config.warn((*at, index), f"{name} has no effect: {_NO_EFFECT[name]}; remove it")
    config.root.put("featureGates", [FLOW_CONTROL] if on else [], at)
