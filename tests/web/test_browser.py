import re

import pytest
from playwright.sync_api import expect

from tests.web.chromium import click, fill
from tests.web.visitor import open_console

pytestmark = pytest.mark.testbed


def tab_to(page, target):
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return expect(target).to_have_css("outline-style", "solid")
    raise AssertionError("the keyboard never gets there")


def test_a_job_is_submitted_by_keyboard_and_its_log_watched_to_the_end(user, page):
    address, console = open_console(user)
    page.goto(address)
    expect(page).not_to_have_url(re.compile("token"))
    tab_to(page, page.get_by_role("navigation").get_by_role("link", name="New job"))
    page.keyboard.press("Enter")
    page.wait_for_url("**/jobs/new")
    tab_to(page, page.get_by_label("Command"))
    page.keyboard.insert_text(
        "echo '<b>first</b>'; until [ -e go ]; do sleep 0.1; done; seq 500; echo oh >&2; printf end"
    )
    tab_to(page, limit := page.get_by_label("Time limit"))
    page.keyboard.type("90")
    expect(limit).to_have_accessible_description(re.compile("'90' has no unit"))
    page.keyboard.type("m")
    expect(page.locator("#preview")).to_contain_text("time: 1h30m")
    expect(limit).not_to_have_attribute("aria-invalid", "true")
    page.keyboard.press("Enter")

    output = page.get_by_role("group", name="Standard output")
    expect(output).to_have_text("<b>first</b>")
    tab_to(page, output)
    user.write("go", "")
    expect(page.locator("#log")).to_contain_text("End of the log.")
    expect(page.locator("#state")).to_have_text("succeeded")
    assert output.text_content().split() == ["<b>first</b>", *map(str, range(1, 501)), "end"]
    assert output.evaluate("box => box.scrollTop > 0"), "the log's end is in view"
    expect(output).to_be_focused()
    expect(page.get_by_role("group", name="Standard error")).to_have_text("oh")

    console.kill()
    expect(page.get_by_text("The console has stopped answering")).to_be_visible()


def test_a_mistake_mended_before_the_script_has_loaded_gets_its_preview(user, page):
    page.goto(open_console(user)[0])
    click(page, "link", "New job")
    fill(page, Command="true", **{"Time limit": "90"})
    held = []
    page.route("**/console.js*", lambda route: held.append(route))
    with page.expect_request("**/console.js*"):
        page.get_by_label("Time limit").press("Enter")
    fill(page, **{"Time limit": "90m"})
    held[0].continue_()
    expect(page.locator("#preview")).to_contain_text("time: 1h30m")


def test_the_list_updates_live_and_every_page_fits_a_phone(user, page):
    page.goto(open_console(user)[0])
    click(page, "link", "Jobs")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    user.submit("--name", "long" * 30, "--", "sleep", "600")
    user.submit("--name", "short", "--", "true")
    expect(page.locator("#job-2")).to_contain_text("succeeded")
    fill(page, Name="long")
    expect(page.locator("#job-2")).to_have_count(0)
    page.locator("#job-1 a").click()
    page.set_viewport_size({"width": 360, "height": 700})
    click(page, "button", "Cancel job")
    expect(page.locator("#state")).to_have_text("cancelled")
    for name in ("GPUs", "Jobs", "New job", "Health", "Deployments"):
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url
        assert page.evaluate(
            "[...document.querySelectorAll('input, select, textarea')].every(f => f.labels.length)"
        )
        click(page, "link", name)
        expect(page.get_by_role("heading", level=1)).to_have_text(name)


@pytest.mark.pool("slurm")
def test_the_preview_is_the_file_that_slurm_then_runs(user, page):
    page.goto(open_console(user)[0])
    expect(page.locator("#target-slurm")).to_contain_text("4 of 4 free")
    click(page, "link", "New job")
    command = "echo on $(hostname); until [ -e go ]; do sleep 0.2; done"
    fill(page, Command=command, Model="A100")
    page.get_by_text("Scheduling").click()
    fill(page, **{"Scheduler options": "--comment=typed"})
    expect(page.locator("#preview pre").first).to_contain_text(re.compile("#SBATCH.*a100"))
    expect(page.locator("#preview pre").first).to_contain_text("--comment=typed")
    click(page, "button", "Submit job")
    page.wait_for_url("**/jobs/1")
    click(page, "link", "GPUs")
    page.locator(".host", has_text="gpu2").get_by_role("link", name="echo (1)").click()
    user.write("go", "")
    expect(page.locator("#log")).to_contain_text("End of the log.")
    expect(page.get_by_role("group", name="Standard output")).to_have_text("on gpu2")


@pytest.mark.pool("gridengine")
def test_a_job_goes_over_ssh_and_its_output_comes_back(user, bed, page):
    user.gpulane("targets", "add", "hpc", "--scheduler", "gridengine", "--ssh", bed.env["TEST_SSH"])
    user.write("in.txt", "carried\n")
    page.goto(open_console(user, "--on", "hpc")[0])
    for target in ("hpc", "gridengine"):
        expect(page.locator(f"#target-{target}")).to_contain_text("gpu2")
    expect(page.locator(".totals dd").first).to_have_text("4")  # both lead to one cluster
    click(page, "link", "New job")
    page.get_by_text("Files", exact=True).click()
    fill(page, Command="tee out.txt <in.txt", Inputs="in.txt", Outputs="out.txt")
    click(page, "button", "Submit job")
    expect(page.get_by_role("group", name="Standard output")).to_have_text("carried")
    with page.expect_download() as download:
        click(page, "link", "out.txt")
    assert download.value.path().read_text() == "carried\n"
    assert user.status("last")["target"] == "hpc"
