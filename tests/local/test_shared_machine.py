"""What takes root to set up: a second user, a second host name and a disk that fills."""

import pytest

from tests.harness import PROGRAMS, until

pytestmark = pytest.mark.pool("apptainer")


def test_two_users_share_the_cards_but_nothing_else(user):
    def as_other(*words):
        become = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        home = {"GPULANE_HOME": "/tmp/other-user", "HOME": "/tmp"}
        return user.bed.run([*become, *words], cwd="/tmp", env=home, root=True)

    mine = user.submit("--gpus", "3", "--env", "KEY=hush-hush", "-c", "echo $$; exec sleep 600")
    user.until_output(mine, "\n")
    held = user.status(mine)["tasks"][0]["gpus"]
    theirs = as_other(f"{PROGRAMS}/gpulane", "run", "--", "printenv", "GPULANE_GPU_UUIDS")
    assert theirs.stdout.startswith("GPU-") and theirs.stdout.strip() not in held

    readable = as_other(
        "sh",
        "-c",
        'grep -rls hush-"hush" "$0" /proc/[0-9]*/environ /proc/[0-9]*/cmdline',
        user.home,
    )
    assert readable.stdout == ""
    assert (
        as_other(
            "env", f"GPULANE_HOME={user.home}", f"{PROGRAMS}/gpulane", "cancel", mine
        ).returncode
        == 2
    )
    assert user.status(mine)["state"] == "running"
    as_other(f"{PROGRAMS}/gpulane", "queue", "stop")
    user.gpulane("cancel", mine)
    user.gpulane("run", "--gpus", "4", "--", "true")  # by way of a lock file that they made


def test_two_hosts_share_one_home(user):
    def elsewhere(*words):
        ids = f"--reuid={user.bed.uid} --regid={user.bed.uid} --init-groups"
        become = f'hostname far && exec setpriv {ids} "$@"'
        command = ["unshare", "--uts", "sh", "-c", become, "sh", f"{PROGRAMS}/gpulane", *words]
        done = user.bed.run(command, cwd=user.folder, env=user.env, root=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    far = elsewhere("submit", "--array", "2", "--max-parallel", "1", "--", "sleep", "600")
    assert user.gpulane("run", "--", "uname", "-n").stdout == "node1\n"
    assert [task["host"] for task in user.until_state(far, "running")["tasks"]] == ["far", None]
    assert "queue of far" in user.gpulane("why", far).stdout
    assert user.json("cancel", far)["state"] == "cancelled"
    elsewhere("queue", "stop")


def test_a_full_disk_refuses_new_jobs_and_loses_no_accepted_one(user):
    user.home.mkdir()
    user.bed.admin(f"mount -t tmpfs -o size=2m,uid={user.bed.uid} tmpfs '{user.home}'")
    script = """until [ -e go ]; do sleep 0.05; done
        echo "$GPULANE_TASK" >>ran; exit $((GPULANE_TASK % 2))"""
    job = user.submit("--array", "120", "-c", script)
    user.until_state(job, "running")
    user.popen(["sh", "-c", 'cat /dev/zero >"$0/ballast"', user.home]).wait()
    errors = user.gpulane("submit", "--", "true", code=2).stderr
    assert "space" in errors and "Traceback" not in errors

    user.write("go", "")
    until(
        lambda: "waits for room" in (user.status(job)["reason"] or ""), "the job to wait for room"
    )
    user.popen(["rm", user.home / "ballast"]).wait()
    tasks = user.json("wait", job, code=1)["tasks"]
    assert [task["exit_code"] for task in tasks] == [n % 2 for n in range(120)]
    assert sorted(map(int, user.read("ran").split())) == list(range(120))
    assert len(user.json("status")) == 1
    user.gpulane("queue", "stop")
