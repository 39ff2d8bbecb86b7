from itertools import pairwise


def test_a_sweep_gives_each_task_its_values_log_and_exit_code(site):
    site.write(
        "job.yaml",
        "command: [sh, -c, 'echo \"$0 $1 $seed\"; exit $((seed == 2 ? $1 + 10 : 0))',\n"
        "  '{{lr}}', '{{task}}']\n"
        "sweep: {lr: [0.10, $HOME *], seed: [1, 2]}\n",
    )
    done = site.gpulane("run", "job.yaml", code=11)
    assert sorted(done.stdout.splitlines()) == [
        "$HOME * 2 1",
        "$HOME * 3 2",
        "0.10 0 1",
        "0.10 1 2",
    ]
    assert [task["exit_code"] for task in site.status("last")["tasks"]] == [0, 11, 0, 13]
    assert site.gpulane("logs", "last", "--task", "2").stdout == "$HOME * 2 1\n"


def test_packed_tasks_keep_their_own_logs_and_exit_codes(site, honours):
    if honours("pack", "--pack", "3"):
        site.write("lines.txt", "".join(f"echo line {n}; exit {n % 2 * n}\n" for n in range(5)))
        site.gpulane("run", "--commands", "lines.txt", "--pack", "3", code=1)
        assert [task["exit_code"] for task in site.status("last")["tasks"]] == [0, 1, 0, 3, 0]
        assert site.gpulane("logs", "last", "--task", "4").stdout == "line 4\n"


def test_pack_auto_shares_the_tasks_or_says_that_it_spreads_them(site, honours):
    if honours("pack.auto", "--pack", "auto", "--array", "2"):
        script = 'echo "$x" | tee x; exit $((x == 3))'
        flags = ["--pack", "auto", "--sweep", "x=0,1,2,3,4", "--output", "x"]
        if site.scheduler != "dirac":
            flags += ["--max-parallel", "2"]
        done = site.gpulane("run", *flags, "-c", script, code=1)
        is_spread = site.scheduler in ("htcondor", "kubernetes", "dirac")
        assert ("spread evenly" in done.stderr) == is_spread
        status = site.status("last")
        assert [task["exit_code"] for task in status["tasks"]] == [0, 0, 0, 1, 0]
        assert site.gpulane("logs", "last").stdout == "0\n1\n2\n3\n4\n"
        outputs = sorted(site.folder.glob(f"gpulane-out/{status['id']}/*/x"))
        assert [path.read_text() for path in outputs] == [f"{n}\n" for n in range(5)]


def test_max_parallel_holds(site, honours):
    flags = ["--array", "3", "--max-parallel", "1"]
    if honours("max_parallel", *flags):
        script = "import time; a = time.time(); time.sleep(1); print(a, time.time())"
        lines = site.gpulane("run", *flags, "--", "python3", "-c", script).stdout.splitlines()
        spans = sorted(tuple(map(float, line.split())) for line in lines)
        assert len(spans) == 3
        assert all(first[1] <= second[0] for first, second in pairwise(spans))


def test_retry_runs_only_what_failed(site):
    script = 'echo "$x $GPULANE_ATTEMPT"; [ "$x$GPULANE_ATTEMPT" != b1 ]'
    job = site.submit("--sweep", "x=a,b,c", "-c", script)
    site.gpulane("wait", job, code=1)
    assert site.gpulane("retry", job).stdout.strip() == job
    site.gpulane("wait", job)
    assert site.gpulane("logs", job).stdout == "a 1\nb 1\nb 2\nc 1\n"
    states = [[each["state"] for each in task["attempts"]] for task in site.status(job)["tasks"]]
    assert states == [["succeeded"], ["failed", "succeeded"], ["succeeded"]]
