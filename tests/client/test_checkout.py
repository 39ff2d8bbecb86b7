"""A job's record of its git repository, and `show ID`."""

import json
import os
import shutil
import subprocess

import pytest

import gpulane
from gpulane.cli.dispatch import run_command
from gpulane.client import checkout
from gpulane.store.folder import JobFolder


@pytest.fixture(autouse=True)
def _patient_and_unconfigured(monkeypatch):
    monkeypatch.setattr(checkout, "_PATIENCE_S", 120)
    monkeypatch.setattr(checkout, "_HEAD_START_S", 120)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)


def git(folder, *words, input=None):
    who = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "protocol.file.allow=always"]
    done = subprocess.run(["git", "-C", folder, *who, *words], input=input, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().strip()


def repository(folder, **files):
    folder.mkdir(exist_ok=True)
    git(folder, "init", "-qb", "main")
    for name, content in files.items():
        (folder / name).write_text(content)
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "Start")
    return folder


def recorded(folder, tmp_path):
    job = JobFolder(str(tmp_path))
    checkout.Recorder(str(folder)).save(job)
    found = checkout.saved_checkout(job, 1)
    return found, found and checkout.saved_diff(job, found)


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path.relative_to(folder): (path.read_bytes(), path.stat().st_mode) for path in paths}


