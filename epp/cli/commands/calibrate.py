"""`epp calibrate`: fit the simulator's engine to a real server."""

import asyncio
import os
import shlex
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from pydantic import Field

from epp.api import Duration, Endpoint
from epp.base.text import printable
from epp.base.usage import UsageError
from epp.server.access import AccessFlags, CredentialFlags, ServerAccess
from epp.server.static_endpoints import is_https, parse_endpoint
from epp.sim.calibration.client import Client, connected
from epp.sim.calibration.fit import Errors, Fit, fit, held_out_errors, repeat_differences
from epp.sim.calibration.gauges import ServerGauges
from epp.sim.calibration.plan import (
    MOST_OUTPUT_TOKENS,
    SMALLEST_CONTEXT,
    Limits,
    Measurements,
    measure,
)
from epp.sim.engine import EngineModel

from ..flags import Flags

_POOR_FIT = 0.25
_SPARE_TOKENS = 4  # a server may add a few to each prompt


class CalibrateFlags(Flags, CredentialFlags):
    """Time one idle model server, for epp simulate --engine: epp calibrate [https://]HOST:PORT.

    It keeps the server busy, and its made-up prompts push others out of the prefix cache.
    """

    model_config = Flags.model_config
    arguments_field = "calibrate_targets"
    calibrate_targets: list[str] = Field(default_factory=list)

    server_api_key_file: Path | None = None
    """A file with the server's API key."""
    model: str = ""
    """The model to ask for. The default is the only base model in /v1/models."""
    output: Path = Path("engine.yaml")
    """The file to write."""
    duration: Duration = Field(default=120, gt=0)
    """The longest time for which requests are sent. A slow server gets smaller ones."""
    max_prompt_tokens: int = Field(default=32768, ge=256, le=1 << 20)
    """The longest prompt to send, if the server's context allows it."""
    max_concurrency: int = Field(default=64, ge=2, le=512)
    """The most requests to send at once."""


@dataclass(frozen=True)
class _Run:
    """What was learned from the server."""

    subject: str
    found: Measurements
    cache_tokens: int | None


