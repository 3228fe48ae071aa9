"""The `epp` command. Each subcommand is imported only when it is run."""

import io
import sys
from importlib import import_module
from importlib.metadata import version

from epp.api import ConfigError
from epp.files.validation import suggest

from .flags import UsageError

COMMANDS = (
    "check",
    "demo",
    "envoy-config",
    "explain",
    "plugins",
    "probe",
    "schema",
    "simulate",
    "up",
)


def main() -> int:
    command, argv = "serve", sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a config's words may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv == ["--version"]:
        print(f"epp {version('epp')}")
        return 0
    if argv[:1] == ["help"]:
        argv = [*argv[1:2], "--help"]
    try:
        if argv and not argv[0].startswith("-"):
            command, *argv = argv
            if command not in COMMANDS:
                raise UsageError(f"unknown command {command}; {suggest(command, COMMANDS)}")
        status: int = import_module(f"epp.cli.{command.replace('-', '_')}").main(argv)
    except (UsageError, ConfigError) as error:
        for line in str(error).splitlines():
            print(f"error: {line}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `epp plugins | head`
        sys.stderr.close()
        return 0
    return status
