"""Feature gates. Of all there have been, only flowControl still switches anything."""

import os
from collections.abc import Sequence

from epp.files.validation import suggest

from .config import OldConfig

FLOW_CONTROL = "flowControl"
GATES_FLAG = "--feature-gates"
_VARIABLE = "ENABLE_EXPERIMENTAL_FLOW_CONTROL_LAYER"
_NO_EFFECT = {
    "dataLayer": "the data layer is always on",
    "enableLegacyMetrics": "there is one scraper, which dataLayer configures",
    "prepareDataPlugins": "producers always run",
    "haPopulateNonLeaderDatastore": "every replica follows the pool",
}
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def normalise(config: OldConfig, from_flag: Sequence[str]) -> None:
    """The variable, then the config, then the flag: the last to name a gate decides."""
    at, gates = config.root.where("featureGates"), config.root.read("featureGates")
    if not isinstance(gates, list | None):
        return
    on = _BOOLEANS.get(os.environ.get(_VARIABLE, "").lower(), False)
    if on:
        config.warn((_VARIABLE,), f"is an old spelling; write featureGates: [{FLOW_CONTROL}]")
    written = [((*at, index), gate) for index, gate in enumerate(gates or ())]
    for where, gate in [*written, *(((GATES_FLAG,), gate) for gate in from_flag)]:
        name, equals, text = (part.strip() for part in str(gate).partition("="))
        value = _BOOLEANS.get(text.lower()) if equals else True
        if name != FLOW_CONTROL and name not in _NO_EFFECT:
            hint = suggest(name, [FLOW_CONTROL])
            config.error(where, f"unknown feature gate {name[:80]}; {hint}")
        elif value is None:
            config.error(where, f"expected {name}=true or {name}=false (got {text[:80]!r})")
        elif name == FLOW_CONTROL:
            on = value
        else:
            config.warn(where, f"{name} has no effect: {_NO_EFFECT[name]}; remove it")
    config.root.put("featureGates", [FLOW_CONTROL] if on else [], at)
