"""Plugins of the Go picker whose work one of ours does, under another name."""

import re
from urllib.parse import quote

from ..draft import Draft
from .config import OldConfig

_SYNCER, _RESPONDER = "redis-syncer", "models-responder"
OURS = {_SYNCER: "redis-state-syncer", _RESPONDER: "model-router"}
_DIFFERENCES = {
    _SYNCER: "shares no state with Go replicas",
    _RESPONDER: "also sends a request only to endpoints that list its model",
}


def upgrade(config: OldConfig) -> None:
    for plugin in config.plugins(_SYNCER):
        given = plugin.section("parameters")
        _make_url(config, given)
        for key in ("stateTTL", "coordinationTTL"):
            config.ignore(given, key, "how long shared state lasts is fixed")
        _take_over(config, plugin)
    for plugin in config.plugins(_RESPONDER):
        if config.plugins(OURS[_RESPONDER]):
            config.drop(plugin, f"{OURS[_RESPONDER]} decides who answers for the list of models")
        else:
            _take_over(config, plugin)


def _take_over(config: OldConfig, plugin: Draft) -> None:
    kind = plugin.text("type")
    config.warn(plugin.where("type"), f"{kind} becomes {OURS[kind]}, which {_DIFFERENCES[kind]}")
    config.retype(plugin, OURS[kind])


def _make_url(config: OldConfig, given: Draft) -> None:
    """From `address`, `db` and `password`. No error quotes them, as one may hold the password."""

    def take(key: str, default: str, pattern: str, expected: str) -> str:
        old = given.take(key)
        if old is None or old.value == "":
            return default
        if isinstance(old.value, str | int) and re.fullmatch(pattern, str(old.value), re.DOTALL):
            return str(old.value)
        config.error(old.at, f"expected {expected}")
        return default

    if url := given.take("url"):
        config.error(url.at, f"is a key of {OURS[_SYNCER]}; write that type, or give an address")
    address = take("address", "localhost:6379", r"[^\s/@?#]+:[0-9]{1,5}", "HOST:PORT")
    database = take("db", "0", r"[0-9]{1,9}", "the number of a database")
    password = take("password", "", r".+", "text")
    user = f":{quote(password, safe='', errors='replace')}@" if password else ""
    given.put("url", f"redis://{user}{address}/{database}", given.where("address"))
