"""Places requests that arrive together, so that a prompt which they share is computed once."""

from .producer import BurstPrefixProducer

__all__ = ["BurstPrefixProducer"]
