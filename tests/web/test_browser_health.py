"""Health's nodes and GPU hours, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.web.chromium import chromium_page
from tests.web.hurried import open_hurried_console
from tests.web.test_health_hours import store_some_days


@pytest.mark.pool("slurm")
def test_a_drain_appears_by_itself_and_the_hours_are_read_by_keyboard(request, user, tmp_path):
    store_some_days(user.home)
    with chromium_page(user.bed, tmp_path) as page:
        page.goto(open_hurried_console(user)[0].replace("/?", "/health?"))
        nodes = page.get_by_role("region", name="Nodes of slurm")
        expect(nodes).to_contain_text("4 of 4 GPUs in service")
        user.bed.admin("scontrol update NodeName=gpu2 State=DRAIN Reason='<i>new</i> rack'")
        request.addfinalizer(lambda: user.bed.admin("scontrol update NodeName=gpu2 State=RESUME"))

        for choice, query, total in (("local", "on=local", "160.0"), ("7 days", "days=7", "150.0")):
            page.get_by_role("link", name=choice, exact=True).press("Enter")
            page.wait_for_url(re.compile(query))
            expect(page.get_by_role("definition").first).to_have_text(total)
        chart = page.get_by_role("img", name=re.compile("GPU hours on each day.*The most were"))
        busy, simulated = (chart.locator(f"rect.{kind}").first for kind in ("busy", "simulated"))
        fills = {bar.evaluate("bar => getComputedStyle(bar).fill") for bar in (busy, simulated)}
        assert len(fills) == 2 and busy.bounding_box()["height"] > 0
        page.get_by_text("Each day", exact=True).press("Enter")
        days = page.get_by_role("table", name="GPU hours by day")
        expect(days).to_contain_text("simulated")

        page.get_by_text("Options").first.click()
        (image := page.get_by_label("Image").first).fill("typed")
        first = nodes.get_by_role("row").nth(1)
        expect(first).to_have_text(re.compile(r"gpu2\s*drained.*<i>new</i> rack", re.S))
        expect(nodes).to_contain_text("2 of 4 GPUs in service")
        expect(days).to_be_visible()  # the updates have closed nothing, and cleared nothing
        expect(image).to_have_value("typed")
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 400
