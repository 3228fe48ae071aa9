"""`epp check` and `epp schema`."""

import io
import json
import os
import subprocess
from textwrap import indent

import pytest
import yaml
from jsonschema import Draft202012Validator
from pydantic import Field, SecretStr

from epp.api import Params, Plugin
from tests.cli.commands import EPP
from tests.support.internals import (
    DEFAULT_FILE,
    plugins,
    run_command,
)
from tests.support.plugins import config_text, entry

HEAD = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\n"
BAD = HEAD + "plugins:\n- type: que-scorer\n"
OLD = """\
apiVersion: inference.networking.x-k8s.io/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
- type: prefill-header-handler
- type: kv-cache-scorer
- {type: prefix-cache-scorer, parameters: {hashBlockSize: 256}}
- {type: by-label-selector, parameters: {matchLabels: {version: 1.10, spot: no}}}
- {type: pd-profile-handler, parameters: {threshold: 100}}
saturationDetector: {metricsStalenessThreshold: 1500ms}
schedulingProfiles:
- {name: prefill, plugins: [{pluginRef: kv-cache-scorer, weight: 2}]}
- {name: decode, plugins: [{pluginRef: by-label-selector}, {pluginRef: prefix-cache-scorer}]}
"""
CONFIG_MAP = "kind: ConfigMap\ndata:\n  other: 'a: b'\n  epp.yaml: |\n" + indent(BAD, "    ")


class VaultParams(Params):
    token: str = Field(default_factory=lambda: os.environ["VAULT_TOKEN"])
    password: SecretStr = SecretStr("built in")


class Vault(Plugin):
    params: VaultParams


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(text, *flags):
        (tmp_path / "c.yaml").write_text(text)
        return run_command("check", [*flags, "c.yaml"]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "text",
    [
        BAD,
        CONFIG_MAP,
        f"kind: Service\n---\n{CONFIG_MAP}---\nkind: Role\n",
        "kind: List\nitems:\n-\n" + indent(CONFIG_MAP, "  "),
        "containers:\n- args:\n  - --config-text\n  - |\n" + indent(BAD, "    "),
        "containers:\n- args:\n  - |-\n" + indent("--config-text=" + BAD, "    "),
        "epp:\n  pluginsCustomConfig:\n    c.yaml: | # ours\n\n" + indent(BAD, " " * 6),
        "config:\n  inline:\n" + indent(BAD, "    "),
    ],
)
def test_a_config_is_found_and_its_error_has_the_line_of_the_file(run, text):
    line = text[: text.index("que-scorer")].count("\n") + 1
    status, out, _ = run(text)
    assert status == 1
    assert out.splitlines() == [
        f"error: c.yaml:{line}: plugins[0].type: unknown plugin type que-scorer; "
        "did you mean queue-scorer?",
        "c.yaml: failed",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"kind: ConfigMap\ndata:\n  c: {json.dumps(BAD)}\n", "c.yaml:3 (text):4: plugins[0]"),
        (CONFIG_MAP + "    - {\n", "is not valid YAML"),
        ("kind: Service\n", "holds nothing of the kind EndpointPickerConfig"),
        ("apiVersion: llm-d.ai/v1\nplugins: []\n", "kind: is required"),
    ],
)
def test_what_cannot_be_checked_fails(run, text, message):
    status, out, _ = run(text)
    assert status == 1
    assert message in out


def test_json_has_an_entry_for_each_file_and_standard_input(tmp_path):
    (tmp_path / "bad.yaml").write_text(BAD)
    command = [EPP, "check", "--json", "-", "bad.yaml", "absent.yaml"]
    done = subprocess.run(command, input=OLD, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "")
    old, bad, absent = json.loads(done.stdout)
    assert list(old) == ["file", "ok", "errors", "warnings"]
    assert (old["file"], old["ok"], bad["ok"], absent["ok"]) == ("-", True, False, False)
    assert any(w.startswith("<stdin>:6: plugins[1].type: kv-cache") for w in old["warnings"])
    assert bad["errors"][0].startswith("bad.yaml:4:")
    assert "cannot be read" in absent["errors"][0]


def test_empty_input_is_not_ok(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    assert run_command("check", ["-"]) == 1
    assert "did the command before fail?" in capsys.readouterr().out


def test_accents_survive_an_ascii_locale():
    def run(text, *flags):
        env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
        command = [EPP, "check", *flags, "-"]
        return subprocess.run(command, input=text.encode(), capture_output=True, env=env).stdout

    printed = run(HEAD + "plugins: [{type: queue-scorer, name: Zoë}]", "--print")
    assert yaml.safe_load(printed)["plugins"][0]["name"] == "Zoë"
    assert b"unknown plugin type Zo" in run(HEAD + "plugins: [{type: Zoë}]")


def test_what_is_printed_prints_itself_without_warnings(run):
    status, printed, said = run(OLD, "--print")
    assert status == 0
    assert "warning" in said
    assert "version: '1.10'" in printed
    assert run(printed, "--print") == (0, printed, "c.yaml: ok\n")


def test_only_secrets_from_the_file_are_printed(run, monkeypatch):
    monkeypatch.setenv("VAULT_TOKEN", "from the environment")
    kind = f"{__name__}:Vault"
    _, printed, _ = run(config_text(entry(kind, "a"), entry(kind, "b", password="mine")), "--print")
    first, second, *_ = yaml.safe_load(printed)["plugins"]
    assert (first.get("parameters"), second["parameters"]) == (None, {"password": "mine"})


def test_the_schema_takes_our_configs_and_finds_mistakes(run, capsys):
    run_command("schema", [])
    described = json.loads(capsys.readouterr().out)
    Draft202012Validator.check_schema(described)
    validator = Draft202012Validator(described)
    for text in DEFAULT_FILE.read_text(), run(OLD, "--print")[1], config_text("mine:Scorer"):
        validator.validate(yaml.safe_load(text))
    for text in (
        BAD,
        HEAD + "plugin: []",
        config_text(entry("random-picker", maxNumOfEndpoints="many")),
        config_text(entry("random-picker", threshold=1)),
    ):
        assert not validator.is_valid(yaml.safe_load(text))


def test_plugins_says_what_an_old_type_becomes():
    assert "becomes disagg-profile-handler" in plugins.details("pd-profile-handler")
