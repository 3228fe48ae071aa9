"""Every internal name that tests use, so that moving a module changes this file alone."""

from epp.admin.explanation import brief, full
from epp.admin.exposition import Exposition
from epp.admin.history import History
from epp.admin.loop_lag import LoopLagMonitor
from epp.admin.old_names import OLD_NAMES
from epp.admin.reload_state import ReloadState
from epp.admin.status import Status
from epp.admin.web import application
from epp.api.endpoint import Access, Health, Metrics
from epp.api.instruments import Series
from epp.base.usage import UsageError, flag
from epp.cli import local
from epp.cli.commands import COMMANDS, check, flags_class, plugins, probe, schema, simulate
from epp.cli.commands import run as run_command
from epp.cli.commands.check import CheckFlags
from epp.cli.commands.demo import DemoFlags
from epp.cli.commands.envoy_config import EnvoyConfigFlags
from epp.cli.commands.explain import ExplainFlags
from epp.cli.commands.probe import ProbeFlags
from epp.cli.commands.serve import ServeFlags
from epp.cli.commands.simulate import POLICIES, SimulateFlags
from epp.cli.commands.up import UpFlags
from epp.cli.flags import Flags
from epp.config.load import (
    API_VERSION,
    DEFAULT_FILE,
    OLD_API_VERSION,
    load_config_file,
    load_config_text,
)
from epp.config.schema import PickerConfig
from epp.core.flow.throttle import LARGE_BODY
from epp.core.loading.builder import build_pipeline
from epp.core.loading.registry import installed, params_model, plugin_class
from epp.core.metrics.names import IDLE_SECONDS, MAX_COMBINATIONS, MAX_FLOWS, MAX_REFUSED
from epp.core.metrics.shadow import ShadowTally
from epp.core.pool import discovery
from epp.core.pool.budget import LONGEST_PAUSE
from epp.core.pool.discovery import DiscoveryFollower
from epp.core.pool.endpoints import Pool, within
from epp.core.pool.scraper import RETRY_AFTER, TIMEOUT, Scraper
from epp.core.replicas.events import MAX_MESSAGE_BYTES, MAX_UNSENT
from epp.core.request.deciding import with_fallbacks
from epp.core.request.flight import Flight
from epp.core.request.json_field import MAX_KEYS, with_field
from epp.core.request.reading import read as read_request
from epp.core.runner import PipelineRunner
from epp.core.runtime import Runtime
from epp.core.scheduling import decisions
from epp.envoy import process
from epp.envoy.bootstrap import Bootstrap
from epp.envoy.hosts import POOL_CLUSTER, load_assignment, socket_address, write_hosts
from epp.envoy.process import EnvoyError, find_envoy, running_envoy
from epp.envoy.typed import extension, typed
from epp.extproc import ext_proc_pb2, messages, overload
from epp.extproc.budget import BodyBudget
from epp.extproc.endings import EndingReports
from epp.extproc.events import MAX_EVENT_BYTES, EventStream
from epp.extproc.messages import unchanged
from epp.extproc.options import Options
from epp.extproc.renaming import Renamer
from epp.extproc.service import PROCESS, SERVICE, ExtProcService
from epp.extproc.tls import self_signed
from epp.extproc.transports import grpcio as grpcio_call
from epp.extproc.transports import http2
from epp.extproc.transports import relay as relays
from epp.extproc.transports.authority import AuthorityFilter
from epp.extproc.transports.framing import Deframer, frame
from epp.extproc.transports.grpcio import Call
from epp.extproc.transports.http2 import Connection
from epp.extproc.transports.server import GrpcServer
from epp.extproc.usage import MAX_JSON_BYTES, JsonUsage
from epp.files import watched
from epp.files.documents import parse_documents
from epp.files.validation import models_in
from epp.kube import access, client, kubeconfig, watch
from epp.kube.client import ApiError, connect
from epp.kube.credentials import NoCluster
from epp.kube.discovery import PODS, POOLS, ClusterPool
from epp.kube.lease import Election
from epp.kube.objects import read_objective, read_pod
from epp.server import configuration, log_writer, logs, tracing
from epp.server.app import running
from epp.server.certificates import metrics_certificate
from epp.server.effective import effective_yaml, public_yaml
from epp.server.reload import Reloader
from epp.server.static_endpoints import parse_endpoint
from epp.sim.calibration.fit import fit, held_out_errors
from epp.sim.calibration.gauges import read_gauges
from epp.sim.calibration.plan import Limits, Refused, measure
from epp.sim.calibration.timings import send_to_engine
from epp.sim.clock import run_in_virtual_time
from epp.sim.engine import Engine, EngineModel, Job
from epp.sim.engine_file import read_engine_file
from epp.sim.fleet import Fleet
from epp.sim.looping import looped
from epp.sim.replay import replay
from epp.sim.results import NothingServed
from epp.sim.scenario import Scenario, Slo
from epp.sim.search import find_rate, find_replicas, highest_rate
from epp.sim.server import MODEL_NAME, ModelServer, running_server
from epp.sim.sessions import ClosedLoop, half_of
from epp.sim.trace import TraceRequest, arrival_times, read_trace
from epp.sim.traffic import Tally, chat_traffic
from epp.sim.workloads import WORKLOADS, agents
from epp_plugins.datalayer import dcgm, redis_syncer
from epp_plugins.datalayer.metrics.page import Family
from epp_plugins.datalayer.model_router.catalog import MISSED_FOR
from epp_plugins.datalayer.model_router.lists import MAX_MODELS
from epp_plugins.datalayer.model_router.on_demand import BUSY
from epp_plugins.requestcontrol.access_log import line_file
from epp_plugins.requestcontrol.latency.model import LatencyModel, Line, Server
from epp_plugins.requestcontrol.prefix.blocks import growing_chain
from epp_plugins.requestcontrol.prefix.mirror import Mirror
from epp_plugins.requestcontrol.prefix.precise import feed
from epp_plugins.requestcontrol.prefix.precise.asking import get
from epp_plugins.requestcontrol.prefix.precise.events import Malformed, decode_batch, decode_event
from epp_plugins.requestcontrol.prefix.precise.index import Index
from epp_plugins.requestcontrol.prefix.precise.intake import Intake
from epp_plugins.requestcontrol.prefix.precise.metrics import IndexMetrics
from epp_plugins.requestcontrol.prefix.precise.params import PodDiscovery
from epp_plugins.requestcontrol.prefix.precise.sources import Directory, Ports
from epp_plugins.requestcontrol.prefix.sessions import Sessions
from epp_plugins.requestcontrol.tokens import engines
from epp_plugins.requestcontrol.tokens.params import Vllm
from epp_plugins.requestcontrol.tokens.producer import MAX_MEDIA_TOKENS
from epp_plugins.requestcontrol.tokens.routes import NoTokens, Question
from epp_plugins.scheduling import session_bindings
