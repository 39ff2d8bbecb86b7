import os

import pytest

import gpulane


def test_the_current_folder_is_sent_without_what_git_ignores(client, user):
    for name in (
        "a.py",
        "big.bin",
        "src/b.py",
        "src/keep.bin",
        "cache/x",
        ".git/HEAD",
        "gpulane-out/1/x",
    ):
        user.write(name, "")
    user.write(".gitignore", "*.bin\r\ncache/\r\n")
    user.write("src/.gitignore", "!keep.bin\n")
    sent = {".gitignore", "a.py", "src", "src/.gitignore", "src/b.py", "src/keep.bin"}
    assert set(client.dry_run(command="true", inputs=["."]).inputs) == sent
    assert set(client.dry_run(command="true", inputs=[".", "cache"]).inputs) == sent | {
        "cache",
        "cache/x",
    }


def test_a_folder_inside_a_repository_obeys_the_ignore_files_above_it(client, user):
    for name in ("repo/.git/HEAD", "repo/lab/a.py", "repo/lab/big.pt", "repo/scratch/b.pt"):
        user.write(name, "")
    user.write(".gitignore", "*.py\n")  # not the repository's
    user.write("repo/.gitignore", "*.pt\nscratch/\n")
    assert client.dry_run(command="true", inputs=["."], workdir="repo/lab").inputs == ("a.py",)
    assert client.dry_run(command="true", inputs=["."], workdir="repo/scratch").inputs == ("b.pt",)


def test_patterns_links_and_paths_outside(client, user):
    user.write("../elsewhere.csv", "far")
    user.write("data/a.csv", "near")
    (user.folder / "data/link.csv").symlink_to(user.folder.parent / "elsewhere.csv")
    (user.folder / "data/loop").symlink_to(".")
    job = client.run(
        command="cat data/*.csv elsewhere.csv", inputs=["data/*.csv", "data", "../elsewhere.csv"]
    )
    assert b"".join(chunk.data for chunk in client.logs(job.id)) == b"nearfarfar"
    assert any("loop is left out" in notice for notice in client.notices)
    assert any("arrives as elsewhere.csv" in notice for notice in client.notices)


def test_a_missing_input_names_its_line_and_the_likely_file(client, user):
    user.write("train.py", "")
    user.write("job.yaml", "command: ls\ninputs:\n- train.py\n- trian.py\n")
    with pytest.raises(
        gpulane.BadInput, match=r"(?s)job.yaml:4: .*trian.py.*Did you mean 'train.py'"
    ):
        client.submit("job.yaml")
    assert client.jobs() == []


def test_a_list_cannot_lead_out_of_the_task_s_folder(client, user):
    job = client.run(command="echo 1 >out", outputs=["out"]).id
    secret = user.write("../secret", "not an output")
    [listed] = user.home.glob("jobs/*/work/0.wrote")
    names = ["../../run.1.json//", f"{secret}//", f"alias//>{secret}//", "a/../../0.wrote//"]
    with listed.open("a") as file:
        file.writelines(f"{'a' if '>' in name else 'f'} o 1 1 1.0 {name}\n" for name in names)
    assert client.fetch(job, "copy") == [str(user.folder / "copy/out")]


def test_outputs_follow_only_those_of_the_users_links_that_they_name(client, user):
    for name in ("data", "results"):
        (user.folder / name).symlink_to(user.write(f"../{name}/x", "mine").parent)
    command = "mkdir -p results; echo changed | tee data/x results/x >log"
    job = client.run(command=command, inputs=["data"], outputs=["*", "results/"])
    assert (user.read("data/x"), user.read("results/x")) == ("mine", "changed\n")
    assert sum("behind data, a link out" in notice for notice in client.notices) == 1
    assert user.read(f"gpulane-out/{job.id}/data/x") == "changed\n"
    client.fetch(job.id, to="all")
    assert user.read("all/data/x") == "changed\n"


def test_an_output_that_is_a_link_comes_back_as_its_content(client, user):
    client.run(command="echo best >e7.pt; ln -s e7.pt best.pt", outputs=["best.pt"])
    assert user.read("best.pt") == "best\n"


def test_nothing_in_the_store_is_open_to_others(client, user):
    umask = os.umask(0)
    try:
        client.run(command="echo hi >out", outputs=["out"], env={"KEY": "secret"})
    finally:
        os.umask(umask)
    entries = [user.home / "jobs.db", *user.home.glob("jobs/*"), *user.home.glob("queue/*")]
    assert len(entries) == 3
    assert [entry for entry in entries if entry.stat().st_mode & 0o077] == []
