"""Files as editors save them, and plugins from outside the package."""

import json
import os
import subprocess
import sys

import pytest

from epp.api import ConfigError, read_secret
from tests.support.internals import Runtime, build_pipeline, kubeconfig, load_config_file
from tests.support.plugins import HEAD, config_text, endpoint, entry, request

TEXT = """\
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: queue-scorer
  name: größe
"""
KUBECONFIG = """\
current-context: zoë
contexts: [{name: zoë, context: {cluster: c}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}]
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "c.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config_file(path)

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_marked_encodings_keep_text_and_lines(load, encoding, newline):
    loaded = load(f"\ufeff{TEXT}oops: 1\n".replace("\n", newline).encode(encoding))
    assert loaded.config.plugins[0].name == "größe"
    assert [(problem.line, problem.key) for problem in loaded.report.errors] == [(6, "oops")]


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("kind", "Kind").replace("apiVersion", "apiversion"),
        TEXT.replace(" ", "\xa0"),
        TEXT.replace("\n", "\xa0\r\n"),
    ],
)
def test_as_typed_or_pasted(load, text):
    loaded = load(text)
    assert (loaded.config, loaded.report.errors) == (load(TEXT).config, [])


def test_a_no_break_space_within_a_value_stays(load):
    assert load(TEXT.replace("größe", "a\xa0b")).config.plugins[0].name == "a\xa0b"


def test_a_hopeless_file_is_refused_at_its_first_errors(load):
    plugins = "".join(f"- {{type: queue-scorer, name: scorer-{n}}}\n" for n in range(300))
    references = "".join(f"  - pluginRef: scorrer-{n}\n" for n in range(300))
    loaded = load(f"{TEXT}{plugins}schedulingProfiles:\n- name: a\n  plugins:\n{references}")
    with pytest.raises(ConfigError, match="stopped at 50 errors") as refused:
        build_pipeline(loaded, Runtime())
    assert len(refused.value.problems) == 51
    assert "no plugin is called scorrer-0" in refused.value.problems[0].message
    assert "did you mean" not in str(refused.value)  # comparing so many names is what is slow


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_secrets_and_kubeconfigs_as_windows_saves_them(tmp_path, encoding):
    path = tmp_path / "file"
    path.write_text("pass wörd\n  \n", encoding, newline="\r\n")
    assert read_secret(path) == "pass wörd"
    path.write_text(KUBECONFIG, encoding, newline="\r\n")
    assert kubeconfig.load(str(path)).server == "https://127.0.0.1:1"


@pytest.mark.parametrize(
    ("text", "cause"), [("", "has no current-context"), (KUBECONFIG + "\tx: 1", "near line 4")]
)
def test_a_bad_kubeconfig_gives_the_cause(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    with pytest.raises(kubeconfig.NoCluster, match=cause):
        kubeconfig.load(str(tmp_path / "config"))


def test_json_indented_with_tabs(load):
    text = json.dumps({**HEAD, "plugins": [{"type": "queue-scorer"}]}, indent="\t")
    assert load(text).config.plugins[0].type == "queue-scorer"


@pytest.mark.parametrize("name", ["1.10", "no", "007", "1e3", "2026-01-01", "12"])
def test_a_name_keeps_its_spelling(load, name):
    assert load(TEXT.replace("größe", name)).config.plugins[0].name == name


def test_aliases_and_merges(load):
    text = TEXT + "- &a {type: low-queue-filter, name: a}\n- {<<: *a, name: b}\n"
    merged = load(text).config.plugins[2]
    assert (merged.type, merged.name) == ("low-queue-filter", "b")


DOUBLING = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
BAD = {
    "duplicate key": (TEXT + "  name: again\n", r"c.yaml:6: name: is given twice, first on line 5"),
    "tab": (TEXT + "\tx: 1\n", "c.yaml:6: is not valid YAML"),
    "markdown": (f"```yaml\n{TEXT}```\n", "c.yaml:1: .*Markdown code block"),
    "unknown alias": (TEXT + "x: *nowhere\n", "c.yaml:6: is not valid YAML"),
    "template": (TEXT + "x: {{ .Values.x }}\n", "c.yaml:6: .*raw template"),
    "two documents": (TEXT + "---\n" + TEXT, "c.yaml:7: holds 2 YAML documents"),
    "latin-1": (TEXT.encode("latin-1"), "c.yaml:5: .*save it as UTF-8"),
    "unmarked utf-16": ("kind: x".encode("utf-16-le"), "save it as UTF-8"),
    "alias of itself": ("a: &a [*a]", "fewer YAML aliases"),
    "doubling aliases": (DOUBLING, "fewer YAML aliases"),
    "deep": ("[" * 100 + "]" * 100, "nests deeper"),
    "large": ("#" * (2 << 20), "over the limit"),
}


@pytest.mark.parametrize("case", BAD)
def test_unreadable_file(load, case):
    content, message = BAD[case]
    with pytest.raises(ConfigError, match=message):
        load(content)


PLUGIN = '''
from epp.api import Params, Scorer

class Limit(Params):
    queue_limit: int = 8
    """The queue that scores 0."""

class ShortQueue(Scorer):
    """Prefer few waiting requests."""
    params: Limit

    def score(self, request, endpoints):
        return [1 - e.metrics.waiting / self.params.queue_limit for e in endpoints]
'''


@pytest.fixture
def build(load, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mounted.py").write_text(PLUGIN)
    (tmp_path / "unfinished.py").write_text("def (")
    yield lambda plugin: build_pipeline(load(config_text(plugin)), Runtime())
    sys.modules.pop("mounted", None)


def test_a_module_beside_the_config(build):
    scorer = build(entry("mounted:ShortQueue", "own", queueLimit=4)).plugins["own"]
    assert scorer.score(request(), [endpoint(waiting=1)]) == [0.75]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("unmounted:X", "beside the config file"),
        ("unfinished:X", "SyntaxError"),
        ("mounted:Missing", "has no attribute 'Missing'"),
        ("mounted:Limit", "is not a plugin"),
        ("mounted:Scorer", "abstract"),
    ],
)
def test_a_module_that_does_not_give_a_plugin(build, kind, message):
    with pytest.raises(ConfigError, match=rf"c.yaml:\d+: plugins\[0\].*{message}"):
        build(kind)


def test_a_third_partys_entry_point(tmp_path):
    (tmp_path / "acme.py").write_text(PLUGIN)
    info = tmp_path / "acme-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[epp.plugins]\nshort-queue = acme:ShortQueue\nbroken = acme_gone:X\n"
    )
    script = """
import sys
from tests.support.internals import Runtime, build_pipeline, load_config_text, run_command

built = build_pipeline(load_config_text(sys.argv[1], "inline"), Runtime())
print(built.plugins["short-queue"].params, [m for m in sys.modules if "lora" in m])
run_command("plugins", [])
run_command("plugins", ["short-queue"])
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script, config_text(entry("short-queue", queueLimit=3))],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        text=True,
    )
    assert output.startswith("queue_limit=3 []\n")  # and only what is named was imported
    for expected in ("| Prefer few waiting", "cannot load broken", "The queue that scores 0."):
        assert expected in output
