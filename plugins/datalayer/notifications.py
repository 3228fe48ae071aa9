from math import inf

from epp.api import Endpoint, Source


class EndpointNotificationSource(Source):
    """Tell its extractors of each new endpoint, once, with an empty payload."""

    interval = inf

    async def fetch(self, endpoint: Endpoint) -> bytes:
        return b""
