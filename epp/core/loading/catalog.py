"""Creates a config's plugins, each after those it depends on, and adds the missing ones."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import count
from typing import Any, TypeVar, cast

from epp.api import Endpoint, Endpoints, Key, Metric, Params, Plugin, RewriteRule, Slot
from epp.api.endpoint import State
from epp.config.defaults import STAND_INS
from epp.config.load import LoadedConfig
from epp.files.validation import KeyPath, suggest

from ..replicas.wire import plugin_name
from ..runtime import Runtime
from ..steps import Step
from .contract import OWN_INIT, check_class, never_called
from .registry import UnknownType, params_model, plugin_class

T = TypeVar("T")


class AlreadyReported(Exception):
    """A plugin could not be built, and the report says why."""


@dataclass
class _Entry:
    """A plugin that is declared, and the places in the config that its errors point to."""

    type: str
    at: KeyPath
    type_at: KeyPath
    parameters: dict[str, Any] = field(default_factory=dict)


class Catalog:
    """The plugins of one config, by name. Each is built when it is first asked for."""

    def __init__(self, loaded: LoadedConfig, runtime: Runtime) -> None:
        self.runtime = runtime
        self.profiles = [p.name for p in loaded.config.scheduling_profiles] or ["default"]
        self.directory = loaded.directory
        self.built: dict[str, Plugin] = {}
        self.slots: dict[tuple[Key[Any], str], Slot[Any]] = {}
        self.written: list[tuple[Key[Any], str]] = []
        self.inputs: dict[str, list[str]] = {}
        """For each plugin, the producers it reads."""
        self.used: set[str] = set()
        """Plugins that the config or another plugin refers to."""
        self.entries: dict[str, _Entry] = {}
        self._loaded = loaded
        self._report = loaded.report
        self._building: list[str] = []
        self._failed: set[str] = set()
        for index, entry in enumerate(loaded.config.plugins):
            name = entry.name or entry.type
            if name in self.entries:
                self._report.error(
                    ("plugins", index, "name" if entry.name else "type"),
                    f"another plugin is already called {name}; give each its own name",
                )
            else:
                at = ("plugins", index)
                self.entries[name] = _Entry(entry.type, at, (*at, "type"), entry.parameters)

    def add_default(self, kind: str, at: KeyPath = (), **parameters: Any) -> str:
        """Declare a plugin named after its type, unless that name is taken."""
        self.entries.setdefault(kind, _Entry(kind, at, at, parameters))
        return kind

    def producer_of(self, key: Key[Any]) -> str:
        """The plugin that a reader gets if it names none."""
        default = key.default_producer
        found = [name for name, e in self.entries.items() if e.type == STAND_INS.get(default)]
        return found[0] if len(found) == 1 and default not in self.entries else default

    def find(self, name: str, role: Callable[..., T], at: KeyPath) -> T | None:
        """The plugin, or None with the reason reported at `at`."""
        try:
            return self.require(name, role)
        except ValueError as error:
            self._report.error(at, str(error))
        except AlreadyReported:
            pass
        return None

    def use(self, name: str, role: Callable[..., T], at: KeyPath) -> T | None:
        """As `find`, for a reference in the config."""
        self.used.add(name)
        return self.find(name, role, at)

    def step(self, plugin: Plugin, method: str, point: str) -> Step:
        return Step(plugin, method, point, self.runtime.telemetry)

    def require(self, name: str, role: Callable[..., T]) -> T:
        if name in self._loaded.rejected:
            raise AlreadyReported
        if name not in self.entries:
            raise ValueError(
                f"no plugin is called {name}: declare it under plugins, or correct the name; "
                + suggest(name, self.entries)
            )
        if name in self._building:
            circle = " -> ".join([*self._building[self._building.index(name) :], name])
            raise ValueError(f"plugins refer to each other in a circle ({circle}); break it")
        if name not in self.built and name not in self._failed:
            self._build(name)
        if name in self._failed:
            raise AlreadyReported
        if not isinstance(self.built[name], cast(type, role)):
            raise ValueError(f"{name} is not of the role {role.__name__}; name a plugin that is")
        return cast(T, self.built[name])

    def slot(self, key: Key[T], producer: str) -> Slot[T]:
        return self.slots.setdefault((key, producer), Slot())

    def in_order(self) -> list[Plugin]:
        """Every plugin, after the producers it reads."""
        graph = {n: [i for i in self.inputs.get(n, ()) if i in self.built] for n in self.built}
        try:
            return [self.built[name] for name in TopologicalSorter(graph).static_order()]
        except CycleError as error:
            circle = " -> ".join(error.args[1])
            self._report.error(("plugins",), f"producers need each other ({circle}); break it")
            return []

    def _build(self, name: str) -> None:
        entry = self.entries[name]
        at = (*entry.at, "parameters")
        self._building.append(name)
        try:
            cls = plugin_class(entry.type, self.directory)
            check_class(cls)
            for warning in never_called(cls):
                self._report.warn(entry.at, f"{name}: {warning}")
            model, given = params_model(cls), entry.parameters
            built_in = cls.__module__.startswith("epp_plugins.")
            if given and model is Params and not built_in and not self._loaded.lenient:
                raise ValueError(
                    "its class takes none; remove them, or annotate params: YourParams"
                )
            if given and not model.model_fields and built_in:
                self._report.warn(at, f"{entry.type} takes none; remove {', '.join(given)}")
                given = {}
            params = self._report.validate(model, given, at, lenient=self._loaded.lenient)
            if params is not None:
                host = _Host(self, name, entry.type)
                with self._reporting(host.log, entry.at):
                    plugin = cls(name, params, host)
                if not hasattr(plugin, "host"):
                    raise ValueError(OWN_INIT)
                self.built[name] = plugin
        except UnknownType as error:
            self._report.error(entry.type_at, str(error))
        except ValueError as error:
            self._report.error(at if entry.parameters else entry.at, f"{name}: {error}")
        except AlreadyReported:
            pass
        except (Exception, SystemExit) as error:
            self._report.error(entry.at, f"{name} failed to start: {type(error).__name__}: {error}")
        self._building.pop()
        if name not in self.built:
            self._failed.add(name)

    @contextmanager
    def _reporting(self, log: logging.Logger, at: KeyPath) -> Iterator[None]:
        """What a plugin warns of in `setup` is about its config, so it goes in the report."""

        def divert(record: logging.LogRecord) -> bool:
            if record.levelno == logging.WARNING:
                self._report.warn(at, record.getMessage())
            return record.levelno != logging.WARNING

        log.addFilter(divert)
        try:
            yield
        finally:
            log.removeFilter(divert)


class _Host:
    """`epp.api.Host`, for one plugin."""

    def __init__(self, catalog: Catalog, name: str, kind: str) -> None:
        self._catalog = catalog
        self._runtime = catalog.runtime
        self._name = name
        self._kept = count()
        self.type = kind
        self.log = logging.getLogger(f"epp.plugin.{name}")
        self.random = catalog.runtime.random
        self.now = catalog.runtime.now
        self.fresh_since = catalog.runtime.pool.fresh_since
        self.watch_pods = catalog.runtime.pods.watch
        self.profiles: Sequence[str] = catalog.profiles
        self.directory = catalog.directory

    @property
    def endpoints(self) -> Endpoints:
        return self._runtime.pool.endpoints

    @property
    def rewrites(self) -> Mapping[str, Sequence[RewriteRule]]:
        return self._runtime.pool.rewrites.by_name

    def reads(self, key: Key[T], producer: str = "", *, optional: bool = False) -> Slot[T]:
        catalog = self._catalog
        name = producer or catalog.producer_of(key)
        catalog.inputs.setdefault(self._name, []).append(name)
        if name == key.default_producer:
            if optional:
                return catalog.slot(key, name)
            catalog.add_default(name)
        catalog.require(name, Plugin)
        if (key, name) not in catalog.written:
            raise ValueError(f"{name} does not produce {key.name}; name a plugin that does")
        return catalog.slot(key, name)

    def writes(self, key: Key[T]) -> Slot[T]:
        self._catalog.written.append((key, self._name))
        return self._catalog.slot(key, self._name)

    def plugin(self, name: str, role: Callable[..., T]) -> T:
        self._catalog.used.add(name)
        return self._catalog.require(name, role)

    def keep(self, create: Callable[[], T]) -> T:
        key = (self._name, self.type, next(self._kept))
        if key not in self._runtime.kept:
            self._runtime.kept[key] = create()
        return cast(T, self._runtime.kept[key])

    def metric(self, metric: Metric) -> Metric:
        found = self._runtime.telemetry.add(metric)
        if (found.kind, *found.label_names) != (metric.kind, *metric.label_names):
            raise ValueError(f"{metric.name} exists with another kind or other labels; rename it")
        return found

    def set_health(self, endpoint: Endpoint, state: State, cause: str = "") -> None:
        self._runtime.pool.health.report(plugin_name(self.type, self._name), endpoint, state, cause)

    def publish(self, endpoint: Endpoint, data: object) -> None:
        self._runtime.replicas.publish(plugin_name(self.type, self._name), endpoint, data)
