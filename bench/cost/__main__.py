"""Prints the cost tables of docs/benchmarks.md. It runs on loopback, for a quarter of an hour."""

import argparse
import asyncio
import platform
import resource
from dataclasses import dataclass, replace
from os import cpu_count
from pathlib import Path
from statistics import median
from time import perf_counter

import uvloop

from ..table import head, row
from . import bare, decisions
from .load import Load, Timings, quantile, send
from .page import CACHE_BLOCKS
from .paths import (
    ALONE,
    DUPLEX,
    GRPCIO_DUPLEX,
    GRPCIO_LEAN,
    LEAN,
    OTHER,
    PEERS,
    ROUTERS,
    Setup,
    cpu_seconds,
    megabytes,
)

LARGE, SMALL = Load(400_000), Load(40_000)
BIG_POOL = Load(400_000, rate=100, chunks=3, gap_ms=1000, endpoints=100)
FLEET = Load(4000, rate=50, chunks=200, gap_ms=20)
OPEN = Load(4000, rate=400, chunks=3, gap_ms=7500)
OPEN_STREAMS = 5000
SUSTAINED_P99 = 0.1  # seconds that the first or the last byte may be late


@dataclass
class Run:
    timings: Timings
    cpu: dict
    """Seconds, by role."""
    seconds: float

    def ms(self, role):
        return self.cpu.get(role, 0) / self.timings.sent * 1000


def chosen(options, paths):
    return [path for path in paths if not options.paths or path in options.paths]


async def measure(setup, load, seconds):
    before, started = setup.cpu(), perf_counter()
    timings = await send(setup.port, load, seconds)
    cpu = {role: used - before[role] for role, used in setup.cpu().items()}
    return Run(timings, cpu, perf_counter() - started)


async def fill_index(setup, load):
    """Send half as much again as all caches hold."""
    requests = 1.5 * load.endpoints * CACHE_BLOCKS * 16 / (load.size / 8)
    rate = 80 if load.size > 100_000 else 200
    await send(setup.port, replace(load, rate=rate, chunks=2, gap_ms=100), requests / rate)


async def sustained(setup, load):
    """The highest rate that is served whole and on time, to within a quarter."""
    best, rate, step = 0, load.rate, 2
    while rate < 1000:
        timings = await send(setup.port, replace(load, rate=rate), 3)
        late = quantile(timings.last_bytes, 0.99) - 1.1 * load.response_seconds
        if timings.failed or max(late, quantile(timings.first_bytes, 0.99)) > SUSTAINED_P99:
            if step < 2 or not best:
                break
            step = 1.25
        else:
            best, step = rate, step if rate < 80 else 1.25
        rate = best * step
    return best


async def compare(options, load):
    print(f"\n{load}")
    costs = "Proxy, ms", "Picker, ms", "A chunk, µs", "First byte p50, ms", "p99", "Peak MB"
    head(f"{load.size // 1000} KB prompts", *costs, "Failed", *["Highest rate"] * options.search)
    paths = [ALONE, LEAN, DUPLEX, GRPCIO_LEAN, GRPCIO_DUPLEX, *[OTHER] * bool(options.picker)]
    for path in chosen(options, paths + [name for name in ROUTERS if (PEERS / name).exists()]):
        async with Setup() as setup:
            await setup.start(path, load.endpoints, options.picker)
            await fill_index(setup, load)
            run = await measure(setup, load, options.seconds)
            memory = " + ".join(
                f"{megabytes(pid):.0f}" for pid in sorted(setup.pids.values())[::-1]
            )
            # The same requests, for as long, in two chunks: the difference is the chunks' cost.
            few = replace(load, chunks=2, gap_ms=int(load.response_seconds * 1000))
            fewer = await measure(setup, few, options.seconds)
            chunk = (
                f"{(run.ms(role) - fewer.ms(role)) * 1000 / (load.chunks - 2):.0f}"
                for role in sorted(run.cpu)[::-1]
            )
            first = run.timings.first_bytes
            drawn = path, run.ms("proxy"), run.ms("picker"), quantile(first, 0.5) * 1000
            options.results.setdefault(f"{load.size // 1000} KB prompts", []).append(drawn)
            searches = options.search and path not in (GRPCIO_LEAN, GRPCIO_DUPLEX)
            streams = quantile(first, 0.5) < load.response_seconds / 2
            row(
                path if streams else f"{path} (did not stream)",
                f"{run.ms('proxy'):.1f}",
                f"{run.ms('picker'):.1f}" if "picker" in run.cpu else "",
                " + ".join(chunk),
                *(f"{quantile(first, share) * 1000:.1f}" for share in (0.5, 0.99)),
                memory,
                run.timings.failed,
                *[f"{await sustained(setup, load):.0f}" if searches else ""] * options.search,
            )


async def fleet(options):
    print(f"\n{FLEET}")
    costs = "Envoy, ms", "Picker, ms", "Picker over Envoy"
    head("Path", *costs, "First byte p50, ms", "Whole response, s", "Failed")
    for path in chosen(options, [ALONE, DUPLEX, GRPCIO_DUPLEX, *[OTHER] * bool(options.picker)]):
        async with Setup() as setup:
            await setup.start(path, FLEET.endpoints, options.picker)
            await fill_index(setup, replace(FLEET, size=SMALL.size))
            # Long enough that most of it passes with all 200 streams running.
            run = await measure(setup, FLEET, 3 * options.seconds)
            row(
                path,
                *(f"{run.ms(role):.1f}" for role in ("proxy", "picker")),
                f"{run.ms('picker') / run.ms('proxy'):.2f}",
                f"{quantile(run.timings.first_bytes, 0.5) * 1000:.1f}",
                f"{quantile(run.timings.last_bytes, 0.5):.3f}",
                run.timings.failed,
            )


