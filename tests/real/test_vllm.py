"""The precise index and real tokens, held to a running vLLM that nobody else is using.

Start it with --enable-prefix-caching, --enable-prompt-tokens-details and a --kv-events-config
whose topic is kv@ADDRESS@MODEL, and set:

    EPP_TEST_VLLM          its address, such as 127.0.0.1:8000
    EPP_TEST_VLLM_EVENTS   where it sends events, such as tcp://127.0.0.1:5557

Adapters that it serves are tried too.
"""

import asyncio
import os
import random
from uuid import uuid4

import aiohttp
import pytest

from tests.support.plugins import config_text, entry
from tests.support.stack import CHAT, Stack
from tests.support.waiting import until

ADDRESS = os.environ.get("EPP_TEST_VLLM")
EVENTS = os.environ.get("EPP_TEST_VLLM_EVENTS")
WORDS = ("river", "stone", "cloud", "field", "light", "horse", "bread", "night")
COUNTER = "llm_d_epp_prefix_indexer_{}_tokens_total"

pytestmark = [
    pytest.mark.skipif(
        not (ADDRESS and EVENTS), reason="set EPP_TEST_VLLM and EPP_TEST_VLLM_EVENTS"
    ),
    pytest.mark.timeout(600),
]


def story():
    return f"{uuid4()} {' '.join(random.choices(WORDS, k=150))}\nTell a long story of these."


async def test_predicted_cached_tokens_are_those_reported(tmp_path):
    async with aiohttp.request("GET", f"http://{ADDRESS}/v1/models") as response:
        base, *adapters = [model["id"] for model in (await response.json())["data"]]
    config = config_text(
        entry("token-producer", vllm={"timeout": "60s"}),
        # With no speculation, every prediction comes from an event.
        entry(
            "precise-prefix-cache-producer",
            kvEventsConfig={"zmqEndpoint": EVENTS},
            speculativeIndexing=False,
        ),
        entry("prefix-cache-scorer", prefixMatchInfoProducerName="precise-prefix-cache-producer"),
    )
    (tmp_path / "config.yaml").write_text(config)
    async with Stack(tmp_path, full_duplex=True) as stack:
        picker = await stack.start_picker(
            f"--endpoints={ADDRESS}",
            f"--eds-file={stack.eds_file}",
            f"--config-file={tmp_path / 'config.yaml'}",
        )
        await stack.start_envoy(picker.grpc_port)
        rows = {}

        async def counters():
            kinds = ("prompt", "predicted_cached", "reported_cached")
            return [await picker.metric(COUNTER.format(kind)) for kind in kinds]

        async def ask(case, path=CHAT, **fields):
            before = await counters()
            body = {"model": base, "max_tokens": 1, "temperature": 0, **fields}
            reply = await stack.send(body, path)
            assert reply.status == 200, reply.body
            await picker.idle()
            rows[case] = [int(b - a) for a, b in zip(before, await counters(), strict=True)]
            return reply.json()

        async def events_arrive():
            await ask("start", "/v1/completions", prompt=story())
            return await picker.metric("llm_d_epp_kv_cache_index_blocks")

        await until(events_arrive, timeout=120)
        await asyncio.sleep(2)  # no metric shows that the list of adapters has been read
        first = [{"role": "user", "content": story()}]
        await ask("cold", messages=first)
        answer = await ask("warm", messages=first, max_tokens=40)
        said = {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}
        await ask("warm, second turn", messages=[*first, said, {"role": "user", "content": "On."}])
        await ask("warm, by /v1/messages", "/v1/messages", messages=first)
        await ask("warm, by /v1/responses", "/v1/responses", input=first, max_output_tokens=1)
        variants = {"salt": {"cache_salt": uuid4().hex}, **{a: {"model": a} for a in adapters[:1]}}
        for name, fields in variants.items():
            await ask(f"cold, {name}", messages=first, **fields)
            await ask(f"warm, {name}", messages=first, **fields)

        for case, (prompt, predicted, reported) in rows.items():
            print(f"{case}: {prompt} tokens, {predicted} predicted, {reported} reported")
        for case, (prompt, predicted, reported) in rows.items():
            assert predicted == reported, case
            assert (reported > prompt / 2) == case.startswith("warm"), case
        asked = "llm_d_epp_tokenizations_total"
        assert await picker.metric(asked, result="ok") == await picker.metric(asked) >= len(rows)
