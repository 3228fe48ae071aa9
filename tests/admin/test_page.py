"""The status page in a real browser, on a running picker."""

import asyncio
import re

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.backend import held, vllm_page
from tests.support.plugins import config_text, entry
from tests.support.stack import chat, replace_file
from tests.support.waiting import program

pytestmark = pytest.mark.one_transport

HOSTILE = "<img src=x onerror=document.title='owned'><b>\"&amp;"
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
expect.set_options(timeout=30_000)


@pytest.fixture
async def visit(stack):
    """Opens the page. Afterwards, no script may have failed or reached for another origin."""
    chromium, asked, errors = program("chromium"), [], []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = await browser.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line))

        def home():
            return f"http://127.0.0.1:{stack.picker.metrics_port}/debug/"

        async def go():
            await page.goto(home())
            await expect(page.locator("#pool")).to_contain_text("pool")
            return page

        yield go
        await browser.close()
    assert errors == []
    assert [url for url in asked if not url.startswith(home())] == []


async def test_a_decision_opens_stays_open_and_stays_text(stack, visit):
    for zone in "aab":
        await stack.add_backend(labels={"zone": zone})
    discovery, layer = stack.list_endpoints(stack.backends)
    zoned = entry("label-selector-filter", matchLabels={"zone": "a"})
    scorers = "queue-scorer", "kv-cache-utilization-scorer"
    await stack.start(config=config_text(discovery, zoned, *scorers, dataLayer=layer))
    stack.backends[1].page = vllm_page(waiting=2, kv=0.5)
    await stack.scraped()
    await stack.send(chat(model=HOSTILE), headers={"x-request-id": f"/../{HOSTILE}"})
    page = await visit()

    await page.locator(".decision").click()
    detail = page.locator("#detail")
    await expect(detail.locator("h2")).to_have_text(f"/../{HOSTILE}")
    await expect(detail.locator("p.muted").first).to_contain_text(HOSTILE)
    await expect(detail.locator(".dropped")).to_contain_text("Dropped by label-selector-filter (1)")
    await expect(detail.locator(".timeline")).to_contain_text("picked")
    await expect(page.locator("#link")).to_have_text("Healthy")
    widths = await detail.locator(".bar span").evaluate_all("all => all.map(s => s.style.width)")
    assert widths == ["50%", "50%", "0%", "25%"]
    assert await page.locator("main img, main b").count() == 0
    assert await page.title() == "epp status"

    await page.mouse.move(0, 0)
    await stack.spread(50)
    await stack.send(b"{", headers={"x-request-id": "last"})
    await expect(page.locator(".decision .id").first).to_have_text("last")
    await expect(detail.locator("h2")).to_have_text(f"/../{HOSTILE}")
    await keeps_the_focus_and_the_selection(stack, page)
    await page.get_by_label("Filter decisions").fill("status:400")
    await expect(page.locator(".decision")).to_have_count(1)
    await page.locator(".decision").click()
    await expect(detail).to_contain_text("Refused with 400")
    await expect(page.locator("#traffic path.requests")).to_have_attribute("d", re.compile("L"))

    for width in (390, 920):
        await page.set_viewport_size({"width": width, "height": 700})
        await page.locator(".decision").click()
        await expect(detail.locator("h2")).to_be_in_viewport()
        for part in (".decision .id", ".decision .badge", "#endpoints .badge"):
            box = await page.locator(part).first.bounding_box()
            assert box["width"] > 25 and box["x"] + box["width"] < width
        assert await page.evaluate("document.documentElement.scrollWidth") <= width

    for scheme, colour in (("dark", "rgb(15, 19, 26)"), ("light", "rgb(243, 245, 248)")):
        await page.emulate_media(color_scheme=scheme)
        await expect(page.locator("body")).to_have_css("background-color", colour)


async def keeps_the_focus_and_the_selection(stack, page):
    await page.get_by_label("Filter decisions").focus()
    await page.keyboard.press("Tab")
    await page.keyboard.press("ArrowDown")
    focused = await page.locator(".decision:focus .id").text_content()
    assert focused != "last"
    await page.evaluate("getSelection().selectAllChildren(document.querySelector('.decision .id'))")
    await stack.send(headers={"x-request-id": "later"})
    await expect(page.locator(".decision .id").first).to_have_text("later")
    await expect(page.locator(".decision:focus .id")).to_have_text(focused)
    assert await page.evaluate("getSelection().toString()") == "last"
    await expect(page.locator(".decision[tabindex='0']")).to_have_count(1)  # Tab skips the rest


async def test_two_hundred_endpoints_sort_and_filter(stack, visit):
    await stack.start("--refresh-metrics-interval=1s", backends=200)
    hot, silent = stack.backends[137], stack.backends[42]
    await stack.scraped(silent)
    hot.page, silent.page = vllm_page(waiting=40, kv=0.97), ""
    page = await visit()
    rows = page.locator("#endpoints tbody tr")
    await expect(rows).to_have_count(200)
    await expect(rows.first).to_contain_text(silent.address)  # trouble sorts first
    await page.get_by_role("button", name="KV use").click()
    await expect(rows.first).to_contain_text(hot.address)
    await expect(rows.first).to_contain_text("97%")
    await page.get_by_label("Filter endpoints").fill(silent.address)
    await expect(rows).to_have_count(1)
    await expect(rows.locator(".badge")).to_have_text("stale")


async def test_it_shows_trouble(stack, visit):
    backend = await stack.add_backend()
    discovery, layer = stack.list_endpoints([backend])
    config = config_text(
        discovery,
        entry("concurrency-detector", maxConcurrency=1),
        dataLayer=layer,
        featureGates=["flowControl"],
        flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}},
    )
    await stack.start(backends=1, config=config)
    page = await visit()
    await expect(page.locator("#config")).to_contain_text("maxConcurrency: 1")

    await backend.stop()
    await expect(page.locator("#endpoints")).to_contain_text("its port takes no connections")
    await expect(page.locator("#alerts")).to_contain_text("No endpoint is ready")
    await expect(page.locator("#link")).to_have_text("Failing")
    await backend.start()

    stack.script(held(asyncio.Event()))
    for _ in range(3):
        stack.launch()
    await expect(page.locator("#queues td").nth(1)).to_have_text("2")

    await page.locator(".decision").click()
    await expect(page.locator("#detail .badge")).to_have_text("running")

    replace_file(stack.config_file, config.replace("endpoints.json", "others.json"))
    await expect(page.locator("#config mark", has_text="others.json")).to_have_count(1)
    await expect(page.locator("#config-note")).to_contain_text(str(stack.config_file))
    replace_file(stack.config_file, config_text(entry("concurrency-detector", headroom="hush")))
    replace_file(stack.directory / "endpoints.json", '{"error":"forbidden"}')
    await expect(page.locator("#alerts")).to_contain_text("the old list is in use")
    await expect(page.locator("#alerts")).to_contain_text(
        re.compile("old config is in use.*headroom")
    )
    await expect(page.locator("#alerts")).not_to_contain_text("hush")

    stack.picker.kill()
    await expect(page.locator("#link")).to_contain_text("The picker is unreachable")
    await expect(page.locator(".decision .badge")).to_have_text("unknown")
    await expect(page.locator("#detail .badge")).to_have_text("unknown")
