"""Sets up OpenTelemetry from the OTEL_* variables. Without an exporter, none of it is imported."""

import logging
import os
import threading
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from epp.extproc.spans import Spans

log = logging.getLogger(__name__)
SERVICE_NAME = "llm-d-epp"
FLUSH_TIMEOUT = 5.0
_DEFAULTS = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.1"}


def start(stack: AsyncExitStack) -> "Spans | None":
    """Closing `stack` sends the last spans. A mistake here costs the traces, never the traffic."""
    try:
        exporters = named_exporters()
        return _spans(exporters, stack) if exporters else None
    except ImportError as error:
        log.warning("no traces are made: install epp with its otel extra (%s)", error)
    except Exception as error:
        log.warning("no traces are made: %s; correct the OTEL_* variables", error)
    return None


def _otlp(name: str) -> str:
    get = os.environ.get
    return get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or get(f"OTEL_EXPORTER_OTLP_{name}", "")


def named_exporters() -> set[str]:
    """Those that the variables ask for. Raises ValueError for one that there is not."""
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return set()
    named = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "")
    names = {name.strip().lower() for name in named.split(",")} - {"", "none"}
    if unknown := names - {"otlp", "console"}:
        raise ValueError(f"the exporter must be otlp or console, not {min(unknown)}")
    if "otlp" in names and _otlp("PROTOCOL") not in ("", "grpc"):
        raise ValueError(f"the OTLP protocol must be grpc, not {_otlp('PROTOCOL')}")
    return names


def _spans(exporters: set[str], stack: AsyncExitStack) -> "Spans":
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    from epp.extproc.spans import Spans

    for name, default in _DEFAULTS.items():
        os.environ[name] = os.environ.get(name) or default
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": SERVICE_NAME}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for name in exporters:
        exporter = OTLPSpanExporter() if name == "otlp" else ConsoleSpanExporter()
        provider.add_span_processor(BatchSpanProcessor(exporter))

    def flush() -> None:
        # In a thread, so that a collector that is down cannot hold up the exit.
        thread = threading.Thread(target=provider.shutdown, daemon=True)
        thread.start()
        thread.join(FLUSH_TIMEOUT)

    stack.callback(flush)
    log.info("sending traces to %s", " and ".join(sorted(exporters)))
    return Spans(provider.get_tracer("epp"))
