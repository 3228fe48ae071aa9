"""What large input costs, below each limit and past it. Run `python -m bench.limits`.

Each input is read in a process of its own, under a cap on memory and time.
"""

import multiprocessing
import resource
import sys
import time
from functools import partial

import msgspec

from epp.api import ConfigError, Rejected
from epp.core.request.json_field import with_field
from epp.extproc.events import EventStream
from epp.files.documents import decode, parse_documents
from epp.testing import make_plugin, make_request
from epp_plugins.datalayer.metrics.page import Family
from epp_plugins.requestcontrol.prefix.precise import events

from .table import head, row

MEMORY_CAP, SECONDS_CAP = 2 << 30, 20
KB, MB = 1000, 1_000_000


def repeated(start: bytes, item: bytes, end: bytes, size: int) -> bytes:
    return start + item * (size // len(item)) + end


def prompt_of(item: bytes):
    return partial(repeated, b'{"prompt":[', item, b'0],"model":"m"}')


def kv_batch(size: int) -> bytes:
    stored = ["BlockStored", [1], None, [70_000] * (size // 5), 16]
    return msgspec.msgpack.encode([0.0, [stored]])


def read_body(body: bytes) -> None:
    PARSER.parse(make_request(path="/v1/completions", body=body))
    with_field(body, "model", "another")


def read_events(stream: bytes) -> None:
    usage = EventStream("usage")
    for at in range(0, len(stream), 16_384):
        usage.feed(stream[at : at + 16_384])


def read_page(page: bytes) -> None:
    Family("m").update(page, thorough=True)


def read_kv(batch: bytes) -> None:
    events.packed_tokens(events.decode_event(events.decode_batch(batch).events[0]))


def read_yaml(text: bytes) -> None:
    parse_documents(decode(text, "file"), "file")


PARSER = make_plugin("openai-parser")
BODIES = (60 * KB, 600 * KB, 6 * MB, 60 * MB)
CASES = {
    "Body: text": (read_body, partial(repeated, b'{"prompt":"', b"x", b'","model":"m"}'), BODIES),
    "Body: token ids": (read_body, prompt_of(b"70000,"), BODIES),
    "Body: zeros": (read_body, prompt_of(b"0,"), (390 * KB, 3900 * KB, 60 * MB)),
    "Body: empty lists": (read_body, prompt_of(b"[],"), BODIES),
    "Body: keys": (read_body, partial(repeated, b"{", b'"a":0,', b'"model":"m"}'), BODIES),
    "Body: nesting": (read_body, partial(repeated, b'{"prompt":', b"[", b""), (60 * MB,)),
    "SSE line": (read_events, partial(repeated, b"data:", b"x", b"\n"), (100 * KB, MB, 60 * MB)),
    "Metrics page": (
        read_page,
        partial(repeated, b"", b'm{engine="0",model_name="m"} 1.0\n', b""),
        (30 * KB, 300 * KB, 16 * MB),
    ),
    "KV event": (read_kv, kv_batch, (MB, 10 * MB, 17 * MB)),
    "YAML": (read_yaml, partial(repeated, b"", b"- {a: 1}\n", b""), (80 * KB, 800 * KB, 1100 * KB)),
    "YAML aliases": (
        read_yaml,
        partial(repeated, b"a: &a x:%b\nb: [" % (b"x" * 500_000), b"*a,", b"]"),
        (300 * KB,),
    ),
}


def measure(name: str, size: int, results) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_CAP, SECONDS_CAP))
    read, make, _ = CASES[name]
    data, refused, started = make(size), False, time.process_time()
    try:
        read(data)
    except (ConfigError, Rejected, events.Malformed):
        refused = True
    spent = f"{(time.process_time() - started) * 1000:.0f}" + " (refused)" * refused
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    results.put((f"{round(len(data) / MB, 2):g}", spent, peak))


def in_a_process(name: str, size: int) -> tuple[str, str, int]:
    """The input's megabytes, the milliseconds of CPU, and the process's peak MiB."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=measure, args=(name, size, results))
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(f"{name} failed or went over a cap at {size} bytes")
    return results.get()


def main() -> None:
    head("Input", "Sizes, MB", "CPU for each, ms", "Peak MiB")
    for name, (_, _, sizes) in CASES.items():
        made, times, peaks = zip(*(in_a_process(name, size) for size in sizes), strict=True)
        row(name, "; ".join(made), "; ".join(times), max(peaks))


if __name__ == "__main__":
    main()
