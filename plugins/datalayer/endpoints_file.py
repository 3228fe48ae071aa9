"""The format of the endpoints file."""

import re
from collections import Counter
from ipaddress import ip_address
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from epp.api import Endpoint, Params, RewriteRule

from .models import STATED_MODELS

# The last label cannot be a number, or a mistyped IPv4 address would pass for a name.
_DNS_NAME = re.compile(r"(?:[\w-]{1,63}\.)*(?!\d+\.?$)[\w-]{1,63}\.?", re.ASCII)
_DRAINING_LABEL = "epp/draining"


def _as_written(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else value


Text = Annotated[str, BeforeValidator(_as_written)]


class Entry(Params):
    """One endpoint in the file."""

    model_config = ConfigDict(extra="allow")

    address: str
    port: Annotated[int, Field(ge=1, le=65535), BeforeValidator(_as_written)]
    draining: bool = False
    name: Text = ""
    namespace: Text = ""
    labels: dict[str, Text] = Field(default={})
    models: list[Annotated[Text, Field(min_length=1)]] = Field(default=[])

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str) -> str:
        address = address.strip()
        try:
            return str(ip_address(address.removeprefix("[").removesuffix("]")))
        except ValueError:
            if len(address) <= 254 and _DNS_NAME.fullmatch(address):
                return address
        raise ValueError("expected an IP address or a DNS name, with no scheme or port")

    def endpoint(self) -> Endpoint:
        namespace = self.namespace or "default"
        labels = self.labels | {_DRAINING_LABEL: "true"} if self.draining else self.labels
        endpoint = Endpoint(self.name, self.address, self.port, namespace, labels)
        endpoint.name = self.name or endpoint.address
        endpoint.attributes[STATED_MODELS] = self.models
        return endpoint


class Objective(Params):
    """A name that requests may give, and its priority."""

    name: str = Field(min_length=1)
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)


class Rewrite(Params):
    """A named list of rules that rewrite a request's model."""

    name: str = Field(min_length=1)
    rules: list[RewriteRule]


class EndpointsFile(Params):
    """The whole file."""

    model_config = ConfigDict(extra="allow")

    version: int = 1
    endpoints: list[Entry] = Field(default=[])
    objectives: list[Objective] = Field(default=[])
    rewrites: list[Rewrite] = Field(default=[])

    @model_validator(mode="before")
    @classmethod
    def _check_top_key(cls, data: Any) -> Any:
        """An error page or a misspelt key must not pass for an empty pool."""
        if isinstance(data, list):
            raise ValueError("is a bare list; put the line endpoints: above it")
        keys = {str(k).lower(): v for k, v in data.items()} if isinstance(data, dict) else {}
        unknown = [value for key, value in keys.items() if key not in cls.model_fields]
        if "endpoints" in keys or not unknown:
            return data
        has_meaning = "objectives" in keys or "rewrites" in keys
        if not has_meaning or any(map(_looks_like_entries, unknown)):
            raise ValueError("has no key endpoints; add it, or write endpoints: [] for none")
        return data

    @field_validator("objectives", "rewrites")
    @classmethod
    def _check_names(cls, items: list[Any]) -> list[Any]:
        if repeated := [name for name, n in Counter(i.name for i in items).items() if n > 1]:
            raise ValueError(f"the name {repeated[0]} is used twice; rename or remove one")
        return items

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version != 1:
            raise ValueError("this release reads version 1 only; upgrade the picker")
        return version

    def unknown_keys(self) -> set[str]:
        in_entries = {f"endpoints[].{key}" for e in self.endpoints for key in e.model_extra or ()}
        return {*(self.model_extra or ()), *in_entries}


class PartlyValidFile(EndpointsFile):
    """The same file without its bad entries, provided that it has a good one."""

    @field_validator("endpoints", mode="before")
    @classmethod
    def _drop_bad_entries(cls, entries: Any) -> Any:
        return (isinstance(entries, list) and list(filter(_is_valid, entries))) or entries


def _looks_like_entries(value: Any) -> bool:
    return isinstance(value, list) and any(map(_is_valid, value))


def _is_valid(entry: Any) -> bool:
    try:
        Entry.model_validate(entry)
    except ValidationError:
        return False
    return True
