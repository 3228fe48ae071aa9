"""The router's hooks: they narrow a request's candidates, and answer for the list of models."""

from collections.abc import Set
from contextlib import suppress
from operator import attrgetter
from urllib.parse import unquote

from pydantic import Field

from epp.api import Answered, Duration, Endpoint, Endpoints, Plugin, Rejected, Request, Response

from ..http_source import HttpParams, HttpSource
from ..models import ModelsParams
from .on_demand import OnDemand, spread_to
from .reader import Reader
from .union import Union

_LIST_PATH = "/v1/models"
_MAX_NAMED = 20
_HOW_TO_CONNECT = HttpParams.model_fields.keys() - {"path", "port", "interval"}


class ModelRouterParams(ModelsParams):
    """The parameters of model-router."""

    enabled: bool = True
    """This plugin is added unless the pool is an InferencePool, so this is how to turn it off."""
    interval: Duration = Field(default=5.0, gt=0)
    """The time between two reads of a server's list."""
    adapters_on_demand: bool = False
    """Whether every server can load any adapter of its base model. If off, that is learned."""


class ModelRouter(Plugin):
    """Send a request only to endpoints that list its model, and answer GET /v1/models."""

    params: ModelRouterParams
    _connects_to_engines = True
    _screens_out = "not serving this model"

    def setup(self) -> None:
        self._reader = Reader(self.name, self._connection(), self.host)
        self._catalog = self._reader.catalog
        self._on_demand = self.host.keep(OnDemand)

    def _connection(self) -> HttpParams:
        """With no scheme, certificate or key of its own, it takes those of a source on its port."""
        own = self.params
        if not own.model_dump(include=_HOW_TO_CONNECT, exclude_defaults=True):
            for name in ("models-data-source", "metrics-data-source"):
                with suppress(ValueError):  # the config has none
                    theirs = self.host.plugin(name, HttpSource).params
                    if theirs.port == own.port:
                        return own.model_copy(update=theirs.model_dump(include=_HOW_TO_CONNECT))
        return own

    async def run(self) -> None:
        if self.params.enabled:
            await self._reader.run()

    def on_endpoint_added(self, endpoint: Endpoint) -> None:
        if self.params.enabled:
            self._reader.on_endpoint_added(endpoint)
        else:  # a reload may have turned it off
            self._reader.on_endpoint_removed(endpoint)
            endpoint.base_model = ""

    def on_endpoint_removed(self, endpoint: Endpoint) -> None:
        self._reader.on_endpoint_removed(endpoint)

    def screen(self, request: Request, endpoints: Endpoints) -> Endpoints:
        if not self.params.enabled:
            return endpoints
        if name := self._name_of(request):
            return self._servers_of(name, request, endpoints)
        asks_for_list = f"{request.path}/".startswith(f"{_LIST_PATH}/")
        if asks_for_list and request.headers.get(":method") == "GET":
            return self._answer_for_list(request, endpoints)
        return endpoints

    def _name_of(self, request: Request) -> str:
        """The name to look for in the lists."""
        model, adapter, listed = request.target_model, request.adapter, self._catalog.holders
        if not adapter or (":" in model and model in listed):
            return model
        return next((name for name in (adapter, model.partition(":")[0]) if name in listed), model)

    def _servers_of(self, name: str, request: Request, endpoints: Endpoints) -> Endpoints:
        catalog = self._catalog
        servers = catalog.holders_of(name)
        if not servers and not catalog.is_missed(name, self.host.now()):
            if not catalog.is_mixed:  # its servers may take any name, or load an adapter
                return endpoints
            if not catalog.unlisted:
                raise self._not_found(name, request)
        elif self.params.adapters_on_demand or name in self._on_demand:
            servers = spread_to(catalog, name) | servers
        if catalog.unlisted:
            servers = self._might_serve() | servers
        if len(servers) == len(self._reader.polls):
            return endpoints
        if servers and endpoints is self.host.endpoints:  # the usual case needs no pass over them
            return sorted(servers, key=attrgetter("name"))
        kept = [e for e in endpoints if e in servers]
        # If one is only ejected, the picker asks again with that as a last resort.
        if not kept and all(e.health.state != "failing" for e in servers):
            message = f"no server of the model {name} is available; try again later"
            raise Rejected(503, message, "rejected-no-endpoints")
        return kept

    def _might_serve(self) -> Set[Endpoint]:
        """Those with no list. One that has just come up is about to give it, so that can wait."""
        unlisted, polls = self._catalog.unlisted, self._reader.polls
        if not self._catalog.is_mixed:
            return unlisted
        return {e for e in unlisted if not (polls[e].was_down and e.health.state == "ready")}

    def _answer_for_list(self, request: Request, endpoints: Endpoints) -> Endpoints:
        """Raises the answer, or gives the servers that are to give it."""
        if guarded := set(self._reader.keeping_list_from(request)):
            return [e for e in endpoints if e in guarded]  # they will judge the client's key
        if not self._catalog.lists:
            return endpoints
        union = Union(self._catalog, self.host.rewrites)
        name = unquote(request.path.removeprefix(_LIST_PATH).removeprefix("/"))
        if not name:
            raise Answered(union.listing(request))
        if name in union:
            raise Answered(union.entry(name, request))
        if unlisted := [e for e in endpoints if e in self._catalog.unlisted]:
            return unlisted
        raise self._not_found(name, request)

    def _not_found(self, name: str, request: Request) -> Rejected:
        if self._reader.keeping_list_from(request):
            advice = f"GET {_LIST_PATH} lists those that do"
        else:
            names = Union(self._catalog, self.host.rewrites).names()
            more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
            advice = f"ask for one of {', '.join(names[:_MAX_NAMED])}{more}"
        return Rejected(404, f"the model {name} does not exist; {advice}", "rejected-unknown-model")

    def on_response(self, request: Request, response: Response) -> None:
        """An answer that its server's list did not foresee has the list read again."""
        server = response.server
        if not (server and (models := self._catalog.lists.get(server))):
            return
        if not (name := self._name_of(request)):
            return
        if response.status == 404:
            if name in models:
                self._reader.read_soon(server)
            else:
                self._on_demand.refused(name)
        elif response.status == 200 and name not in models:
            is_news = self._on_demand.answered(name, self.host.now())
            if is_news or name in self._catalog.holders:  # it may have loaded an adapter
                self._reader.read_soon(server)