async def chunks(options):
    print("\nChunks from a bare client, on 200 streams")
    head("Transport", "Chunks a second", "For each second of CPU")
    for transport in ("nghttp2", "grpcio"):
        async with Setup() as setup:
            await setup.start_servers(8)
            flags = [f"--endpoints={','.join(setup.addresses)}", f"--transport={transport}"]
            port = await setup.start_picker(flags=flags)
            rates = await bare.chunk_rates(setup, port, 200, options.seconds)
            row(transport, *(f"{rate:,.0f}" for rate in rates))


async def open_streams(options):
    print(f"\n{OPEN_STREAMS} requests of {OPEN}, all open at once")
    head("Path", "Most streams", "The picker's peak MB", "Failed")
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    for path in chosen(options, [LEAN, DUPLEX]):
        async with Setup() as setup:
            await setup.start(path, OPEN.endpoints)
            sending = asyncio.create_task(send(setup.port, OPEN, OPEN_STREAMS / OPEN.rate))
            most = 0
            while not (await asyncio.wait([sending], timeout=0.5))[0]:
                (gauge,) = await setup.metrics("llm_d_epp_extproc_streams_inflight")
                most = max(most, int(gauge.value))
            row(path, most, f"{megabytes(setup.pids['picker']):.0f}", sending.result().failed)


async def idle(options):
    print("\nIdle")
    head("Endpoints", "Scrapes/s", "The picker's cores", "The servers' cores", "The picker's MB")
    for endpoints in (10, 100, 1000):
        async with Setup() as setup:
            await setup.start_servers(endpoints, "aiohttp")
            await setup.start_picker()
            await asyncio.sleep(2)
            pids = setup.pids["picker"], setup.servers.pid
            before = [cpu_seconds(pid) for pid in pids]
            await asyncio.sleep(options.seconds)
            cores = [
                (cpu_seconds(p) - b) / options.seconds for p, b in zip(pids, before, strict=True)
            ]
            (interval,) = await setup.metrics("llm_d_epp_scrape_interval_seconds")
            rate = f"{endpoints / interval.value:.0f}"
            row(endpoints, rate, *(f"{c:.3f}" for c in cores), f"{megabytes(pids[0]):.0f}")


async def big_pool(options):
    print(f"\n{BIG_POOL}, lean")
    async with Setup() as setup:
        await setup.start(LEAN, BIG_POOL.endpoints)
        await fill_index(setup, BIG_POOL)
        name = "llm_d_epp_event_loop_lag_seconds_bucket"
        before = await setup.metrics(name)
        run = await measure(setup, BIG_POOL, 2 * options.seconds)
        after = await setup.metrics(name)
        lags = {a.labels["le"]: a.value - b.value for a, b in zip(after, before, strict=True)}
        checks = "Checks of the loop", "Over 20 ms late", "All within"
        head("Cores", "MB", "First byte p50, ms", "p99", "Failed", *checks)
        row(
            f"{run.cpu['picker'] / (run.seconds - BIG_POOL.response_seconds):.2f}",
            f"{megabytes(setup.pids['picker']):.0f}",
            *(f"{quantile(run.timings.first_bytes, q) * 1000:.1f}" for q in (0.5, 0.99)),
            run.timings.failed,
            f"{lags['+Inf']:.0f}",
            f"{lags['+Inf'] - lags['0.02']:.0f}",
            f"{next(bound for bound, seen in lags.items() if seen == lags['+Inf'])} s",
        )


async def scaling(_):
    sizes = (4000, 40_000, 400_000, 4_000_000)
    print("\nFrom a whole body to its pick, in µs")
    head("Endpoints", *(f"{size // 1000} KB" for size in sizes))
    for endpoints in (10, 100, 1000):
        row(endpoints, *[f"{await decisions.microseconds(endpoints, size):.0f}" for size in sizes])


async def start(_):
    times = []
    for _ in range(5):
        async with Setup() as setup:
            await setup.start_servers(8)
            await setup.start_picker(
                flags=[f"--endpoints={setup.addresses[0]}", "--secure-serving"]
            )
            times.append(setup.start_seconds)
    print(f"\nStart to ready: median {median(times):.2f} s, at most {max(times):.2f} s, of 5")


PARTS = {
    "large": lambda options: compare(options, LARGE),
    "small": lambda options: compare(options, SMALL),
    "fleet": fleet,
    "chunks": chunks,
    "open": open_streams,
    "idle": idle,
    "pool": big_pool,
    "scaling": scaling,
    "start": start,
}


async def main():
    parser = argparse.ArgumentParser(prog="python -m bench.cost", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--paths", nargs="+", help="only these rows of the comparisons")
    parser.add_argument("--seconds", type=float, default=8, help="the length of one measurement")
    parser.add_argument(
        "--quick", dest="search", action="store_false", help="skip the search for the highest rates"
    )
    parser.add_argument(
        "--picker",
        default="",
        help="another picker's command line, to run in full duplex. It must serve plaintext "
        "ext_proc on {port}; {endpoints} and {endpoints_file} name the servers",
    )
    parser.add_argument("--plot", help="draw the comparison to this file; needs the plot extra")
    options = parser.parse_args(namespace=argparse.Namespace(results={}))
    model = (
        Path("/proc/cpuinfo").read_text().partition("model name")[2].split("\n")[0].strip(": \t")
    )
    print(f"{cpu_count()} cores of {model}; Python {platform.python_version()}")
    for part in options.only:
        await PARTS[part](options)
    if options.plot and options.results:
        from .plot import draw

        draw(options.results, options.plot)


uvloop.run(main())
