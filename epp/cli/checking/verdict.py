"""The answer to "can I just change the image?", for all the pickers that were checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .differences import differences
from .files import CheckedFile
from .pickers import Picker


@dataclass
class Verdict:
    """What `epp check` ends with, if it was given a picker's container."""

    enough: bool | None
    """Whether changing the image is enough. None if the files do not tell."""
    summary: str
    differences: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        lists = {
            "Not checked:": self.unchecked,
            "What will differ from the Go picker (docs/migration.md has it all):": self.differences,
        }
        lines = []
        for heading, items in lists.items():
            if items:
                lines += ["", heading, *(f"- {item}" for item in items)]
        return [*lines, "", f"Verdict: {self.summary}"]


def judge(pickers: Sequence[Picker], files: Sequence[CheckedFile]) -> Verdict:
    if any(picker.errors for picker in pickers):
        verdict = Verdict(False, "changing the image is not enough. Mend the errors above first.")
    elif any(p.undecided for p in pickers) or any(f.errors and not f.documents for f in files):
        verdict = Verdict(None, "these files do not tell whether changing the image is enough.")
    else:
        verdict = Verdict(True, "changing the image is enough.")
        if any(picker.unchecked for picker in pickers):
            verdict.summary = "changing the image is enough, as far as these files show."
        if any(file.errors for file in files):
            verdict.summary += " The errors above are in configs that no picker here reads."
    for picker in pickers:
        verdict.unchecked += picker.unchecked
        if picker.settings and picker.config:
            verdict.differences += differences(picker.container, picker.settings, picker.config)
    verdict.unchecked = list(dict.fromkeys(verdict.unchecked))
    verdict.differences = list(dict.fromkeys(verdict.differences))
    return verdict
