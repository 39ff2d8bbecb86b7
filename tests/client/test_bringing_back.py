"""Bringing back never destroys, and `clean` never takes the only copy."""

import errno
import os
import shlex
import shutil

import pytest

import gpulane
from gpulane.client.placer import move


def tree(user):
    files = (path for path in user.folder.rglob("*") if path.is_file())
    return {str(path.relative_to(user.folder)): path.read_text().strip() for path in files}


def test_two_jobs_with_one_output_both_keep_theirs(client, user):
    jobs = [client.submit(command=f"echo {n} >m", outputs=["m"]) for n in (1, 2)]
    for job in jobs:
        client.wait(job)
    client.run(command="echo 3 >m", outputs=["m"])
    assert tree(user) == {"m": "3", "gpulane-out/2/m": "2", "gpulane-out/3/replaced/m": "1"}
    assert client.clean() == ["1", "2", "3"]


def test_a_retry_brings_only_what_is_new_and_a_fetch_makes_no_twins(client, user):
    command = 'echo "$GPULANE_ATTEMPT" >r; [ "$GPULANE_TASK$GPULANE_ATTEMPT" != 11 ]'
    job = client.run(array=2, command=command, outputs=["r"]).id
    user.write("gpulane-out/1/0/r", "edited")
    client.retry(job)
    client.wait(job)
    files = {"0/r": "edited", "1/r": "2", "replaced/1/r": "1"}
    assert tree(user) == {f"gpulane-out/1/{name}": text for name, text in files.items()}
    assert client.clean() == []
    for _ in range(2):
        assert client.fetch(job, task=0) == [f"{user.folder}/gpulane-out/1/0/r.2"]
    assert client.clean() == [job]


def test_an_output_makes_way_for_a_folder_or_a_file_in_its_path(client, user):
    user.write("a/mine", "mine")
    user.write("b", "mine")
    client.run(command="mkdir b empty; echo 1 | tee a b/c", outputs=["."])
    assert tree(user) == {
        "a/mine": "mine",
        "b": "mine",
        "gpulane-out/1/a": "1",
        "gpulane-out/1/b/c": "1",
    }
    assert (user.folder / "empty").is_dir()


def test_a_link_to_the_latest_checkpoint_is_brought_again_when_it_moves(client, user):
    command = (
        'echo "$GPULANE_ATTEMPT" >"e$GPULANE_ATTEMPT"; ln -sf "e$GPULANE_ATTEMPT" best; [ -e e2 ]'
    )
    job = client.run(command=command, outputs=["best"]).id
    client.retry(job)
    client.wait(job)
    assert tree(user) == {"best": "2", "gpulane-out/1/replaced/best": "1"}


def test_a_file_that_keeps_changing_is_not_taken_for_a_copy(client, user):
    stop = shlex.quote(str(user.folder / "stop"))
    command = f"echo >log; echo up; until [ -e {stop} ]; do echo more >>log; done"
    job = client.submit(command=command, outputs=["log"])
    user.until_output(job, "up")
    assert client.fetch(job) == [f"{user.folder}/log"]
    early = user.read("log")
    user.write("stop", "")
    client.wait(job)
    [file] = client.files(job)
    assert user.read("log").startswith(early) and file.size == os.path.getsize(file.copy)


def test_a_pattern_that_matches_nothing_is_an_error(client):
    job = client.run(command="touch a.pt", outputs=["b"]).id
    with pytest.raises(gpulane.BadInput, match=r"nothing that matches '\*.pth'"):
        client.fetch(job, patterns="*.pth")
    with pytest.raises(gpulane.BadInput, match="has no task 1"):
        client.files(job, task=1)


def test_the_hint_about_other_files_ends_once_they_are_here(client):
    status = client.run(array=3, command="echo 1234 >extra", outputs=["absent"])
    assert "3 files (15 B), among them extra" in status.hints[0]
    client.fetch(status.id, all=True)
    assert client.status(status.id).hints == ()


def test_outputs_that_have_gone_from_their_folder_are_reported(client, user):
    job = client.submit(array=2, command="echo 1 | tee a b", outputs=["a", "b"])
    user.until_state(job, "succeeded")
    [work] = user.home.glob("jobs/*/work")
    (work / "0/a").unlink()
    shutil.rmtree(work / "1")
    (work / "1.wrote").unlink()
    client.wait(job)
    assert tree(user) == {"gpulane-out/1/0/b": "1"}
    assert f"warning: a is gone from {work}/0" in client.notices
    assert f"warning: the outputs in {work}/1 are gone" in client.notices


def test_no_task_can_change_the_data_for_another(client, user):
    user.write("set/a", "given\n")
    keys = {"data": ["set"], "array": 2, "max_parallel": 1}
    job = client.run(command="cat set/a; echo x | tee -a set/a set/new", **keys)
    outputs = [chunk.data for chunk in client.logs(job.id) if chunk.stream == "out"]
    assert outputs[0] == b"given\nx\n" and {*outputs} == {outputs[0]}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write to data")
