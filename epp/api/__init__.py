"""All that a plugin may import. The names below are public; the modules behind them are not."""

from epp.base.network import BoundedReader
from epp.base.notices import Notices
from epp.files.problems import ConfigError
from epp.files.secrets import read_secret
from epp.files.watched import WatchedFile

from .data import (
    IN_FLIGHT_LOAD,
    LATENCY,
    PREFIX_MATCH,
    SESSION_ID,
    TOKENS,
    CacheTiers,
    InFlightLoad,
    Key,
    LatencyPrediction,
    PrefixMatch,
    Slot,
    Tokens,
)
from .endpoint import ROLE_LABEL, Endpoint, Endpoints, Pod, PoolState, Reading
from .flow import (
    FairnessPolicy,
    FlowHead,
    Hold,
    HoldPolicy,
    OrderingPolicy,
    SaturationDetector,
    UsageLimitPolicy,
)
from .instruments import Metric
from .params import Duration, Params
from .plugin import Host, Plugin
from .request import Answered, Media, Prompt, Rejected, Request, Response, Usage
from .rewrites import RewriteRule
from .roles import (
    Discovery,
    Extractor,
    Filter,
    Parser,
    Picker,
    Producer,
    ProfileHandler,
    Scorer,
    Source,
    Syncer,
)
from .scores import Scores
from .selector import LabelSelector, SelectorText
from .tls import ClientTls

__all__ = [
    "IN_FLIGHT_LOAD",
    "LATENCY",
    "PREFIX_MATCH",
    "ROLE_LABEL",
    "SESSION_ID",
    "TOKENS",
    "Answered",
    "BoundedReader",
    "CacheTiers",
    "ClientTls",
    "ConfigError",
    "Discovery",
    "Duration",
    "Endpoint",
    "Endpoints",
    "Extractor",
    "FairnessPolicy",
    "Filter",
    "FlowHead",
    "Hold",
    "HoldPolicy",
    "Host",
    "InFlightLoad",
    "Key",
    "LabelSelector",
    "LatencyPrediction",
    "Media",
    "Metric",
    "Notices",
    "OrderingPolicy",
    "Params",
    "Parser",
    "Picker",
    "Plugin",
    "Pod",
    "PoolState",
    "PrefixMatch",
    "Producer",
    "ProfileHandler",
    "Prompt",
    "Reading",
    "Rejected",
    "Request",
    "Response",
    "RewriteRule",
    "SaturationDetector",
    "Scorer",
    "Scores",
    "SelectorText",
    "Slot",
    "Source",
    "Syncer",
    "Tokens",
    "Usage",
    "UsageLimitPolicy",
    "WatchedFile",
    "read_secret",
]
