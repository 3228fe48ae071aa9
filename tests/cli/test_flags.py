import os
import subprocess
import sys

import pytest

from tests.support.internals import (
    DemoFlags,
    EnvoyConfigFlags,
    ServeFlags,
    UpFlags,
    UsageError,
    configuration,
    parse_endpoint,
    running,
)
from tests.support.plugins import config_text


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("EPP_") or name in ("NAMESPACE", "OTEL_TRACES_EXPORTER"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("", "secure_serving", True),
        ("--secure-serving=false", "secure_serving", False),
        ("--secure-serving=F", "secure_serving", False),
        ("--secure-serving=0 --secure-serving", "secure_serving", True),
        ("--emit-endpoint-scores --v 3", "emit_endpoint_scores", True),
        ("-pool-name x", "pool_name", "x"),
        ("--pool-name=a=b", "pool_name", "a=b"),
        ("--grpc-port 1 --grpc-port=2", "grpc_port", 2),
        ("--config-file=a --config-file=", "config_file", None),
        ("--v 3 --", "v", 3),
        ("--v 3 -- --v=5", "v", 3),
        ("-v4", "v", 4),
        ("-v=5", "v", 5),
        ("--refresh-metrics-interval 250ms", "refresh_metrics_interval", 0.25),
        ("--drain-timeout=1m30s", "drain_timeout", 90),
        ("--drain-timeout=0", "drain_timeout", 0),
        ("--max-body-size=1.5Mi", "max_body_size", 3 << 19),
        ("--endpoints a:1,b:2 --endpoints=[::1]:3", "endpoints", ["a:1", "b:2", "[::1]:3"]),
    ],
)
def test_go_spellings(line, name, value):
    assert getattr(ServeFlags.parse(line.split()), name) == value


def test_variables_apply_and_flags_override_them(monkeypatch):
    for name, value in {
        "EPP_ENDPOINTS": "a:1, b:2",
        "EPP_SECURE_SERVING": "false",
        "EPP_DRAIN_TIMEOUT": "",
        "EPP_METRICS_PORT": "tcp://127.0.0.1:9090",  # as Kubernetes sets it beside a Service
        "NAMESPACE": "team",
    }.items():
        monkeypatch.setenv(name, value)
    found = ServeFlags.parse([])
    assert (found.endpoints, found.secure_serving) == (["a:1", "b:2"], False)
    assert (found.drain_timeout, found.metrics_port, found.pool_namespace) == (30, 9090, "team")
    found = ServeFlags.parse(["--endpoints=c:3", "--secure-serving"])
    assert (found.endpoints, found.secure_serving) == (["c:3"], True)


@pytest.mark.parametrize("command", [ServeFlags, UpFlags, DemoFlags, EnvoyConfigFlags])
def test_the_variables_of_services_are_not_settings(command, monkeypatch):
    before = command.parse([])
    ports = [name for name in command.model_fields if name.endswith("_port")]
    for service in ["EPP", *(f"EPP_{name.removesuffix('_port').upper()}" for name in ports)]:
        for suffix, value in {
            "PORT": "tcp://127.0.0.1:9002",
            "PORT_9002_TCP": "tcp://127.0.0.1:9002",
            "PORT_9002_TCP_PORT": "9002",
            "SERVICE_HOST": "127.0.0.1",
            "SERVICE_PORT": "9002",
            "SERVICE_PORT_GRPC": "9002",
        }.items():
            monkeypatch.setenv(f"{service}_{suffix}", value)
    assert command.parse([]) == before


