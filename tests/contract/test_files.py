import os
from uuid import uuid4

from tests.harness import until

AWKWARD_NAME = "it's a $file, [0] *.txt"


def test_a_script_that_the_command_names_is_there(site):
    site.write("tools/hello.py", "print('hello')")
    assert site.gpulane("run", "--", "python3", "tools/hello.py").stdout == "hello\n"


def test_inputs_are_a_snapshot_and_outputs_come_back_after_a_failure(site):
    data = os.urandom(300_000)
    site.write(f"data/{AWKWARD_NAME}", data)
    site.write("copy.sh", "#!/bin/sh\nls; mkdir out; cp data/* out/; exit 3\n", 0o755)
    site.write("unlisted.txt", "")
    job = site.submit(
        "--input", "data/", "--output", "out/", "--output", "absent", "--", "./copy.sh"
    )
    site.write(f"data/{AWKWARD_NAME}", "changed after submission")
    site.until_state(job, "failed")
    assert not (site.folder / "out").exists()

    assert site.json("fetch", job)["files"] == [str(site.folder / "out" / AWKWARD_NAME)]
    assert (site.folder / "out" / AWKWARD_NAME).read_bytes() == data
    assert site.gpulane("logs", job).stdout == "copy.sh\ndata\n"
    assert "absent" in site.status(job)["reason"]


def test_each_task_of_an_array_has_its_own_folder_and_outputs(site):
    script = 'ls; echo "$GPULANE_TASK" >"result $x.txt"'
    done = site.gpulane("run", "--sweep", "x=a,*", "--output", "result {{x}}.txt", "-c", script)
    assert done.stdout == ""
    job = site.status("last")["id"]
    assert site.read(f"gpulane-out/{job}/0/result a.txt") == "0\n"
    assert site.read(f"gpulane-out/{job}/1/result *.txt") == "1\n"


def written(site, job):
    return {file["path"]: file["attempt"] for file in site.json("files", job)}


def test_all_that_a_task_wrote_is_kept_and_nothing_else_is_its_result(site):
    for name in ("metrics.json", "model.pt", "notes.md", "set/a.txt"):
        site.write(name, "mine\n")
    script = """mkdir -p checkpoints runs/a/b tmp; cat set/a.txt >checkpoints/best.pt; : >tmp/x
        echo task | tee notes.md runs/a/b/deep.pt; : >model.pt; ln -s . runs/loop; exit 1"""
    outputs = [f"--output={name}" for name in ("metrics.json", "model.pt", "*.md", "runs/**/*.pt")]
    job = site.submit("--input", ".", "--data", "set/", "--discard", "tmp/", *outputs, "-c", script)
    site.write("notes.md", "edited\n")
    said = site.gpulane("wait", job, code=1).stderr
    assert "checkpoints/best.pt" in said and f"gpulane fetch {job} --all" in said
    assert "metrics.json was not made" in said and "notes.md has changed" in said
    contents = {
        "model.pt": "",
        f"gpulane-out/{job}/replaced/model.pt": "mine\n",
        "notes.md": "edited\n",
        f"gpulane-out/{job}/notes.md": "task\n",
        "runs/a/b/deep.pt": "task\n",
    }
    assert {name: site.read(name) for name in contents} == contents
    kept = {"checkpoints/best.pt", "model.pt", "notes.md", "runs/a/b/deep.pt", "runs/loop"}
    assert {*written(site, job)} == kept

    assert "only copy of checkpoints/best.pt (5 B)" in site.gpulane("clean").stderr
    assert site.json("fetch", job, "**/best.pt")["files"] == [f"{site.folder}/checkpoints/best.pt"]
    assert site.read("checkpoints/best.pt") == "mine\n"
    assert site.json("clean")["removed"] == [job]


def test_a_job_that_names_no_files_loses_none(site):
    site.gpulane("run", "-c", "echo weights >model.pt")
    if not (site.folder / "model.pt").exists():  # as it does where the job ran in place
        assert site.json("clean")["removed"] == []
        site.gpulane("fetch", "last", "--all")
    assert site.read("model.pt") == "weights\n"


