"""Finds the pickers among a deployment's containers, and holds what is learned of each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from epp.config.manifests import LOOKS_LIKE_CONFIG
from epp.config.schema import PickerConfig
from epp.files.problems import Problem
from epp.kube.objects import PoolSpec
from epp.server.settings import Settings

from ..commands import COMMANDS
from .container import Container, pod_spec
from .files import CheckedFile, Manifest, entries

PROGRAMS = ("epp", "/epp", "/app/epp", "/opt/epp/bin/epp")
"""The names under which our image has the picker."""
_INTERPRETER = re.compile(r"(.*/)?(sh|bash|env|python3?)")
_SERVING = ("serve", "up")
_IMAGE = re.compile(r"(.*[/-])?(epp|endpoint-picker|inference-scheduler)([:@][^/]*)?")
_POOL_FLAG = re.compile(r"(^|\s)--?(pool-name|poolName|endpoint-selector)\b")


@dataclass
class Picker:
    """A container that runs a picker, and what trying its start has shown."""

    container: Container
    settings: Settings | None = None
    config: PickerConfig | None = None
    config_text: str | None = None
    """The very text in the manifests that the config is read from."""
    pool: str | PoolSpec | None = None
    """What it watches in Kubernetes: an InferencePool, by name, or pods."""
    errors: int = 0
    """How many things must change before it can run on our image."""
    undecided: bool = False
    """Whether the start could not be tried."""
    unchecked: list[str] = field(default_factory=list)
    """What the start needs and the manifests do not show, such as a Secret."""

    def add(self, file: CheckedFile, problem: Problem, is_error: bool) -> None:
        self.errors += is_error
        problems = file.errors if is_error else file.warnings
        if problem not in problems:  # several pickers may share a config
            problems.append(problem)

    def error(self, message: str) -> None:
        self.add(self.container.workload.file, self._problem(message), is_error=True)

    def warn(self, message: str) -> None:
        self.add(self.container.workload.file, self._problem(message), is_error=False)

    def cannot_tell(self, message: str) -> None:
        self.undecided = True
        self.container.workload.file.errors.append(self._problem(message))

    def _problem(self, message: str) -> Problem:
        return self.container.workload.problem(message, self.container.spec.line)

    def command_line(self) -> tuple[str, list[str]] | None:
        """The command of `epp` that would run, and its arguments. None once it has said why not."""
        container = self.container
        program, *argv = (container.command or ["epp"]) + container.arguments
        hidden = [n for n in container.unknown_variables if any(f"$({n})" in word for word in argv)]
        if _INTERPRETER.fullmatch(program):
            self.cannot_tell(
                f"command: what {program} runs cannot be checked; give the flags as args"
            )
        elif program not in PROGRAMS:
            self.error(f"command: our image has no {program}; remove the command, or name /app/epp")
        elif hidden:
            self.cannot_tell(f"args: the value of {min(hidden)} is not in these files; export it")
        elif argv and not argv[0].startswith("-"):
            if argv[0] in _SERVING:
                return argv[0], argv[1:]
            self.error(f"args: unknown command {argv[0]}; remove it")
        else:
            return "serve", argv
        return None


def find_pickers(manifests: Sequence[Manifest]) -> Iterator[Picker]:
    for workload in manifests:
        pod = pod_spec(workload)
        for spec in entries(pod, "initContainers") + entries(pod, "containers"):
            if _is_picker(container := Container(workload, spec, manifests)):
                yield Picker(container)


def _is_picker(container: Container) -> bool:
    """By its image, a flag that names a pool, or a config that it is given."""
    words = container.command + container.arguments
    first = next(iter(container.command[1:] + container.arguments), "")
    if first in COMMANDS and first not in _SERVING:  # such as the one that writes Envoy's bootstrap
        return False
    named = [value.text for path, value in container.files.items() if any(path in w for w in words)]
    return bool(
        _IMAGE.fullmatch(str(container.spec.get("image")))
        or any(map(_POOL_FLAG.search, words))
        or any(map(LOOKS_LIKE_CONFIG.search, words + named))
    )
