"""The earlier ways to ask for prefill/decode, and to screen its rollouts."""

from ..draft import Draft
from .config import OldConfig, name_of

_HANDLER = "disagg-profile-handler"
_BY_PREFIX = "prefix-based-pd-decider"
_PRODUCER_NAME = "prefixMatchInfoProducerName"
_FLAT_KEYS = {
    "decodeProfile": ("profiles", "decode"),
    "prefillProfile": ("profiles", "prefill"),
    "encodeProfile": ("profiles", "encode"),
    "prefillDeciderPluginName": ("deciders", "prefill"),
    "deciderPluginName": ("deciders", "prefill"),
    "encodeDeciderPluginName": ("deciders", "encode"),
}


def upgrade(config: OldConfig) -> None:
    for plugin in config.plugins(_HANDLER):
        _nest(config, plugin.section("parameters"))
    for plugin in config.plugins("pd-profile-handler"):
        _from_pd(config, plugin)
    for plugin in config.plugins("disaggregatedset-rollout-screener"):
        _flatten_roles(config, plugin.section("parameters").read("revisionGating"))


def _flatten_roles(config: OldConfig, gating: object) -> None:
    if isinstance(gating, Draft) and (old := gating.take("requireRoles")):
        values = old.value.read("values") if isinstance(old.value, Draft) else old.value
        config.move(old._replace(value=values), gating, "requiredRoles")


def _nest(config: OldConfig, given: Draft) -> None:
    nested = given.read("profiles") or given.read("deciders")
    for key, (section, stage) in _FLAT_KEYS.items():
        if not (old := given.take(key)) or old.value == "":
            continue
        if nested:
            message = f"cannot be mixed with profiles and deciders; write {section}.{stage}"
            config.error(old.at, message)
        else:
            config.move(old, given.section(section), stage, f"{section}.{stage}")


def _from_pd(config: OldConfig, plugin: Draft) -> None:
    given = plugin.section("parameters")
    _nest(config, given)
    config.ignore(given, "hashBlockSize", "matches are counted in tokens")
    deciders = given.section("deciders")
    if deciders.text("prefill"):
        config.ignore(given, "threshold", "the decider says when to prefill")
    else:
        deciders.put("prefill", _implied_decider(config, plugin, given), plugin.at)
    decider = config.named(deciders.text("prefill"))
    if decider is None or decider.text("type") != _BY_PREFIX:
        config.ignore(given, _PRODUCER_NAME, "the decider reads no matches")
    elif old := given.take(_PRODUCER_NAME):
        spelled = f"the decider's {_PRODUCER_NAME}"
        config.move(old, decider.section("parameters"), _PRODUCER_NAME, spelled)
    config.warn(
        plugin.where("type"),
        f"pd-profile-handler is an old spelling; write {_HANDLER} "
        f"with deciders.prefill: {deciders.text('prefill')}",
    )
    config.retype(plugin, _HANDLER)


def _implied_decider(config: OldConfig, plugin: Draft, given: Draft) -> str:
    """Before deciders, it prefilled unless fewer than `threshold` bytes were uncached."""
    old = given.take("threshold")
    if old is None and config.named(_BY_PREFIX):
        return _BY_PREFIX
    if old and (tokens := config.bytes_as_tokens(old)):
        decider = config.declare(_BY_PREFIX, old.at)
        decider.section("parameters").put("nonCachedTokens", tokens, old.at)
        config.warn(old.at, f"is an old spelling; write {_BY_PREFIX}, nonCachedTokens: {tokens}")
        return name_of(decider)
    return name_of(config.declare("always-disagg-pd-decider", plugin.at))
