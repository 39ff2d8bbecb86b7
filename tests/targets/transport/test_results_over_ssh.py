"""`results` and a job's git record, behind a real sshd."""

import pytest

from tests.targets.batch.pools import native

pytestmark = pytest.mark.pool("slurm")


@pytest.fixture
def remote(user):
    user.gpulane("targets", "add", "hpc", "--scheduler", "slurm", "--ssh", user.bed.env["TEST_SSH"])
    user.env["GPULANE_TARGET"] = "hpc"
    return user


def found(user, *words, **options):
    return [(row["metrics"], *row["problems"]) for row in user.json("results", *words, **options)]


def test_metrics_are_read_there_or_from_the_outputs_here_and_no_diff_is_sent(remote):
    remote.write("notes", "an-uncommitted-line\n")
    native(remote, "sh", "-c", "git init -q && git add notes")
    script = 'echo "n,$GPULANE_TASK" >out.csv; echo "{\\"m\\": 1$GPULANE_TASK}" >metrics.json'
    job = remote.submit("--array", "3", "--pack", "3", "--output", "out.csv", "-c", script)
    remote.until_state(job, "succeeded")
    asked = remote.gpulane("results", job, "--csv", "--debug")
    assert asked.stdout.split()[1:] == [f"{n},succeeded,1{n}," for n in range(3)]
    assert asked.stderr.count("file handling on") == 2  # one to list, and one to read
    assert sorted(path.name for path in remote.folder.iterdir()) == [".git", "notes"]
    assert "an-uncommitted-line" in remote.gpulane("show", job).stdout
    search = ["grep", "-r", "an-uncommitted-line", remote.bed.pool.remote_home / ".gpulane"]
    assert remote.bed.run(search, root=True).returncode == 1

    down = remote.write("bin/ssh", "#!/bin/sh\necho Network is unreachable >&2; exit 255", 0o755)
    offline = {"PATH": f"{down.parent}:{remote.env['PATH']}"}
    assert found(remote, job, env=offline, code=3) == [({}, "unreachable")] * 3
    remote.gpulane("wait", job)
    assert found(remote, job, env=offline) == [({"n": n},) for n in range(3)]


def test_a_job_in_a_folder_of_the_cluster_s_has_its_files_read_there(remote):
    prepare = "mkdir -p 'my runs' && echo 9 >'my runs/old c.csv' && touch -d 2020-01-01 my*runs/*"
    native(remote, "ssh", remote.bed.env["TEST_SSH"], prepare)
    script = '[ "$x" = c ] || { echo $GPULANE_TASK >"../$x.csv"; ln -sf "../$x.csv" "old $x.csv"; }'
    remote.gpulane("run", "--workdir", "~/my runs", "--sweep=x=a,b,c", "--pack=3", "-c", script)
    own = [({"value": 0},), ({"value": 1},)]
    assert found(remote, "1", "--from", "old {{x}}.*") == [*own, ({}, "not_its_own")]
    assert found(remote, "1", "--from", "../{{x}}.csv") == [*own, ({}, "no_file")]
