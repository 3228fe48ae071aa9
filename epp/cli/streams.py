"""Standard streams that are closed or cannot be written."""

import os
import sys
from typing import TextIO


def open_closed_streams() -> None:
    """Puts /dev/null in their place. Else a socket would get such a number, and log lines too."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # in this order, each gets its own number
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def announce(text: str, stream: TextIO) -> None:
    """Prints what a server can go on without."""
    try:
        print(text, file=stream, flush=True)
    except OSError:
        discard(stream)


def discard(stream: TextIO) -> None:
    """Drops what a broken stream holds and is given, or Python would report it at exit."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
