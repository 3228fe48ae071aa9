"""`epp check` on a whole deployment."""

import json
import os
import sys
from pathlib import Path
from textwrap import indent

import pytest
import yaml

from tests.deploy.chart import helm_template
from tests.support.internals import run_command

HEAD = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\n"
CONFIG = HEAD + "plugins:\n- type: queue-scorer\n"
DISCOVERY = HEAD + (
    "plugins: [{type: file-discovery, parameters: {path: %s}}]\n"
    "dataLayer: {discovery: {pluginRef: file-discovery}}\n"
)
ARGS = ["--pool-name", "llm", "--config-file", "/config/c.yaml"]
POOL = """\
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {name: llm, labels: {tier: gold}}
spec: {selector: {matchLabels: {app: m}}, targetPorts: [{number: 8000}]}
"""
ENOUGH = "Verdict: changing the image is enough."
NOT_ENOUGH = "Verdict: changing the image is not enough. Mend the errors above first."
UNDECIDED = "Verdict: these files do not tell whether changing the image is enough."


def config_map(config=CONFIG, **more):
    blocks = (f"  {k}: |\n{indent(v, '    ')}" for k, v in {"c.yaml": config, **more}.items())
    return "kind: ConfigMap\nmetadata: {name: epp}\ndata:\n" + "".join(blocks)


def deployment(*more_args, **container):
    mounts = [{"name": "config", "mountPath": "/config"}]
    picker = {"image": "go/epp:v1", "args": [*ARGS, *more_args], "volumeMounts": mounts}
    pod = {
        "containers": [{"image": "envoy", "args": ["--config-file", "e.yaml"]}, picker | container],
        "volumes": [{"name": "config", "configMap": {"name": "epp"}}],
    }
    metadata = {"name": "epp", "namespace": "models"}
    return yaml.dump(
        {"kind": "Deployment", "metadata": metadata, "spec": {"template": {"spec": pod}}}
    )


def attached(spec, kind="InferenceObjective", version="llm-d.ai/v1alpha2"):
    return f"apiVersion: {version}\nkind: {kind}\nmetadata: {{name: o}}\nspec: {spec}\n"


def variable(name, value):
    return [{"name": name, "value": value}]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def check(*documents, flags=()):
        Path("all.yaml").write_text("---\n".join(documents))
        return run_command("check", [*flags, "all.yaml"]), capsys.readouterr().out

    return check


def test_a_deployment_that_needs_only_the_image_is_told_what_will_differ(check, monkeypatch):
    monkeypatch.setenv("EPP_GRPC_PORT", "not the pod's")
    picker = deployment("--enable-pprof", env=variable("GOMAXPROCS", "8"))
    status, out = check(config_map(), picker, POOL)
    assert (status, out.splitlines()[-1]) == (0, ENOUGH)
    assert "Deployment/epp: --enable-pprof has no effect" in out
    assert "These variables are not read: GOMAXPROCS." in out
    assert "ejected" in out
    assert "Lease" not in out
    assert os.environ["EPP_GRPC_PORT"] == "not the pod's"
    assert "GOMAXPROCS" not in os.environ


