"""One request and its response, as plugins see them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .endpoint import Endpoint, Endpoints

PREFILL = "prefill"
"""The key of `Request.picks` that is reserved for the prefill stage, which ends first."""
Outcome = Literal[
    "whole",
    "failed",  # with a status of 400 or more
    "timed out",
    "cut",  # by the server, after its headers
    "stream error",  # an event of the stream was an error
    "left",  # by its client
    "left waiting",  # by its client, before any output
    "incomplete",  # cut or left, and the proxy does not say which
    "unseen",  # the proxy shows us too little to tell
]


class Rejected(Exception):
    """A refusal. Raise it to answer the client with an error in place of routing the request."""

    def __init__(self, status: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.reason = reason  # for the x-llm-d-request-dropped-reason header


class Answered(Rejected):
    """Raise it where a request may be refused, to answer with 200 and this JSON instead."""

    def __init__(self, document: object) -> None:
        super().__init__(200, "the picker answered it itself")
        self._document = document


@dataclass(frozen=True, slots=True)
class Media:
    """A part of a prompt that is not text. It is never fetched."""

    kind: Literal["image", "audio", "video"]
    source: str
    """Its URL or its encoded data, or its hash in a prompt that is already rendered."""
    tokens: int = 0
    """In a prompt that is already rendered, how many tokens it stands for. Otherwise 0."""


Prompt = list[str | Media | list[int]]
"""Decoded text, media and token ids, in the order the engine reads them."""


@dataclass(slots=True, eq=False)
class Request:
    """One client request, as plugins see it.

    Fields fill from top to bottom. `body` and `prompts` are emptied once it is routed.
    """

    headers: dict[str, str] = field(default_factory=dict)
    """By lower-case name. A header that the Go picker renamed is under its current name."""
    body: bytes = field(default=b"", repr=False)
    id: str = ""
    """The client may choose it, so it is not unique: keep state in a `Slot`."""
    path: str = ""
    """Without the query or a trailing slash."""
    arrived: float = 0.0

    # Set by the parser.
    model: str = ""
    prompts: list[Prompt] = field(default_factory=list, repr=False)
    cache_salt: str = field(default="", repr=False)
    stream: bool = False
    max_output_tokens: int | None = None
    fields: dict[str, str | float | bool | None] = field(default_factory=dict, repr=False)
    """What the body has for plugins' `body_fields`, whose names are here before it is parsed.

    A list, an object or a missing field is None. Text is cut to 1,024 characters.
    """

    # Set before the `on_request` hook.
    target_model: str = ""
    """`model`, after any rewrite."""
    priority: int = 0
    fairness_id: str = ""

    # Set by scheduling.
    picks: dict[str, Endpoints] = field(default_factory=dict)
    """What each profile that ran picked, best first.

    The key `prefill` is reserved: its first pick counts as busy only until the answer begins.
    """
    target_endpoint: str = ""
    """Every address that Envoy may try, best first, joined by commas."""
    set_headers: dict[str, str] = field(default_factory=dict)
    """Headers to set on the request that the model server gets."""

    trial: Endpoint | None = None
    """A `screen` hook may name an endpoint that is on trial. It is picked if filters leave it."""

    adapter: str = ""
    """The LoRA adapter as SGLang names one: in `lora_path`, or after a colon in `target_model`.

    It is set with `target_model`. Other engines' names may hold a colon, so look that up first.
    """

    set_fields: dict[str, str | int | None] = field(default_factory=dict)
    """Fields to set in the JSON body that it gets. `a.b` is `b` inside `a`, and None removes one.

    No other byte changes. Only the body of a parser that has `rewrites_model` is edited.
    """
    remove_headers: tuple[str, ...] = ()
    """The client's headers that the model server should not get, in lower case."""

    _slots: dict[object, Any] = field(default_factory=dict, repr=False)


@dataclass(slots=True)
class Usage:
    """Token counts that the engine reported."""

    input_tokens: int | None = None
    """The whole prompt, cached tokens included."""
    output_tokens: int | None = None
    cached_tokens: int | None = None


@dataclass(slots=True, eq=False)
class Response:
    """The answer to a routed request. It exists from the pick on, and fills as it arrives."""

    endpoint: Endpoint
    """The first pick. Load is counted here, whoever answers."""
    routed_at: float = 0.0
    served: str = ""
    """The address that Envoy says it tried last, if it says. After a failover it differs."""
    failed_over: bool = False
    """Whether that is another address than the first."""
    server: Endpoint | None = None
    """The endpoint that answered. None until then, or if it is not in the pool."""
    passed_over: Endpoints = ()
    """The picks that Envoy tried before it."""
    outcome: Outcome | None = None
    """How it ended. It is set before `on_done`."""
    observe: bool = False
    """Set it in `on_routed` to have the body observed, where that is up to the picker."""
    status: int = 0
    """0 until the headers arrive. A gRPC call that fails gets the HTTP status of its code."""
    headers: dict[str, str] = field(default_factory=dict)
    set_headers: dict[str, str] = field(default_factory=dict)
    """Headers to set on the response that the client gets."""
    streaming: bool = False
    observed: bool = False
    """Whether the body passes through the picker. If not, the fields below stay empty."""
    first_token_at: float | None = None
    chunks: int = 0
    complete: bool = False
    usage: Usage = field(default_factory=Usage)
    set_metadata: dict[str, dict[str, float]] = field(default_factory=dict)
    """Numbers for the proxy's dynamic metadata, by namespace and key. Add them until `on_done`.

    They go with the reply to the end of the body, so only if that is observed.
    """
