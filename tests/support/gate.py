"""Requests sent through the queue, on a clock that jumps."""

import asyncio
import functools
import json
from random import Random

from epp.api import PoolState, Rejected, Request
from tests.support.internals import Flight, Runtime, run_in_virtual_time
from tests.support.plugins import endpoint, entry, pipeline, started_runner

OBJECTIVES = {"high": 10, "low": -1}
ROLE = "llm-d.ai/role"


def virtual(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        run_in_virtual_time(test(*args, **kwargs))

    return run


class Gate:
    """A runner whose pool has room for `slots` requests on each endpoint."""

    def __init__(
        self,
        *plugins,
        slots=1,
        gates=("flowControl",),
        detector=None,
        profiles=None,
        max_held_bytes=1 << 20,
        **flow,
    ):
        self.runtime = Runtime(
            now=asyncio.get_running_loop().time, random=Random(1), max_held_bytes=max_held_bytes
        )
        self.set_pool([endpoint()])
        detector = detector or entry("concurrency-detector", maxConcurrency=slots)
        flow["saturationDetector"] = {"pluginRef": detector["name"]}
        built = pipeline(
            detector,
            *plugins,
            "max-score-picker",  # the default policy would count a cached prompt as fewer tokens
            runtime=self.runtime,
            featureGates=gates,
            flowControl=flow,
            schedulingProfiles=profiles or [{"name": "default"}],
        )
        self.runner = started_runner(self.runtime, built)
        self.running, self.order, self.refused, self.flights = [], [], {}, {}

    def set_pool(self, endpoints, **more):
        self.runtime.pool.update(PoolState(endpoints, OBJECTIVES, **more))

    async def send(
        self, name, objective="", flow="", text="", model="m", subset=None, retries=0, **headers
    ):
        headers["x-llm-d-inference-objective"] = objective
        headers["x-llm-d-inference-fairness-id"] = flow
        body = json.dumps({"model": model, "prompt": text}).encode()
        made = Request(headers, body, path="/v1/completions", arrived=self.runtime.now())
        flight = self.flights[name] = Flight(self.runner, made)
        flight.subset, flight.retries = subset and [e.address for e in subset], retries
        task = asyncio.create_task(self._fly(name, flight))
        await asyncio.sleep(0.001)
        return task

    async def _fly(self, name, flight):
        try:
            await flight.route()
        except Rejected as error:
            self.refused[name] = (error.status, error.reason)
        else:
            self.running.append(flight)
            self.order.append(name)

    async def finish(self, times=1):
        for _ in range(times):
            self.running.pop(0).finish()
            await asyncio.sleep(0.001)

    async def end(self, name):
        self.running.remove(self.flights[name])
        self.flights[name].respond({":status": "200"}, "", observed=False)
        self.flights[name].finish(complete=True)
        await asyncio.sleep(0.001)

    def pick(self, name):
        return self.flights[name].decision.endpoint.name


def profile(name, *plugins):
    return {"name": name, "plugins": [{"pluginRef": plugin} for plugin in plugins]}


def disaggregated(slots=1):
    decider = entry("prefix-based-pd-decider", nonCachedTokens=50)
    handler = entry("disagg-profile-handler", deciders={"prefill": decider["name"]})
    profiles = [profile("prefill", "prefill-filter"), profile("decode", "decode-filter")]
    return Gate("prefill-filter", "decode-filter", decider, handler, profiles=profiles, slots=slots)
