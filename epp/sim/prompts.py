"""The text of a traced prompt, which is all that a policy sees of it."""

from xxhash import xxh3_64_intdigest

from .trace import BLOCK_TOKENS, TraceRequest


def prompt_text(traced: TraceRequest, seed: int, first_own_block: int = 0) -> str:
    """Text with the trace's sharing. Tokens are 3.4 to 4.6 bytes, so estimates are off as live.

    The error follows the second block, because in many traces all prompts share the first. It
    changes again at the first block that is a session's own.
    """
    pieces, density = [], 4.0
    for index in range(-(-traced.input_length // BLOCK_TOKENS)):
        name = str(traced.hash_ids[index] if index < len(traced.hash_ids) else traced.timestamp)
        if index < 2 or index == first_own_block:
            density = 3.4 + 1.2 * xxh3_64_intdigest(name.encode(), seed) / 2**64
        tokens = min(BLOCK_TOKENS, traced.input_length - index * BLOCK_TOKENS)
        pieces.append(name.ljust(round(tokens * density)))
    return "".join(pieces)
