"""Turns a config into a pipeline, with the Go picker's defaults and checks."""

import logging
from typing import Any

from epp import api
from epp.config import defaults, schema
from epp.config.load import DEFAULT_FILE, LoadedConfig, load_config_file
from epp.files.validation import KeyPath

from ..pool.scraper import Sources
from ..replicas.sync import Link
from ..runtime import Runtime
from ..scheduling.pipeline import Hooks, ParserSteps, Pipeline
from ..scheduling.profile import Profile
from .catalog import Catalog
from .flow import build_flow_policy

log = logging.getLogger(__name__)
_Members = list[tuple[api.Plugin, float]]
"""A profile's plugins, each with its weight."""
_QUEUE_POLICIES = (api.UsageLimitPolicy, api.FairnessPolicy, api.OrderingPolicy)
_DEFAULT_POLICY = load_config_file(DEFAULT_FILE).config.plugins


def build_pipeline(loaded: LoadedConfig, runtime: Runtime) -> Pipeline:
    """Raises `ConfigError` with every problem. Warnings are left in `loaded.report`."""
    return _Builder(loaded, runtime).build()


class _Builder:
    """One pipeline being built. It goes on after an error, so that all are reported at once."""

    def __init__(self, loaded: LoadedConfig, runtime: Runtime) -> None:
        self.config = loaded.config
        self.report = loaded.report
        self.detector_filters = loaded.detector_filters
        self.telemetry = runtime.telemetry
        self.catalog = Catalog(loaded, runtime)
        for kind in defaults.ALWAYS:
            if all(plugin.type != kind for plugin in self.config.plugins):
                self.catalog.add_default(kind)
        found = [self.catalog.find(name, api.Plugin, ()) for name in list(self.catalog.entries)]
        self.declared = [plugin for plugin in found if plugin]
        self.all_built = all(found)
        self.default_scorers: list[api.Scorer] = []
        if self.all_built and not any(isinstance(p, api.Scorer | api.Picker) for p in found):
            self._add_default_policy()

    def _add_default_policy(self) -> None:
        """Without it, a config that says nothing of how to choose would route at random."""
        for entry in _DEFAULT_POLICY:
            name = self.catalog.add_default(entry.type, **entry.parameters)
            plugin = self.catalog.find(name, api.Plugin, ("plugins",))
            if isinstance(plugin, api.Scorer):
                self.default_scorers.append(plugin)
            elif isinstance(plugin, api.Picker):
                self.declared.append(plugin)

    def build(self) -> Pipeline:
        profiles = self._profiles()
        handler = self._handler()
        parsers = self._parsers()
        sources = self._sources()
        layer, step = self.config.data_layer, self.catalog.step
        discovery = syncer = None
        if ref := layer.discovery:
            discovery = self._use(ref.plugin_ref, api.Discovery, ("dataLayer", "discovery"))
        if name := layer.cross_replica_syncer_plugin_ref:
            at = ("dataLayer", "crossReplicaSyncerPluginRef")
            syncer = self.catalog.use(name, api.Syncer, at)
        flow = build_flow_policy(self.config, self.catalog, self.report)
        ordered = self.catalog.in_order()
        if self.report.errors or handler is None:
            raise api.ConfigError(sorted(self.report.errors))
        if self.detector_filters and not flow.queues:  # the queue does that filtering itself
            _add_last_filter(flow.detector.plugin, profiles)
        self._warn_of_unused()
        if self.default_scorers:
            message = "%s has no scorer and no picker, so the default policy is used"
            log.info(message, self.report.source)
        hooks = Hooks(ordered, self.telemetry)
        return Pipeline(
            config=self._effective(profiles, parsers, sources),
            plugins=self.catalog.built,
            hooks=hooks,
            parsers=[ParserSteps(parser, self.telemetry) for parser in parsers],
            producers=[
                step(p, "produce", "DataProducer") for p in ordered if isinstance(p, api.Producer)
            ],
            handler=step(handler, "route", "ProfilePicker"),
            profiles={name: self._profile(members) for name, members in profiles.items()},
            sources=sources,
            witnesses=[source for source, _ in sources] if self._sidelines() else [],
            discovery=discovery,
            link=self._link(syncer, hooks) if syncer else None,
            flow=flow,
            shared={slot: producer for (_, producer), slot in self.catalog.slots.items()},
            prefix_match=self._prefix_match(),
        )

    def _sidelines(self) -> bool:
        """Turning the ejector off says that no endpoint is to lose its requests, for any cause."""
        ejectors = [p for p in self.declared if p.host.type == defaults.EJECTOR]
        return any(ejector.params.model_dump()["enabled"] for ejector in ejectors)

    def _use(self, name: str, role: Any, at: KeyPath) -> Any:
        return self.catalog.use(name, role, (*at, "pluginRef"))

    def _profiles(self) -> dict[str, _Members]:
        everything = [
            schema.ProfileEntry.model_validate({"pluginRef": plugin.name})
            for plugin in self.declared
            if isinstance(plugin, api.Filter | api.Scorer | api.Picker)
        ]
        entries = self.config.scheduling_profiles or [
            schema.Profile(name="default", plugins=everything)
        ]
        profiles: dict[str, _Members] = {}
        for index, entry in enumerate(entries):
            at = ("schedulingProfiles", index)
            if entry.name in profiles:
                self.report.error((*at, "name"), f"{entry.name} is used twice; rename one")
            profiles[entry.name] = self._members(entry, at)
        return profiles

    def _members(self, entry: schema.Profile, at: KeyPath) -> _Members:
        members: _Members = []
        for index, member in enumerate(entry.plugins):
            place = (*at, "plugins", index)
            if plugin := self._use(member.plugin_ref, api.Plugin, place):
                members.append((plugin, member.weight))
                if member.weight != 1 and not isinstance(plugin, api.Scorer):
                    self.report.warn((*place, "weight"), "has no effect: only scorers have weights")
        members += [(scorer, 1) for scorer in self.default_scorers]
        pickers = [plugin.name for plugin, _ in members if isinstance(plugin, api.Picker)]
        if len(pickers) > 1:
            self.report.error(at, f"has the pickers {' and '.join(pickers)}; keep one")
        if not pickers:
            declared = next((p.name for p in self.declared if isinstance(p, api.Picker)), None)
            name = declared or self.catalog.add_default(defaults.PICKER)
            if picker := self._use(name, api.Picker, at):
                members.append((picker, 1))
        return members

    def _profile(self, members: _Members) -> Profile:
        step = self.catalog.step
        return Profile(
            [step(p, "filter", "Filter") for p, _ in members if isinstance(p, api.Filter)],
            [(step(p, "score", "Scorer"), w) for p, w in members if isinstance(p, api.Scorer)],
            next(step(p, "pick", "Picker") for p, _ in members if isinstance(p, api.Picker)),
        )

    def _handler(self) -> api.ProfileHandler | None:
        handlers = [p for p in self.declared if isinstance(p, api.ProfileHandler)]
        if len(handlers) > 1:
            names = " and ".join(handler.name for handler in handlers)
            at = self.catalog.entries[handlers[1].name].at
            self.report.error(at, f"{names} are both profile handlers; keep one")
        if handlers:
            return handlers[0]
        if len(self.catalog.profiles) == 1:
            name = self.catalog.add_default(defaults.PROFILE_HANDLER)
            return self.catalog.find(name, api.ProfileHandler, ("plugins",))
        if self.all_built:  # otherwise the plugin that failed may be the handler
            message = "several profiles need a profile handler to choose among them; declare one"
            self.report.error(("schedulingProfiles",), message)
        return None

    def _parsers(self) -> list[api.Parser]:
        names = [ref.plugin_ref for ref in self.config.request_handler.parsers]
        parsers: list[api.Parser] = []
        for index, name in enumerate(names or defaults.PARSERS):
            at = ("requestHandler", "parsers", index)
            parser = self._use(self.catalog.add_default(name, (*at, "pluginRef")), api.Parser, at)
            if parsers and not parsers[-1].paths:
                self.report.warn(at, f"has no effect after {parsers[-1].name}; list it before")
            elif parser:
                parsers.append(parser)
        if parsers:
            self._warn_of_open_paths(parsers[-1])
        return parsers

    def _warn_of_open_paths(self, last: api.Parser) -> None:
        """Operators of the Go picker list parsers to close all other paths, such as /sleep."""
        handler = self.config.request_handler
        if not last.paths and handler.unclaimed_paths == "refuse":
            text = f"has no effect: {last.name} takes every path; list the parsers without it"
            self.report.warn(("requestHandler", "unclaimedPaths"), text)
        elif last.paths and "unclaimed_paths" not in handler.model_fields_set:
            self.report.warn(
                ("requestHandler", "parsers"),
                "paths that these do not claim are forwarded, where the Go picker answers 400; "
                "set requestHandler.unclaimedPaths to refuse or forward",
            )

    def _sources(self) -> Sources:
        layer = self.config.data_layer
        entries = list(layer.sources)
        if layer.inject_defaults and all(e.plugin_ref != defaults.SOURCE for e in entries):
            default = {
                "pluginRef": self.catalog.add_default(defaults.SOURCE),
                "extractors": [{"pluginRef": self.catalog.add_default(defaults.EXTRACTOR)}],
            }
            entries.append(schema.SourceEntry.model_validate(default))
        if not entries:
            message = "nothing is scraped, so only the picker's own counts say what is loaded"
            self.report.warn(("dataLayer", "injectDefaults"), message)
        sources: dict[api.Source, list[api.Extractor]] = {}
        for index, entry in enumerate(entries):
            at = ("dataLayer", "sources", index)
            source = self._use(entry.plugin_ref, api.Source, at)
            if source in sources:
                self.report.error(at, f"{entry.plugin_ref} is listed twice; merge the entries")
            found = self._extractors(entry, at)
            if source:
                sources[source] = found
        return list(sources.items())

    def _extractors(self, entry: schema.SourceEntry, at: KeyPath) -> list[api.Extractor]:
        found: list[api.Extractor] = []
        for index, ref in enumerate(entry.extractors):
            place = (*at, "extractors", index)
            plugin = self._use(ref.plugin_ref, api.Plugin, place)
            if plugin is None or _only_follows_endpoints(plugin):
                continue
            if extractor := self._use(ref.plugin_ref, api.Extractor, place):
                if any(type(other) is type(extractor) for other in found):
                    self.report.error(place, f"is a second {extractor.host.type}; keep one")
                found.append(extractor)
        return found

    def _link(self, syncer: api.Syncer, hooks: Hooks) -> Link:
        interval = self.config.data_layer.cross_replica_sync_interval or defaults.SYNC_INTERVAL
        timeout = self.config.data_layer.cross_replica_publish_timeout or defaults.SYNC_TIMEOUT
        return Link(syncer, interval, timeout, hooks.share_load, hooks.peer_load, hooks.peer_event)

    def _warn_of_unused(self) -> None:
        places = {
            (api.Filter, api.Scorer, api.Picker): "a profile",
            (api.Parser,): "requestHandler.parsers",
            _QUEUE_POLICIES: "flowControl, with featureGates: [flowControl]",
            (api.Source, api.Extractor): "dataLayer.sources",
            (api.Discovery,): "dataLayer.discovery",
            (api.Syncer,): "dataLayer.crossReplicaSyncerPluginRef",
        }
        read = {name for inputs in self.catalog.inputs.values() for name in inputs}
        for plugin in self.declared:
            at = self.catalog.entries[plugin.name].at
            if plugin._if_unread and plugin.name not in read:
                self.report.warn(at, f"{plugin.name} is not used; {plugin._if_unread}")
            if plugin.name in self.catalog.used or isinstance(plugin, api.Producer):
                continue
            for roles, place in places.items():
                if isinstance(plugin, roles):
                    self.report.warn(at, f"{plugin.name} is not used; list it in {place}")

    def _prefix_match(self) -> api.Slot[api.PrefixMatch]:
        names = [name for key, name in self.catalog.written if key is api.PREFIX_MATCH]
        default = api.PREFIX_MATCH.default_producer
        return self.catalog.slot(
            api.PREFIX_MATCH, names[0] if names and default not in names else default
        )

    def _effective(
        self, profiles: dict[str, _Members], parsers: list[api.Parser], sources: Sources
    ) -> schema.PickerConfig:
        def ref(plugin: api.Plugin, **more: Any) -> dict[str, Any]:
            return {"pluginRef": plugin.name, **more}

        data = self.config.model_dump(by_alias=True, exclude_none=True)
        data["plugins"] = []
        for name, entry in self.catalog.entries.items():
            params = self.catalog.built[name].params
            given = params.model_dump(mode="json", by_alias=True, exclude_none=True)
            data["plugins"].append({"type": entry.type, "name": name, "parameters": given})
        data["schedulingProfiles"] = [
            {"name": name, "plugins": [ref(plugin, weight=weight) for plugin, weight in members]}
            for name, members in profiles.items()
        ]
        data["requestHandler"]["parsers"] = [ref(parser) for parser in parsers]
        data["dataLayer"]["sources"] = [
            ref(source, extractors=[ref(e) for e in extractors]) for source, extractors in sources
        ]
        return schema.PickerConfig.model_validate(data)


def _add_last_filter(detector: api.Plugin, profiles: dict[str, _Members]) -> None:
    """The default policy is left alone: it weighs a queue against a cache hit for itself."""
    default_types = {entry.type for entry in _DEFAULT_POLICY}
    for members in profiles.values() if isinstance(detector, api.Filter) else ():
        scorers = {plugin.host.type for plugin, _ in members if isinstance(plugin, api.Scorer)}
        if scorers.isdisjoint(default_types) and all(p is not detector for p, _ in members):
            members.append((detector, 1))


def _only_follows_endpoints(plugin: api.Plugin) -> bool:
    """The Go picker lists these as extractors. Here their hooks are called, listed or not."""
    follows = type(plugin).on_endpoint_added is not api.Plugin.on_endpoint_added
    return follows and not isinstance(plugin, api.Extractor)
