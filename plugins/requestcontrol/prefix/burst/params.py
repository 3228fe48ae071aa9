"""How requests are gathered and placed."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from epp.api import Params

NO_LIMIT = -1


class BurstParams(Params):
    """The parameters of burst-prefix-cache-producer."""

    window_duration_ms: int = Field(default=100, ge=1, le=10_000)
    """How long the first request of a batch waits for others."""
    block_size_tokens: PositiveInt = 64
    """The tokens in a block."""
    max_prefix_tokens_to_match: NonNegativeInt = 0
    """How much of a prompt is compared. 0 is 2,048 blocks."""
    max_per_replica: int = NO_LIMIT
    """The most copies of one prompt that go to one endpoint, while another has fewer. -1 is all."""
    min_colocate_blocks: NonNegativeInt = 0
    """The leading blocks that different prompts must share to be placed together. 0 is never."""
    max_batch_size: int = 1000
    """The most requests in a batch. Further ones neither wait nor are placed. -1 is no limit."""
    balance_by: Literal["requests", "tokens"] = "requests"
    """What is spread evenly: a batch's requests, or the tokens that it needs computed."""

    @field_validator("max_per_replica", "max_batch_size")
    @classmethod
    def _is_a_limit(cls, limit: int) -> int:
        if limit < 1 and limit != NO_LIMIT:
            raise ValueError("expected 1 or more, or -1 for no limit")
        return limit
