"""Keeps the parts of a response that may hold token counts, to be parsed when it ends."""

import re
from functools import cache

from .transports.framing import Compressed, Deframer, TooLarge

MAX_JSON_BYTES = 1 << 20
MAX_GRPC_BYTES = 1 << 20
_TAIL_BYTES = 1 << 16


@cache
def usage_marker(key: str) -> re.Pattern[bytes]:
    # With the brace, because some engines put "usage": null in every event.
    return re.compile(b'"%b"[ \t]*:[ \t]*{' % re.escape(key.encode()))


class JsonUsage:
    """Finds token counts in one JSON document. Of a large one it keeps the end, where they are."""

    def __init__(self, key: str) -> None:
        self._marker = usage_marker(key)
        self._body = bytearray()
        self._cut = False

    def feed(self, chunk: bytes) -> None:
        self._body += chunk
        if len(self._body) > MAX_JSON_BYTES:
            self._body = self._body[-_TAIL_BYTES:]
            self._cut = True

    def documents(self) -> list[bytes]:
        if not self._cut:
            return [bytes(self._body)]
        starts = [found.start() for found in self._marker.finditer(self._body)]
        return [b"{" + self._body[start:] for start in starts[-1:]]


class GrpcUsage:
    """Keeps the last message of a gRPC response, which has the final counts."""

    def __init__(self) -> None:
        self._deframer: Deframer | None = Deframer(MAX_GRPC_BYTES)
        self._last = b""

    def feed(self, chunk: bytes) -> None:
        try:
            for message in self._deframer.feed(chunk) if self._deframer else ():
                self._last = bytes(message)
        except (Compressed, TooLarge):
            self._deframer, self._last = None, b""

    def documents(self) -> list[bytes]:
        return [self._last] if self._last else []
