"""Which files a job takes with it, and how `data` appears among them."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from gpulane.client.scripts import script_hashes
from gpulane.client.snapshot import Snapshot
from gpulane.errors import BadInput
from gpulane.job.description import Description
from gpulane.job.model import Job


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write(*names, text=""):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def git(*arguments):
    who = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *who, *arguments], check=True, capture_output=True).stdout


def snapshot(workdir=".", chain=None, **keys):
    job = Job(workdir=os.path.abspath(workdir), **keys)
    return Snapshot(Description(job=job), skip="/nowhere", **(chain or {}))


def sent(workdir="."):
    return {name for tree in snapshot(workdir, inputs=(".",)).trees for name in tree.sources}


def layout(**keys):
    """The task's own files, its links, and the shared files."""
    inputs, data = snapshot(**keys).trees
    return set(inputs.sources), inputs.links, set(data.sources)


def test_every_kind_of_rule_counts_and_a_tracked_file_stays():
    git("init")
    write("../git/ignore", text=".env\n")
    write(".git/info/exclude", text="creds.json\n")
    write(".gitignore", text="*.bin\nbuild/\n")
    write(".env", "creds.json", "a.py", "x.bin", "kept.bin", "build/kept", "build/x", "logs/a.bin")
    git("add", "--force", "kept.bin", "build/kept")
    Path("empty").mkdir()
    assert snapshot(inputs=(".",)).names == [
        *(".gitignore", "a.py", "build", "build/kept", "empty", "kept.bin", "logs")
    ]


@pytest.mark.parametrize("seed", range(5))
def test_what_is_sent_is_what_git_sees(seed):
    dice, words = (
        random.Random(seed),
        ["a", "b.log", ":(x)", "*", "new\nline", "\udcff", "!c", "d e"],
    )
    rules = [
        "*.log",
        "!b.log",
        "a",
        "/a.d",
        "a.d/",
        "**/d e",
        "\\!c",
        "\\*",
        "a.d/*",
        "!a.d/a",
        "n*",
    ]
    git("init")
    for _ in range(60):
        *folders, name = dice.choices(words, k=dice.randint(1, 3))
        folder = Path(*(f"{each}.d" for each in folders))
        write(folder / name)
        if dice.random() < 0.2:
            write(folder / ".gitignore", text="\n".join(dice.sample(rules, 2)))
        if dice.random() < 0.1:
            git("--literal-pathspecs", "add", "--force", "--", folder / name)
    write(".git/info/exclude", text=dice.choice(rules))
    seen = git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    assert sent() == set(os.fsdecode(seen).split("\0")[:-1])


def test_nested_repositories_submodules_and_worktrees_have_their_own_rules():
    git("init", "../library")
    write("../library/weights.bin")
    git("-C", "../library", "add", ".")
    git("-C", "../library", "commit", "-m", "1")
    git("init")
    git("submodule", "add", "../library", "module")
    git("commit", "-m", "1")
    git("init", "nested")
    write(".git/info/exclude", text="*.bin\n")
    write("nested/.git/info/exclude", ".git/modules/module/info/exclude", text="secret\n")
    write("nested/secret", "nested/a", "nested/x.bin", "module/secret", "module/x.bin", "secret")
    assert sent() == {".gitmodules", "module/weights.bin", "nested/a", "secret"}
    git("worktree", "add", "../other")
    write("../other/x.bin", "../other/a")
    assert sent("../other") == {".gitmodules", "a"}


def test_a_subfolder_obeys_its_repository_unless_that_ignores_all_of_it():
    git("init")
    write("../git/ignore", text=".env\n")
    write(".git/info/exclude", text="*.pt\nscratch/\n")
    write("lab/a", "lab/b.pt", "scratch/.env", "scratch/b.pt", "scratch/c")
    write("scratch/.gitignore", text="c\n")
    assert sent("lab") == {"a"}
    assert sent("scratch") == {".gitignore", "b.pt"}


def test_a_link_to_a_folder_lets_nothing_ignored_in():
    git("init")
    write("../git/ignore", text=".env\n")
    write(".gitignore", text="data/\n/conf/key\n")
    write("../big/x", "../shared/.env", "../shared/util.py", "conf/key", "conf/a")
    for name, target in {"data": "../big", "lib": "../shared", "alias": "conf"}.items():
        os.symlink(target, name)
    git("add", ".")
    assert sent() == {".gitignore", "lib/util.py", "conf/a", "alias/a"}


def test_a_repository_that_git_cannot_read_is_refused(monkeypatch):
    git("init")
    write(".git/config", "a.py", text="[broken")
    with pytest.raises(BadInput, match=r"git can't say.*bad config"):
        sent()
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(BadInput, match="git can't be run"):
        sent()


def test_data_is_linked_and_wins_over_inputs():
    write("a.py", "dataset/x", "assets/big/y", "assets/small")
    assert layout(inputs=(".",), data=("dataset/", "assets/big", "dataset/x")) == (
        {"a.py", "assets/small"},
        {"dataset": "../../data/dataset", "assets/big": "../../../data/assets/big"},
        {"dataset/x", "assets/big/y"},
    )


def test_an_input_that_the_data_lacks_opens_its_folder():
    write("src/a.py", "src/x.bin", "src/deep/b.py")
    write(".gitignore", text="*.bin\n")
    own, links, _ = layout(data=(".",), inputs=("src/x.bin",))
    assert (own, set(links)) == ({"src/x.bin"}, {".gitignore", "src/a.py", "src/deep"})


@pytest.mark.parametrize(
    ("output", "own", "linked"),
    [
        ("*", set(), {"set"}),
        ("set/index", {"set/index"}, {"set/a", "set/b"}),
        ("set/new/x", set(), {"set/a", "set/b", "set/index"}),
        ("set/a/", {"set/a/x", "set/a/deep/x"}, {"set/b", "set/index"}),
        ("set/{{part}}/stats", set(), {"set/a/x", "set/a/deep", "set/b/y", "set/index"}),
        ("set/**/x", {"set/a/x", "set/a/deep/x"}, {"set/b/y", "set/index"}),
    ],
)
def test_an_output_among_the_data_can_be_written(output, own, linked):
    write("set/index", "set/a/x", "set/a/deep/x", "set/b/y")
    files, links, shared = layout(data=("set",), outputs=(output,))
    assert (files, set(links)) == (own, linked)
    assert shared == {"set/index", "set/a/x", "set/a/deep/x", "set/b/y"} - own


def test_what_comes_from_an_earlier_job_replaces_the_file_here():
    write("models/best.pt", "models/base.pt", "old.json", "../new.json")
    chain = {
        "taken": {"models/best.pt", "absent.pt"}.__contains__,
        "added": {"old.json": "../new.json"},
    }
    inputs, data = snapshot(inputs=("absent.pt", "old.json"), data=("models",), chain=chain).trees
    assert inputs.sources == {"old.json": "../new.json"}
    assert set(inputs.links) == set(data.sources) == {"models/base.pt"}


def test_two_files_cannot_arrive_under_one_name():
    write("set", "../set", "../other/set/x")
    for keys in ({"data": ("../set",)}, {"data": ("../other/set",)}):
        with pytest.raises(BadInput, match="would arrive as set"):
            snapshot(inputs=("set",), **keys)


def test_the_scripts_of_a_job_in_place_are_hashed():
    write("train.py", "../tool.sh", "notes.txt", text="abc")
    job = Job(command="/bin/sh ../tool.sh; python ./train.py notes.txt", workdir=os.getcwd())
    digest = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert script_hashes(job) == {"train.py": digest, "../tool.sh": digest}
