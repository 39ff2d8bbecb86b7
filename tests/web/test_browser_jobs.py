"""A job's pages, the list of jobs and the GPUs page, in Chromium."""

import base64
import re
import unicodedata

import pytest
from playwright.sync_api import expect

from tests.web.chromium import click
from tests.web.visitor import open_console

pytestmark = pytest.mark.testbed
PIXEL = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
SCRIPT = "<script>document.title = 'ran'; fetch('/ran')</script>"
LONG = "/scratch/projects/vision/datasets/imagenet-2012/{}/preprocessed/224px/shards/of/train.tar"


def visit(page, user, path, *words):
    origin, _, token = open_console(user, *words)[0].partition("/?")
    page.goto(f"{origin}{path}?{token}")


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def expect_drawn(image):
    expect(image).to_have_js_property("naturalWidth", 1)


def test_results_are_sorted_and_plotted_and_a_point_leads_to_its_task(user, page):
    script = (
        """echo "{\\"acc\\": $((GPULANE_TASK * 4 % 6 + 8)).$GPULANE_TASK, \\"n\\": 1}" >m.json"""
    )
    values = ["--sweep=lr=0.01,1e-3,1e-4", "--sweep=opt=sgd,adam"]
    user.gpulane("run", *values, "--output=m.json", "-c", script)
    visit(page, user, "/jobs/1")
    click(page, "link", "Results")
    tasks = page.locator("#results tbody th")
    for key, order in [("acc", "032514"), ("acc", "415230"), ("lr", "452301")]:
        click(page, "link", key)
        expect(tasks).to_have_text([f"Task {index}" for index in order])
    figure = page.get_by_role("figure")
    expect(figure).to_contain_text("lr (log scale)")
    expect(page.get_by_role("list", name="Colours")).to_contain_text("opt=adam")
    points = [figure.locator("circle").nth(task).bounding_box() for task in range(6)]
    assert points[4]["x"] < points[2]["x"] < points[0]["x"] == points[1]["x"]
    assert sorted(range(6), key=lambda task: points[task]["y"]) == [4, 1, 5, 2, 3, 0]

    page.get_by_label("Against", exact=True).select_option("opt")
    expect(figure.locator("text.down")).to_have_text(["sgd", "adam"])
    expect(tasks.first).to_have_text("Task 4")  # it is still sorted
    with page.expect_download() as download:
        click(page, "link", "Download CSV")
    assert download.value.path().read_text().splitlines()[1] == "4,succeeded,1e-4,sgd,12.4,1,"
    assert fits_a_phone(page)
    figure.locator("circle").nth(3).click()
    expect(page.get_by_role("heading", name="Log of task 3")).to_be_visible()


def test_files_are_viewed_and_none_runs_a_script(user, page):
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1">{SCRIPT}</svg>'
    files = {"a.svg": svg, "a.html": SCRIPT, "page.png": SCRIPT, "pixel.txt": PIXEL, "a.pt": b"\0"}
    for name, content in files.items():
        user.write(f"given/{name}", content)
    script = "[ -e first ] || { : >first; exit 1; }; cp given/* ."
    user.gpulane("run", "--input=given", "--retries=1", "-c", script)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    visit(page, user, "/jobs/1")
    for name, attempt in {"first": 1, "a.svg": 2}.items():
        expect(page.locator("#outputs tr", has_text=name)).to_contain_text(f"attempt {attempt}")
    for name in ("a.html", "page.png"):
        click(page, "link", f"View {name}")
        expect(page.get_by_role("group", name=f"The text of {name}")).to_have_text(SCRIPT)
    click(page, "link", "View a.pt")
    expect(page.locator("#file")).to_contain_text("neither text nor an image")
    for name in ("pixel.txt", "a.svg"):
        click(page, "link", f"View {name}")
        expect_drawn(image := page.get_by_alt_text(f"The image {name}"))
    assert fits_a_phone(page)
    with page.expect_download() as download:  # as when the image is opened by itself
        image.evaluate("image => { location = image.src }")
    assert download.value.path().read_text() == svg
    assert page.title() != "ran" and not [url for url in asked if url.endswith("/ran")]


