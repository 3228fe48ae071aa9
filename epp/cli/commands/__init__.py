"""The subcommands of `epp`. Each has a module with a `main(flags)`, imported when it is run."""

from importlib import import_module
from types import ModuleType

from ..flags import Flags

COMMANDS = {
    "serve": "ServeFlags",
    "calibrate": "CalibrateFlags",
    "check": "CheckFlags",
    "demo": "DemoFlags",
    "drain": "DrainFlags",
    "envoy-config": "EnvoyConfigFlags",
    "explain": "ExplainFlags",
    "plugins": "PluginsFlags",
    "probe": "ProbeFlags",
    "schema": "SchemaFlags",
    "shadow-filter": "ShadowFilterFlags",
    "simulate": "SimulateFlags",
    "up": "UpFlags",
}
"""For each command, the class of its flags. `serve` is `epp` with no command."""


def run(command: str, argv: list[str]) -> int:
    """Parse the command's flags and run it. Returns the exit status."""
    name = "epp" if command == "serve" else f"epp {command}"
    status: int = _module(command).main(flags_class(command).parse(argv, name))
    return status


def flags_class(command: str) -> type[Flags]:
    found: type[Flags] = getattr(_module(command), COMMANDS[command])
    return found


def _module(command: str) -> ModuleType:
    return import_module(f"{__name__}.{command.replace('-', '_')}")
