"""Traces: the lengths, times and shared blocks of requests, and the files that hold them."""

from .reading import read_trace
from .request import BLOCK_TOKENS, NO_TIME, Trace, TraceRequest, arrival_times

__all__ = ["BLOCK_TOKENS", "NO_TIME", "Trace", "TraceRequest", "arrival_times", "read_trace"]
