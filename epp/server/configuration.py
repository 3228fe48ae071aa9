"""The config that the flags name, with what the flags add to it."""

from pathlib import Path

from epp.base.usage import UsageError
from epp.config import defaults
from epp.config.load import DEFAULT_FILE, LoadedConfig, load_config_file, load_config_text
from epp.config.schema import PluginEntry

from .settings import Settings


def load(settings: Settings, file_text: str) -> LoadedConfig:
    """`file_text` is the content of --config-file, if there is one. It blocks."""
    old_flags = settings.plugin_flags()
    if path := settings.config_file:
        loaded = load_config_text(file_text, str(path), path.parent, old_flags)
    elif settings.config_text:
        loaded = load_config_text(settings.config_text, "--config-text", None, old_flags)
    else:
        loaded = load_config_file(DEFAULT_FILE, old_flags)
    if settings.endpoints or loaded.config.data_layer.discovery or not settings.pool_name:
        for kind in defaults.WITHOUT_INFERENCE_POOL:
            _add_unless_declared(loaded, kind)
    if settings.hold_sessions:
        _add_unless_declared(loaded, "session-hold-policy")
    if trace := settings.record_trace:
        _check_writable("--record-trace", trace)
        _add_plugin(loaded, "trace-recorder", path=str(trace))
    if log := settings.access_log:
        if not settings.logs_to_stdout:
            _check_writable("--access-log", log)
        _add_plugin(loaded, "access-log", path=str(log))
    return loaded


def _check_writable(flag: str, path: Path) -> None:
    try:
        path.open("ab").close()
    except OSError as error:
        raise UsageError(f"{flag}: {error}; name a writable file") from None


def _add_unless_declared(loaded: LoadedConfig, kind: str) -> None:
    if all(kind not in (plugin.type, plugin.name) for plugin in loaded.config.plugins):
        _add_plugin(loaded, kind)


def _add_plugin(loaded: LoadedConfig, kind: str, **parameters: str) -> None:
    plugins = [*loaded.config.plugins, PluginEntry(type=kind, parameters=parameters)]
    loaded.config = loaded.config.model_copy(update={"plugins": plugins})
