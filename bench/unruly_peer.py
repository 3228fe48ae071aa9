"""The picker's memory while one connection misbehaves. Each case gets a new picker, on loopback.

Usage: python -m bench.unruly_peer [WORD ...]    (only the cases with one of these words)
"""

import asyncio
import re
import sys
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

from hpack import Encoder

from tests.support.http2 import (
    DATA,
    HEADERS,
    HEADERS_FRAME,
    PING,
    PREFACE,
    RESET,
    SETTINGS,
    connected,
    frame,
    framed,
    request,
    response,
)
from tests.support.stack import Stack

from .table import head, row

STALLED_AFTER = 10  # seconds without progress; working through a full socket can take several


def streams(sent=b"", reset=False, instead=(), more=()):
    encoder, fields = Encoder(), [*(HEADERS | dict(instead)).items(), *more]
    first, later = encoder.encode(fields), encoder.encode(fields)
    pieces = [sent[at : at + 16_384] for at in range(0, len(sent), 16_384)]
    for stream in count(1, 2):
        frames = [frame(HEADERS_FRAME, 4, stream, later if stream > 1 else first)]
        frames += (frame(DATA, 0, stream, piece) for piece in pieces)
        yield b"".join(frames) + (frame(RESET, 0, stream, bytes(4)) if reset else b"")


def repeated(sent):
    return (sent for _ in count())


UNKNOWN, SWELLING = {":path": "/none"}, [("grpc-encoding", "x" * 3000)] * 20
HEAD, LONG = framed(request()[0]), framed(*request(), *response(*[b"x" * 16_000] * 30))
ACCEPTED = frame(SETTINGS, 1, 0)  # until then, a stream's window is 64 KiB
CASES = {  # what is sent, how many times, and whether the replies are read
    "Opens and resets streams": (streams(HEAD[:-1], reset=True), 400_000, True),
    "Sends pings and never reads": (repeated(frame(PING, 0, 0, bytes(8))), 4_000_000, False),
    "Sends settings and never reads": (repeated(frame(SETTINGS, 0, 0)), 4_000_000, False),
    "Calls an unknown method and never reads": (streams(instead=UNKNOWN), 2_000_000, False),
    "Opens streams and stalls": (streams(HEAD), 400_000, True),
    "Opens streams with 60 KB of compressed headers": (streams(more=SWELLING), 40_000, True),
    "Sends 480 KB on each stream and never reads": (chain([ACCEPTED], streams(LONG)), 4000, False),
}


def megabytes(picker, field):
    status = Path(f"/proc/{picker.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) >> 10


async def misbehave(picker, frames, times, reads):
    """How it ended, and the memory after each quarter."""

    async def discard():
        while await reader.read(1 << 20):
            pass

    reader, writer = await asyncio.open_connection("127.0.0.1", picker.grpc_port)
    reading, sizes = asyncio.create_task(discard() if reads else asyncio.sleep(0)), []
    writer.write(PREFACE + frame(SETTINGS, 0, 0))
    try:
        for _ in range(4):
            for _ in range(200):
                writer.write(b"".join(next(frames) for _ in range(times // 800)))
                await asyncio.wait_for(writer.drain(), STALLED_AFTER)
            sizes.append(megabytes(picker, "VmRSS"))
        await picker.get("/metrics")
        return "Taken", sizes
    except TimeoutError:
        return "No longer read", sizes
    except OSError:
        return "Closed", sizes
    finally:
        writer.transport.abort()
        await asyncio.gather(reading, return_exceptions=True)


async def main(words):
    head("The connection", "Times", "It is", "MiB at rest", "After each quarter", "Peak")
    for name, (frames, times, reads) in CASES.items():
        if words and not any(word in name for word in words):
            continue
        with TemporaryDirectory() as directory:
            async with Stack(Path(directory)) as stack:
                picker = await stack.start_picker(
                    f"--endpoints={(await stack.add_backend()).address}",
                    "--secure-serving=false",
                    "--max-buffered-size=64Mi",
                )
                rest = megabytes(picker, "VmRSS")
                ending, sizes = await misbehave(picker, frames, times, reads)
                await picker.idle()
                async with connected(picker.grpc_port) as client:
                    assert (await client.finished(*request())).status == 0
                assert "Traceback" not in picker.log, picker.log
                peak = megabytes(picker, "VmHWM")
                row(name, f"{times:,}", ending, rest, "; ".join(map(str, sizes)), peak)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
