"""A job's results, files and use, as the real console shows them."""

import re

import pytest

from gpulane import Client
from gpulane.errors import BadInput
from gpulane.web.pages.job_files import PAGE_SIZE
from gpulane.web.previews import IMAGE_BYTES
from tests.harness import until


def test_results_are_sorted_across_pages_and_download_as_the_command_prints_them(user, console):
    odd = {0: "NaN", 1: '"broke"', 2: "null", 3: "-Infinity"}
    lines = [f"echo '{{\"m\": {odd.get(n, n * 7 % 55)}}}' >m.json\n" for n in range(55)]
    user.write("lines", "".join(lines))
    user.gpulane("run", "--gpus=0", "--commands=lines", "--output=m.json")
    order = {"sort": "metrics.m", "desc": 1}
    first = console.until("/jobs/1/results", "55 tasks", **order)
    tasks = first.rows("result") + console.get(first.links("Next")[0]).rows("result")
    assert tasks[:51] == sorted(range(4, 55), key=lambda n: -(n * 7 % 55))
    assert {*tasks[51:]} == odd.keys()
    assert "for lack of a finite number: 4 tasks" in first.text
    printed = user.gpulane("results", "1", "--csv", "--sort=-m").stdout
    assert console.fetch(first.links("Download CSV")[0]).text == printed
    nonsense = dict.fromkeys(["sort", "metric", "value", "colour"], "<b>")
    assert console.get("/jobs/1/results", page=99, **nonsense).rows("result") == [*range(50, 55)]


def test_results_follow_a_running_task_and_ask_which_file_is_meant(user, console):
    script = "echo 1 >a.json; until [ -e $GO ]; do sleep 0.05; done; echo 2 >b.json"
    user.submit("--env", f"GO={user.home}/go", "--output=*.json", "-c", script)
    assert "as read" in console.until("/jobs/1/results", "running 1 ").text
    assert "as listed" in console.until("/jobs/1", "a.json 2 B").text
    (user.home / "go").touch()
    page = console.until("/jobs/1/results", "could be in a.json, b.json")
    assert "Name it in “Metrics file”" in page.text and "--from" not in page.text
    assert console.fetch("/jobs/1/results.csv").status_code == 404
    console.until("/jobs/1/results", "succeeded 2 ", **{"from": "b.json"})


def test_odd_names_are_told_apart_and_no_link_leads_out_of_the_folder(user, console):
    secret = user.write("secret", "not an output")
    script = f"""printf own >$(printf 'caf\\351'); printf other >'caf\\xe9'; printf odd >'%41 #?\n&'
        ln -s '{secret}' soft; ln -s '{secret.parent}' up; ln -s caf? twin
        printf 'GIF89a' >huge.gif; truncate -s {IMAGE_BYTES + 1} huge.gif
        mkdir z; cd z; touch $(seq {PAGE_SIZE})"""
    user.gpulane("run", "--output=none", "-c", script, errors="replace")
    page = console.until("/jobs/1", f"soft → {secret} a link")
    assert [console.fetch(link).text for link in page.links("caf\\xe9")] == ["other", "own"]
    assert console.fetch(page.links("%41 #?\\n&")[0]).text == "odd"
    assert console.fetch(page.links("twin")[0]).text == "own"
    assert not page.links("soft") and not page.links("z/9")
    assert console.get(page.links("Next")[0]).links("z/9")
    for name in ("soft", "up/secret", "../../run.1.json", "%00"):
        assert "not an output" not in console.get("/jobs/1", file=name).text
        for route in ("output", "image"):
            assert console.fetch(f"/jobs/1/{route}", name=name).status_code == 404
    console.until("/jobs/1", "Images of up to 8 MiB are shown", file="huge.gif")
    for name in ("huge.gif", "twin"):
        assert console.fetch("/jobs/1/image", name=name).status_code == 409


def test_a_killed_attempt_s_files_are_not_put_down_to_one_that_never_began(user):
    script = 'touch "by$GPULANE_ATTEMPT"; [ -e by3 ] || kill -s KILL $PPID $$'  # with its launcher
    job = user.submit("--gpus=T4:2", "--output=none", "-c", script)
    with Client(user.home) as client:

        def writers():
            return {file.path: file.attempt for file in client.files(job)}

        until(lambda: client.status(job).has_ended)
        holder = user.submit("--gpus=T4:2", "--", "sleep", "600")
        until(lambda: client.status(holder).state == "running")
        client.retry(job)
        assert writers() == {"by1": 1}
        client.cancel(job, holder)
        assert writers() == {"by1": 1}
        client.retry(job)
        assert client.wait(job).state == "succeeded"
        assert writers() == {"by1": 1, "by3": 3}


def test_use_stands_against_what_that_attempt_asked_for(user, console):
    script = "[ $GPULANE_TASK.$GPULANE_ATTEMPT = 0.1 ] || exec sleep $((GPULANE_ATTEMPT / 2 * 600))"
    user.gpulane("run", "--array=2", "--memory=1GB", "--time=1h", "-c", f"{script}; exit 1", code=1)
    user.gpulane("retry", "1", "--memory=2GB")
    latest = console.until("/jobs/1", "MiB of 2 GiB", task=0)
    assert re.search(r"Use of task 0 in attempt 2 .* Time [\d.]+s of 1h", latest.text)
    assert "GPU use, mean not measured" in latest.text
    for place in ({"task": 0, "attempt": 1}, {"task": 1}):
        assert re.search(r"(MiB of|asked for) 1 GiB", console.get("/jobs/1", **place).text)
    with Client(user.home) as client, pytest.raises(BadInput, match="has no task 2"):
        client.definition(1, task=2)


def test_a_job_that_is_followed_is_linked_but_none_that_a_log_names(user, console):
    user.gpulane("run", "--name=first", "--", "true")
    user.submit("--name=second", "--", "sleep", "600")
    user.submit("--after=first", "--after=second", "--", "true")
    page = console.until("/jobs/3", "it follows job 2 (second)")
    assert page.links("job 1 (first)") == [f"{console.root}/jobs/1"]
    user.gpulane("cancel", "2")
    assert console.until("/jobs", "was to follow").links("job 2 (second)")
    user.gpulane("clean", "1")
    assert "After job 1, job 2 (second)" in console.get("/jobs/3").text
    user.gpulane("run", "-c", "echo 'RuntimeError: 1 held by job 2' >&2; exit 1", code=1)
    assert not console.until("/jobs/4", "The log says").links("job 2 (second)")
