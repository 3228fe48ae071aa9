"""Reads a file that holds one secret, such as a key or a password."""

from pathlib import Path

from .documents import read_text
from .problems import ConfigError


def read_secret(path: Path | str) -> str:
    """The file's text in any encoding that an editor marks, without blank lines at its end.

    It blocks. Its ValueError, such as "cannot be read: ...", quotes neither the text nor the path,
    which may be the secret itself, written in the wrong place.
    """
    try:
        lines = read_text(Path(path)).replace("\r\n", "\n").split("\n")
    except ConfigError as error:
        raise ValueError(error.problems[0].message) from None
    while lines and not lines[-1].strip():
        lines.pop()
    return "\n".join(lines)
