"""What a config gets without asking. Each plugin is added under the name of its type.

The defaults of single keys are in `schema`, and a `Key` names its own default producer.
"""

from epp.api import PREFIX_MATCH, TOKENS

from .schema import Band, FlowControl

EJECTOR = "endpoint-ejector"
ALWAYS = (EJECTOR, "stored-response-affinity", "thrashing-detector")
"""Added to every config that has no plugin of the type."""
WITHOUT_INFERENCE_POOL = ("model-router",)
"""Added likewise by a running picker, unless its pool is an InferencePool."""
PARSERS = ("openai-parser", "anthropic-parser", "vllmhttp-parser", "passthrough-parser")
PICKER = "max-score-picker"
PROFILE_HANDLER = "single-profile-handler"
SOURCE = "metrics-data-source"
EXTRACTOR = "core-metrics-extractor"
DETECTOR = "utilization-detector"
SYNC_INTERVAL = 0.05
SYNC_TIMEOUT = 1.0
BAND = Band()
FLOW_PLUGINS = (
    DETECTOR,
    BAND.fairness_policy_ref,
    BAND.ordering_policy_ref,
    FlowControl().usage_limit_policy_plugin_ref,
)
"""Those that flowControl may name without declaring them."""
STAND_INS = {
    PREFIX_MATCH.default_producer: "precise-prefix-cache-producer",
    TOKENS.default_producer: TOKENS.default_producer,
    "outlen-bucket": "outlen-bucket",
}
"""A config's only plugin of the second type is read where the first would be added by default."""
