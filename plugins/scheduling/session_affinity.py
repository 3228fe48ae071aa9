"""Routing a session's requests to one endpoint."""

import asyncio
from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from epp import api

from .profiles import picks_of, require_profile
from .session_bindings import Bindings

_TTL_SECONDS, _SWEEP_SECONDS = 300, 10


class TokenConfig(api.Params):
    """How the client carries the token that names its endpoint."""

    header: str = Field(default="x-session-token", min_length=1)
    """The header of the token, in requests and responses."""


class IdSource(api.Params):
    """One place to look for a session's id."""

    header: str = ""
    """A request header."""
    body_field: str = Field(default="", pattern=r"^[\w.-]*$")
    """A field of the JSON body, such as user, prompt_cache_key or metadata.user_id."""
    attribute: Literal["SessionIDDataKey", "agent-identity"] | None = None
    """What session-id-producer found, or what agent-identity found."""
    producer: str = ""
    """That plugin's name, if it is not its type."""

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        given = [place for place in (self.header, self.body_field, self.attribute) if place]
        if len(given) != 1 or (self.producer and not self.attribute):
            raise ValueError("give either header, bodyField, or attribute and perhaps its producer")
        return self


class SessionIdConfig(api.Params):
    """Where sessions' ids are found, and how long they are remembered."""

    sources: list[IdSource] = Field(default=[])
    """Where to look for the id, in order. The default is the header x-session-id."""
    eviction_ttl_seconds: NonNegativeFloat = _TTL_SECONDS
    """How long an unused binding lasts. 0 means the default."""
    eviction_sweep_seconds: NonNegativeFloat = _SWEEP_SECONDS
    """How often the memory of expired ones is freed. 0 means the default."""


class SessionParams(api.Params):
    """The parameters of the session affinity scorer and filter."""

    strategy: Literal["encoded_endpoint_header", "session_id"] = "encoded_endpoint_header"
    """Whether the client returns a token that names the endpoint, or the picker remembers ids."""
    profile_name: str = ""
    """The profile whose pick is remembered. The default is the destination."""
    encoded_endpoint_header_config: TokenConfig = Field(default_factory=TokenConfig)
    """For encoded_endpoint_header."""
    session_id_config: SessionIdConfig = Field(default_factory=SessionIdConfig)
    """For session_id."""


class _SessionAffinity(api.Plugin):
    """The base of the scorer and the filter: it finds and remembers a session's endpoint."""

    params: SessionParams

    def setup(self) -> None:
        params, config = self.params, self.params.session_id_config
        if params.profile_name:
            require_profile(self.host, "profileName", params.profile_name)
        self._header = params.encoded_endpoint_header_config.header.lower()
        self._by_id = params.strategy == "session_id"
        if not self._by_id and config != SessionIdConfig():
            message = "%s: sessionIdConfig has no effect; set strategy: session_id"
            self.host.log.warning(message, self.name)
        sources = (config.sources or [IdSource(header="x-session-id")]) if self._by_id else []
        self._sources = [self._reader(source) for source in sources]
        self.body_fields = [source.body_field for source in sources if source.body_field]
        self._ttl = config.eviction_ttl_seconds or _TTL_SECONDS
        self._bindings = self.host.keep(Bindings)
        self._offered = api.Slot[api.Endpoint]()  # the bound endpoint, if it was a candidate

    def _reader(self, source: IdSource) -> Callable[[api.Request], str | None]:
        if source.header:
            return lambda request: request.headers.get(source.header.lower(), "").strip()
        if source.body_field:
            return lambda request: _as_id(request.fields.get(source.body_field))
        default = "agent-identity" if source.attribute == "agent-identity" else ""
        return self.host.reads(api.SESSION_ID, source.producer or default).get

    def _session(self, request: api.Request) -> str:
        return next((found for read in self._sources if (found := read(request))), "")

    def _bound(self, request: api.Request, endpoints: api.Endpoints) -> api.Endpoint | None:
        """The session's endpoint, if it is among these."""
        if not self._by_id:
            try:
                name = b64decode(request.headers.get(self._header, ""), validate=True).decode()
            except ValueError:
                return None
            return next((e for e in endpoints if e._full_name == name), None) if name else None
        bound = self._bindings.get(self._session(request), self.host.now() - self._ttl)
        if bound is None or bound not in endpoints:
            return None
        self._offered.set(request, bound)
        return bound

    def on_routed(self, request: api.Request, response: api.Response) -> None:
        profile = self.params.profile_name
        picks = picks_of(request, profile) if profile else [response.endpoint]
        # A request without a body goes anywhere, and must not take the session along.
        if not picks or not (request.body or request.prompts):
            return
        if not self._by_id:
            response.set_headers[self._header] = b64encode(picks[0]._full_name.encode()).decode()
        elif (session := self._session(request)) and self._offered.pop(request) in (None, picks[0]):
            self._bindings.bind(session, picks[0], self.host.now())

    async def run(self) -> None:
        period = self.params.session_id_config.eviction_sweep_seconds or _SWEEP_SECONDS
        while True:
            await asyncio.sleep(period)
            self._bindings.expire(self.host.now() - self._ttl)


class SessionAffinityScorer(_SessionAffinity, api.Scorer):
    """Prefer the endpoint that the session used before."""

    def score(self, request: api.Request, endpoints: api.Endpoints) -> list[float]:
        bound = self._bound(request, endpoints)
        return [float(e is bound) for e in endpoints]


class SessionAffinityFilter(_SessionAffinity, api.Filter):
    """Keep only the endpoint that the session used before, if it is there."""

    def filter(self, request: api.Request, endpoints: api.Endpoints) -> api.Endpoints:
        bound = self._bound(request, endpoints)
        return [bound] if bound else endpoints


def _as_id(value: object) -> str:
    return str(value).strip() if type(value) in (str, int) else ""