@pytest.mark.parametrize(
    ("picker", "message"),
    [
        (deployment("--pool-nmae=x"), "unknown flag --pool-nmae; did you mean --pool-name?"),
        (deployment("--grpc-port=$(P)", env=variable("P", "70000")), "(got '70000')"),
        (deployment(env=variable("EPP_METRICS_PORT", "x")), "EPP_METRICS_PORT: expected"),
        (deployment("--endpoint-selector=a=b"), "--pool-name or --endpoint-selector, not both"),
        (deployment("--feature-gates=flowContrl"), "did you mean flowControl?"),
        (deployment("--config-file=/config/d.yaml"), "no volume has /config/d.yaml"),
        (deployment("--record-trace=/data/t.jsonl"), "directory: '/data/t.jsonl'"),
        (deployment("--cert-path=/config"), "/config: needs a matching tls.crt"),
        (deployment(command=["/bin/go-epp"]), "our image has no /bin/go-epp"),
        (deployment(args=[]), "no model servers were named"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_would_stop_the_start_is_an_error(check, picker, message):
    status, out = check(config_map(), picker, POOL)
    assert (status, out.splitlines()[-1]) == (1, NOT_ENOUGH)
    assert message in out


def test_the_configs_error_is_told_once_at_its_line(check):
    status, out = check(config_map(CONFIG.replace("queue", "que")), deployment(), POOL)
    assert (status, out.count("error:"), out.splitlines()[-1]) == (1, 1, NOT_ENOUGH)
    assert "error: all.yaml:8: plugins[0].type: unknown plugin type que-scorer" in out


def test_a_bad_config_that_no_picker_reads_does_not_decide(check):
    status, out = check(config_map(spare=HEAD + "plugins: 1\n"), deployment(), POOL)
    assert status == 1
    assert out.splitlines()[-1].startswith(f"{ENOUGH} The errors above are in configs")


@pytest.mark.parametrize(
    "documents",
    [
        [deployment()],
        [config_map(), deployment(command=["sh", "-c"])],
        [
            config_map(),
            deployment("--v=$(V)", env=[{"name": "V", "valueFrom": {"secretKeyRef": {}}}]),
        ],
    ],
)
def test_it_says_when_it_cannot_tell(check, documents):
    status, out = check(*documents)
    assert (status, out.splitlines()[-1]) == (1, UNDECIDED)


def test_a_secret_that_is_elsewhere_is_not_checked_and_one_that_is_not_given_is_an_error(check):
    config = config_map(CONFIG + "- {type: metrics-data-source, parameters: {apiKeyEnv: A_KEY}}\n")
    env = [{"name": "A_KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}]
    status, out = check(config, deployment(env=env), POOL)
    assert status == 0
    assert "Not checked:\n- metrics-data-source: the value of A_KEY" in out
    secret = "kind: Secret\nmetadata: {name: s}\ndata: {k: a2V5}\n"
    assert check(config, deployment(env=env), secret, POOL)[1].splitlines()[-1] == ENOUGH
    assert check(config, deployment(), POOL)[1].splitlines()[-1] == NOT_ENOUGH


def test_files_are_read_together_with_what_is_mounted_beside_the_config(check):
    mounted = {
        "mounted.py": "from epp.api import Plugin\nclass Mine(Plugin): pass\n",
        "e.yaml": "endpoints:\n- {address: a, port: 0}\n",
    }
    config = (DISCOVERY % "/config/e.yaml").replace("[{", "[{type: 'mounted:Mine'}, {")
    Path("map.yaml").write_text(config_map(config, **mounted))
    Path("role.yaml").write_text("kind: Role\n")
    status, out = check(deployment(), flags=["--json", "map.yaml", "role.yaml"])
    in_map, role, in_deployment = json.loads(out)
    assert (status, role["ok"], in_deployment["verdict"]["enough"]) == (1, True, False)
    [error] = in_map["errors"]
    assert error.startswith("map.yaml:14: endpoints[0].port")
    assert "mounted" not in sys.modules  # or the next picker would get this one


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (attached("{priority: 1, poolRef: {name: llm}}"), ""),
        (attached("{poolRefs: [{name: llm}]}", version="llm-d.ai/v1"), ""),
        (attached("{poolSelector: {matchLabels: {tier: gold}}}"), ""),
        (attached("{poolSelector: {matchLabels: {tier: tin}}}"), "warning: has no effect on"),
        (attached("{poolRef: {name: llm, group: other}}"), "warning: has no effect on"),
        (attached("{priority: high, poolRef: {name: llm}}"), "error: would be ignored"),
        (attached("{poolRef: {name: llm}}", version="llm-d.ai/v2"), "error: is not watched"),
        (
            attached(
                "{poolRef: {name: llm}, rules: [{targets: [{modelRewrite: a}]}]}",
                "InferenceModelRewrite",
            ),
            "",
        ),
        (
            attached("{poolRef: {name: llm}, rules: [{targets: 1}]}", "InferenceModelRewrite"),
            "error: targets",
        ),
    ],
)
def test_objectives_and_rewrites(check, document, said):
    status, out = check(config_map(), deployment(), POOL, document)
    level, _, message = said.partition(": ")
    first = out.splitlines()[0]
    assert first.startswith(level or "all.yaml: ok")
    assert message in first
    assert status == (level == "error")


def test_a_pool_of_the_old_group_is_not_served(check):
    old = POOL.replace("k8s.io/v1", "x-k8s.io/v1alpha2")
    status, out = check(config_map(), deployment(), old)
    assert (status, out.splitlines()[-1]) == (1, NOT_ENOUGH)
    assert "write inference.networking.k8s.io/v1" in out


def test_a_mount_cannot_write_outside_the_try(check, tmp_path):
    mounts = [{"name": "config", "mountPath": f"/../../../..{tmp_path}/out"}]
    check(config_map(), deployment(f"--access-log={tmp_path}/log", volumeMounts=mounts))
    assert os.listdir(tmp_path) == ["all.yaml"]


def test_our_own_chart(check):
    status, out = check(helm_template({}).stdout)
    assert (status, out.splitlines()[0], out.splitlines()[-1]) == (0, "all.yaml: ok", ENOUGH)


@pytest.mark.parametrize("wrap", [str, config_map])
def test_a_config_of_two_documents_fails_as_the_start_does(check, wrap):
    status, out = check(wrap(f"{CONFIG}---\n{POOL}"))
    assert status == 1
    assert "holds 2 YAML documents; keep only the EndpointPickerConfig" in out


def test_the_endpoints_file_is_read_and_also_sought_beside_the_config(check, tmp_path, capsys):
    status, out = check(DISCOVERY % "e.yaml")
    assert status == 1
    assert "e.yaml: cannot be read" in out
    (tmp_path / "etc").mkdir()
    Path("etc/c.yaml").write_text(DISCOVERY % "e.yaml")
    Path("etc/e.yaml").write_text("endpoints: []")
    assert run_command("check", ["etc/c.yaml"]) == 0
    Path("e.yaml").write_text("endpoints: 1")  # the working directory comes first
    assert run_command("check", ["etc/c.yaml"]) == 1
    status, out = check(DISCOVERY % "/elsewhere/e.yaml")
    assert status == 0
    assert "/elsewhere/e.yaml is not on this machine" in out
