"""The names of the headers and metadata keys that the picker itself reads or writes."""

DESTINATION = "x-gateway-destination-endpoint"
SUBSET = f"{DESTINATION}-subset"
SERVED = f"{DESTINATION}-served"
SCORES = f"{DESTINATION}-scores"
HAS_TRAILERS = "x-epp-request-has-trailers"
DROPPED_REASON = "x-llm-d-request-dropped-reason"
OBJECTIVE = "x-llm-d-inference-objective"
FAIRNESS_ID = "x-llm-d-inference-fairness-id"
MODEL_REWRITE = "x-llm-d-model-name-rewrite"
PREFILLER, RANK = "x-prefiller-host-port", "x-data-parallel-host-port"
TTL = "x-llm-d-inference-ttl"
QUEUE_DURATION = "x-llm-d-flow-queue-duration-ms"

# gRPC metadata: the mark on the stream of `epp probe`, and the picker's answer to it.
PROBE = "x-epp-probe"
PROBE_STALENESS = "x-epp-staleness-seconds"

# gRPC metadata on the streams of our own Envoy: it reports each response that is not whole.
REPORTS_ENDINGS = "x-epp-reports-endings"
# The same: how many times it may send a request again. The header lowers that for one request.
RETRIES, MAX_RETRIES = "x-epp-retries", "x-envoy-max-retries"
MOST_RETRIES = 10
# Where the picker names a request for that report. Envoy sends `envoy.lb` back with every chunk.
OWN_NAMESPACE, TOKEN = "epp", "token"

# Sidecars read one spelling of these or the other. Where a plugin sets either, both are sent.
_TWO_SPELLINGS = (
    (PREFILLER, "x-llm-d-prefiller-host-port"),
    ("x-encoder-hosts-ports", "x-llm-d-encoder-hosts-ports"),
    ("x-kv-cache-source-host-port", "x-llm-d-kv-cache-source-host-port"),
)
OTHER_SPELLING = dict(_TWO_SPELLINGS) | {new: old for old, new in _TWO_SPELLINGS}

# These steer traffic, so a client's own values are removed.
PICKER_ONLY = (DESTINATION, SUBSET, SERVED, RANK, *OTHER_SPELLING)

RENAMED = {
    "x-gateway-inference-objective": OBJECTIVE,
    "x-gateway-inference-fairness-id": FAIRNESS_ID,
    "x-gateway-model-name-rewrite": MODEL_REWRITE,
    "x-slo-ttft-ms": "x-llm-d-slo-ttft-ms",
    "x-slo-tpot-ms": "x-llm-d-slo-tpot-ms",
}
