"""The body that the model server gets, and the rewriting of its model."""

from collections.abc import Callable
from dataclasses import dataclass

from epp.api import Rejected, Request

from .. import headers
from ..runtime import Runtime
from .form_field import with_form_field
from .json_field import with_field

# After a rewrite the client's name is put into every event of the response, which multiplies it.
MAX_MODEL_NAME = 1024


@dataclass(slots=True)
class OutgoingBody:
    """The client's bytes, but for the fields that the picker has set."""

    data: bytes = b""
    editable: bool = False
    """Whether its API takes a JSON object with a `model`."""
    edited: bool = False
    rewrite: str | None = None
    """The name of the rewrite that chose the model; empty if the header did."""

    def set_field(self, key: str, value: str | int | None) -> bool:
        """Whether that was possible."""
        return self.editable and self._take(with_field(self.data, key, value))

    def set_json_model(self, name: str) -> bool:
        return self._take(with_field(self.data, "model", name))

    def set_form_model(self, content_type: str, name: str) -> bool:
        return self._take(with_form_field(self.data, content_type, "model", name))

    def _take(self, data: bytes | None) -> bool:
        if data and data is not self.data:
            self.data, self.edited = data, True
        return bool(data)


SetModel = Callable[[str], bool]
"""Writes a name where the request has its model, and says whether that was possible."""


def rewrite_model(request: Request, set_model: SetModel, runtime: Runtime) -> str | None:
    """Apply the pool's rule for the model, or else the header. Gives `OutgoingBody.rewrite`."""
    by_rule = runtime.pool.rewrites.choose(request.model, runtime.random)
    name, target = by_rule or ("", request.headers.get(headers.MODEL_REWRITE, ""))
    check_model_name(target)
    if not target or not (target == request.model or set_model(target)):
        return None
    request.target_model = target
    return name


def check_model_name(name: str) -> None:
    if len(name) > MAX_MODEL_NAME:
        raise Rejected(400, f"the model's name is over {MAX_MODEL_NAME} characters; correct it")