def test_the_folder_goes_from_each_attempt_to_the_next(site):
    site.write("given", "0\n")
    script = 'echo "$GPULANE_ATTEMPT" | tee -a given >"step$GPULANE_ATTEMPT"; [ -e step3 ]'
    site.gpulane("run", "--retries=1", "--input=given", "--output=given", "-c", script, code=1)
    site.gpulane("retry", "last")
    site.gpulane("wait", "last")
    assert site.read("given") == "0\n1\n2\n3\n"
    assert written(site, "last") == {"given": 3, "step1": 1, "step2": 2, "step3": 3}


def test_each_retried_line_of_a_commands_file_gets_its_own_folder(site):
    tasks = range(10)
    line = "echo {0}.$GPULANE_ATTEMPT >>state; [ {0} = 0 ] || [ $GPULANE_ATTEMPT = 2 ]\n"
    site.write("lines.txt", "".join(map(line.format, tasks)))
    site.gpulane("run", "--commands=lines.txt", "--pack=10", "--output=state", code=1)
    site.gpulane("retry", "last")
    site.gpulane("wait", "last")
    site.gpulane("fetch", "last", "--to", "got")
    states = [site.read(f"got/{task}/state") for task in tasks]
    assert states == ["0.1\n", *(f"{task}.1\n{task}.2\n" for task in tasks[1:])]


def test_a_running_task_s_files_can_be_fetched_and_outlast_a_cancel(site):
    flag = (site.bed.scratch if site.bed else site.folder) / f"up-{uuid4()}"
    script = 'echo 1 >checkpoint; echo up; touch "$FLAG"; sleep 600'
    job = site.submit("--env", f"FLAG={flag}", "--output", "final", "-c", script)
    site.until_state(job, "running")
    if site.scheduler == "dirac":  # the grid returns logs only at the end
        until(flag.exists, "the checkpoint")
    else:
        site.until_output(job, "up")
    if site.scheduler not in ("htcondor", "dirac"):  # whose nodes are out of reach
        site.gpulane("fetch", job, "checkpoint", "--to", "early")
        assert site.read("early/checkpoint") == "1\n"
    site.gpulane("cancel", job)
    site.gpulane("fetch", job, "--all")
    assert site.read("checkpoint") == "1\n"


def test_a_follower_takes_its_inputs_from_the_jobs_before_it(site):
    site.write("model.pt", "last week's\n")
    go = (site.bed.scratch if site.bed else site.folder) / f"go-{uuid4()}"
    wait = 'until [ -e "$GO" ]; do sleep 0.1; done'
    [target] = [t for t in site.json("targets") if t["name"] == site.env["GPULANE_TARGET"]]
    is_chained = target["supports"]["after"] != "no"
    flags = ["--gpus=0", "--env", f"GO={go if is_chained else '/'}"]
    train = site.submit(*flags, "--output=model.pt", "-c", f"{wait}; echo new >model.pt")
    sweep = site.submit("--gpus=0", "--array=2", "--pack=2", "--output=r", "-c", "echo 1 >r")
    if not is_chained:
        site.until_state(train, "succeeded")
        site.until_state(sweep, "succeeded")
    flags = ["--gpus=0", "--after", train, "--after", sweep]
    flags += ["-c", f"cat model.pt gpulane-out/{sweep}/*/r"]
    followers = [site.submit("--input", "model.pt", *flags), site.submit(*flags)]
    go.touch()
    site.gpulane("wait", *followers)
    assert [site.gpulane("logs", job).stdout for job in followers] == ["new\n1\n1\n"] * 2
    site.gpulane("wait", train)
    assert site.read(f"gpulane-out/{train}/replaced/model.pt") == "last week's\n"


def test_a_follower_of_a_retried_job_gets_its_outputs_and_nothing_else(site):
    script = "echo $GPULANE_ATTEMPT | tee notes >>model.pt; [ $GPULANE_ATTEMPT = 2 ]"
    site.gpulane("run", "--gpus=0", "--output=model.pt", "-c", script, code=1)
    train = site.status("last")["id"]
    site.gpulane("retry", train)
    site.until_state(train, "succeeded")
    done = site.gpulane("run", "--gpus=0", "--after", train, "--output=r", "-c", "cat *; : >r")
    assert done.stdout == "1\n2\n"
    assert written(site, train) == {"model.pt": 2, "notes": 2}
