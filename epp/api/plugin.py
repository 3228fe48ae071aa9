"""The base of every plugin, its optional hooks, and what the picker offers it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from logging import Logger
from pathlib import Path
from random import Random
from typing import Any, Protocol, TypeVar

from .data import Key, Slot
from .endpoint import Endpoint, Endpoints, Pod, State
from .instruments import Metric
from .params import Params
from .request import Rejected, Request, Response
from .rewrites import RewriteRule

T = TypeVar("T")


class Host(Protocol):
    """A plugin's view of the picker. Take time and randomness from here: both can be simulated."""

    random: Random
    log: Logger
    type: str
    """The plugin's type, as the config spells it."""
    profiles: Sequence[str]
    """The names of the scheduling profiles."""
    directory: Path | None
    """Where the config file is, if the config came from a file."""

    @property
    def endpoints(self) -> Endpoints:
        """The whole pool."""

    @property
    def rewrites(self) -> Mapping[str, Sequence[RewriteRule]]:
        """The pool's model rewrites, by name, oldest first."""

    def now(self) -> float:
        """Seconds on a monotonic clock."""

    def fresh_since(self, age: float) -> float:
        """The earliest `scraped_at` within that age, allowing for a large pool's slower scrapes."""

    def reads(self, key: Key[T], producer: str = "", *, optional: bool = False) -> Slot[T]:
        """Read what the named producer writes. In `setup` only.

        With no name it is the key's default producer, which is added if need be unless
        `optional`. The slot is empty for a request on which the producer failed.
        """

    def writes(self, key: Key[T]) -> Slot[T]:
        """Declare this plugin a producer of the key. In `setup` only."""

    def plugin(self, name: str, role: Callable[..., T]) -> T:
        """Another plugin of the config, which must be an instance of `role`. In `setup` only."""

    def keep(self, create: Callable[[], T]) -> T:
        """State that outlives this instance: the next one of its name and type gets it too."""

    def metric(self, metric: Metric) -> Metric:
        """Export a metric. Use the result: it is the earlier one if the name is taken."""

    def set_health(self, endpoint: Endpoint, state: State, cause: str = "") -> None:
        """Say what this plugin knows of an endpoint, in place of what it last said.

        The gravest that anyone says is `endpoint.health`. `ready` says that it knows of no trouble.
        """

    def watch_pods(self, selector: str) -> AsyncIterator[Sequence[Pod]]:
        """In `run`: the pods of the pool's namespace that match, at first and after each change.

        `selector` is as kubectl spells it. The picker is not ready until the first list is in.
        Without Kubernetes, each of the pool's endpoints stands for a pod that is ready.
        """

    def publish(self, endpoint: Endpoint, data: object) -> None:
        """Send plain data, under 3 KB, to this plugin's `on_peer_event` in other replicas."""


