"""What all the streams of one server share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from epp.api import Rejected

if TYPE_CHECKING:
    from .spans import Spans

MAX_BODY_BYTES = 64 << 20


@dataclass
class Options:
    sample_rate: float = 0.05
    """The share of responses that are observed when nothing else needs their body."""
    use_subset_hints: bool = True
    emit_scores: bool = False
    max_body_bytes: int = MAX_BODY_BYTES
    max_buffered_bytes: int = 1 << 30
    spans: "Spans | None" = None
    buffered_bytes: int = 0
    """Of the request bodies that are being received, queued or sent back."""

    def reserve(self, held: int, more: int, outranked: bool) -> None:
        """The last quarter of the room is kept for the pool's highest priority."""
        if held + more > self.max_body_bytes:
            raise Rejected(413, f"the body is over {self.max_body_bytes} bytes; send a smaller one")
        if self.buffered_bytes + more > self.max_buffered_bytes * (0.75 if outranked else 1):
            message = "the endpoint picker holds too many request bodies; try again later"
            raise Rejected(429, message, "rejected-saturated")
        self.buffered_bytes += more
