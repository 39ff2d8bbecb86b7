"""Which files a job takes from those that it follows."""

import shlex

import pytest

import gpulane


def output(client, job):
    assert client.wait(job).state == "succeeded"
    return b"".join(chunk.data for chunk in client.logs(job)).decode()


def held(user, command):
    return f"until [ -e {shlex.quote(str(user.folder / 'go'))} ]; do sleep 0.05; done; {command}"


@pytest.mark.parametrize("elsewhere", [False, True])
def test_outputs_displace_the_files_here_that_they_name(client, user, elsewhere):
    for name in ("ckpt/99.pt", "ckpt/config", "base.pt", "best.pt", "eval.py"):
        user.write(name, "old\n")
    client.add_target("other", "local")
    command = "mkdir ckpt; echo new | tee ckpt/1.pt best.pt unnamed"
    on = "other" if elsewhere else None
    first = client.submit(on=on, command=command, outputs=["ckpt/", "*.pt"])
    user.until_state(first, "succeeded")
    seen = {
        (".",): "base.pt:old best.pt:new ckpt/1.pt:new eval.py:old",
        ("ckpt",): "ckpt/1.pt:new",
        ("ckpt/1.pt", "base.pt"): "base.pt:old ckpt/1.pt:new",
    }
    for inputs, files in seen.items():
        job = client.submit(after=first, inputs=inputs, command="grep -r . * | sort")
        assert output(client, job).split() == files.split()


def test_a_follower_fails_rather_than_read_a_stale_file(client, user):
    user.write("model.pt", "old\n")
    first = client.submit(command=held(user, "echo new >model.pth"), outputs=["model.pt"])
    second = client.submit(after=first, inputs=["model.pt"], command="cat model.pt")
    user.write("go", "")
    status = client.wait(second)
    assert (
        status.exit_code == 125 and f"job {first}, which it follows, did not make" in status.reason
    )


def test_a_follower_in_place_destroys_no_edit_and_reads_none(client, user):
    first = client.submit(command=held(user, "echo new >model.pt"), outputs=["model.pt"])
    second = client.submit(after=first, command="cat model.pt")
    user.write("model.pt", "edited\n")
    user.write("go", "")
    assert "model.pt has changed" in client.wait(second).reason
    assert user.read("model.pt") == "edited\n"
    (user.folder / "model.pt").unlink()
    client.retry(second)
    assert output(client, second).endswith("\nnew\n")


def test_a_part_of_an_array_s_outputs_can_be_named(client, user):
    first = client.submit(array=2, command="echo 1 | tee a b", outputs=["a", "b"])
    seen = {
        f"gpulane-out/{first}/1": "1/a 1/b",
        "gpulane-out/*/*/a": "0/a 1/a",
        "b": "0/b 1/b",
    }
    for name, files in seen.items():
        job = client.submit(after=first, data=[name], command=f"cd gpulane-out/{first}; ls */*")
        assert output(client, job).split() == files.split()


def test_clean_keeps_a_job_until_its_follower_has_its_files(client, user):
    first = client.run(command="echo new >model.pt", outputs=["model.pt"]).id
    blocker = client.submit(command=held(user, "true"))
    command = 'cat model.pt; [ "$GPULANE_ATTEMPT" = 2 ]'
    second = client.submit(after=[first, blocker], inputs=["model.pt"], command=command)
    assert client.clean(first, force=True) == []
    user.write("go", "")
    client.wait(second)
    assert client.clean(first) == [first]
    client.retry(second)
    assert output(client, second) == "new\nnew\n"


def test_an_output_of_another_workdir_is_not_taken_from_the_disk(client, user):
    user.write("train/model.pt", "old\n")
    first = client.submit(command=held(user, ":"), outputs=["model.pt"], workdir="train")
    with pytest.raises(gpulane.BadInput, match=r"Name it as 'model\.pt'"):
        client.submit(after=first, inputs=["train/model.pt"], command="true")


