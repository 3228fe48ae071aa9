"""The docs say what the code does."""

import re
import sys
from dataclasses import fields
from importlib.metadata import distribution
from pathlib import Path

import pytest
import yaml

from epp import api
from epp.api import Plugin, PoolState, Request, Response
from tests.support.exported import exported_metrics
from tests.support.internals import (
    COMMANDS,
    DEFAULT_FILE,
    OLD_NAMES,
    Flight,
    Runtime,
    ServeFlags,
    build_pipeline,
    flag,
    flags_class,
    load_config_text,
    plugins,
    run_command,
)
from tests.support.plugins import endpoint, pipeline, started_runner

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", ROOT / "plugins/README.md", *sorted(ROOT.glob("docs/*.md"))]
}
FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*"
METRIC = r"\b(?:llm_d|kvcache|inference_(?:objective|pool|extension))_\w+"
OTHER_PROGRAMS_FLAGS = {
    "--every-mode",
    "--gguf",
    "--llama-server",
    "--only",
    "--paths",
    "--picker",
    "--quick",
    "--enable-scale-out",
    "--config-path",
    "--set-file",
    "--enable-prompt-tokens-details",
    "--kv-events-config",
    "--enable-metrics",
    "--metrics",
    "--set",
    "--reuse-values",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def mentions(pattern, *pages):
    return {found for page in pages or PAGES for found in re.findall(pattern, PAGES[page])}


def first_cells(text):
    """The names in backticks in the first column of the text's tables."""
    cells = re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
    return set(re.findall(r"`(\w+)", " ".join(cells)))


def section(page, heading):
    return PAGES[page].partition(f"# {heading}\n")[2].partition("\n#")[0]


def flags_of(*commands):
    return {flag(name) for c in commands for name in c.model_fields if name != c.arguments_field}


EXAMPLES = blocks("docs/plugins.md", "python")
CONFIGS = [
    pytest.param(text, id=page)
    for page in PAGES
    for text in blocks(page, "yaml")
    if "kind: EndpointPickerConfig" in text
]


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """A directory with the docs' plugins in `my_plugins.py`, which is forgotten afterwards."""
    (tmp_path / "my_plugins.py").write_text("\n".join(EXAMPLES))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("my_plugins", None)


def test_the_table_of_plugins_is_what_the_command_prints(monkeypatch, capsys):
    built_in = distribution("epp").entry_points.select(group="epp.plugins").names
    monkeypatch.setattr(plugins, "installed", lambda: built_in)
    run_command("plugins", [])
    table = re.search(r"<!-- table.*?\n(.*)<!-- end", PAGES["plugins/README.md"], re.DOTALL)[1]
    assert table == capsys.readouterr().out, "plugins/README.md is out of date: run make table"


@pytest.mark.parametrize("source", EXAMPLES, ids=lambda text: re.findall(r"class (\w+)", text)[-1])
async def test_an_example_plugin_loads_and_sees_a_request_through(source, examples, caplog):
    (examples / "my_plugins.py").write_text(source)
    kind = "my_plugins:" + re.findall(r"class (\w+)", source)[-1]
    runtime = Runtime()
    runtime.pool.update(PoolState([endpoint("a"), endpoint("b")]))
    runner = started_runner(runtime, pipeline(kind, runtime=runtime))
    assert isinstance(runner.pipeline.plugins[kind], Plugin)

    body = b'{"model": "m", "prompt": "%b"}' % (b"word " * 200)
    flight = Flight(runner, Request(body=body, path="/v1/completions"))
    await flight.route()
    flight.respond({":status": "200"}, "", observed=False)
    flight.finish(complete=True)
    await runner.close()

    calls = runtime.telemetry.plugin_time.series
    assert any(sum(series.counts) for labels, series in calls.items() if kind in labels)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("kind", [Request, Response])
def test_the_fields_that_plugins_see_are_all_listed(kind):
    public = {field.name for field in fields(kind) if not field.name.startswith("_")}
    assert first_cells(section("docs/plugins.md", f"`{kind.__name__}`")) == public


def test_every_role_and_hook_is_listed():
    offered = [getattr(api, name) for name in api.__all__]
    roles = {role.__name__ for role in Plugin.__subclasses__() if role in offered}
    assert first_cells(section("docs/plugins.md", "Roles")) == roles

    hooks = {name for name, value in vars(Plugin).items() if callable(value) and name[0] != "_"}
    assert first_cells(section("docs/plugins.md", "Hooks").replace("`async ", "`")) == hooks


@pytest.mark.parametrize("text", CONFIGS)
def test_a_config_builds_without_warnings(text, examples):
    loaded = load_config_text(text, "example.yaml", examples)
    build_pipeline(loaded, Runtime())
    assert loaded.report.warnings == []


def test_the_default_policy_is_the_one_shown():
    shown = blocks("docs/configuration.md", "yaml")[0]
    assert yaml.safe_load(shown) == yaml.safe_load(DEFAULT_FILE.read_text())


def test_flags_that_are_mentioned_exist_and_the_pickers_are_all_listed():
    known = {"--help", "--version"} | flags_of(*map(flags_class, COMMANDS))
    assert mentions(FLAG) - known - OTHER_PROGRAMS_FLAGS == set()
    assert flags_of(ServeFlags) - mentions(FLAG, "docs/configuration.md") == set()


async def test_metrics_that_are_mentioned_exist_and_all_are_listed():
    exported = {metric.name for metric in await exported_metrics()}
    assert OLD_NAMES.keys() <= exported
    exported |= {old.name for old in OLD_NAMES.values()}

    assert mentions(METRIC) - exported == set()
    assert exported - mentions(METRIC, "docs/metrics.md") == set()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_page_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
