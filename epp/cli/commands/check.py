"""`epp check`: what the picker would say of a config or a deployment, without starting it."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from pydantic import Field

from epp.base.text import printable
from epp.base.usage import UsageError
from epp.server.effective import effective_yaml

from ..checking.configs import check_configs
from ..checking.files import CheckedFile, manifests_in, read_file
from ..checking.pickers import Picker, find_pickers
from ..checking.pool_objects import check_pool_objects
from ..checking.start import try_start
from ..checking.verdict import judge
from ..flags import Flags


class CheckFlags(Flags):
    """Check configs and deployments offline: `epp check FILE...`, where - is standard input.

    A file is an EndpointPickerConfig, Helm values that hold some, or rendered manifests. If those
    have a picker's container, the last line says whether changing its image to ours is enough.
    The status is 1 if any file has an error.
    """

    arguments_field = "files"
    files: list[str] = Field(default_factory=list)
    json: bool = False  # type: ignore[assignment]
    """Print a list of {"file", "ok", "errors", "warnings"}, with "verdict" where a picker is."""
    print: bool = False
    """Check the configs alone, and print them in today's spelling and with their defaults."""


def main(flags: CheckFlags) -> int:
    if not flags.files:
        raise UsageError("name a file to check, or - for standard input")
    if flags.json and flags.print:
        raise UsageError("give --json or --print, not both")
    files = [read_file(name) for name in flags.files]
    pickers = [] if flags.print else _check_deployment(files)
    read_by_pickers = {id(picker.config_text) for picker in pickers}
    pipelines = [p for f in files for p in check_configs(f, read_by_pickers, required=not pickers)]
    failed = any(file.errors for file in files)
    if flags.json:
        print(json.dumps([_summary(file, files, pickers) for file in files], indent=2))
        return int(failed)
    lines = [line for file in files for line in _lines(file)]
    if pickers:
        lines += judge(pickers, files).lines()
    print(*map(printable, lines), sep="\n", file=sys.stderr if flags.print else sys.stdout)
    if flags.print and not failed:
        print("---\n".join(map(effective_yaml, pipelines)), end="")
    return int(failed)


def _check_deployment(files: Sequence[CheckedFile]) -> list[Picker]:
    """The files are read as one, since a picker's ConfigMap may be in another."""
    manifests = [each for file in files for each in manifests_in(file, file.documents)]
    if pickers := list(find_pickers(manifests)):
        for picker in pickers:
            try_start(picker)
        check_pool_objects(pickers, manifests)
    return pickers


def _summary(
    file: CheckedFile, files: Sequence[CheckedFile], pickers: Sequence[Picker]
) -> dict[str, object]:
    summary: dict[str, object] = {
        "file": file.name,
        "ok": not file.errors,
        "errors": list(map(str, file.errors)),
        "warnings": list(map(str, file.warnings)),
    }
    if any(picker.container.workload.file is file for picker in pickers):
        summary["verdict"] = asdict(judge(pickers, files))
    return summary


def _lines(file: CheckedFile) -> list[str]:
    return [
        *(f"error: {problem}" for problem in file.errors),
        *(f"warning: {problem}" for problem in file.warnings),
        f"{file.name}: {'failed' if file.errors else 'ok'}",
    ]
