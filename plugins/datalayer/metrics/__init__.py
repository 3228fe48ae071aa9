"""Learns each endpoint's load from its Prometheus page."""

from ..http_source import HttpSource
from .extractor import CoreMetricsExtractor

__all__ = ["CoreMetricsExtractor", "MetricsSource"]


class MetricsSource(HttpSource):
    """Fetch every endpoint's Prometheus page."""