def test_long_paths_are_told_apart_wherever_they_are_cut(user, page):
    words = ["cats", "dogs", "owls"]
    paths, each = [LONG.format(word) for word in words], [re.compile(word) for word in words]
    script = """mkdir -p ".$data"; echo "{\\"acc\\": 1, \\"from\\": \\"$data\\"}" >m.json
        : >".$data/x"; exit 1"""
    user.gpulane(
        "run", "--sweep", f"data={','.join(paths)}", "--output=m.json", "-c", script, code=1
    )
    assert re.findall(r"data=.*(cats|dogs|owls)", user.gpulane("status", "1").stdout) == words
    for path in paths:
        user.submit("--name", path, "--", "true")
    visit(page, user, "/jobs/1")
    expect(page.locator("#tasks code")).to_have_text([f"data=…/{w}/…/train.tar" for w in words])
    expect(page.locator("#why")).to_contain_text(re.compile(".*".join(words), re.S))
    for word in words:
        expect(page.locator("#timeline title", has_text=word)).to_have_count(1)
    click(page, "link", "Task 1")
    expect(page.locator("#values")).to_contain_text(paths[1])
    expect(page.locator("#outputs")).to_contain_text(f"{paths[1][1:]}/x")
    assert fits_a_phone(page)
    click(page, "link", "Results")
    for cells in ("td.params", "td.metrics.words", "text.down"):
        expect(page.locator(cells)).to_have_text(each)
    click(page, "link", "Jobs")
    names = page.locator(".named", has_text="train.tar")
    expect(names).to_have_text(each[::-1])
    assert names.evaluate_all("all => all.every(name => name.scrollWidth <= name.clientWidth)")


def test_every_action_leads_back_to_where_the_user_was(user, page):
    script = """echo "try $GPULANE_ATTEMPT" | tee out; echo $GPULANE_TASK >m.json
        case $GPULANE_TASK.$GPULANE_ATTEMPT in 5.1) exit 1 ;; 5.*) exec sleep 600 ;; esac"""
    user.gpulane("run", "--gpus=0", "--array=30", "--output=out", "-c", script, code=1)
    visit(page, user, "/jobs/1")
    log = page.locator("#log")
    expect(log).to_contain_text("Log of task 5")  # unasked, as the first that failed
    click(page, "button", "Retry")
    expect(log).to_contain_text(re.compile("Log of task 5.*try 2", re.S))

    click(page, "link", "29 succeeded")
    page.locator("#tasks").get_by_role("link", name="Next").click()
    click(page, "link", "Task 28")
    click(page, "link", "View out")
    for button, said in {"Fetch outputs": "Brought back", "Cancel job": "Asked local"}.items():
        click(page, "button", button)
        expect(page.get_by_text(said)).to_be_visible()
        expect(log).to_contain_text("Log of task 28")
        expect(page.locator("#tasks tbody th")).to_have_text([f"Task {n}" for n in range(26, 30)])
        expect(page.get_by_role("group", name="The text of out")).to_have_text("try 1")

    click(page, "link", "Results")
    click(page, "link", "Task")
    click(page, "button", "Retry")
    expect(page.get_by_text("will run again")).to_be_visible()
    expect(page.locator("#results tbody th").first).to_have_text("Task 29")
    click(page, "link", "Edit and submit again")
    expect(page.get_by_label("Command", exact=True)).to_have_value(script)


def test_a_form_is_sent_though_an_update_would_take_it_away(user, page):
    job = user.submit("--", "sleep", "600")
    visit(page, user, f"/jobs/{job}")
    held = []
    page.route("**/key", lambda route: held.append(route))
    with page.expect_request("**/key"):
        page.get_by_role("button", name="Cancel job").click()
    user.gpulane("cancel", job)
    user.until_state(job, "cancelled")
    for _ in range(3):  # so that one update has seen the end, and is over
        page.wait_for_event("request", lambda request: request.url == page.url)
    with page.expect_request(lambda request: request.method == "POST"):
        held[0].continue_()


