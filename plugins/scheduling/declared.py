"""References to other plugins that the Go picker allows to lead nowhere."""

from typing import TypeVar

from epp.api import Host, Plugin

P = TypeVar("P", bound=Plugin)


def find_plugin(host: Host, name: str, role: type[P]) -> P | None:
    """The config's plugin of that name and role, if it has one. In `setup` only."""
    try:
        return host.plugin(name, role)
    except ValueError:
        return None
