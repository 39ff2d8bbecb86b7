import re

from gpulane.web.pages.job_log import LOG_BYTES
from testbed.driver.fixture import StandIn
from tests.harness import until
from tests.web.visitor import Visitor, open_console


def test_empty_pages_say_what_to_do(user):
    user.env |= {"GPULANE_SIMULATE": None, "CUDA_VISIBLE_DEVICES": "", "KUBECONFIG": "/nowhere"}
    with Visitor(*open_console(user)) as console:
        assert "--simulate T4:2" in console.until("/", "This machine has no GPU").text
        assert "No jobs yet" in console.get("/jobs").text
        assert "No Kubernetes cluster" in console.get("/deployments").text
        assert "No results yet" in console.get("/health").text
        for path in ("/jobs/7", "/jobs?older=x", "/deployments?on=local", "/nothing"):
            assert console.get(path).status == 404


def test_the_gpus_page_shows_who_holds_a_card(user, console):
    job = user.submit("--gpus", "A100:2", "--", "sleep", "600")
    page = console.until("/", "2 of 4 free")
    assert "local simulated" in page.text
    assert page.links(f"job {job} (sleep)") == [f"{console.root}/jobs/{job}"] * 2


def test_use_and_memory_are_charted_where_the_driver_tells_them(user, tmp_path):
    (tmp_path / "driver").mkdir()
    node = StandIn(tmp_path / "driver")
    node.has("T4 use=25 used=7680", "T4 fault=lost-gpu")
    user.env |= {**node.env, **user.env, "GPULANE_SIMULATE": None}
    with Visitor(*open_console(user)) as console:
        page = console.until("/", "25% use 7.5 GiB")
        assert "Unhealthy 1" in page.text and "simulated" not in page.text
        node.has("T4 use=90 used=7680", "T4 fault=lost-gpu")
        line = re.search(r'class="use" d="(.*?)"', console.until("/", "90% use").html)[1]
        assert re.match(r"M[\d.]+ 75", line) and line.endswith(" 10")


def test_a_form_submits_a_job_with_all_its_fields(user, console):
    user.write("data.txt", "input\n")
    form = {
        "name": "by-form",
        "command": 'cat data.txt >out.txt\r\necho "$MODE $lr" >>out.txt',
        "gpus.model": "A100",
        "sweep": "lr=0.1, 0.01\r\nnet.layers = '64,64'",
        "env": "MODE=a b",
        "inputs": "data.txt",
        "outputs": "out.txt",
    }
    assert "Submitted job 1 to local." in console.post("/jobs/new", form).text
    assert user.until_state("1", "succeeded")["name"] == "by-form"
    [link] = console.until("/jobs/1", "out.txt 15 B", task=1).links("out.txt")
    assert console.fetch(link).text == "input\na b 0.01\n"
    assert "lr=0.01 net.layers=64,64" in console.until("/jobs/1", "net.layers").text
    assert not (user.folder / "gpulane-out").exists()
    assert "Brought back 2 files" in console.post("/jobs/1/fetch").text
    assert user.read("gpulane-out/1/0/out.txt") == "input\na b 0.1\n"


def test_each_error_stands_beside_its_field_and_what_was_typed_stays(user, console):
    form = {"command": "echo hi", "memory": "32", "gpus.count": "1.5", "env": "\nA", "name": "n"}
    page = console.post("/jobs/new", form)
    assert page.status == 422
    assert page.errors().keys() == {"form-memory", "form-gpus-count", "form-env"}
    assert "'32' has no unit" in page.errors()["form-memory"]
    assert {name: page.typed(name) for name in form} == form
    assert console.post("/jobs/new").errors() == {"form-command": "Give a command, or an image."}
    for field, text in {"nodes": "100", "inputs": "absent", "workdir": "absent", "on": "x"}.items():
        assert [*console.post("/jobs/new", {"command": "true", field: text}).errors()] == [
            f"form-{field}"
        ]
    assert "9 GPUs" in console.post("/jobs/new", {"command": "true", "gpus.count": "9"}).text
    assert user.json("status") == []


