"""vLLM's own API, which takes token ids. Its model and its usage are where OpenAI's are."""

from typing import Any, get_args

from epp.api import Request

from .json_body import Body, Reader, count, member
from .openai import OpenAIParser
from .prompts import MAX_PROMPTS, MediaKind, MediaSpan, batch, canonical, with_media


class _Body(Body):
    """The fields of a vLLM generate request that routing reads."""

    token_ids: Any = None
    features: Any = None
    sampling_params: Any = None


_BODY = Reader(_Body)


class VllmParser(OpenAIParser):
    """Read vLLM's /inference/v1/generate requests."""

    paths = ("inference/v1/generate",)

    def parse(self, request: Request) -> None:
        body = _BODY.request(request)
        body.fill(request, member(body.sampling_params, "max_tokens"))
        ids = body.token_ids
        if isinstance(ids, list) and (spans := _media_spans(body.features)):
            ids = [with_media(ids, spans)]
        request.prompts = batch(ids)


def _media_spans(features: Any) -> list[MediaSpan]:
    found = []
    for kind in get_args(MediaKind):
        hashes = member(member(features, "mm_hashes"), kind)
        places = member(member(features, "mm_placeholders"), kind)
        if isinstance(hashes, list) and isinstance(places, list):
            for digest, place in zip(hashes[:MAX_PROMPTS], places, strict=False):
                offset, length = (count(member(place, key)) or 0 for key in ("offset", "length"))
                found.append(MediaSpan(offset, length, kind, canonical(digest)))
    return found