def state(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def shown(client, capsysbinary):
    def run(*words, code=0):
        assert run_command(list(words)) == code
        return capsysbinary.readouterr()[bool(code)]

    return run


def test_the_diff_restores_every_change_whatever_git_s_settings(tmp_path, monkeypatch):
    names = ("staged", "both", "gone", "binary", "mode", "touched", "it's é", "weights")
    repo = repository(tmp_path / "repo", **dict.fromkeys(names, "1\n2\n3\n"))
    git(repo, "submodule", "add", repository(tmp_path / "lib", code="1\n"), "sub/lib")
    git(repo, "commit", "-qm", "Add a library")
    clean = shutil.copytree(repo, tmp_path / "clean")
    for name in ("staged", "both", "new"):
        (repo / name).write_text("staged\n")
        git(repo, "add", name)
    for name in ("both", "it's é", "sub/lib/code"):
        (repo / name).write_bytes(b"1\n\xe9\r\ndiff --git a b\n3")
    (repo / "binary").write_bytes(bytes(range(256)))
    (repo / "gone").unlink()
    (repo / "mode").chmod(0o755)
    os.utime(repo / "touched", (1, 1))
    expected = contents(repo)
    (repo / "weights").write_text("in Git LFS\n")
    expected |= {key: value for key, value in contents(clean).items() if key.name == "weights"}
    (repo / "notes").write_text("private")
    (repo / ".git/info/attributes").write_text("* diff=odd\nweights filter=lfs\n")
    with open(repo / ".git/config", "a") as config:
        config.write(
            "[color]\nui = always\n[diff]\nnoprefix = true\ncontext = 0\nexternal = false\n"
            '[diff "odd"]\ntextconv = rev\n'
            '[filter "lfs"]\nclean = touch .git/stored\nrequired = true\n'
            '[remote "origin"]\nurl = https://me:hunter2@example.org/repo\n'
        )
    before, head = state(repo), git(repo, "rev-parse", "HEAD")
    with monkeypatch.context() as patch:
        patch.setenv("GIT_DIR", str(tmp_path / "lib/.git"))
        patch.setenv("GIT_DIFF_OPTS", "-u0")
        found, diff = recorded(repo / "sub", tmp_path)
    assert state(repo) == before
    assert (found.root, found.commit, found.branch) == (str(repo), head, "main")
    assert (found.untracked, found.problem, [*found.submodules]) == (("notes",), None, ["sub/lib"])
    assert found.changed == (
        *("binary", "both", "gone", "it's é", "mode", "new", "staged", "sub/lib/code"),
    )
    assert "hunter2" not in repr(found) and b"private" not in diff
    git(clean, "apply", input=diff)
    assert contents(clean) == expected


def test_no_commit_yet_a_detached_worktree_and_large_files(tmp_path, monkeypatch):
    (repo := tmp_path / "repo").mkdir()
    git(repo, "init", "-qb", "main")
    for name in "abc":
        (repo / name).write_text("1\n")
    git(repo, "add", ".")
    found, diff = recorded(repo, tmp_path)
    assert found.summary == "none yet on main, with uncommitted changes" and b"+1\n" in diff
    git(repo, "commit", "-qm", "Start")
    git(repo, "worktree", "add", "--detach", tree := tmp_path / "tree")
    (repo / ".git/worktrees/tree/index.lock").touch()  # someone else's
    monkeypatch.setattr(checkout, "_LARGEST_FILE", 2000)
    monkeypatch.setattr(checkout, "_LARGEST_DIFF", 1000)
    for name, lines in zip("abc", (2, 900, 1100), strict=True):
        (tree / name).write_text("2\n" * lines)
    found, diff = recorded(tree, tmp_path)
    assert (found.branch, found.changed, found.left_out) == (None, ("a",), ("b", "c"))
    git(repo, "apply", input=diff)


def test_a_git_that_is_missing_fails_or_hangs_only_leaves_a_note(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    sleep, program = shutil.which("sleep"), tmp_path / "git"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert checkout.Recorder(str(folder))._thread is None
    (folder / ".git").mkdir()
    assert "git can't be run" in recorded(folder, tmp_path)[0].summary
    program.write_text("#!/bin/sh\necho 'fatal: dubious ownership' >&2; exit 128")
    program.chmod(0o755)
    assert recorded(folder, tmp_path)[0].problem == "git failed: dubious ownership"
    program.write_text(f"#!/bin/sh\nexec {sleep} 600")
    monkeypatch.setattr(checkout, "_PATIENCE_S", 0.05)
    assert "git took over" in recorded(folder, tmp_path)[0].problem


def test_a_job_is_shown_as_submitted_and_can_be_submitted_again(client, user, shown, monkeypatch):
    repository(user.folder, train="old\n")
    head = git(user.folder, "rev-parse", "HEAD")
    user.write("train", "key = s3cret-value\ns3cret-other\n")
    monkeypatch.setenv("INHERITED_TOKEN", "s3cret-other")
    monkeypatch.setenv("MY_KEY", "s3cret-value")
    client.add_target("mine", "local", defaults={"setup": "echo default"})
    keys = {"sweep": [{"a": "x\xa0y"}, {"a": "2"}], "pass_env": ["MY_KEY"], "time": "1h", "gpus": 0}
    client.run(command="exit 1", name="runs", on="mine", **keys)
    user.write("train", "newer\n")
    client.retry(1, time="2h")
    (user.folder / "runs").mkdir()

    text, as_json = shown("show", "runs"), shown("show", "1", "--json")
    assert head.encode() in text and b"+key = ***" in text and b"s3cret" not in text + as_json
    again = client.show(user.write("again.yaml", text))
    assert again.text == client.show(command="exit 1", name="runs", **keys).text
    assert [each["round"] for each in json.loads(as_json)["git"]["retries"]] == [2]
    assert b"+key = s3cret-value" in shown("show", "last", "--diff")
    assert b"+newer" in client.diff(1, round=2) and b"+newer" in client.diff(client.rerun(1))
    assert f"Commit: {head[:12]} on main, with uncommitted".encode() in shown("status", "1")

    user.write("1", "command: from a file")
    assert b"from a file" in shown("show", "1") and shown("show", "--job", "1") == text
    assert b"no such job file, and no such job" in shown("show", "absent", code=2)
    assert b"takes no keys" in shown("show", "2", "--time", "1h", code=2)
    with pytest.raises(gpulane.BadInput, match="no round 3"):
        client.diff(1, round=3)
    client.wait([1, 2])


NATIVE = {
    "job.sbatch": "#!/bin/sh\n#SBATCH --time=5\necho 'ran\xa0'",
    "job.sge": "#!/bin/sh\n#$ -l h_rt=300\ntrue\n",
    "job.sub": "executable = /bin/true\ntransfer_executable = false\nqueue\n",
    "job.jdl": '[\nExecutable = "/bin/true";\n]\n',
}


@pytest.mark.long
def test_a_native_file_is_shown_as_its_text(client, user, shown):
    repository(user.folder, other="1\n")
    user.write("other", "#SBATCH --mem=1G\n#$ -l mem=1G\nqueue 5 \\\n/* $(x\n")
    for name, content in NATIVE.items():
        before = client.show(user.write(name, content))
        client.run(name, cpus=1)
        os.unlink(name)
        text = shown("show", "last")
        assert text.startswith(content.encode()) and b'{"cpus": "1"}' in text
        assert client.show("last").format == before.format
        again = client.show(user.write(name, text))
        assert (again.job.tasks, again.job.memory_mib) == (1, before.job.memory_mib)
        assert (again.format, again.warnings) == (before.format, before.warnings)
