import re
import shlex
import subprocess

import pytest
import yaml

from tests.cli.commands import EPP
from tests.support.internals import (
    EnvoyConfigFlags,
    ServeFlags,
    find_envoy,
    run_command,
    write_hosts,
)


def envoy_config(directory, *flags):
    command = [EPP, "envoy-config", *flags]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "request_body_mode: BUFFERED"),
        (["--full-duplex"], "response_body_mode: FULL_DUPLEX_STREAMED"),
        (["--max-buffered-size=128Mi"], f"max_heap_size_bytes: {768 << 20}"),
        (["--upload-timeout=1m"], "request_timeout: 240.000s"),
        (["--retries=0", "--first-byte-timeout=1m"], "per_try_timeout: 60.000s"),
        (["--retries=5"], "num_retries: 5"),
        (["--picker-address=localhost", "--listen-address=::1"], "type: STRICT_DNS"),
        (["--secure-serving=false", "--grpc-port=9100"], "--grpc-port=9100 --secure-serving=false"),
    ],
)
def test_envoy_accepts_the_bootstrap(tmp_path, flags, expected):
    printed = envoy_config(tmp_path, *flags).stdout
    assert expected in printed
    (tmp_path / "envoy.yaml").write_text(printed)
    write_hosts(tmp_path / "eds.yaml", [("127.0.0.1", 8000), ("::1", 8000)])
    command = [find_envoy(), "--mode", "validate", "--config-path", tmp_path / "envoy.yaml"]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr[-2000:]
    assert "deprecated" not in checked.stderr.lower()


def test_output_writes_both_files_and_keeps_a_list_of_hosts(tmp_path):
    assert envoy_config(tmp_path, "--output=envoy.yaml").stdout == ""
    assert (tmp_path / "envoy.yaml").read_text() == envoy_config(tmp_path).stdout
    assert '"lb_endpoints": []' in (tmp_path / "eds.yaml").read_text()
    write_hosts(tmp_path / "eds.yaml", [("127.0.0.1", 8123)])
    assert envoy_config(tmp_path, "--output=envoy.yaml").returncode == 0
    assert "8123" in (tmp_path / "eds.yaml").read_text()


@pytest.mark.parametrize("wrong", ["--output=no/file", "--eds-file=no/file", "--output=eds.yaml"])
def test_a_file_that_cannot_be_written_is_named(tmp_path, wrong):
    result = envoy_config(tmp_path, "--output=envoy.yaml", wrong)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: {wrong.partition('=')[0]}")


def test_the_printed_command_gives_the_picker_every_flag_that_both_have(tmp_path, capsys):
    shared = EnvoyConfigFlags.model_fields.keys() & ServeFlags.model_fields.keys()
    given = [
        *("--endpoints=127.0.0.1:8000,127.0.0.1:8001", f"--eds-file={tmp_path}/my hosts.yaml"),
        *("--upload-timeout=1m30s", "--max-body-size=1Mi", "--max-buffered-size=5000000"),
        *("--grpc-port=9100", "--secure-serving=false"),
    ]
    run_command("envoy-config", [*given, "--retries=1"])
    [command] = re.findall(r"^#   epp (.*)", capsys.readouterr().out, re.MULTILINE)
    picker, envoy = ServeFlags.parse(shlex.split(command)), EnvoyConfigFlags.parse(given)
    assert picker.model_dump(include=shared) == envoy.model_dump(include=shared)


def test_the_defaults_fit_a_picker_with_its_own_defaults(tmp_path):
    printed = envoy_config(tmp_path).stdout
    picker = ServeFlags.parse(["--endpoints=127.0.0.1:8000"], command="epp")
    cluster = yaml.safe_load(printed)["static_resources"]["clusters"][1]
    [host] = cluster["load_assignment"]["endpoints"][0]["lb_endpoints"]
    assert host["endpoint"]["address"]["socket_address"]["port_value"] == picker.grpc_port
    assert ("transport_socket" in cluster) == picker.secure_serving
    assert f"--eds-file={tmp_path / 'eds.yaml'}\n" in printed


@pytest.mark.parametrize(
    "flag",
    [
        "--listen-address=name",
        "--picker-address=epp:9002",
        "--port=70000",
        "--retries=11",
        "--first-byte-timeout=-1",
        "--eds-file=a\nb",
    ],
)
def test_a_bad_flag_is_named_and_nothing_is_printed(tmp_path, flag):
    result = envoy_config(tmp_path, flag)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert flag.partition("=")[0] in result.stderr
    assert "Traceback" not in result.stderr
