"""The bounds on the picker's own metrics and on its scraping, through a real Envoy."""

import pytest

from tests.support.backend import fixed, vllm_page
from tests.support.internals import MAX_REFUSED
from tests.support.plugins import config_text
from tests.support.stack import chat
from tests.support.waiting import until

pytestmark = pytest.mark.one_transport


async def test_a_new_model_appears_after_many_tenants_and_unknown_models(either_stack):
    stack = either_stack
    await stack.start(config=config_text("queue-scorer", featureGates=["flowControl"]))
    for n in range(250):
        await stack.send(headers={"x-llm-d-inference-fairness-id": f"tenant{n}"})
    stack.script(fixed(b"{}", status=404))
    for n in range(250):
        assert (await stack.send(chat(model=f"unknown{n}"))).status == 404
    stack.script(fixed(b"{}"))
    await stack.send(chat(model="new"))
    await stack.picker.idle()
    for name, label in (
        ("request_total", "model_name"),
        ("scheduler_attempts_total", "target_model_name"),
        ("flow_control_request_queue_duration_seconds_count", "model_name"),
    ):
        assert await stack.picker.metric(f"llm_d_epp_{name}", **{label: "new"}) == 1
        assert await stack.picker.metric(f"llm_d_epp_{name}") == 501
    assert await stack.picker.metric("llm_d_epp_request_error_total") == 250
    page = (await stack.picker.get("/metrics")).body
    assert sum(b'"unknown%d"' % n in page for n in range(250)) == MAX_REFUSED


async def test_a_server_with_a_huge_page_is_named_and_still_serves(either_stack):
    stack = either_stack
    huge = await stack.add_backend()
    huge.page = fixed(vllm_page().encode() + b"# padding\n" * 1_500_000)
    await stack.start()
    await until(lambda: f"{huge.address} is scraped less often" in stack.picker.log)
    assert await stack.picker.metric("llm_d_epp_endpoint_scrape_pause_seconds") > 0
    await stack.picker.reaches("llm_d_epp_ready_endpoints", 2)
    await until(lambda: _answered_by(stack, huge))
    assert stack.picker.log.count("is scraped less often") == 1


async def _answered_by(stack, backend):
    return (await stack.send()).backend == backend.name
