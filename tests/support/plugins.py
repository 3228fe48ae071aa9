"""Plugins and pipelines built as a config builds them, and made-up things to feed them."""

import json
from itertools import count
from random import Random

from epp.api import Endpoint, Metrics, Reading, Request
from epp.config.load import load_config_text
from epp.core.builder import build_pipeline
from epp.core.runtime import Runtime

HEAD = {"apiVersion": "llm-d.ai/v1alpha1", "kind": "EndpointPickerConfig"}
_ports = count(1024)


def config_text(*plugins, **sections):
    """A plugin is its type, or a whole entry."""
    entries = [{"type": p} if isinstance(p, str) else p for p in plugins]
    return json.dumps({**HEAD, "plugins": entries, **sections}, indent=1)


def entry(kind, name=None, **parameters):
    return {"type": kind, "name": name or kind, "parameters": parameters}


def pipeline(*plugins, runtime=None, **sections):
    loaded = load_config_text(config_text(*plugins, **sections), "test.yaml")
    return build_pipeline(loaded, runtime or Runtime(random=Random(1)))


def make(kind, **parameters):
    return pipeline(entry(kind, **parameters)).plugins[kind]


def endpoint(name="a", labels=None, in_flight=0, **gauges):
    """Takes the fields of `Reading`."""
    made = Endpoint(name, "127.0.0.1", next(_ports) % 60000 + 1, labels=labels or {})
    made.reading = Reading(**gauges)
    made.metrics = Metrics(*(gauges.get(g, 0) for g in ("waiting", "running", "kv_usage")))
    made.in_flight = in_flight
    return made


def request(**fields):
    fields.setdefault("target_model", fields.get("model", ""))
    return Request(**fields)
