"""Asks an engine a question whose answer is small."""

import aiohttp


async def get(url: str, limit: int) -> tuple[int, bytes]:
    """The status, and the body if that is 200 and the stated length is under the limit."""
    async with aiohttp.request(
        "GET",
        url,
        headers={"Accept-Encoding": "identity"},
        auto_decompress=False,  # or the length would bound nothing
        allow_redirects=False,
        timeout=aiohttp.ClientTimeout(2),
    ) as reply:
        fits = reply.status == 200 and 0 < (reply.content_length or 0) < limit
        return reply.status, await reply.read() if fits else b""
