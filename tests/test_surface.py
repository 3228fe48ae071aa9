"""What is promised for good. A line of surface.txt may be added, and never changed or removed."""

import inspect
import re
from pathlib import Path

from epp import api, testing
from tests.support.exported import exported_metrics
from tests.support.internals import (
    COMMANDS,
    OLD_NAMES,
    Access,
    Health,
    Metrics,
    PickerConfig,
    Series,
    flag,
    flags_class,
    installed,
    models_in,
    params_model,
    plugin_class,
)

PINNED = Path(__file__).with_name("surface.txt")
INTERNAL = {"python epp.api.Metric.series"}
MADE_BY_THE_PICKER = (api.Host, api.Plugin, api.Request, api.Response)


def parameters(function):
    return ", ".join(
        f"{p.name}=" if p.default is not p.empty else p.name
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and not p.name.startswith("_")
    )


def python_names():
    for method in (Series.add, Series.set, Series.observe):
        yield f"python epp.api.Metric.labels().{method.__name__}({parameters(method)})"
    yield from (f"python epp.api.Endpoint.metrics.{field}" for field in Metrics.__struct_fields__)
    yield from (f"python epp.api.Endpoint.health.{field}" for field in Health.__struct_fields__)
    yield f"python epp.api.Endpoint.access.{Access.scheme.fget.__name__}"
    yield f"python epp.api.Endpoint.access.aiohttp_options({parameters(Access.aiohttp_options)})"
    for module in (api, testing):
        for name in module.__all__:
            thing, path = getattr(module, name), f"python {module.__name__}.{name}"
            yield f"{path}({parameters(thing)})" if inspect.isfunction(thing) else path
            if not inspect.isclass(thing) or not thing.__module__.startswith("epp."):
                continue
            takes_fields = inspect.isfunction(vars(thing).get("__init__")) or thing is api.Reading
            if takes_fields and thing not in MADE_BY_THE_PICKER:
                yield f"{path}({parameters(thing)})"
            yield from (f"{path}.{field}" for field in inspect.get_annotations(thing))
            for member, value in vars(thing).items():
                if inspect.isfunction(value):
                    yield f"{path}.{member}({parameters(value)})"
                elif isinstance(value, classmethod):
                    yield f"{path}.{member}({parameters(getattr(thing, member))})"
                elif isinstance(value, property):
                    yield f"{path}.{member}"


def flags():
    for command in COMMANDS:
        yield f"command {command}"
        cls = flags_class(command)
        inherited = flags_class("serve").model_fields if command == "up" else {}
        names = cls.model_fields.keys() - inherited.keys() - {cls.arguments_field}
        yield from (f"flag {command} {flag(name)}" for name in names)


def keys(model, path, above=()):
    model.model_rebuild()
    for field in model.model_fields.values():
        yield f"{path}{field.alias}"
        inner = next(models_in(field.annotation), None)
        if inner and inner not in (*above, model):
            yield from keys(inner, f"{path}{field.alias}.", (*above, model))


def config_keys():
    yield from keys(PickerConfig, "config ")
    for kind, point in installed().items():
        if point.module.startswith("epp_plugins."):
            yield f"plugin {kind}"
            yield from keys(params_model(plugin_class(kind)), f"plugin {kind} ")


async def surface():
    lines = {*python_names(), *flags(), *config_keys()}
    for metric in await exported_metrics():
        lines.add(f"metric {metric.name} {metric.kind} {{{','.join(metric.label_names)}}}")
        if old := OLD_NAMES.get(metric.name):
            labels = filter(None, (old.labels.get(name, name) for name in metric.label_names))
            lines.add(f"metric {old.name} {metric.kind} {{{','.join(labels)}}}")
    return {line for line in lines - INTERNAL if "._" not in line}


def with_fewer_options(line):
    """A signature, then the same without each of its trailing optional parameters in turn."""
    yield line
    if (shorter := re.sub(r"(, )?\w+=\)$", ")", line)) != line:
        yield from with_fewer_options(shorter)


async def test_nothing_promised_is_gone_and_nothing_is_offered_unawares():
    pinned, offered = set(PINNED.read_text().splitlines()), await surface()
    kept = {older for line in offered for older in with_fewer_options(line)}
    assert sorted(pinned - kept) == [], "programs written for a release would break"
    assert sorted(offered - pinned) == [], f"if these are to be promised, add them to {PINNED.name}"
