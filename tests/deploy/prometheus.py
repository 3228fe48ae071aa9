"""A real Prometheus that scrapes one picker."""

import json
import subprocess
from contextlib import suppress

import aiohttp

from tests.support.kube import _free_ports
from tests.support.waiting import program, until


async def running_prometheus(stack, port, token, labels):
    """Once it has scraped, give a function that runs a query, which must be valid."""
    job = {
        "job_name": "epp",
        "authorization": {"credentials": token},
        "static_configs": [{"targets": [f"127.0.0.1:{port}"], "labels": labels}],
    }
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (stack.directory / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{_free_ports(1)[0]}"
    command = [program("prometheus"), f"--web.listen-address={address}", "--log.level=warn"]
    stack.callback(stack.enter_context(subprocess.Popen(command, cwd=stack.directory)).kill)

    async def query(expression):
        url = f"http://{address}/api/v1/query"
        async with aiohttp.request("GET", url, params={"query": expression}) as reply:
            answer = await reply.json()
        assert answer["status"] == "success", (expression, answer)
        return answer["data"]["result"]

    async def scraped():
        with suppress(aiohttp.ClientError):
            return await query("up == 1")

    await until(scraped, timeout=60)
    return query
