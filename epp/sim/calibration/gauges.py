"""What a vLLM, SGLang or llama.cpp metrics page says of the server's cache and traffic."""

from contextlib import suppress
from dataclasses import dataclass
from math import isfinite

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_REQUESTS = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "sglang:num_running_reqs",
    "sglang:num_queue_reqs",
    "llamacpp:requests_processing",
    "llamacpp:requests_deferred",
)
_PROMPT_TOKENS = tuple(f"{kind}:prompt_tokens_total" for kind in ("vllm", "sglang", "llamacpp"))
_VLLM_CACHE, _SGLANG_CACHE = "vllm:cache_config_info", "sglang:max_total_num_tokens"


@dataclass(frozen=True)
class ServerGauges:
    """One reading. What the page does not say is None."""

    busy: bool | None = None
    prompt_tokens: float | None = None
    """Of all the requests so far."""
    cache_tokens: int | None = None
    """Of one engine."""
    engines: int = 1
    """More than one under data parallelism."""


def read_gauges(page: str) -> ServerGauges:
    requests = [sample.value for sample in _samples(page, *_REQUESTS)]
    prompts = [sample.value for sample in _samples(page, *_PROMPT_TOKENS)]
    caches = {s.labels.get("dp_rank"): int(s.value) for s in _samples(page, _SGLANG_CACHE)}
    for sample in _samples(page, _VLLM_CACHE):
        with suppress(KeyError, ValueError):  # many of its labels can be "None"
            tokens = int(sample.labels["num_gpu_blocks"]) * int(sample.labels["block_size"])
            caches[sample.labels.get("engine")] = tokens
    sizes = [tokens for tokens in caches.values() if tokens > 0]
    return ServerGauges(
        busy=any(requests) if requests else None,
        prompt_tokens=sum(prompts) if prompts else None,
        cache_tokens=min(sizes, default=None),
        engines=max(1, len(sizes)),
    )


def _samples(page: str, *names: str) -> list[Sample]:
    """Line by line, so that one bad line costs no other."""
    found = []
    for line in page.splitlines():
        if line.startswith(names):
            with suppress(ValueError, IndexError):
                found += next(iter(text_string_to_metric_families(line))).samples
    return [sample for sample in found if sample.name in names and isfinite(sample.value)]