def test_the_preview_submits_nothing(user, console):
    def previewed():
        text = console.post("/jobs/new/preview", {"command": "echo hi", "time": "90m"}).text
        return text if "launch.sh" in text else None

    assert "time: 1h30m" in until(previewed)
    assert user.json("status") == []


def test_the_promised_addresses_open_with_the_token_alone(user, console):
    job = user.submit("--name", "linked", "--array", "2", "-c", "echo I am $GPULANE_TASK")
    user.until_state(job, "succeeded")
    for path, query, text in [
        ("/", {}, "<h1>GPUs"),
        ("/jobs", {"name": "link", "state": "succeeded", "target": "local"}, "linked"),
        (f"/jobs/{job}", {"task": 1, "attempt": 1}, "I am 1"),
        ("/jobs/new", {"on": "local"}, "<h1>New job"),
        ("/deployments", {}, "<h1>Deployments"),
        ("/deployments/new", {}, "<h1>Create Deployment"),
        ("/deployment/web", {}, "<h1>web"),
        ("/health", {}, "<h1>Health"),
    ]:
        console.http.cookies.clear()
        assert text in console.http.get(path, params=query | {"token": console.token}).text


def test_a_pasted_script_runs_and_its_errors_give_the_line(user, console):
    script = (
        "#!/bin/bash\r\n#SBATCH --gres=gpu:t4:1\r\n#SBTACH -c 1\r\necho on $CUDA_VISIBLE_DEVICES"
    )
    assert "SBTACH" in console.post("/jobs/new?from=file", {"pasted": script}).text
    assert "on 0" in console.until("/jobs/1", "End of the log.").text
    wrong = console.post("/jobs/new?from=file", {"pasted": "\ncommand: true\nmemory: 3\n"})
    assert wrong.errors()["form-pasted"].startswith("Line 3: '3' has no unit.")


def test_a_job_says_why_it_waits_and_can_be_cancelled_and_retried(user, console):
    first = user.submit("--gpus", "T4:2", "--", "sleep", "600")
    second = user.submit("--gpus", "T4:1", "-c", 'echo "try $GPULANE_ATTEMPT"; [ -e mended ]')
    waiting = console.until(f"/jobs/{second}", f"held by job {first}").text
    assert "Why it waits" in waiting and "Waiting for the task to start" in waiting
    assert "is still" in console.post(f"/jobs/{first}/retry").text
    console.post(f"/jobs/{first}/cancel")
    assert "cancelled" in console.until(f"/jobs/{first}", "The log is empty.").text
    failed = console.until(f"/jobs/{second}", "exited with code 1")
    assert "Why it failed" in failed.text and "“Retry” runs again" in failed.text
    user.write("mended", "")
    console.post(f"/jobs/{second}/retry")
    user.until_state(second, "succeeded")
    [earlier] = console.until(f"/jobs/{second}", "try 2").links("Attempt 1")
    assert "try 1" in console.get(earlier).text


def test_tasks_are_paged_filtered_and_laid_on_their_gpus(user, console):
    job = user.submit(
        "--array",
        "30",
        "--gpus",
        "T4:1",
        "-c",
        'echo "I am $GPULANE_TASK"; [ "$GPULANE_TASK" != 27 ]',
    )
    tasks = user.until_state(job, "failed")["tasks"]
    page = console.get(f"/jobs/{job}")
    assert page.rows("task") == [*range(25)] and "I am 27" in page.text
    assert console.get(page.links("Next")[0]).rows("task") == [*range(25, 30)]
    assert console.get(page.links("1 failed")[0]).rows("task") == [27]
    lanes = re.findall(r'title="(GPU-[^"]*)">[^<]*</span>\s*<svg[^>]*ran task (.*?)"', page.html)
    drawn = {int(task): [uuid] for uuid, listed in lanes for task in listed.split(",")}
    assert drawn == {task["index"]: task["gpus"] for task in tasks}
    assert console.get(f"/jobs/{job}", task=30).status == 404


