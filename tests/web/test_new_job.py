"""New job in Chromium: its errors, what it keeps, pasted arrays, and editing a job."""

import re
import stat
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.harness import until
from tests.web.chromium import click, fill
from tests.web.visitor import open_console

pytestmark = pytest.mark.testbed
SECRET = "HF_TOKEN=hunter2hunter2"
SBATCH = """\
#!/bin/bash
#SBATCH --array=1-7:2
#SBATCH --output=out_%a.log
echo "mine is $SLURM_ARRAY_TASK_ID"
"""
QSUB = '#!/bin/sh\n#$ -cwd -t 1-7:2 -j y -o out.$TASK_ID\necho "mine is $SGE_TASK_ID"\n'


def field(page, label):
    return page.get_by_label(label, exact=True)


def go(page, link):
    with page.expect_navigation():
        click(page, "link", link)


def until_kept(user, text):
    def kept():
        return [path for path in user.home.glob("unsent/*.json") if text in path.read_text()]

    return until(kept, f"the console to keep {text!r}")


def three_mistakes_stand_beside_their_fields(page):
    go(page, "New job")
    fill(page, Command="true", GPUs="9", Model="Z9000", **{"Host memory": "32"})
    errors = {"GPUs": "needs 9 GPUs", "Model": "model Z9000", "Host memory": "'32' has no unit"}
    for is_submitted in (False, True):
        if is_submitted:
            with page.expect_navigation():
                click(page, "button", "Submit job")
        for label, error in errors.items():
            expect(field(page, label)).to_have_accessible_description(re.compile(error))
        expect(page.locator("[aria-invalid]")).to_have_count(3)
        *hosts, advice = page.locator("#form-notes").inner_text().splitlines()
        assert hosts and all(re.match(r"[\w.-]+ (and \d+ more have|has) ", line) for line in hosts)
        assert advice.startswith("Ask for less") and "--" not in advice
    return advice


def an_array_shows_its_own_indices_and_script(page, script):
    go(page, "New job")
    go(page, "Paste a job file")
    fill(page, **{"Job file": script})
    preview = page.locator("#preview")
    expect(preview).to_contain_text("launch.sh")
    expect(preview.locator("#own-values")).to_have_text("Indices 1, 3, 5, 7")
    assert script.strip() in preview.inner_text() and "_gl_" not in preview.inner_text()
    click(page, "button", "Submit job")
    expect(page.locator("#state")).to_have_text("succeeded")
    assert page.get_by_role("group", name="Script").inner_text() == script
    expect(page.locator("#tasks tbody th")).to_have_text([f"Index {n}" for n in (1, 3, 5, 7)])
    go(page, "Index 5")
    expect(page.locator("#log")).to_contain_text("End of the log.")
    expect(page.get_by_role("heading", name="Log of index 5")).to_be_visible()
    assert "".join(page.locator("#log pre").all_text_contents()) == "mine is 5\n"


def test_mistakes_and_pasted_arrays_on_this_machine(user, page):
    page.goto(open_console(user)[0])
    assert "“Target”" in three_mistakes_stand_beside_their_fields(page)
    page.reload()  # of the page that answered the form
    expect(field(page, "Model")).to_have_value("Z9000")
    for script in (SBATCH, QSUB):
        an_array_shows_its_own_indices_and_script(page, script)
    assert [job["name"] for job in user.json("status")] == ["echo", "echo"]


@pytest.mark.pool("slurm")
def test_mistakes_and_a_pasted_array_on_slurm(user, page):
    page.goto(open_console(user)[0])
    advice = three_mistakes_stand_beside_their_fields(page)
    expect(field(page, re.search("“(.*?)”", advice)[1])).to_be_visible()
    page.get_by_text("Scheduling").click()
    fill(page, Model="", Image="absent.sif", **{"Scheduler options": "--partition=none"})
    errors = {"GPUs": "needs 9", "Image": "doesn't exist", "Scheduler options": "partition 'none'"}
    for label, error in errors.items():
        expect(field(page, label)).to_have_accessible_description(re.compile(error))
    an_array_shows_its_own_indices_and_script(page, SBATCH)
    assert user.read("out_7.log") == "mine is 7\n"
    go(page, "Edit and submit again")
    expect(field(page, "Job file")).to_have_value(SBATCH)
    fill(page, **{"Job file": SBATCH.replace("1-7:2", "9")})
    click(page, "button", "Submit job")
    expect(page.get_by_role("group", name="Standard output")).to_have_text("mine is 9")


