"""Which metrics each engine has, and how a config names them."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from epp.api import Params

_MATCHER = r'\s*([a-zA-Z_]\w*)\s*=\s*(?:"([^"]*)"|([^\s",{}=~]+))\s*(?:,|$)'

_BOOTSTRAP_QUEUE = "sglang:num_prefill_bootstrap_queue_reqs"

# These two go by the name of an engine's queue metric, so a config's own entry gets them too.
STAGE_QUEUES = {
    "sglang:num_queue_reqs": (_BOOTSTRAP_QUEUE, "sglang:num_decode_prealloc_queue_reqs")
}
"""Where requests wait on a prefill or decode server before they reach that queue."""
AWAKE = {"vllm:num_requests_waiting": "vllm:engine_sleep_state{sleep_state=awake}"}
"""What is 0 while the engine sleeps."""
WORK_COUNTERS = (
    "vllm:generation_tokens_total",
    "sglang:generation_tokens_total",
    "sglang_generation_tokens_total",
    "llamacpp:n_decode_total",
    "tgi_batch_inference_count",
    "generation_tokens_total",
    "nv_inference_exec_count",
)
"""Each grows while its engine works."""


@dataclass(frozen=True)
class Selector:
    """The series of a metric that have certain labels."""

    name: str
    labels: tuple[tuple[str, str], ...]

    @classmethod
    def parse(cls, spec: str) -> "Selector":
        found = re.fullmatch(r"([a-zA-Z_:][\w:]*)\s*(?:\{(.*)\})?", spec, re.ASCII)
        matchers = (found[2] or "").strip() if found else ""
        if not found or not re.fullmatch(f"(?:{_MATCHER})*", matchers):
            raise ValueError("expected a metric's name, or name{label=value,...}")
        labels = ((key, quoted or bare) for key, quoted, bare in re.findall(_MATCHER, matchers))
        return cls(found[1], tuple(labels))


def spellings(name: str) -> tuple[str, ...]:
    """A metric's name, then what other releases of its engine call it."""
    if name == _BOOTSTRAP_QUEUE:
        older = "sglang:num_prefill_prealloc_queue_reqs"
        return name, name.replace(":", "_"), *spellings(older)
    if name.startswith("sglang:"):
        return name, name.replace(":", "_")
    if name == "vllm:kv_cache_usage_perc":
        return name, "vllm:gpu_cache_usage_perc"
    return (name,)


def _check_spec(spec: str) -> str:
    if spec := spec.strip():
        Selector.parse(spec)
    return spec


Spec = Annotated[str, AfterValidator(_check_spec)]


class CustomMetric(Params):
    """A further metric to read, and the attribute to store it as."""

    attribute_key: str = Field(min_length=1)
    """The endpoint attribute that gets the value."""
    metric_spec: Spec
    """The metric to read."""


class Engine(Params):
    """One engine's metrics, each as `name` or `name{label=value,...}`. An empty one is not read."""

    name: str = Field(min_length=1)
    """The value of the engine label that selects this entry."""
    queued_requests_spec: Spec = ""
    """Requests waiting."""
    running_requests_spec: Spec = ""
    """Requests running."""
    kv_usage_spec: Spec = ""
    """The share of the KV cache in use, from 0 to 1."""
    lora_spec: Spec = ""
    """A metric shaped like vllm:lora_requests_info."""
    cache_info_spec: Spec = ""
    """A metric whose labels hold the cache's block size and block count."""
    cache_block_size_label_name: str = ""
    """The label with the block size; block_size if empty."""
    cache_num_blocks_label_name: str = ""
    """The label with the block count; num_gpu_blocks if empty."""
    cache_block_size_spec: Spec = ""
    """A metric whose value is the block size, in tokens."""
    cache_num_blocks_spec: Spec = ""
    """A metric whose value is the block count."""
    custom_metrics: list[CustomMetric] = Field(default=[])
    """More metrics to keep as endpoint attributes."""

    @field_validator("name")
    @classmethod
    def _not_reserved(cls, name: str) -> str:
        if name == "default":
            raise ValueError("this name is reserved; choose another and set defaultEngine to it")
        return name


_TRT_REQUESTS = "nv_trt_llm_request_metrics{request_type=%s}"
_TRT_CACHE = "nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=%s}"

# Pages are recognised in this order. Triton comes last, as its metric is there with any backend.
BUILT_IN = [
    {
        "name": "vllm",
        "queuedRequestsSpec": "vllm:num_requests_waiting",
        "runningRequestsSpec": "vllm:num_requests_running",
        "kvUsageSpec": "vllm:kv_cache_usage_perc",
        "loraSpec": "vllm:lora_requests_info",
        "cacheInfoSpec": "vllm:cache_config_info",
    },
    {
        "name": "sglang",
        "queuedRequestsSpec": "sglang:num_queue_reqs",
        "runningRequestsSpec": "sglang:num_running_reqs",
        "kvUsageSpec": "sglang:token_usage",
        "cacheBlockSizeSpec": "sglang:page_size",
        "cacheNumBlocksSpec": "sglang:num_pages",
        "cacheInfoSpec": "sglang:cache_config_info",
        "cacheBlockSizeLabelName": "page_size",
        "cacheNumBlocksLabelName": "num_pages",
    },
    {
        "name": "atom",
        "queuedRequestsSpec": "atom:requests_waiting",
        "runningRequestsSpec": "atom:requests_running",
        "kvUsageSpec": "atom:kv_cache_usage_ratio",
        "cacheInfoSpec": "atom:cache_config_info",
    },
    {
        "name": "llamacpp",
        "queuedRequestsSpec": "llamacpp:requests_deferred",
        "runningRequestsSpec": "llamacpp:requests_processing",
    },
    {
        "name": "trtllm-serve",
        "queuedRequestsSpec": "trtllm_num_requests_waiting",
        "runningRequestsSpec": "trtllm_num_requests_running",
        "kvUsageSpec": "trtllm_kv_cache_utilization",
        "cacheBlockSizeSpec": "trtllm_kv_cache_tokens_per_block",
        "cacheNumBlocksSpec": "trtllm_kv_cache_max_blocks",
    },
    {
        "name": "triton-tensorrt-llm",
        "queuedRequestsSpec": _TRT_REQUESTS % "waiting",
        "runningRequestsSpec": _TRT_REQUESTS % "scheduled",
        "kvUsageSpec": _TRT_CACHE % "fraction",
        "cacheBlockSizeSpec": _TRT_CACHE % "tokens_per",
        "cacheNumBlocksSpec": _TRT_CACHE % "max",
    },
    {
        "name": "tgi",
        "queuedRequestsSpec": "tgi_queue_size",
        "runningRequestsSpec": "tgi_batch_current_size",
    },
    {
        "name": "nim",
        "queuedRequestsSpec": "num_requests_waiting",
        "runningRequestsSpec": "num_requests_running",
        "kvUsageSpec": "gpu_cache_usage_perc",
    },
    # Its nv_inference_exec_count only ever grows, so it cannot stand for requests running.
    {"name": "triton", "queuedRequestsSpec": "nv_inference_pending_request_count"},
]