def test_the_list_is_filtered(user, console):
    user.until_state(user.submit("--name", "Train-50%", "--", "true"), "succeeded")
    user.until_state(user.submit("--name", "eval", "--", "false"), "failed")
    for query, ids in [
        ({}, [2, 1]),
        ({"name": "train"}, [1]),
        ({"name": "%"}, [1]),
        ({"state": "failed", "target": "local"}, [2]),
        ({"target": "slurm"}, []),
        ({"older": 2}, [1]),
    ]:
        assert console.get("/jobs", **query).rows("job") == ids


def test_a_log_is_followed_by_offset_as_a_terminal_would_show_it(user, console):
    script = r"""printf '\033[31mred\033[0m\n10%%\r50%%\303'
        until [ -e go ]; do sleep 0.1; done
        printf '\251\nlast'"""
    job = user.submit("-c", script)

    def news(until_text, offset):
        def arrived():
            body = console.fetch(f"/jobs/{job}/log", out=offset).json()
            out = body["streams"]["out"] | {"is_whole": body["is_whole"]}
            return out if until_text in out["unfinished"] or out["is_whole"] else None

        return until(arrived)

    first = news("50%", 0)
    assert (first["lines"], first["is_whole"]) == ("red\n", False)
    user.write("go", "")
    assert news("never", first["offset"])["lines"] == "50%é\nlast"


def test_each_node_has_its_own_log_and_that_which_failed_first_is_shown(user, console):
    script = 'n=$GPULANE_NODE_RANK; echo "from $n"; [ $n = 1 ] || { : >up; exec sleep 600; }\n'
    job = user.submit("--nodes", 2, "-c", f"{script}until [ -e up ]; do sleep 0.02; done; exit 3")
    page = console.until(f"/jobs/{job}", "End of the log.")
    assert "from 1" in page.text and "from 0" not in page.text
    assert "-sim0, exit code 143" in page.text and "-sim1, exit code 3" in page.text
    page = console.get(page.links("Node 0")[0])
    assert "from 0" in page.text and console.fetch(page.links("output")[0]).text == "from 0\n"
    assert "The log is empty." in console.get(page.links("Scheduler")[0]).text


def test_a_long_log_shows_its_end_and_downloads_whole(user, console):
    job = user.submit("--", "seq", "200000")
    page = console.until(f"/jobs/{job}", "End of the log.")
    assert "199999 200000" in page.text and len(page.html) < 2 * LOG_BYTES
    assert "<span> · its last part" in page.html
    assert console.fetch(page.links("output")[0]).text.split() == [*map(str, range(1, 200001))]


def test_stopping_the_console_leaves_its_jobs_running(user, console):
    console.post("/jobs/new", {"command": "sleep 600"})
    user.until_state("1", "running")
    console.process.terminate()
    assert console.process.wait(60) == 0
    assert "Traceback" not in console.process.errors.read_text()
    assert user.status("1")["state"] == "running"


def test_the_timeline_has_a_bar_for_each_attempt(user, console):
    user.gpulane("run", "--retries", "1", "-c", '[ "$GPULANE_ATTEMPT" = 2 ]')
    page = console.get("/jobs/1")
    assert "Task 0, attempt 1: failed" in page.text and "Task 0, attempt 2: succeeded" in page.text
    assert f'{console.root}/jobs/1?task=0&amp;attempt=1#log" tabindex' in page.html


def test_the_task_table_shows_what_a_running_task_uses(user, console):
    job = user.submit("--", "sleep", "600")
    page = console.until(f"/jobs/{job}", "CPU time")
    assert re.search(r"\d MiB", page.text) and "Peak GPU memory" not in page.text
