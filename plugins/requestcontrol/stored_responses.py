"""Sends a request that names a stored response, or a conversation, to the server that has it."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Awaitable, Mapping, Sequence
from hashlib import blake2b
from typing import Any
from urllib.parse import unquote

from pydantic import PositiveInt
from pydantic_core import from_json

from epp.api import (
    ROLE_LABEL,
    Endpoint,
    Endpoints,
    Params,
    Plugin,
    Rejected,
    Request,
    Response,
    Slot,
)

_PATH = re.compile(r"/(?:responses|conversations)(?:/([^/]+)|$)")
_NOT_IDS = ("input_tokens", "compact")  # operations, in the place of an id
_NAMING_FIELDS = ("previous_response_id", "conversation", "conversation.id")
_EARLIER_STAGES = ("prefill", "encode", "encode-prefill")
_KEY_BYTES = 16
_PEER_LOOKS, _PEER_PAUSE = 25, 0.01  # a peer's news takes up to two sync intervals of 50 ms


class StoredParams(Params):
    """The parameters of stored-response-affinity."""

    enabled: bool = True
    """This plugin is added to every config. Turn it off if the servers share one store."""
    max_ids: PositiveInt = 100_000
    """How many ids to remember. The one used longest ago is forgotten."""


class StoredResponseAffinity(Plugin):
    """Send what names a stored response to the server that made it. In every config."""

    params: StoredParams
    _screens_out = "not holding the stored response that the request names"

    def setup(self) -> None:
        self.body_fields = (*_NAMING_FIELDS, "store") if self.params.enabled else ()
        # By address, oldest first: a server that leaves the pool for a while keeps its store.
        self._addresses = self.host.keep(OrderedDict[bytes, str])
        self._has_syncer = False
        self._named = Slot[list[bytes]]()
        self._stores = Slot[bool]()

    def before_routing(self, request: Request) -> Awaitable[None] | None:
        path = self.params.enabled and _PATH.search(request.path)
        if not path:
            return None
        in_path, fields = path[1], request.fields
        if not in_path and request.headers.get(":method", "POST") == "POST":
            self._stores.set(request, fields.get("store") is not False)
        is_id = in_path and in_path not in _NOT_IDS
        keys = _keys(unquote(in_path)) if is_id else _keys(*map(fields.get, _NAMING_FIELDS))
        self._named.set(request, keys)
        if keys and self._has_syncer and not self._known(keys):
            return self._hear_from_peers(keys)
        return None

    def _known(self, keys: list[bytes]) -> bytes | None:
        return next((key for key in keys if key in self._addresses), None)

    async def _hear_from_peers(self, keys: list[bytes]) -> None:
        """A client can come back with an id sooner than another replica can tell us of it."""
        for _ in range(_PEER_LOOKS):
            await asyncio.sleep(_PEER_PAUSE)
            if self._known(keys):
                return

    def screen(self, request: Request, endpoints: Endpoints) -> Endpoints:
        keys = self._named.get(request)
        if not (keys and (key := self._known(keys))):
            return endpoints
        address = self._addresses[key]
        holder = next((e for e in self.host.endpoints if e.address == address), None)
        if holder is None:
            return endpoints
        if holder not in endpoints:
            # A 503 has the client try again, where another's 404 would say that the id is lost.
            # But if it is left out for its model, say, then trying again would never help.
            if holder.health.state in ("ready", "on trial"):
                return endpoints
            message = "every endpoint that could serve this request is sidelined"
            raise Rejected(503, message, "rejected-no-endpoints")
        if request.body and len(self.host.profiles) > 1 and not _is_earlier_stage(holder):
            return [e for e in endpoints if e is holder or _is_earlier_stage(e)]
        return [holder]

    def on_routed(self, request: Request, response: Response) -> None:
        if (keys := self._named.pop(request)) and (key := self._known(keys)):
            self._addresses.move_to_end(key)
        if self._stores.get(request):
            response.observe = True
            if "accept-encoding" in request.headers:  # a compressed id could not be read
                request.set_headers["accept-encoding"] = "identity"

    def on_opening(self, request: Request, response: Response, data: bytes) -> None:
        if self._stores.pop(request) and response.server and response.status < 300:
            for key in _keys(*_ids_in(data)):
                self._remember(key, response.server)
                self.host.publish(response.server, key)

    def on_peer_load(self, load: Mapping[Endpoint, Sequence[int]]) -> None:
        self._has_syncer = True

    def on_peer_event(self, endpoint: Endpoint, data: Any) -> None:
        if self.params.enabled and isinstance(data, bytes) and len(data) == _KEY_BYTES:
            self._remember(data, endpoint)

    def _remember(self, key: bytes, holder: Endpoint) -> None:
        self._addresses[key] = holder.address
        self._addresses.move_to_end(key)
        while len(self._addresses) > self.params.max_ids:
            self._addresses.popitem(last=False)


def _keys(*ids: object) -> list[bytes]:
    """Whoever has an id can fetch its response, so only a hash is kept and shared."""
    texts = [each.encode(errors="replace") for each in ids if each and isinstance(each, str)]
    return [blake2b(text, digest_size=_KEY_BYTES).digest() for text in texts]


def _ids_in(opening: bytes) -> list[object]:
    """Of a response and its conversation, or of a conversation. The JSON may be cut short."""
    try:
        document = from_json(opening, allow_partial=True, cache_strings=False)
    except ValueError:
        return []
    made = _member(document, "response") or document  # an event wraps it
    conversation = _member(made, "conversation")
    return [_member(made, "id"), _member(conversation, "id") or conversation]


def _member(value: object, key: str) -> object:
    return value.get(key) if isinstance(value, dict) else None


def _is_earlier_stage(endpoint: Endpoint) -> bool:
    """Whether it only works for a decoder, which is the one that answers and stores."""
    return endpoint.labels.get(ROLE_LABEL) in _EARLIER_STAGES
