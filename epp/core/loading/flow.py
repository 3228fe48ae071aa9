"""Builds a config's flow control policy."""

from collections.abc import Callable
from math import inf
from typing import cast

from epp.api import (
    FairnessPolicy,
    Filter,
    HoldPolicy,
    OrderingPolicy,
    Plugin,
    SaturationDetector,
    UsageLimitPolicy,
)
from epp.config import defaults, schema
from epp.files.validation import KeyPath, Report

from ..flow.holding import Holding
from ..flow.policy import BandPolicy, FlowPolicy
from ..steps import Step
from .catalog import Catalog


def build_flow_policy(config: schema.PickerConfig, catalog: Catalog, report: Report) -> FlowPolicy:
    """The result is usable only if this has added no error to the report."""
    settings = config.flow_control

    def step(name: str, role: Callable[..., Plugin], method: str, *at: str | int) -> Step:
        if name in defaults.FLOW_PLUGINS:
            catalog.add_default(name)
        plugin = catalog.use(name, role, ("flowControl", *at))
        return cast(Step, plugin and catalog.step(plugin, method, role.__name__))

    def band(given: schema.Band, at: KeyPath) -> BandPolicy:
        own, empty = given.default_request_ttl, settings.no_endpoint_request_ttl
        ttl = settings.default_request_ttl if own is None else own
        return BandPolicy(
            given.max_requests or defaults.BAND.max_requests,
            given.max_bytes or defaults.BAND.max_bytes,
            ttl or inf,
            (ttl if empty is None else empty) or inf,
            step(given.ordering_policy_ref, OrderingPolicy, "rank", *at, "orderingPolicyRef"),
            step(given.fairness_policy_ref, FairnessPolicy, "choose", *at, "fairnessPolicyRef"),
        )

    ref = settings.saturation_detector
    name = ref.plugin_ref if ref else defaults.DETECTOR
    detector = step(name, SaturationDetector, "saturation", "saturationDetector", "pluginRef")
    hold = _holding(catalog, report)
    if "flowControl" not in config.feature_gates:
        if settings != schema.FlowControl.model_construct(saturation_detector=ref):
            message = "only saturationDetector has effect without featureGates: [flowControl]"
            report.warn(("flowControl",), message)
        return FlowPolicy(settings, detector, hold)
    name = settings.usage_limit_policy_plugin_ref
    limit = step(name, UsageLimitPolicy, "ceiling", "usageLimitPolicyPluginRef")
    default = negative = band(settings.default_priority_band, ("defaultPriorityBand",))
    if given := settings.default_negative_priority_band:
        negative = band(given, ("defaultNegativePriorityBand",))
    listed: dict[int, BandPolicy] = {}
    for index, given in enumerate(settings.priority_bands):
        if given.priority in listed:
            place = ("flowControl", "priorityBands", index, "priority")
            report.error(place, f"{given.priority} is listed twice; merge the bands")
        listed[given.priority] = band(given, ("priorityBands", index))
    filters = detector and isinstance(detector.plugin, Filter)
    paces = limit and type(cast(UsageLimitPolicy, limit.plugin)).delay is not UsageLimitPolicy.delay
    return FlowPolicy(
        settings,
        detector,
        hold,
        queues=True,
        detector_filter=catalog.step(detector.plugin, "filter", "Filter") if filters else None,
        usage_limit=limit,
        default_band=default,
        negative_band=negative,
        listed=listed,
        pace=catalog.step(limit.plugin, "delay", "UsageLimitPolicy") if paces else None,
    )


def _holding(catalog: Catalog, report: Report) -> Holding | None:
    plugins = [plugin for plugin in catalog.built.values() if isinstance(plugin, HoldPolicy)]
    if not plugins:
        return None
    first, *others = plugins
    for other in others:
        message = f"{first.name} and {other.name} are both hold policies; keep one"
        report.error(catalog.entries[other.name].at, message)
    return Holding(catalog.step(first, "hold", "Hold"), catalog.step(first, "hold", "HoldRoom"))