def test_what_root_writes_among_data_that_can_t_be_locked_is_kept(client, user, monkeypatch):
    user.write("set/a", "given\n")
    user.write("bin/unshare", "#!/bin/sh\nexit 1\n", 0o755)
    monkeypatch.setenv("PATH", f"{user.folder}/bin:{os.environ['PATH']}")
    job = client.run(data=["set"], array=2, max_parallel=1, command="echo x | tee -a set/a set/new")
    assert [task.exit_code for task in job.tasks] == [0, 125]
    assert [file.path for file in client.files(job.id)] == [
        f"changed-data/set/{n}" for n in ("a", "new")
    ]
    again = client.run(data=["set"], command="cat set/*")
    assert [chunk.data for chunk in client.logs(again.id)] == [b"given\n"]


@pytest.mark.parametrize("array", [None, 2])
def test_what_a_task_writes_above_its_folder_is_kept(client, user, array):
    command = 'mkdir -p ../results; echo 1 >"../results/$GPULANE_TASK"; echo 2 >../2026.csv'
    job = client.run(command=command, array=array, outputs=["absent"]).id
    names = ["2026.csv", *(f"results/{task}" for task in range(array or 1))]
    for _ in range(2):
        assert [file.path for file in client.files(job)] == [f"written-outside/{n}" for n in names]
    writer = None if array else 0  # which task of an array wrote a file there is not known
    assert {file.task for file in client.files(job)} == {writer}
    assert b"".join(client.read_file(job, "written-outside/2026.csv", task=writer)) == b"2\n"
    if array:
        assert client.files(job, task=0) == [] == client.fetch(job, all=True, task=0)
    assert client.clean() == []
    client.fetch(job, all=True)
    folder = f"gpulane-out/{job}/" if array else ""
    assert sorted(tree(user)) == [f"{folder}written-outside/{name}" for name in names]
    assert client.clean() == [job]


def test_a_task_s_repository_never_mixes_with_the_user_s(client, user):
    user.write(".git/HEAD", "mine")
    command = "mkdir -p .git new/.git; echo 1 | tee .git/HEAD .git/index new/.git/a new/.git/b"
    client.run(command=command, outputs=["."])
    theirs = ["gpulane-out/1/.git/HEAD", "gpulane-out/1/.git/index", "new/.git/a", "new/.git/b"]
    assert tree(user) == {".git/HEAD": "mine", **dict.fromkeys(theirs, "1")}


def test_a_replaced_link_still_leads_to_its_file(client, user):
    user.write("../scratch/m", "mine")
    (user.folder / "m").symlink_to("../scratch/m")
    client.run(command="echo 1 >m", outputs=["m"])
    assert tree(user) == {"m": "1", "gpulane-out/1/replaced/m": "mine"}


def test_the_reason_says_when_an_output_is_not_the_last_attempt_s_own(client):
    command = "[ -e a ] || { touch a b; exit 1; }; echo >b; ln -s /etc/passwd c; ln -s absent d"
    reasons = client.run(command=command, retries=1, outputs=[*"abcd"]).reason.split("; ")
    assert [reason.partition(":")[0] for reason in reasons] == [
        "the output a is from attempt 1",
        "the output c was not made",
        "the output d was not made",
    ]


def test_discard_reaches_into_a_folder_of_outputs(user):
    script = "mkdir -p out/tmp out/__pycache__; echo 1 | tee out/a out/tmp/b out/__pycache__/c x"
    user.gpulane("run", "--output", "out", "--discard", "out/tmp", "-c", script)
    user.gpulane("fetch", "last", "--to", "more", "x")
    assert tree(user) == {"out/a": "1", "more/x": "1"}


def test_a_file_moves_to_another_disk_with_its_mode_and_time(tmp_path, monkeypatch):
    def across_disks(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    draft, path = tmp_path / "draft", tmp_path / "elsewhere/run.sh"
    draft.write_text("content")
    draft.chmod(0o750)
    os.utime(draft, (5, 7))
    monkeypatch.setattr(os, "rename", across_disks)
    move(str(draft), str(path))
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "content"
    assert (path.stat().st_mode & 0o777, path.stat().st_mtime) == (0o750, 7)


def test_merged_tasks_share_a_folder_and_a_clash_loses_nothing(client, user):
    job = client.run(array=2, inputs=["."], command='echo "$GPULANE_TASK" | tee m "r$GPULANE_TASK"')
    user.gpulane("fetch", job.id, "--all", "--merge")
    assert tree(user) == {"r0": "0", "r1": "1", "m": "0", "gpulane-out/1/m": "1"}
    assert client.clean() == [job.id]
