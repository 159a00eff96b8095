"""The reports of runs through the real graph, in Chromium. The scripted tools make up the times."""

import dataclasses
import shutil

import pytest
from playwright.sync_api import sync_playwright

from max_evol.tools.bench.records import Roofline
from tests.graph.world import GPU, refuse

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OUTSIDE_ITS_FRAME = """() => [...document.querySelectorAll("svg circle, svg text")].filter(each => {
    const own = each.getBoundingClientRect(), frame = each.closest("svg").getBoundingClientRect();
    return !own.width || own.left < frame.left - 1 || own.right > frame.right + 1
        || own.top < frame.top - 1 || own.bottom > frame.bottom + 1;
}).map(each => each.outerHTML)"""


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip("needs Chromium or Chrome")
    with sync_playwright() as playwright:
        no_network = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=no_network)


def opened(browser, result):
    """Also checks what holds for every report: one file, no complaint, and a fit to the screen."""
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(result.report.as_uri())
    for width in (375, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(OUTSIDE_ITS_FRAME) == []
    assert (requests, complaints) == ([result.report.as_uri()], [])
    assert page.inner_text("h1 .status") == result.status
    return page


def sections(page):
    return page.eval_on_selector_all("section", "all => all.map(each => each.id)")


def test_a_timed_run(browser, world):
    world.device, plain = GPU, world.timing
    roof = Roofline(0.8, "compute", 0.8, 4 * 10**11, 10**9, True, 0.5, 0.8)
    world.timing = lambda code: dataclasses.replace(plain(code), roofline=roof)
    result = world.port(target="gpu-triton", seed=0)
    page = opened(browser, result)
    assert sections(page) == [
        *("verdict", "speed", "errors", "lineage", "timeline", "reproduce", "code")
    ]
    assert page.inner_text("#speed h2") == "Speed: 1.50 times Triton's"
    assert page.locator("figure h3").all_inner_texts() == ["Roofline", "Best latency over time"]
    winner, source = (
        page.locator(f"circle.{kind}").bounding_box() for kind in ("winner", "source")
    )
    assert winner["y"] < source["y"] - 10
    assert page.inner_text("#archive .chosen") == "1"
    assert "'BLOCK': 32" in page.locator("#lineage .added").last.inner_text()
    left, right = (each.bounding_box() for each in page.locator("pre.code").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]


def test_a_run_without_an_accelerator_shows_no_speed(browser, world):
    page = opened(browser, world.port())
    assert sections(page) == ["verdict", "errors", "timeline", "reproduce", "code"]
    open_points = page.locator(".card", has_text="Not checked").inner_text()
    assert "not run on an accelerator" in open_points and "nothing was timed" in open_points


def test_a_failed_run_shows_the_line_the_repairs_and_the_loop(browser, world):
    def overflow(_):
        refuse("compile", "on_chip_memory", "needs 300 KiB", file="scale_pallas.py", line=1)

    world.hooks["compile"] = overflow
    result = world.port(target="gpu-triton")
    page = opened(browser, result)
    assert sections(page) == ["verdict", "timeline", "reproduce", "code"]
    assert "needs 300 KiB" in page.inner_text(".failure")
    assert page.inner_text(".fault").startswith("SETTINGS")
    assert "Never reached: its outputs' shapes" in page.inner_text("#verdict")
    assert page.locator("#timeline .loop").count() == len(result.doom_loops) > 0
    assert "num_stages 3 -> 2" in page.inner_text("#timeline")
