"""How the config in use stands to its file."""

import time
from dataclasses import dataclass, field


@dataclass
class ReloadState:
    """The reloader writes it, and the page shows it."""

    source: str = ""
    """The config's file, or what stands in for one."""
    loaded_at: float = field(default_factory=time.time)
    failure: str = ""
    """Why the last reload failed, if it did."""
    restart_needed: bool = False