def test_what_was_typed_is_kept_until_it_is_submitted(user, page):
    page.goto(open_console(user)[0])
    go(page, "Health")
    page.get_by_text("Options").last.click()
    fill(page, Hosts="gpu7")
    until_kept(user, "gpu7")
    deployment_form = page.url.replace("/health", "/deployments/new")
    page.goto(deployment_form)
    fill(page, Name="web", Replicas="3")
    go(page, "Paste YAML")
    go(page, "Form")
    expect(field(page, "Replicas")).to_have_value("3")
    go(page, "New job")
    page.get_by_text("Many tasks").click()
    fill(page, Command="echo one\necho two", Sweep="lr=1,2")
    field(page, "Submit even if no host can meet the request today").check()

    def is_all_there():
        expect(field(page, "Command")).to_have_value("echo one\necho two")
        expect(field(page, "Sweep")).to_be_visible()
        expect(page.locator("#form-force")).to_be_checked()
        expect(page.locator("#preview")).to_contain_text("2 tasks")

    go(page, "Paste a job file")
    expect(field(page, "Sweep")).to_have_value("")
    fill(page, **{"Job file": "command: pasted"})
    go(page, "Form")
    is_all_there()
    page.go_back()
    expect(field(page, "Job file")).to_have_value("command: pasted")
    click(page, "button", "Start afresh")
    expect(field(page, "Job file")).to_have_value("")
    page.go_forward()
    is_all_there()
    page.reload()
    is_all_there()
    click(page, "button", "Submit job")
    page.wait_for_url("**/jobs/1")
    with page.expect_response("**/unsent?*") as asked:
        go(page, "New job")
    assert asked.value.json()["values"] == {}
    expect(field(page, "Command")).to_have_value("")
    go(page, "Health")
    expect(field(page, "Hosts")).to_have_value("gpu7")


def test_a_form_that_opens_filled_is_not_overridden(user, page):
    job = user.submit("--name", "first", "--", "echo", "a b")
    page.goto(open_console(user)[0])
    go(page, "New job")
    fill(page, Command="unrelated", CPUs="1")
    go(page, "Jobs")
    page.locator(f"#job-{job} a").first.click()
    go(page, "Edit and submit again")
    expect(page.locator("#preview")).to_contain_text("command: [echo, a b]")
    expect(field(page, "Command")).to_have_value("echo 'a b'")
    expect(field(page, "CPUs")).to_have_value("")
    fill(page, Name="second")
    until_kept(user, "second")
    page.reload()
    expect(field(page, "Name")).to_have_value("second")
    go(page, f"job {job}")
    go(page, "Edit and submit again")
    expect(page.get_by_role("button", name="Bring those changes back")).to_be_visible()
    expect(field(page, "Name")).to_have_value("first")
    click(page, "button", "Bring those changes back")
    click(page, "button", "Submit job")
    expect(page.get_by_role("heading", level=1)).to_have_text("second")
    expect(page.get_by_role("group", name="Standard output")).to_have_text("a b")


def test_a_restart_of_the_console_loses_nothing_and_leaks_nothing(user, page):
    address, console = open_console(user)
    page.goto(address)
    go(page, "New job")
    page.get_by_text("Environment").first.click()
    fill(page, Command="echo before", Environment=SECRET)
    [kept] = until_kept(user, SECRET)
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600

    console.kill(), console.wait()
    address, console = open_console(user, "--port", urlsplit(address).port)
    expect(page.locator("#offline")).to_be_visible()
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    fill(page, Command="echo after")
    before_it_has_noticed = "button => { offline.hidden = true; button.click() }"
    page.get_by_role("button", name="Submit job").evaluate(before_it_has_noticed)
    expect(page.locator("#offline")).to_be_visible()
    page.wait_for_function("() => localStorage.length")
    expect(field(page, "Command")).to_have_value("echo after")
    assert not posts, "whoever has the port now is sent no text"
    in_browser = page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
    assert "hunter2" not in in_browser and "after" not in in_browser

    # As without the script.
    with page.expect_navigation() as answer:
        page.evaluate("document.forms[0].submit()")
    assert answer.value.status == 403
    expect(page.get_by_role("heading", level=1)).to_have_text("Open the console's new address")
    expect(field(page, "env")).to_have_value(SECRET)

    for _ in ("the same port", "another port"):
        page.goto(address)
        go(page, "New job")
        expect(field(page, "Command")).to_have_value("echo after")
        expect(field(page, "Environment")).to_have_value(SECRET)
        until_kept(user, "echo after")
        address, _ = open_console(user)
    assert user.json("status") == []


def test_kept_text_stays_out_of_the_field_where_the_user_already_is(user, page):
    page.goto(open_console(user)[0])
    go(page, "New job")
    fill(page, Command="old", Name="kept")
    until_kept(user, "kept")

    def once_the_user_is_there(route):
        field(page, "Command").focus()
        route.continue_()

    page.route("**/unsent?*", once_the_user_is_there)
    page.reload()
    expect(field(page, "Name")).to_have_value("kept")
    page.keyboard.type("new")
    expect(field(page, "Command")).to_have_value("new")
    expect(page.get_by_role("button", name="Start afresh")).to_be_visible()
    click(page, "button", "Bring those changes back")
    expect(field(page, "Command")).to_have_value("old")


def test_each_tab_keeps_its_own_text(user, page):
    page.goto(open_console(user)[0])
    go(page, "New job")
    other = page.context.browser.new_page(storage_state=page.context.storage_state())
    other.goto(page.url)
    for tab, text in (page, "echo one"), (other, "echo two"):
        fill(tab, Command=text)
        until_kept(user, text)
    page.reload()
    expect(field(page, "Command")).to_have_value("echo one")
    click(page, "button", "Submit job")
    page.wait_for_url("**/jobs/1")
    other.reload()
    expect(field(other, "Command")).to_have_value("echo two")
    until_kept(user, "echo two")
    go(page, "New job")
    expect(field(page, "Command")).to_have_value("echo two")  # its own has been submitted
