"""Mistakes in a plugin's class that would otherwise pass in silence."""

from collections.abc import Iterator
from inspect import iscoroutinefunction, signature

from epp import api
from epp.api import Params, Plugin
from epp.files.validation import suggest

ROLES = (
    api.Parser,
    api.Producer,
    api.Filter,
    api.Scorer,
    api.Picker,
    api.ProfileHandler,
    api.SaturationDetector,
    api.UsageLimitPolicy,
    api.FairnessPolicy,
    api.OrderingPolicy,
    api.HoldPolicy,
    api.Discovery,
    api.Source,
    api.Extractor,
    api.Syncer,
)
OWN_INIT = "it has an __init__ of its own; do that work in setup()"
_HOOKS = [name for name in vars(Plugin) if name.startswith("on_")]
_MAY_AWAIT = ("run", "before_routing", "produce", "fetch", "exchange", "discover")


def check_class(cls: type[Plugin]) -> None:
    """Raises ValueError."""
    try:
        signature(cls).bind("name", "params", "host")
    except TypeError:
        raise ValueError(OWN_INIT) from None
    if isinstance(model := getattr(cls, "params", None), type) and issubclass(model, Params):
        raise ValueError(f"params is assigned; annotate it, as in params: {model.__name__}")
    if iscoroutinefunction(getattr(cls, "discover", None)) and issubclass(cls, api.Discovery):
        raise ValueError("discover returns; make it yield each PoolState")
    for base in (Plugin, *(role for role in ROLES if issubclass(cls, role))):
        for name in vars(base):
            if name not in _MAY_AWAIT and iscoroutinefunction(getattr(cls, name, None)):
                raise ValueError(f"{name} is never awaited; remove async, or await in a Producer")


def never_called(cls: type[Plugin]) -> Iterator[str]:
    """A warning for each method that looks meant for the picker, which will not call it."""
    for name in dir(cls):
        if name.startswith("on_") and name not in _HOOKS and callable(getattr(cls, name)):
            yield f"{name} is not a hook; {suggest(name, _HOOKS)}"
    for role in (api.Producer, api.Filter, api.Scorer, api.Picker):
        (method,) = role.__abstractmethods__
        if callable(getattr(cls, method, None)) and not issubclass(cls, role):
            yield f"{method} is never called; subclass {role.__name__}"
