"""The first phase: from a request's headers and body to the fields that routing needs."""

from functools import partial

from epp.api import Rejected, Request

from .. import headers
from ..metrics.names import DEFAULT_FLOW
from ..runtime import Runtime
from ..scheduling.pipeline import ParserSteps, Pipeline
from .form_field import form_field
from .json_field import text_field
from .query_field import query_field, with_query_field
from .rewriting import MAX_MODEL_NAME, OutgoingBody, SetModel, check_model_name, rewrite_model


def read(
    request: Request,
    parser: ParserSteps | None,
    pipeline: Pipeline,
    runtime: Runtime,
    rewrite: bool = True,
) -> OutgoingBody:
    """Fill in the request, and return the body to forward. Raises `Rejected`."""
    body = OutgoingBody(request.body)
    set_model = _parse(request, parser, pipeline, body)
    request.priority = runtime.pool.priority_of(request)
    body.rewrite = _choose_target(request, set_model if rewrite else None, runtime)
    request.fairness_id = request.headers.get(headers.FAIRNESS_ID, "")
    for step in pipeline.hooks.request:
        step.call_or_reject(request)
    request.fairness_id = request.fairness_id or DEFAULT_FLOW
    return body


def check_unclaimed(request: Request, pipeline: Pipeline) -> None:
    """Raise `Rejected` if the config closes the paths that no parser claims."""
    # An engine's /sleep, for one, needs no body.
    acts = request.body or request.headers.get(":method") == "POST"
    if acts and pipeline.config.request_handler.unclaimed_paths == "refuse":
        raise Rejected(400, "this path is not served here; check the URL")


def name_unread_flow(request: Request) -> None:
    """Give its fairness id to a request that was refused before `read` got that far."""
    given = request.fairness_id or request.headers.get(headers.FAIRNESS_ID)
    request.fairness_id = given or DEFAULT_FLOW


def opens_websocket(request: Request) -> bool:
    return request.headers.get("upgrade", "").lower() == "websocket"


def read_websocket(request: Request, runtime: Runtime) -> None:
    """It has no body, and names its model in the query."""
    url = request.headers.get(":path", "")

    def set_model(name: str) -> bool:
        request.set_headers[":path"] = with_query_field(url, "model", name)
        return True

    if 0 < len(model := query_field(url, "model")) <= MAX_MODEL_NAME:
        request.model = model
        _choose_target(request, set_model, runtime)


def _parse(
    request: Request, parser: ParserSteps | None, pipeline: Pipeline, body: OutgoingBody
) -> SetModel | None:
    """Read the body, and give the way to rewrite its model, if there is one."""
    compressed = request.headers.get("content-encoding", "").lower() not in ("identity", "")
    if compressed or not request.body:
        return None
    content_type = request.headers.get("content-type", "")
    if content_type.lower().startswith("multipart/"):
        request.model = form_field(request.body, content_type, "model", MAX_MODEL_NAME)
        return partial(body.set_form_model, content_type) if request.model else None
    if parser:
        request.fields = dict.fromkeys(pipeline.body_fields)
        parser.parse.call_or_reject(request)
        check_model_name(request.model)
        body.editable = parser.plugin.rewrites_model
        if body.editable or parser.plugin.paths or request.model:
            return body.set_json_model if body.editable else None
    # Nothing is known of this API, so it gets no field that the client left out.
    request.model = text_field(request.body, "model", MAX_MODEL_NAME)
    return body.set_json_model if request.model else None


def _choose_target(request: Request, set_model: SetModel | None, runtime: Runtime) -> str | None:
    request.target_model = request.model
    rewrite = rewrite_model(request, set_model, runtime) if set_model else None
    # SGLang's spelling, which it prefers to the body's lora_path.
    request.adapter = request.target_model.partition(":")[2].strip() or request.adapter
    return rewrite
