"""The text of a traced prompt, which is all that a policy sees of it."""

from itertools import pairwise

from xxhash import xxh3_64_intdigest

from .trace import BLOCK_TOKENS, TraceRequest


def prompt_text(traced: TraceRequest, seed: int, first_own_block: int = 0) -> str:
    """Text with the trace's sharing. Tokens are 3.4 to 4.6 bytes, so estimates are off as live.

    The error follows the second block, because in many traces all prompts share the first. It
    changes again at the first block that is a session's own.
    """
    whole, rest = divmod(traced.input_length, BLOCK_TOKENS)
    names = (*traced.hash_ids, traced.timestamp)[: whole + bool(rest)]
    changes = sorted({at for at in (0, 1, first_own_block) if at < len(names)})
    layout = ""  # one format for all the blocks is several times faster than a loop over them
    for start, end in pairwise([*changes, len(names)]):
        density = 3.4 + 1.2 * xxh3_64_intdigest(str(names[start]).encode(), seed) / 2**64
        layout += f"%-{round(BLOCK_TOKENS * density)}s" * (min(end, whole) - start)
        if end > whole:
            layout += f"%-{round(rest * density)}s"
    return layout % names
