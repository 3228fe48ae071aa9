"""The roles a plugin can have. One plugin may have several."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, ClassVar

from .endpoint import Endpoint, Endpoints, PoolState, Reading
from .plugin import Plugin
from .request import Rejected, Request, Usage


def openai_error(error: Rejected) -> dict[str, Any]:
    if error.status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.status}}


class Parser(Plugin, ABC):
    """Reads what routing needs from the bodies of one API."""

    paths: ClassVar[tuple[str, ...]] = ()
    """The path suffixes it claims; the longest wins. With none, it takes what is left."""
    rewrites_model: ClassVar[bool] = False
    """Whether bodies are JSON objects whose top-level `model` may be rewritten."""
    usage_key: ClassVar[str] = ""
    """The JSON key whose object holds token counts in responses, if there is one."""

    @abstractmethod
    def parse(self, request: Request) -> None:
        """Fill in the model, the prompts and so on. Leave out whatever is not understood.

        Runs when the whole body has arrived, and again if the request then waited in the queue.
        `Rejected` refuses the request. After any other failure it is routed on what was filled in.
        """

    def read_usage(self, document: bytes, usage: Usage) -> None:
        """Merge in the counts of a JSON response, of one event's data, or of a gRPC message.

        It may be malformed. Runs when an observed response ends, before `on_done`. A failure is
        skipped.
        """

    def error_body(self, error: Rejected) -> dict[str, Any]:
        """A refusal, in the shape this API's clients expect.

        Runs when a request to one of its paths is refused. A failure ends the ext_proc stream with
        an error, so the proxy's failure mode decides.
        """
        return openai_error(error)


class Producer(Plugin, ABC):
    """Works out data about a request for other plugins to read."""

    timeout: float = 0.4
    """Seconds that `produce` may take if it awaits. After that, routing goes on without it."""

    @abstractmethod
    def produce(self, request: Request, endpoints: Endpoints) -> Awaitable[None] | None:
        """Write the data to its slot. It may be `async`.

        Runs after `screen` and before `admit`, and after the producers that it reads. Unless it
        awaited, it runs again for a request that then waited for room. A failure or a timeout is
        skipped, so readers may find the slot empty.
        """


class Filter(Plugin, ABC):
    """Drops endpoints that should not get the request."""

    by_load: bool = False
    """If so, leaving no endpoint means "try later" (429) and not "unavailable" (503)."""

    @abstractmethod
    def filter(self, request: Request, endpoints: Endpoints) -> Endpoints:
        """Return those to keep.

        Runs in its profile's order, before the scorers. Leaving none, or `Rejected`, fails the
        profile. Any other failure does so with a 500.
        """


class Scorer(Plugin, ABC):
    """Rates endpoints. Scores are clamped to 0..1, weighted and summed."""

    @abstractmethod
    def score(self, request: Request, endpoints: Endpoints) -> Sequence[float]:
        """Return one score for each endpoint, in their order. Higher is better.

        Runs on what its profile's filters left. On a failure, the other scorers decide. To have
        explanations show the figures behind the scores, return `Scores`.
        """


class Picker(Plugin, ABC):
    """Chooses among scored endpoints."""

    @abstractmethod
    def pick(self, request: Request, endpoints: Endpoints, scores: Sequence[float]) -> Endpoints:
        """Return at least one, best first.

        Runs last in its profile. `Rejected` fails the profile, and any other failure does so with a
        500.
        """


class ProfileHandler(Plugin, ABC):
    """Decides which scheduling profiles run for a request."""

    destination_port: int | None = None
    """A port that Envoy should use on the picked hosts in place of the endpoints' own."""

    @abstractmethod
    def route(self, request: Request, run: Callable[[str], Endpoints]) -> Endpoints:
        """Return the destination. `run(profile)` gives its picks, or raises `Rejected`.

        Runs after `admit`. A `Rejected` that it lets out refuses the request, and a failure of its
        own gives 500. If `run` raises anything else, the request waits for room whatever this does,
        and this runs again.
        """


class Discovery(Plugin, ABC):
    """Finds the endpoints."""

    @abstractmethod
    def discover(self) -> AsyncIterator[PoolState]:
        """Yield the whole state, at the start and after each change.

        Runs once, as the picker starts; a reload does not replace it. An exception before the first
        state stops the picker. After a later one, the last state stays until a restart.
        """


class Source(Plugin, ABC):
    """Fetches something from every endpoint, over and over."""

    interval: float = 0.0
    """Seconds between fetches, rounded to the refresh interval. 0 is every refresh."""

    @abstractmethod
    def fetch(self, endpoint: Endpoint) -> Awaitable[bytes]:
        """One fetch. An endpoint has one under way at most, and a slow one is cancelled.

        Runs every `interval` for each endpoint. After a failure it is tried again, and meanwhile
        the endpoint's metrics go stale.
        """


class Extractor(Plugin, ABC):
    """Reads what a source fetched."""

    @abstractmethod
    def extract(self, endpoint: Endpoint, payload: bytes) -> Reading | None:
        """Return the endpoint's load, or store what else was found in its `attributes`.

        Runs after each fetch of its source. After a failure the last reading stays, and goes stale.
        """


class Syncer(Plugin, ABC):
    """Carries messages between the replicas of a pool, through some store."""

    @abstractmethod
    async def exchange(
        self, scope: str, load: bytes | None, events: Sequence[bytes]
    ) -> Sequence[bytes]:
        """Store these under `scope`, and return some that are new there, oldest first.

        Only a replica's latest `load` matters. Keep `events` for replicas that start later. Our own
        may be among those returned.

        Runs in a loop that no request waits for. After a failure or a timeout it is tried again
        with the same events, and meanwhile this replica routes alone. The text of an `OSError` is
        logged.
        """
