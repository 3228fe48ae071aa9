"""`epp demo`: `epp up` with simulated model servers and users."""

import asyncio
import json
import logging
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from itertools import cycle, groupby, islice
from pathlib import Path
from statistics import median
from typing import Annotated

from pydantic import Field
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table

from epp.api import Duration, Endpoints
from epp.api.params import Port
from epp.core.pool import health
from epp.server import app, logs
from epp.sim.engine import EngineModel
from epp.sim.server import MODEL_NAME, SLOWDOWN, ModelServer, running_server
from epp.sim.traffic import Tally, chat_traffic

from ..flags import Flags
from .up import Gateway, UpFlags, run_gateway, running_gateway

# Slow enough to watch, and too small for one server to cache every conversation.
_ENGINE = EngineModel(block_tokens=16, blocks=4096, speed=0.25)
_MODELS = (MODEL_NAME, "simulated-code")
_REFRESH_SECONDS = 0.25
_LINE_SECONDS = 2.0


class DemoFlags(Flags):
    """Route simulated chat users through a real Envoy to simulated model servers."""

    duration: Duration = 0
    """How long to run, such as 10s. 0 runs until Ctrl-C."""
    servers: Annotated[int, Field(ge=1, le=16)] = 4
    """How many model servers to simulate. Every second one serves another model."""
    users: Annotated[int, Field(ge=0, le=200)] = 24
    """How many conversations go on at once."""
    port: Port = 0
    """The port on which Envoy takes requests. 0 takes a free one."""
    metrics_port: Port = 0
    """The port of the status page and the metrics. 0 takes a free one."""
    full_duplex: bool = False
    """Send every response chunk through the picker, as gateways do."""
    config_file: Path | None = None
    """An EndpointPickerConfig to try in place of the default."""


async def _demo(flags: DemoFlags) -> None:
    stop = app.stop_signal()
    async with AsyncExitStack() as stack:
        models = list(islice(cycle(_MODELS), flags.servers))
        servers = [
            await stack.enter_async_context(running_server(_ENGINE, name))
            for name in sorted(models)
        ]
        settings = _settings(flags, servers)
        logs.configure(settings)
        logging.getLogger("epp").setLevel(logging.WARNING)
        gateway = await stack.enter_async_context(running_gateway(settings, stop))
        print(_introduction(gateway, flags, servers), flush=True)

        tally = Tally()
        clock = asyncio.get_running_loop().time
        began = clock()
        end = began + (flags.duration or float("inf"))
        traffic = asyncio.create_task(chat_traffic(gateway.url, flags.users, tally, models))
        try:
            with (
                _printing_states(),
                _display(servers, gateway.endpoints, tally) as (show, interval),
            ):
                while not stop.done() and clock() < end:
                    await gateway.until(stop, min(interval, end - clock()))
                    show(clock() - began)
        finally:
            traffic.cancel()
            await asyncio.wait([traffic])
        if not traffic.cancelled():
            traffic.result()
        print(_summary(servers, tally, clock() - began), flush=True)


def _settings(flags: DemoFlags, servers: Sequence[ModelServer]) -> UpFlags:
    argv = [
        f"--endpoints={','.join(server.address for server in servers)}",
        f"--port={flags.port}",
        f"--metrics-port={flags.metrics_port}",
        "--response-sample-rate=1",  # so that the status page has every first token
        f"--full-duplex={flags.full_duplex}".lower(),
    ]
    if flags.config_file:
        argv.append(f"--config-file={flags.config_file}")
    return UpFlags.parse(argv, command="epp demo")


def _introduction(gateway: Gateway, flags: DemoFlags, servers: Sequence[ModelServer]) -> str:
    models = [server.model_name for server in servers]
    body = json.dumps({"model": MODEL_NAME, "messages": [{"role": "user", "content": "Hello"}]})
    # In full, since under `make demo` the other terminal has no epp on its PATH.
    program = shlex.join([sys.executable, "-m", "epp"])
    return (
        f"{flags.users} simulated users chat with {flags.servers} simulated model servers,"
        " through a real Envoy and the picker.\n"
        f"Models: {', '.join(dict.fromkeys(models))}. Each server has one, and refuses any other.\n"
        "Join in from another terminal:\n\n"
        f"  curl {gateway.url}/v1/chat/completions -H 'x-request-id: hello'"
        f" -H 'content-type: application/json' -d '{body}'\n"
        f"  {program} explain hello\n\n"
        f"{_how_to_break(servers[0], has_peer=models.count(models[0]) > 1)}\n"
        f"The status page is at {gateway.admin_url}/debug/\n"
        f"Metrics are at {gateway.admin_url}/metrics\nCtrl-C stops.\n"
    )


