"""The `epp` command."""

import errno
import io
import sys
from importlib.metadata import version

from epp.api import ConfigError
from epp.base.usage import UsageError
from epp.files.validation import suggest

from .commands import COMMANDS, run
from .streams import announce, discard, open_closed_streams


def main() -> int:
    open_closed_streams()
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
        status = run(command, argv)
        sys.stdout.flush()
        return status
    except (UsageError, ConfigError) as error:
        for line in str(error).splitlines():
            announce(f"error: {line}", sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `epp plugins | head`
        discard(sys.stdout)
        return 0
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        discard(sys.stdout)
        announce(f"error: cannot write: {error.strerror}; make room", sys.stderr)
        return 1
