"""The config being upgraded, and the edits that several steps make."""

from epp.files.validation import KeyPath, Report

from ..draft import Draft, Written, editable


class OldConfig:
    """A config that may hold old spellings, as a draft that the steps edit."""

    def __init__(self, report: Report, old_version: bool) -> None:
        self.root: Draft = editable(report.root)
        self.old_version = old_version
        """Whether it has the apiVersion of GIE 1.5 and before."""
        self.warn = report.warn
        self.error = report.error

    def plugins(self, *types: str) -> list[Draft]:
        return [p for p in self.root.entries("plugins") if p.text("type") in types]

    def named(self, name: str) -> Draft | None:
        return next((p for p in self.root.entries("plugins") if name_of(p) == name), None)

    def declare(self, kind: str, at: KeyPath, name: str = "") -> Draft:
        """Add a plugin on behalf of what is written at `at`, under a name that is free."""
        name = name or kind
        while self.named(name):
            name += "-2"
        plugin = Draft(at)
        for key, value in ("type", kind), ("name", name), ("parameters", Draft(at)):
            plugin.put(key, value, at)
        self.root.append("plugins", plugin)
        return plugin

    def retype(self, plugin: Draft, kind: str) -> None:
        """Change a plugin's type, and keep the name that references know it by."""
        if not plugin.text("name"):
            plugin.put("name", plugin.text("type"), plugin.where("type"))
        plugin.put("type", kind, plugin.where("type"))

    def drop(self, plugin: Draft, reason: str) -> None:
        """Remove a plugin that has no effect, from the profiles too."""
        self.warn(plugin.where("type"), f"{plugin.text('type')} has no effect: {reason}; remove it")
        self.root.drop("plugins", plugin)
        for profile in self.root.entries("schedulingProfiles"):
            for member in profile.entries("plugins"):
                if member.text("pluginRef") == name_of(plugin):
                    profile.drop("plugins", member)

    def move(self, old: Written, section: Draft, key: str, spelled: str = "") -> None:
        """Give an old key's value to today's key, which wins if both are there."""
        if section.offer(key, *old):
            self.warn(old.at, f"is an old spelling; write {spelled or key}")
        else:
            self.warn(old.at, f"has no effect beside {spelled or key}; remove it")

    def ignore(self, section: Draft, key: str, reason: str) -> None:
        if old := section.take(key):
            self.warn(old.at, f"has no effect: {reason}; remove it")

    def bytes_as_tokens(self, old: Written) -> int | None:
        """The first releases counted bytes, four to a token."""
        if str(old.value).isdecimal() and len(str(old.value)) < 20:
            return -(-int(old.value) // 4)
        self.error(old.at, f"expected a whole number of bytes (got {repr(old.value)[:80]})")
        return None


def name_of(plugin: Draft) -> str:
    return plugin.text("name") or plugin.text("type")
