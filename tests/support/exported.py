from tests.support.internals import (
    BodyBudget,
    ExtProcService,
    LoopLagMonitor,
    Options,
    Reloader,
    Runtime,
    Scraper,
    ServeFlags,
    ShadowTally,
)
from tests.support.plugins import entry, pipeline, started_runner


async def exported_metrics():
    """Every metric that the picker and its plugins declare."""
    runtime = Runtime()
    counting = (
        entry("token-producer", vllm={}),
        "prefix-cache-scorer",
        "prefix-cache-affinity-filter",
        "inflight-load-producer",
        "least-delay-scorer",
        "precise-prefix-cache-producer",
        "disagg-profile-handler",
        "mm-embeddings-cache-scorer",
        entry(
            "disaggregatedset-rollout-screener",
            scope={"labelSelector": "set"},
            revisionGating={"mode": "disabled"},
        ),
        "session-hold-policy",
        "concurrency-detector",
        "program-aware-fairness",
        entry("max-saturation-detector", detectors=["concurrency-detector"]),
    )
    profiles = [{"name": "decode", "plugins": []}]
    runner = started_runner(
        runtime, pipeline(*counting, runtime=runtime, schedulingProfiles=profiles)
    )
    Scraper(runtime.pool, runtime.now, runtime.telemetry, tick=1)
    LoopLagMonitor(runtime.telemetry)
    ShadowTally(runtime.telemetry, runtime.now)
    Reloader(ServeFlags(), runner, runner.install, None)
    ExtProcService(runner, Options(), BodyBudget())
    await runner.close()
    return list(runtime.telemetry.metrics.values())
