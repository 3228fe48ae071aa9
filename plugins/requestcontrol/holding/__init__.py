"""Holding: cold prompts wait until a cache has room, so that running sessions keep theirs."""

from .policy import SessionHoldPolicy

__all__ = ["SessionHoldPolicy"]
