from itertools import count

from tests.support.flights import Rig
from tests.support.plugins import endpoint, entry

prompts = (f"prompt {n}" for n in count())


async def answer(rig, to, status, prompt=None, served=None):
    flight = await rig.send(prompt or next(prompts), to=to)
    flight.respond({":status": str(status)}, (served or to).address, observed=False)
    flight.finish()


async def reachable(rig, times=60):
    flights = [await rig.send(next(prompts)) for _ in range(times)]
    names = [flight.response.endpoint.name for flight in flights]
    for flight in flights:
        flight.finish()
    return names


async def test_three_failures_in_a_row_eject_and_probes_back_off_until_one_succeeds():
    rig = Rig()
    (a, _), clock = rig.endpoints, rig.runtime.now
    for status in (500, 500, 200, 503, 404, 429, 501, 502):
        await answer(rig, a, status)
    assert "a" in await reachable(rig)
    await answer(rig, a, 500)
    assert "a" not in await reachable(rig)
    assert rig.counts("endpoint_ejected") == {("a", "default"): 1}

    clock.time += 2
    await answer(rig, a, 500)
    clock.time += 3
    assert "a" not in await reachable(rig)
    clock.time += 1
    assert (await reachable(rig)).count("a") == 1
    clock.time += 4
    await answer(rig, a, 200)
    assert (await reachable(rig)).count("a") > 1
    assert rig.counts("endpoint_ejected") == {}


async def test_a_failover_blames_the_first_pick_and_credits_the_one_that_answered():
    rig = Rig()
    a, b = rig.endpoints
    for _ in range(3):
        await answer(rig, b, 500)
    for _ in range(3):
        await answer(rig, a, 200, served=b)
    assert set(await reachable(rig)) == {"b"}


async def test_one_bad_request_cannot_eject_the_pool():
    rig = Rig(endpoints=[endpoint(name) for name in "abcd"])
    for each in rig.endpoints * 5:
        await answer(rig, each, 500, prompt="poison")
    assert set(await reachable(rig)) == {"b", "c", "d"}


async def test_neither_the_pool_nor_a_stage_is_ever_emptied():
    roles = {"p": "prefill", "d1": "decode", "d2": "decode"}
    rig = Rig(endpoints=[endpoint(name, {"llm-d.ai/role": role}) for name, role in roles.items()])
    for each in rig.endpoints[:2] * 3:
        await answer(rig, each, 500)
    assert set(await reachable(rig)) == {"p", "d2"}
    for _ in range(3):
        await answer(rig, rig.endpoints[2], 500)
    assert set(await reachable(rig)) == set(roles)


async def test_it_can_be_turned_off():
    rig = Rig(entry("endpoint-ejector", name="off", enabled=False))
    for _ in range(9):
        await answer(rig, rig.endpoints[0], 500)
    assert "a" in await reachable(rig)
