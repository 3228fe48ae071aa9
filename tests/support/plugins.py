"""Plugins and pipelines built as a config builds them, and made-up things to feed them."""

import json
from random import Random

from epp import testing
from tests.support.internals import (
    PipelineRunner,
    Runtime,
    Scraper,
    build_pipeline,
    load_config_text,
)

HEAD = {"apiVersion": "llm-d.ai/v1alpha1", "kind": "EndpointPickerConfig"}
make, endpoint, request = testing.make_plugin, testing.make_endpoint, testing.make_request
_COSTLY = """
import time
from epp.api import Plugin

class Costly(Plugin):
    def on_chunk(self, request, response, chunk):
        done = time.{clock}() + {seconds}
        while time.{clock}() < done:
            pass
"""


def config_text(*plugins, **sections):
    """A plugin is its type, or a whole entry."""
    entries = [{"type": p} if isinstance(p, str) else p for p in plugins]
    return json.dumps({**HEAD, "plugins": entries, **sections}, indent=1)


def entry(kind, name=None, **parameters):
    return {"type": kind, "name": name or kind, "parameters": parameters}


def costly_chunks(directory, seconds, clock):
    """A config whose plugin spins on each chunk, for `seconds` by that clock of `time`'s."""
    (directory / "costly.py").write_text(_COSTLY.format(seconds=seconds, clock=clock))
    return config_text("costly:Costly")


def written(producer, key, asked):
    """What a producer has written for a request."""
    return producer.host.writes(key).get(asked)


def kept(runtime, kind):
    """The one object of a class that the plugins keep across reloads."""
    (found,) = (each for each in runtime.kept.values() if isinstance(each, kind))
    return found


def pipeline(*plugins, runtime=None, **sections):
    loaded = load_config_text(config_text(*plugins, **sections), "test.yaml")
    return build_pipeline(loaded, runtime or Runtime(random=Random(1)))


def warnings_of(*plugins):
    """What `epp check` would warn of in a config of these plugins."""
    loaded = load_config_text(config_text(*plugins), "test.yaml")
    build_pipeline(loaded, Runtime())
    return [warning.message for warning in loaded.report.warnings]


def started_runner(runtime, built):
    """A runner of this pipeline, with its plugins at work. Make it on the event loop."""
    runner = PipelineRunner(runtime, built)
    runner.start()
    return runner


def scraper_of(runtime, tick, **options):
    """A scraper that follows this runtime's pool."""
    scraper = Scraper(runtime.pool, runtime.now, runtime.telemetry, tick, **options)
    runtime.pool.listeners.append(scraper.pool_changed)
    return scraper
