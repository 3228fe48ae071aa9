"""The file of an engine's constants, which `epp calibrate` writes and `epp simulate` reads."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import yaml
from pydantic import Field, field_validator

from epp.api import Params
from epp.base.text import printable
from epp.files.documents import read_text
from epp.files.validation import load_text

from .engine import EngineModel

VERSION = 1


class EngineFile(Params):
    """The constants of `EngineModel` that a server can show. One that is None is not known."""

    version: int
    step_seconds: float = Field(gt=0)
    token_seconds: float = Field(ge=0)
    prefill_context_seconds: float = Field(ge=0)
    decode_context_seconds: float = Field(ge=0)
    decode_request_seconds: float = Field(default=0, ge=0)
    max_step_tokens: int | None = Field(default=None, ge=1)
    max_running: int | None = Field(default=None, ge=1)
    cache_tokens: int | None = Field(default=None, ge=1)
    """In tokens, since the server's blocks are not the simulator's."""

    @field_validator("version")
    @classmethod
    def _readable(cls, version: int) -> int:
        if version != VERSION:
            raise ValueError(f"this epp reads version {VERSION}; run its epp calibrate again")
        return version

    def model(self) -> EngineModel:
        """The engine, with the defaults for what is not known."""
        model = EngineModel(
            **self.model_dump(exclude={"version", "cache_tokens"}, exclude_none=True)
        )
        if self.cache_tokens is None:
            return model
        return replace(model, blocks=max(1, self.cache_tokens // model.block_tokens))

    def text(self, comments: Sequence[str]) -> str:
        head = "".join(f"# {printable(comment)}\n" for comment in comments)
        return head + yaml.safe_dump(self.model_dump(by_alias=True), sort_keys=False)


def read_engine_file(path: Path) -> EngineFile:
    """Raises `ConfigError`."""
    return load_text(read_text(path), str(path), EngineFile)
