"""The key that the model servers want. No message here may quote it."""

import os
import re
from logging import Logger

from epp.api import ConfigError, WatchedFile, read_secret

_MAX_LENGTH = 8192


class ApiKey:
    """A key from a file or an environment variable, or none. Raises ValueError if it is bad."""

    def __init__(self, file: str, variable: str) -> None:
        self._file = file
        self.value = ""
        if file and variable:
            raise ValueError("apiKeyFile and apiKeyEnv are both set; keep one")
        # Neither name is quoted, in case the key itself was written there.
        if variable:
            self.value = _checked(os.environ.get(variable, ""), "the variable that apiKeyEnv names")
        elif file:
            try:
                text = read_secret(file)
            except ValueError as error:
                raise ValueError(f"apiKeyFile {error}") from None
            self.value = _checked(text, "apiKeyFile")

    async def follow(self, log: Logger) -> None:
        """Take each change of the file, until cancelled."""
        file = WatchedFile(self._file)
        while self._file:
            try:
                self.value = _checked(await file.text(), "apiKeyFile")
            except (ConfigError, ValueError):
                log.warning("keeping the API key in use: %s is unreadable or has none", self._file)
            await file.changed()


def _checked(text: str, place: str) -> str:
    key = text.strip()
    if len(key) > _MAX_LENGTH or not re.fullmatch(r"[!-~]+", key):
        raise ValueError(f"{place} holds no key; put the key there alone, on one line")
    return key
