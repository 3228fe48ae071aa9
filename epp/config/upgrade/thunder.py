"""thunder-agent becomes session-hold-policy.

It has three roles. Holding replaces its fairness policy, and ordinary plugins take the other two.
"""

from pydantic import NonNegativeFloat, TypeAdapter, ValidationError

from epp.api.params import format_duration
from epp.files.validation import describe

from ..draft import Draft, Written
from .config import OldConfig, name_of

THUNDER = "thunder-agent"
HOLD = "session-hold-policy"
_DIFFERENCES = (
    f"{THUNDER} becomes {HOLD}, which differs: it finds sessions by their prompts, learns each "
    "cache's size, holds only long uncached prompts and only while most traffic loops, lets a "
    "session resume on any endpoint, and has metrics of its own"
)
_USUAL_WAIT = "30s"
_LONGEST = 3600  # seconds, of a wait or a lease
_NEVER_FULL = 1_000_000  # requests on one endpoint


def upgrade(config: OldConfig) -> None:
    for plugin in config.plugins(THUNDER):
        config.warn(plugin.where("type"), _DIFFERENCES)
        config.retype(plugin, HOLD)
        given = plugin.section("parameters")
        _replace_scorer(config, plugin, given)
        _replace_in_flow_control(config, plugin)
        _translate(config, plugin, given)


def _replace_scorer(config: OldConfig, plugin: Draft, given: Draft) -> None:
    """It keeps each of agent-identity's sessions on one endpoint."""
    name, at = name_of(plugin), plugin.at
    profiles = config.root.entries("schedulingProfiles")
    refs = [ref for p in profiles for ref in p.entries("plugins") if ref.text("pluginRef") == name]
    if profiles and not refs:
        return
    identity = (config.plugins("agent-identity") or [config.declare("agent-identity", at)])[0]
    scorer = config.declare("session-affinity-scorer", at, f"{name}-scorer")
    scorer.section("parameters").put("strategy", "session_id", at)
    sessions = scorer.section("parameters").section("sessionIdConfig")
    sessions.put("sources", [{"attribute": "agent-identity", "producer": name_of(identity)}], at)
    for key, default in ("evictionTtlSeconds", 3600), ("evictionSweepSeconds", 10):
        sessions.put(key, *(given.take(key) or (default, at)))
    for ref in refs:
        ref.put("pluginRef", name_of(scorer), at)


def _replace_in_flow_control(config: OldConfig, plugin: Draft) -> None:
    name, flow = name_of(plugin), config.root.section("flowControl")
    ref = flow.read("saturationDetector")
    if isinstance(ref, Draft) and ref.text("pluginRef") == name:
        # It always reads 0. The default detector would queue, and then refuse, what it lets pass.
        detector = config.declare("concurrency-detector", plugin.at, f"{name}-detector")
        detector.section("parameters").put("maxConcurrency", _NEVER_FULL, plugin.at)
        ref.put("pluginRef", name_of(detector), plugin.at)
    defaults = map(flow.read, ("defaultPriorityBand", "defaultNegativePriorityBand"))
    for band in *defaults, *flow.entries("priorityBands"):
        if isinstance(band, Draft) and band.text("fairnessPolicyRef") == name:
            band.take("fairnessPolicyRef")


def _translate(config: OldConfig, plugin: Draft, given: Draft) -> None:
    new = Draft(given.at)
    if old := given.take("utilThreshold"):
        new.put("fillThreshold", *old)
    if (old := given.take("idleLeaseSeconds")) and (seconds := _number(config, old)) is not None:
        new.put("lease", format_duration(min(seconds, _LONGEST)), old.at)
    if (old := given.take("headWaitStarvationMs")) and (ms := _number(config, old)) is not None:
        new.put("maxWait", format_duration(min(ms / 1000 or _LONGEST, _LONGEST)), old.at)
    new.offer("maxWait", _USUAL_WAIT, plugin.at)
    for key in list(given):
        config.ignore(given, key, f"{HOLD} has no such setting")
    if plugin.read("parameters") is given:  # anything else is left for validation to refuse
        plugin.put("parameters", new, given.at)


def _number(config: OldConfig, old: Written) -> float | None:
    try:
        return TypeAdapter[float](NonNegativeFloat).validate_python(old.value)
    except ValidationError as failure:
        config.error(old.at, describe(failure.errors()[0]))
        return None
