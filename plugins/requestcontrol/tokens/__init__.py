"""Turns prompts into tokens."""

from .producer import TokenProducer

__all__ = ["TokenProducer"]
