"""What the pickers share."""

from pydantic import field_validator

from epp.api import Params


class PickerParams(Params):
    max_num_of_endpoints: int = 1
    """How many endpoints to name, best first. Envoy falls back to the later ones."""

    @field_validator("max_num_of_endpoints")
    @classmethod
    def _at_least_one(cls, value: int) -> int:
        return max(1, value)