def _how_to_break(server: ModelServer, has_peer: bool) -> str:
    post = f"  curl -X POST http://{server.address}"
    lines = (
        "Make trouble for a server, and watch what the picker does:\n\n"
        f"{post}/break    # it answers 500, and is ejected as failing\n"
        f"{post}/slow     # it runs {SLOWDOWN} times slower, and gets less\n"
        f"{post}/repair   # it is well, and ready again within 30 s\n"
    )
    alone = "\nThat needs another server of its model to turn to: give --servers 3 or more.\n"
    return lines if has_peer else lines + alone


class _Printer(logging.Handler):
    """Prints log messages as plain lines. Those go above the live table, and not through it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"Picker: {record.getMessage()}", flush=True)


@contextmanager
def _printing_states() -> Iterator[None]:
    """Print each change of an endpoint's state. Not afterwards, when all users leave at once."""
    printer = _Printer()
    health.log.setLevel(logging.INFO)
    health.log.propagate = False
    health.log.addHandler(printer)
    try:
        yield
    finally:
        health.log.removeHandler(printer)


@contextmanager
def _display(
    servers: Sequence[ModelServer], endpoints: Endpoints, tally: Tally
) -> Iterator[tuple[Callable[[float], None], float]]:
    """A function that shows the state after so many seconds, and how often to call it."""
    if sys.stdout.isatty():
        with Live(console=Console(), auto_refresh=False) as live:

            def draw(seconds: float) -> None:
                caption = _status(tally, seconds) + _faults(servers)
                live.update(_table(servers, endpoints, caption), refresh=True)

            yield draw, _REFRESH_SECONDS
    else:

        def write(seconds: float) -> None:
            spread = f"; by server {_spread(servers)}"
            print(_status(tally, seconds) + spread + _faults(servers), flush=True)

        yield write, _LINE_SECONDS


def _table(servers: Sequence[ModelServer], endpoints: Endpoints, caption: str) -> Table:
    figures = ("Requests", "Running", "Waiting", "KV use", "Cache hits")
    columns = [Column(name, justify="right") for name in figures]
    state = Column("State", min_width=len("on trial"))
    table = Table(
        "Port", "Model", state, "Share", *columns, caption=caption, box=None, padding=(0, 1, 0, 0)
    )
    states = {endpoint.address: endpoint.health.state for endpoint in endpoints}
    most = max(1, *(server.requests for server in servers))
    for server in servers:
        gauges = server.engine.gauges
        table.add_row(
            server.address.rpartition(":")[2],
            server.model_name,
            states[server.address],
            ProgressBar(
                total=most, completed=server.requests, width=6, finished_style="bar.complete"
            ),
            *map(str, (server.requests, gauges.running, gauges.waiting)),
            f"{gauges.kv_usage:.0%}",
            _percent(gauges.cached_tokens, gauges.prompt_tokens),
        )
    return table


def _status(tally: Tally, seconds: float) -> str:
    return (
        f"{seconds:.0f} s: {tally.answered} requests, {tally.failures.total()} failed,"
        f" cache hit rate {_percent(tally.cached_tokens, tally.prompt_tokens)}"
    )


def _faults(servers: Sequence[ModelServer]) -> str:
    return "".join(f"; {s.address} is {s.condition}" for s in servers if s.condition != "well")


def _summary(servers: Sequence[ModelServer], tally: Tally, seconds: float) -> str:
    causes = "".join(f" ({count} x {cause})" for cause, count in tally.failures.items())
    timings = tally.first_token_seconds
    rows = {
        "Requests": f"{tally.answered} answered, {tally.failures.total()} failed{causes}",
        "Sent to each server": _spread(servers),
        "Cache hit rate": f"{_percent(tally.cached_tokens, tally.prompt_tokens)} of prompt tokens",
        "Follow-up turns": f"{tally.follow_ups_cached} of {tally.follow_ups} found their history"
        " cached",
        "Median first token": f"{median(timings) * 1000:.0f} ms" if timings else "-",
    }
    lines = (f"  {name:<21}{value}" for name, value in rows.items())
    return "\n".join([f"\nSummary of {seconds:.0f} s, with simulated engines", *lines])


def _spread(servers: Sequence[ModelServer]) -> str:
    """As in `9 / 8 (simulated), 7 / 9 (simulated-code)`."""
    return ", ".join(
        f"{' / '.join(str(server.requests) for server in group)} ({name})"
        for name, group in groupby(servers, lambda server: server.model_name)
    )


def _percent(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def main(flags: DemoFlags) -> int:
    return run_gateway(_demo(flags))
