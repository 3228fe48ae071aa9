"""The plugins of one config, arranged by phase."""

import asyncio
from collections.abc import Awaitable, Sequence, Set
from dataclasses import dataclass
from typing import Any, cast

from epp import api
from epp.config.schema import PickerConfig

from ..flow.policy import FlowPolicy
from ..metrics.telemetry import Telemetry
from ..pool.scraper import Sources
from ..replicas.sync import Link
from ..steps import BadResult, Step, start
from .profile import Avoided, NoRoom, Profile, ProfileRun, checked_endpoints, narrowed
from .screening import Screening

BEFORE_ROUTING_TIMEOUT = 0.4
_RETURNED = "what it returns is not used; set it on the slot from host.writes"


class Hooks:
    """For each hook, the plugins that override it, labelled by the Go picker's extension point."""

    def __init__(self, plugins: Sequence[api.Plugin], telemetry: Telemetry) -> None:
        def steps(method: str, point: str) -> list[Step]:
            return [
                Step(plugin, method, point, telemetry)
                for plugin in plugins
                if getattr(type(plugin), method) is not getattr(api.Plugin, method)
            ]

        self.run = steps("run", "Background")
        self.endpoint_added = steps("on_endpoint_added", "EndpointAdded")
        self.endpoint_removed = steps("on_endpoint_removed", "EndpointRemoved")
        self.request = steps("on_request", "RequestHeader")
        self.before_routing = steps("before_routing", "BeforeRouting")
        self.screen = sorted(steps("screen", "Screener"), key=lambda s: s.plugin.screens_last)
        self.admit = steps("admit", "Admission")
        self.available = steps("is_available", "Availability")
        self.routed = steps("on_routed", "PreRequest")
        self.unrouted = steps("on_unrouted", "Unrouted")
        self.response = steps("on_response", "ResponseReceived")
        self.opening = steps("on_opening", "ResponseOpening")
        self.first_token = steps("on_first_token", "FirstToken")
        self.chunk = steps("on_chunk", "ResponseStreaming")
        self.done = steps("on_done", "ResponseComplete")
        self.share_load = steps("share_load", "ShareLoad")
        self.peer_load = steps("on_peer_load", "PeerLoad")
        self.peer_event = steps("on_peer_event", "PeerEvent")


class ParserSteps:
    """A parser, with the steps that read a request and a response's usage."""

    def __init__(self, parser: api.Parser, telemetry: Telemetry) -> None:
        self.plugin = parser
        self.parse = Step(parser, "parse", "RequestParsing", telemetry)
        self.read_usage = Step(parser, "read_usage", "ResponseParsing", telemetry)


@dataclass
class Pipeline:
    """One config's plugins, built and arranged by phase. A reload makes a new one."""

    config: PickerConfig
    """The effective config: every plugin there is, with all its parameters."""
    plugins: dict[str, api.Plugin]
    hooks: Hooks
    parsers: list[ParserSteps]
    producers: list[Step]
    handler: Step
    profiles: dict[str, Profile]
    sources: Sources
    witnesses: list[api.Source]
    """The sources whose scrapes may sideline an endpoint: all, unless that is turned off."""
    discovery: api.Discovery | None
    link: Link | None
    """To the other replicas, if the config names a syncer."""
    flow: FlowPolicy
    shared: dict[api.Slot[Any], str]
    """The slots that producers fill, each with its producer's name."""
    prefix_match: api.Slot[api.PrefixMatch]

    def __post_init__(self) -> None:
        self.destination_port = cast(api.ProfileHandler, self.handler.plugin).destination_port
        self.body_fields = [name for p in self.plugins.values() for name in p.body_fields]
        claims = [
            (path, parser) for parser in self.parsers for path in parser.plugin.paths or ("",)
        ]
        self._claims = sorted(claims, key=lambda claim: -len(claim[0]))

    def parser_for(self, path: str) -> ParserSteps | None:
        return next((parser for suffix, parser in self._claims if path.endswith(suffix)), None)

    async def before_routing(self, request: api.Request) -> None:
        for step in self.hooks.before_routing:
            if (result := step.call_or_skip(request)) and isinstance(result, Awaitable):
                await _finish_in_time(step, result, BEFORE_ROUTING_TIMEOUT)

    def screen(
        self, request: api.Request, endpoints: api.Endpoints, record: Screening
    ) -> api.Endpoints:
        for step in self.hooks.screen:
            try:
                kept = narrowed(step.call(request, endpoints), endpoints)
            except api.Rejected:
                raise
            except Exception as error:
                step.failed(error)
                continue
            if kept is not endpoints:
                why = step.plugin._screens_out or f"screened out by {step.name}"
                record.survivors.append((why, kept))
            endpoints = kept
        return endpoints

    async def produce(self, request: api.Request, endpoints: api.Endpoints) -> Set[str]:
        """Returns the names of the producers that awaited."""
        awaited = set()
        for step in self.producers:
            result = step.call_or_skip(request, endpoints)
            if isinstance(result, Awaitable):
                awaited.add(step.name)
                await _finish_in_time(step, result, cast(api.Producer, step.plugin).timeout)
            elif result is not None:
                step.failed(BadResult(_RETURNED))
        return awaited

    def produce_again(
        self, request: api.Request, endpoints: api.Endpoints, awaited: Set[str]
    ) -> None:
        """After a wait. What a producer awaited, such as a tokenizer's answer, is kept."""
        for step in self.producers:
            if step.name not in awaited:
                result = step.call_or_skip(request, endpoints)
                if isinstance(result, Awaitable):
                    start(result).cancel()
                    step.failed(BadResult("it must await for a request at once, or never"))

    def is_available(self, request: api.Request, endpoint: api.Endpoint) -> bool:
        """Whether it has enough of the prompt cached for `prefer: if-available`."""
        said = [step.call_or_skip(request, endpoint) for step in self.hooks.available]
        if verdicts := [verdict for verdict in said if verdict is not None]:
            return all(verdicts)
        match = self.prefix_match.get(request)
        return bool(match and match.matched.get(endpoint))

    def schedule(
        self,
        request: api.Request,
        endpoints: api.Endpoints,
        avoided: Sequence[Avoided],
        runs: list[ProfileRun],
    ) -> api.Endpoints:
        """Return the destination, and add each profile that ran to `runs`. Nothing here awaits."""
        full: list[api.Endpoints] = []

        def run(name: str) -> api.Endpoints:
            runs.append(ProfileRun(name))
            try:
                picked = self.profiles[name].run(request, endpoints, avoided, runs[-1])
            except NoRoom as error:
                full.append(error.endpoints)
                raise
            request.picks[name] = picked
            return picked

        try:
            destination = checked_endpoints(self.handler.call(request, run))
            if not destination:
                raise BadResult("it must return at least one endpoint")
        except Exception as error:
            if not full:
                raise self.handler.fatal(error) from None
        if full:  # whatever the handler made of it
            raise NoRoom(full[0])
        return destination


async def _finish_in_time(step: Step, pending: Awaitable[None], timeout: float) -> None:
    # A task of its own, so that a plugin which ignores cancellation cannot hold the request.
    task = start(pending)
    try:
        await asyncio.wait([task], timeout=timeout)
        if not task.done() or task.cancelled():
            step.failed(BadResult(f"it did not finish within {timeout:g}s"))
        elif error := task.exception():
            step.failed(error)
        elif asyncio.iscoroutine(pending) and task.result() is not None:
            step.failed(BadResult(_RETURNED))
    finally:
        task.cancel()