def test_a_job_in_place_says_that_its_script_has_changed(client, user):
    first = client.submit(command=held(user, "true"))
    user.write("train.sh", "echo one")
    edited = client.submit(after=first, command=["sh", "train.sh"])
    user.write("train.sh", "echo two")
    same = client.submit(after=first, command=["sh", "train.sh"])
    user.write("go", "")
    assert "train.sh changed between submission and start" in client.wait(edited).reason
    assert client.wait(same).reason is None


def test_tasks_share_what_they_take_as_data(client, user):
    first = client.submit(command="mkdir -p a/set; echo 1 >a/set/x", outputs=["a"])
    command = "cat a/set/x; stat -Lc %i a/set/x; touch a/beside"
    second = client.submit(after=first, data=["a/set/"], array=2, command=command)
    content, inode, *other = output(client, second).split()
    assert [content, inode] == other and content == "1"
    assert [file.path for file in client.files(second)] == ["a/beside"] * 2


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_folder_of_outputs_arrives_as_the_job_left_it(client, user, elsewhere):
    for name in ("model/config", "model/weights", "model/pruned"):
        user.write(name, "old\n")
    client.add_target("other", "local")
    keys = {"inputs": ["model"], "outputs": ["model"]}
    first = client.submit(command="echo 1 >model/weights; rm model/pruned", **keys)
    on = "other" if elsewhere else None
    user.until_state(first, "succeeded")
    second = client.submit(on=on, after=first, command="echo 2 >>model/weights", **keys)
    user.until_state(second, "succeeded")
    third = client.submit(on=on, after=second, inputs=["."], command="cat model/*")
    assert output(client, third) == "old\n1\n2\n"
    assert [file.path for file in client.files(second)] == ["model/weights"]


@pytest.mark.parametrize(
    ("before", "inputs"),
    [
        ({"outputs": ["ckpt/best.pt"]}, []),
        ({"outputs": ["ckpt"]}, ["ckpt/best.pt"]),
        ({"outputs": ["ckpt/best.pt"], "array": 2}, ["ckpt/best.pt"]),
    ],
)
def test_an_old_file_never_stands_in_for_an_output(client, user, before, inputs):
    user.write("ckpt/best.pt", "old\n")
    first = client.submit(command="mkdir ckpt; echo new >ckpt/last.pt", **before)
    second = client.submit(after=first, inputs=inputs, command="cat ckpt/best.pt")
    assert client.wait(second).state == "failed"


def test_doubts_about_where_an_input_comes_from_are_said(client, user):
    user.write("base.pt", "old\n")
    jobs = [client.submit(command="touch m a.pt", outputs=["m", "*.pt"]) for _ in range(2)]
    last = client.submit(after=jobs, inputs=["base.pt", "m"], command="true")
    assert "warning: jobs 1 and 2 both name m, and this job gets job 2's" in client.notices
    assert "did not make base.pt, so that input is as it was" in client.wait(last).reason


@pytest.mark.parametrize("waits_for_second", [False, True])
def test_a_later_stage_replaces_an_earlier_one_s_output(client, user, waits_for_second):
    first = client.submit(command="echo 1 >m", outputs=["m"])
    second = client.submit(after=first, command="echo 2 >>m", inputs=["m"], outputs=["m"])
    client.wait(first)
    if waits_for_second:
        client.wait(second)
        assert user.read("m") == "1\n2\n"
    assert output(client, client.submit(after=second, array=3, command="cat m")) == "1\n2\n" * 3
    assert [path.name for path in user.folder.glob("gpulane-out/2/replaced/*")] == ["m"]


def test_no_task_can_change_what_it_takes_as_data(client, user):
    first = client.submit(command="mkdir set; echo 1 >set/x", outputs=["set"])
    command = "cat set/x; echo 2 >t; mv -f t set/x; touch set/new"
    second = client.submit(after=first, data=["set"], array=2, max_parallel=1, command=command)
    assert client.wait(second).state == "failed"
    assert {chunk.data for chunk in client.logs(second) if chunk.stream == "out"} == {b"1\n"}
    client.wait(first)
    assert user.read("set/x") == "1\n"
    assert client.clean(force=True) == [first, second] and not [*user.home.glob("jobs/*")]
