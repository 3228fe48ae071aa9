"""Keeps all stages of a request on one revision while a DisaggregatedSet rolls out."""

from .screener import RolloutScreener

__all__ = ["RolloutScreener"]