def main(flags: CalibrateFlags) -> int:
    endpoint, output = _endpoint(flags), flags.output
    # Now, so that no measuring is wasted.
    if os.path.isdir(output) or not os.access(
        output if os.path.exists(output) else output.parent, os.W_OK
    ):
        raise UsageError(f"--output: cannot write {output}; name a file in a writable directory")
    try:
        run = asyncio.run(_measure(endpoint, flags))
    except KeyboardInterrupt:
        _say("Stopped. The requests under way were given up, and no file was written.")
        raise
    for warning in run.found.warnings:
        _say(f"warning: {warning}")
    result = fit(run.found, run.cache_tokens)
    errors = held_out_errors(result, run.found.held_out)
    summary = [
        f"{run.subject}, with prompts of up to {result.longest_prompt} tokens "
        f"and up to {result.widest_batch} running at once.",
        *_error_lines(errors, repeat_differences(run.found.fitted)),
    ]
    print(summary[0], *_constant_lines(result), *summary[1:], sep="\n")
    if median(errors.total) > _POOR_FIT:
        _say(
            "warning: the model fits poorly, so simulated times will be rough. If repeats differ "
            "much too, try again when the server's machine and this one are quiet"
        )
    try:
        output.write_text(result.engine.text(summary), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--output: cannot write {output}: {error.strerror}") from None
    print(f"Wrote {output}. Use it with: epp simulate --engine {shlex.quote(str(output))}")
    return 0


def _endpoint(flags: CalibrateFlags) -> Endpoint:
    if len(flags.calibrate_targets) != 1:
        raise UsageError("name one model server: epp calibrate HOST:PORT")
    [address] = flags.calibrate_targets
    try:
        endpoint = parse_endpoint(address)
    except ValueError as error:
        raise UsageError(printable(str(error))) from None
    if flags.server_ca_file and not is_https(address):
        raise UsageError("--server-ca-file needs an address that starts with https://")
    credentials = flags.model_dump(include=set(CredentialFlags.model_fields))
    ServerAccess(AccessFlags(endpoints=[address], **credentials)).pool_changed([endpoint], [])
    return endpoint


async def _measure(endpoint: Endpoint, flags: CalibrateFlags) -> _Run:
    async with connected(endpoint) as client:
        model = await client.model(flags.model)
        subject = f"{printable(model.id)} at {client.url}"
        before = await client.gauges()
        if before.busy:
            raise UsageError(
                f"{client.url} is serving other requests, which would spoil the timings; take it "
                f"out of service, as with epp drain {endpoint.address} --wait, and try again"
            )
        room = min(filter(None, (model.context_tokens, before.cache_tokens)), default=None)
        if room is not None and room < SMALLEST_CONTEXT:
            raise UsageError(
                f"{subject} holds {room} tokens; start it with {SMALLEST_CONTEXT} or more"
            )
        limits = Limits(
            flags.duration,
            flags.max_prompt_tokens,
            flags.max_concurrency,
            model.context_tokens,
            before.cache_tokens,
        )
        _say(
            f"Sending {subject} at most {limits.most_requests} requests in at most "
            f"{limits.seconds:g} s, up to {limits.concurrency} at once. Each has up to "
            f"{limits.lengths[-1]} random tokens and asks for up to {MOST_OUTPUT_TOKENS}. "
            "Ctrl-C stops."
        )
        send = partial(client.complete, model.id)
        found = await measure(send, limits, lambda stage: _say(f"  {stage}"))
        _say(f"Sent {client.requests} requests.")
        found.warnings += await _doubts(client, before)
    return _Run(subject, found, before.cache_tokens)


async def _doubts(client: Client, before: ServerGauges) -> list[str]:
    """What may have spoiled the timings."""
    doubts = []
    try:
        after = await client.gauges()
    except UsageError:  # it may still be at work on the request that was given up
        after = ServerGauges()
    if before.prompt_tokens is None or after.prompt_tokens is None:
        doubts.append("the server's /metrics did not say whether others used it meanwhile")
    else:
        others = after.prompt_tokens - before.prompt_tokens - client.prompt_tokens
        if others > _SPARE_TOKENS * client.requests:
            doubts.append(
                f"others sent the server {others:.0f} prompt tokens meanwhile, so it may seem "
                "slower than it is; take it out of service and try again"
            )
    if client.cut_short:
        doubts.append(f"{client.cut_short} answers ended early in spite of ignore_eos")
    if before.engines > 1:
        doubts.append(
            f"{before.engines} engines share this address and its batches, so batching seems "
            "cheaper than it is; calibrate a server without data parallelism"
        )
    return doubts


def _constant_lines(result: Fit) -> list[str]:
    engine, default = result.engine, EngineModel()

    def unknown(why: str, value: int, flag: str) -> str:
        return f"unknown: {why}. The simulator takes {value}, or its {flag}"

    rows = {
        "A step": f"{engine.step_seconds * 1e3:,.2f} ms",
        "Each token in it": f"{engine.token_seconds * 1e6:,.2f} us",
        "Prefill token x context": f"{engine.prefill_context_seconds * 1e9:,.2f} ns",
        "Decode context token": f"{engine.decode_context_seconds * 1e9:,.2f} ns",
        "Each decoding request": f"{engine.decode_request_seconds * 1e6:,.2f} us more",
        "Tokens in a step": engine.max_step_tokens
        or unknown("no split prefill was seen", default.max_step_tokens, "--max-step-tokens"),
        "Requests at once": engine.max_running
        or unknown(f"{result.widest_batch} or more", default.max_running, "--max-running"),
        "Tokens in the cache": engine.cache_tokens
        or unknown("/metrics does not say", default.max_tokens, "--blocks"),
        "Outside the engine": f"{result.outside_seconds * 1e3:.1f} ms a request, not simulated",
    }
    return [f"  {name:<25}{value}" for name, value in rows.items()]


def _error_lines(errors: Errors, noise: list[float]) -> list[str]:
    def spread(shares: list[float]) -> str:
        return f"median {median(shares):.1%}, worst {max(shares):.1%}" if shares else "unknown"

    return [
        f"The error on {len(errors.total)} requests that were not fitted:",
        f"  First token              {spread(errors.first_token)}",
        f"  Time per token           {spread(errors.per_token)}",
        f"  Whole answer             {spread(errors.total)}",
        f"The server's own difference between repeats: {spread(noise)}",
    ]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