def test_a_job_that_is_named_is_a_link_and_any_case_or_spelling_finds_it(user, page):
    name = unicodedata.normalize("NFD", "Über die Straße")
    user.submit("--name", name, "--gpus=T4:2", "--", "sleep", "600")
    user.submit("--name", "waits", "--gpus=T4:1", "--", "true")
    visit(page, user, "/jobs/2")
    expect(page.locator("#why")).to_contain_text(f"held by job 1 ({name})")
    page.locator("#why").get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    click(page, "link", "GPUs")
    expect(page.locator(".holder a")).to_have_text([f"job 1 ({name})"] * 2)
    click(page, "link", "Jobs")
    expect(page.locator("#job-2 .note a")).to_have_attribute("href", re.compile("/jobs/1$"))
    for typed, found in {"über": [name], "WAITS": ["waits"], "STRASSE": [name], "uber": []}.items():
        page.get_by_label("Name", exact=True).fill(typed)
        expect(page.locator(".named")).to_have_text([re.compile(each) for each in found])


@pytest.mark.pool("gridengine")
def test_a_sweep_over_ssh_shows_its_holder_its_files_and_its_results(user, bed, page):
    user.gpulane("targets", "add", "hpc", "--scheduler", "gridengine", "--ssh", bed.env["TEST_SSH"])
    user.write("given.gif", PIXEL)
    user.gpulane("run", "--on=local", "--gpus=0", "--", "true")  # the ids here and there differ
    go = bed.scratch / f"go-{user.home.parent.name}"
    script = f"cp given.gif made.gif; echo $x >m.json; until [ -e {go} ]; do sleep 0.2; done"
    flags = ["--on=hpc", "--name=far", "--sweep=x=7,3", "--input=given.gif"]
    job = user.submit(*flags, "-c", script)
    visit(page, user, "/", "--on", "hpc")
    holders = page.locator("#target-hpc .holder a")
    expect(holders).to_have_text([f"job {job} (far)"] * 2)
    go.touch()
    holders.first.click()
    expect(page.locator("#state")).to_have_text("succeeded")
    click(page, "link", "View made.gif")
    expect_drawn(page.get_by_alt_text("The image made.gif"))
    click(page, "link", "Results")
    click(page, "link", "value")
    expect(page.locator("td.metrics")).to_have_text(["3", "7"])


def test_updates_keep_the_focus_and_a_selection(user, page):
    go = user.folder / "go"
    script = f"""echo first >b.txt; echo $GPULANE_TASK >m.json
        until [ -e '{go}' ]; do sleep 0.1; done
        echo second >>b.txt; : >a.txt; echo $((9 - GPULANE_TASK)) >m.json; exec sleep 600"""
    user.submit("--array=3", "--output=m.json", "-c", script)
    visit(page, user, "/jobs/1")
    results = page.context.browser.new_page(storage_state=page.context.storage_state())
    results.goto(f"{page.url}/results?sort=metrics.value")
    expect(results.locator("td.metrics")).to_have_text(["0", "1", "2"])
    (task := results.locator("#results").get_by_role("link", name="Task 0")).focus()
    click(page, "link", "View b.txt")
    expect(text := page.locator("#file pre")).to_have_text("first")
    page.evaluate("new Promise(requestAnimationFrame)")  # the jump to #file clears the focus
    link = page.get_by_role("link", name="View b.txt")
    text.evaluate("""pre => {
        const text = pre.firstChild.firstChild
        getSelection().setBaseAndExtent(text, 1, text, 4)
    }""")
    link.focus()
    go.touch()
    expect(text).to_contain_text("second")
    expect(page.locator("#outputs")).to_contain_text("a.txt")
    expect(link).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "irs"
    expect(results.locator("td.metrics")).to_have_text(["7", "8", "9"])
    expect(task).to_be_focused()
