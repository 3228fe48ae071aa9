"""The index that is fed by the engines' KV events."""

from .producer import PrecisePrefixProducer

__all__ = ["PrecisePrefixProducer"]
