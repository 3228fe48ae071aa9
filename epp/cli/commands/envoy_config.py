"""`epp envoy-config`: print the bootstrap."""

import json
import shlex
from pathlib import Path

import yaml
from pydantic import Field

from epp.api import Duration
from epp.api.params import Port, Quantity
from epp.base.usage import UsageError, flag
from epp.envoy.bootstrap import Bootstrap
from epp.envoy.hosts import write_hosts
from epp.server.access import AccessFlags, ServerAccess
from epp.server.settings import Settings
from epp.server.static_endpoints import Addresses

from ..envoy_flags import EnvoyFlags, Host, IpAddress
from ..flags import Flags
from ..https import checked_certificate

_HEADER = """\
# Envoy in front of epp, in {mode} mode. Save this as envoy.yaml and run both.
# Start the picker first, because Envoy needs the file that it writes:
#
#   {picker}
#   envoy --config-path envoy.yaml
#
# Then send requests to port {port}.
"""


class EnvoyConfigFlags(Flags, AccessFlags, EnvoyFlags):
    """Print an Envoy bootstrap that asks the picker, and fails over along its list."""

    model_config = Flags.model_config

    listen_address: IpAddress = Bootstrap.listen_address
    """The address on which Envoy takes requests. 0.0.0.0 opens it to the network."""
    admin_port: Port = Bootstrap.admin_port
    """The port of Envoy's admin interface, which is always on loopback."""
    picker_address: Host = Bootstrap.picker_address
    """The picker's IP address or DNS name."""
    grpc_port: Port = Bootstrap.picker_port
    """The picker's ext_proc port."""
    secure_serving: bool = Bootstrap.picker_tls
    """Whether the picker serves TLS."""
    max_body_size: Quantity = Bootstrap.max_body_bytes
    """A larger request body gets 413. Give the picker the same."""
    max_buffered_size: Quantity = Bootstrap.max_buffered_bytes
    """Envoy's memory is bounded at twice this, plus 512Mi. Give the picker the same."""
    upload_timeout: Duration = Field(default=Bootstrap.upload_timeout, gt=0)
    """In lean mode, a request that has not arrived whole after four times this gets 408."""
    endpoints: Addresses = Field(default_factory=list)
    """The picker's --endpoints. Needed only if some are https://, to verify their names."""
    eds_file: Path = Path("eds.yaml")
    """The file in which the picker lists its endpoints for Envoy."""
    output: Path | None = None
    """Write the bootstrap to this file, and create --eds-file with no hosts if it is missing."""


def main(flags: EnvoyConfigFlags) -> int:
    eds_file = flags.eds_file.absolute()
    picker = _picker_command(flags, eds_file)
    access = ServerAccess(flags)
    if (key_file := flags.server_api_key_file) and not key_file.read_bytes().isascii():
        raise UsageError(
            "--server-api-key-file: Envoy would send the file's byte order mark; save it as ASCII"
        )
    bootstrap = Bootstrap(
        eds_file,
        full_duplex=flags.full_duplex,
        listen_address=flags.listen_address,
        port=flags.port,
        picker_address=flags.picker_address,
        picker_port=flags.grpc_port,
        picker_tls=flags.secure_serving,
        admin_port=flags.admin_port,
        max_body_bytes=flags.max_body_size,
        max_buffered_bytes=flags.max_buffered_size,
        upload_timeout=flags.upload_timeout,
        retries=flags.retries,
        first_byte_timeout=flags.first_byte_timeout,
        certificate=checked_certificate(flags.tls_cert, flags.tls_key),
        server_names=access.tls_names.values(),
        server_ca_file=access.ca_file,
        server_key_in=flags.server_api_key_file or flags.server_api_key_env,
    )
    mode = "full-duplex" if flags.full_duplex else "lean"
    text = _HEADER.format(mode=mode, picker=picker, port=flags.port)
    # Through JSON, so that parts used twice are written out, not as YAML aliases.
    text += yaml.safe_dump(json.loads(json.dumps(bootstrap.render())), sort_keys=False)
    if flags.output:
        _write(text, flags.output, eds_file)
    else:
        print(text, end="")
    return 0


def _picker_command(flags: EnvoyConfigFlags, eds_file: Path) -> str:
    """The command of a picker that agrees with this Envoy."""
    shared = {"endpoints": ",".join(flags.endpoints) or "HOST:PORT,...", "eds_file": eds_file}
    # A flag that both have means the same to both, and has the same default.
    others = Settings.model_fields.keys() - shared.keys()
    shared |= flags.model_dump(include=others, exclude_defaults=True)
    words = ["epp"]
    for name, value in shared.items():
        text = json.dumps(value) if isinstance(value, bool) else str(value)
        if not text.isprintable():  # it goes in a comment
            raise UsageError(f"{flag(name)}: the value has a control character; choose another")
        words.append(f"{flag(name)}={shlex.quote(text)}")
    return " ".join(words)


def _write(text: str, output: Path, eds_file: Path) -> None:
    if output.absolute() == eds_file:
        raise UsageError("--output and --eds-file name the same file; change one")
    try:
        if not eds_file.exists():  # a running picker's list must stay
            write_hosts(eds_file, [])
    except OSError as error:
        raise UsageError(f"--eds-file: cannot write {eds_file}: {error.strerror}") from None
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--output: cannot write {output}: {error.strerror}") from None