class Plugin:
    """The base of every plugin: subclass roles, annotate `params`, override the hooks you need.

    All of it runs on the event loop, so none of it may block.

    A hook that raises is logged and counted in `llm_d_epp_plugin_errors_total`. Where it is said to
    be skipped, all else goes on without that one call, even if it raised `Rejected`.
    """

    name: str
    params: Params
    host: Host
    body_fields: Sequence[str] = ()
    """Fields of a JSON body for the parser to put in `request.fields`. `a.b` is `b` inside `a`."""
    screens_last: bool = False
    """Whether `screen` follows other plugins', as it should if it chooses among what is left."""
    _connects_to_engines = False
    """Internal: whether `run` opens sockets to the endpoints. The simulator then skips it."""
    _screens_out = ""
    """Internal: what an explanation says of the endpoints that `screen` drops."""
    _if_unread = ""
    """Internal: for a plugin that only writes shared data, the advice if no other reads that."""

    def __init__(self, name: str, params: Params, host: Host) -> None:
        self.name = name
        self.params = params
        self.host = host
        self.setup()

    def setup(self) -> None:
        """Take handles and check parameters, with no I/O. Runs once, as the config is loaded.

        Any exception makes the config invalid. A ValueError's text is shown as the reason.
        """

    async def run(self) -> None:
        """Work in the background, from when the config comes into use until it is cancelled.

        A reload or a shutdown cancels it. If it fails it is not restarted, and the other hooks are
        still called.
        """

    def on_endpoint_added(self, endpoint: Endpoint) -> None:
        """Runs when an endpoint joins the pool, and at the start for each that is in it.

        A failure is skipped.
        """

    def on_endpoint_removed(self, endpoint: Endpoint) -> None:
        """Runs when an endpoint leaves the pool. Requests to it may still be under way.

        A failure is skipped.
        """

    def on_request(self, request: Request) -> None:
        """Runs once a request with a body is parsed, before it is queued.

        `Rejected` refuses the request. Any other failure is skipped.
        """

    def before_routing(self, request: Request) -> Awaitable[None] | None:
        """Runs once for every request, with a body or without, after any `on_request`.

        It may be `async`, or return an awaitable only when it must wait. The request then waits
        for 0.4 seconds at most, before it is queued or screened. A failure is skipped.
        """
        return None

    def screen(self, request: Request, endpoints: Endpoints) -> Endpoints:
        """Narrow the candidates of every profile. Runs before the producers, maybe several times.

        Leaving none gives 503, and `Rejected` refuses the request. Any other failure is skipped,
        and the candidates stay as they were.
        """
        return endpoints

    def admit(self, request: Request, endpoints: Endpoints) -> None:
        """Runs after the producers and before scheduling, for a request with a body.

        `Rejected` refuses the request. Any other failure is skipped.
        """

    def is_available(self, request: Request, endpoint: Endpoint) -> bool | None:
        """Runs on the pick of a request with `prefer: if-available`. False answers it with 412.

        If no plugin gives a verdict, any cached part of the prompt will do. A failure is skipped.
        """
        return None

    def on_routed(self, request: Request, response: Response) -> None:
        """Runs after the pick, before Envoy is told. `on_done` will follow.

        A failure is skipped.
        """

    def on_unrouted(self, request: Request, refusal: Rejected | None) -> None:
        """Runs exactly once for a request that ends without a pick. It may be only partly read.

        With no refusal, its client left or the proxy gave up on the picker. A failure is skipped.
        """

    def on_response(self, request: Request, response: Response) -> None:
        """Runs when the response's headers arrive. A failure is skipped."""

    def on_opening(self, request: Request, response: Response, data: bytes) -> None:
        """Runs once with a stream's first event's data, or else the body, cut to 64 KiB.

        Only if a plugin set `response.observe`, and before the client has the end of it. A failure
        is skipped.
        """

    def on_first_token(self, request: Request, response: Response) -> None:
        """Runs when the first output of an observed body arrives. A failure is skipped."""

    def on_chunk(self, request: Request, response: Response, chunk: bytes) -> None:
        """Runs for each piece of the body. A failure is skipped.

        Overriding this has every response observed, at a cost.
        """

    def on_done(self, request: Request, response: Response) -> None:
        """Runs exactly once when a routed request ends, whatever ended it. A failure is skipped."""

    def _page_notice(self) -> str:
        """Internal: a problem for the status page to show now, with its remedy. Empty if none."""
        return ""

    def share_load(self) -> Mapping[Endpoint, Sequence[int]]:
        """This replica's own counts for each endpoint, to be told to the others.

        Runs before each exchange with a syncer's store. On a failure, that exchange has none of
        this plugin's counts.
        """
        return {}

    def on_peer_load(self, load: Mapping[Endpoint, Sequence[int]]) -> None:
        """The sums of the live peers' `share_load`, in place of the last. Absent means zeros.

        Runs when syncing starts, and whenever a peer reports or is dropped. A failure is skipped.
        """

    def on_peer_event(self, endpoint: Endpoint, data: Any) -> None:
        """Runs for each event that this plugin published in another replica, perhaps long ago.

        Events may be lost or repeated. A failure is skipped, and the event is not offered again.
        """