def test_each_bad_value_is_named_as_it_was_given(monkeypatch):
    monkeypatch.setenv("EPP_GRPC_PORT", "high")
    with pytest.raises(UsageError) as caught:
        ServeFlags.parse(["--drain-timeout=5", "--metrics-port=70000"])
    named = [line.partition(":")[0] for line in str(caught.value).splitlines()]
    assert named == ["EPP_GRPC_PORT", "--metrics-port", "--drain-timeout"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--pool-nam=x", "did you mean --pool-name"),
        ("--pool-name", "--pool-name needs a value"),
        ("--secure-serving=maybe", "--secure-serving: expected a valid boolean"),
        ("--drain-timeout=-1s", "such as 50ms"),
        ("--api-key=x", r"unknown flag --api-key \(see"),
        ("--host=x", r"unknown flag --host \(see"),
        ("--poolName=x", "did you mean --pool-name"),
        ("--endpoints=127.0.0.300:8000", "127.0.0.300 is neither an IP address nor a DNS name"),
        ("--endpoints=10.0.1:8000", "10.0.1 is neither"),
        ("--endpoints=a;b:8000", "a;b is neither"),
        ("--endpoints=grpc://host:8000", "is not HOST:PORT"),
        ("--endpoints=http://host:8000/llm/v1", "has a path"),
        ("--endpoints=HTTPS://host,host:443", "with and without https"),
        ("--endpoints=host", "is not HOST:PORT"),
        ("--endpoints=host:99999", "is not HOST:PORT"),
        ("--metrics-client-ca-file=a", "needs --metrics-cert-dir"),
        ("--ha-lease-duration=10s", "must be longer than --ha-renew-deadline"),
        ("--ha-retry-period=9s", "must be over 1.2 times --ha-retry-period"),
        ("--ha-lease-name=a/b", "--ha-lease-name"),
        ("--config-file=a --config-text=b", "not both"),
    ],
)
def test_bad_flag(line, message):
    with pytest.raises(UsageError, match=message):
        ServeFlags.parse(line.split())


@pytest.mark.parametrize("url", ["http://a.b:8000/v1", "HTTP://a.b:8000", "Https://a.b:8000/v1/"])
def test_an_endpoint_may_be_a_clients_base_url(url):
    found = parse_endpoint(*ServeFlags.parse([f"--endpoints={url}"]).endpoints)
    assert (found.name, found.host, found.port) == ("a.b:8000", "a.b", 8000)


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("--secure-serving false", "a boolean is written --flag=false"),
        ("--enable-cert-reload --tracing", "no effect without --cert-path"),
        ("--plugin-state-staleness-threshold=5m", "a request's state ends with it"),
        ("--ha-lease-duration=1m", "no effect without --ha-enable-leader-election"),
        ("--fairness-id-metric-label-limit=1000", "lowered to 200"),
        ("--enable-pprof", "--enable-pprof has no effect"),
        ("--refresh-metrics-interval=1ms", "raised to 50ms"),
        ("--cert-path=x --secure-serving=false", "--cert-path has no effect"),
    ],
)
def test_a_flag_without_effect_gets_one_warning(line, warning):
    (found,) = ServeFlags.parse([*line.split(), "--zap-encoder=json"]).warnings()
    assert warning in found


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dmeo", "did you mean demo?"),
        ("plugins que-scorer", "did you mean queue-scorer?"),
        ("--grpc-port=x", "--grpc-port"),
        ("--config-file=absent.yaml", "absent.yaml: cannot be read"),
        ("--config-text={", "--config-text:"),
        ('--config-text={"kind":"EndpointPickerConfig"}', "is required; add apiVersion: "),
        ("", "no model servers were named"),
    ],
)
def test_the_command_fails_without_a_traceback(line, message, tmp_path):
    command = [sys.executable, "-m", "epp", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=60)
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("line", "start", "has_flags"),
    [
        ("help", "epp [flags]", True),
        ("help up", "epp up [", True),
        ("schema -h", "epp schema\n", False),
    ],
)
def test_help(line, start, has_flags):
    command = [sys.executable, "-m", "epp", *line.split()]
    text = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert text.startswith(f"Usage: {start}")
    assert ("Flags:" in text) == has_flags


async def test_sizes_beyond_what_grpc_can_hold_still_start():
    line = (
        "--max-body-size=2Gi --grpc-max-send-msg-size=4Gi --secure-serving=false "
        "--endpoints=127.0.0.1:1 --bind-address=127.0.0.1 "
        "--grpc-port=0 --grpc-health-port=0 --metrics-port=0"
    )
    no_scraping = config_text(dataLayer={"injectDefaults": False})
    async with running(ServeFlags.parse([*line.split(), "--config-text", no_scraping])) as picker:
        assert picker.grpc_port > 0


@pytest.mark.parametrize(
    ("written", "given", "gates", "problem"),
    [
        ([], "flowControl", ["flowControl"], ""),
        (["flowControl"], "flowControl,flowControl=false", [], ""),
        (["flowControl"], "flowControll", ["flowControl"], "--feature-gates: unknown feature gate"),
    ],
)
def test_the_flag_has_the_last_word_on_gates(written, given, gates, problem):
    argv = ["--feature-gates", given, "--config-text", config_text(featureGates=written)]
    loaded = configuration.load(ServeFlags.parse(argv), "")
    assert loaded.config.feature_gates == gates
    assert [problem in str(error) for error in loaded.report.errors] == [True] * bool(problem)
