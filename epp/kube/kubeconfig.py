"""Credentials from the current context of a kubeconfig."""

import json
import os
import ssl
import subprocess
import tempfile
from pathlib import Path

import yaml
from lightkube.config.client_adapter import verify_cluster
from lightkube.config.kubeconfig import KubeConfig, SingleConfig
from lightkube.config.models import User, UserExec
from lightkube.core.exceptions import ConfigError

from .credentials import Credentials, NoCluster

PLUGIN_TIMEOUT = 20


def load(paths: str) -> Credentials:
    """`paths` is a list, as in KUBECONFIG."""
    try:
        config = _current_context(paths)
        user = config.user or User()
        if user.auth_provider or user.username:
            raise ValueError("only tokens, client certificates and exec plugins are supported")
        tls = verify_cluster(config.cluster, user, config.abs_file)
    except yaml.YAMLError as error:  # its text would quote the file, which holds secrets
        mark = getattr(error, "problem_mark", None)
        near = f"near line {mark.line + 1}" if mark else "in UTF-8"
        raise _unusable(paths, f"it is not YAML {near}") from None
    except KeyError as error:
        raise _unusable(paths, f"it lacks {error}") from None
    except (ConfigError, OSError, ValueError, TypeError, AttributeError) as error:
        raise _unusable(paths, str(error)) from None

    def token() -> str:
        if user.token_file:
            return Path(config.abs_file(user.token_file)).read_text().strip()
        return user.token or (_run_plugin(user.exec, config, tls) if user.exec else "")

    return Credentials(config.cluster.server.rstrip("/"), tls, token)


def _unusable(paths: str, cause: str) -> NoCluster:
    return NoCluster(f"cannot use the kubeconfig {paths}: {cause}; mend it or change KUBECONFIG")


def _current_context(paths: str) -> SingleConfig:
    """That of the first file that has one."""
    files = [path for path in paths.split(os.pathsep) if os.path.exists(path)]
    if not files:
        raise ValueError("there is no such file")
    for path in files:
        # From bytes, so that YAML's own rules choose the encoding, as they do for kubectl.
        if not isinstance(document := yaml.safe_load(Path(path).read_bytes()), dict):
            continue
        config = KubeConfig.from_dict(document, Path(os.path.abspath(path)))
        if config.current_context and (context := config.get()):
            return context
    raise ValueError("it has no current-context")


def _run_plugin(plugin: UserExec, config: SingleConfig, tls: ssl.SSLContext) -> str:
    """The library's own runner lacks the v1 protocol, certificates and a time limit."""
    asked = {
        "apiVersion": plugin.apiVersion,
        "kind": "ExecCredential",
        "spec": {"interactive": False},
    }
    env = {each.name: each.value for each in plugin.env or ()}
    command = config.abs_file(plugin.command) if os.sep in plugin.command else plugin.command
    try:
        done = subprocess.run(
            [command, *(plugin.args or ())],
            env={**os.environ, **env, "KUBERNETES_EXEC_INFO": json.dumps(asked)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PLUGIN_TIMEOUT,
        )
        if done.returncode:
            raise OSError(f"{plugin.command} failed: {done.stderr[-300:]}")
        status = json.loads(done.stdout)["status"]
        if certificate := status.get("clientCertificateData"):
            with tempfile.NamedTemporaryFile("w") as file:
                print(certificate, status["clientKeyData"], sep="\n", file=file, flush=True)
                tls.load_cert_chain(file.name)
        return str(status.get("token") or "")
    except (subprocess.TimeoutExpired, ValueError, KeyError, TypeError, AttributeError) as error:
        raise OSError(f"{plugin.command} gave no ExecCredential ({type(error).__name__})") from None
