"""vLLM's gRPC API. Its requests name no model, so none is rewritten."""

from google.protobuf.message import DecodeError

from epp.api import Parser, Prompt, Rejected, Request, Usage

from . import vllm_engine_pb2 as pb
from .json_body import merge_usage
from .prompts import MAX_PROMPTS, MediaSpan, with_media

# Decoding runs on the event loop, and a byte of these can become a whole object.
MAX_TOKENIZED_BYTES = 4 << 20
MAX_MEDIA_LIST_BYTES = 1 << 20
_PREFIX_BYTES = 5  # of a gRPC message: a flag for compression, and four of length


class VllmGrpcParser(Parser):
    """Read the Generate and Embed calls of vLLM's gRPC API."""

    paths = ("vllm.grpc.engine.VllmEngine/Generate", "vllm.grpc.engine.VllmEngine/Embed")

    def parse(self, request: Request) -> None:
        body = request.body
        end = _PREFIX_BYTES + int.from_bytes(body[1:_PREFIX_BYTES], "big")
        if len(body) < end:
            raise Rejected(400, "the body is not a whole gRPC message")
        if body[0]:
            return  # compressed, which is the engine's to read
        try:
            call = pb.Request.FromString(body[_PREFIX_BYTES:end])
            prompt = _prompt(call)
        except DecodeError:
            raise Rejected(400, "the gRPC message is not a request of vLLM's") from None
        request.stream = call.stream
        request.max_output_tokens = call.sampling.max_tokens or None
        request.prompts = [prompt] if prompt else []

    def read_usage(self, document: bytes, usage: Usage) -> None:
        try:
            # The two answers give field 2 different types, so at most one of them finds it.
            if embedded := pb.EmbedResponse.FromString(document).prompt_tokens:
                usage.input_tokens = embedded
                return
            reply = pb.GenerateResponse.FromString(document)
        except DecodeError:
            return
        counts = reply.complete if reply.HasField("complete") else reply.chunk
        if counts.prompt_tokens or counts.completion_tokens:
            merge_usage(
                usage,
                input_tokens=counts.prompt_tokens,
                output_tokens=counts.completion_tokens,
                cached_tokens=counts.cached_tokens,
            )


def _prompt(call: pb.Request) -> Prompt:
    if text := call.text:
        return [text.decode(errors="replace")]
    tokenized = call.tokenized
    if len(tokenized) > MAX_TOKENIZED_BYTES:
        return []
    return with_media(list(pb.Tokenized.FromString(tokenized).ids), _media_spans(call.media))


def _media_spans(media: bytes) -> list[MediaSpan]:
    # The tensors may be of any size, so they are dropped before the rest is measured.
    tensors = pb.MediaTensors.FromString(media)
    tensors.pixels = tensors.others = b""
    rest = tensors.SerializeToString()
    if len(rest) > MAX_MEDIA_LIST_BYTES:
        return []
    places = pb.MediaPlaces.FromString(rest)
    return [
        MediaSpan(span.offset, span.length, "image", digest.decode(errors="replace"))
        for span, digest in zip(places.spans, places.hashes[:MAX_PROMPTS], strict=False)
    ]
