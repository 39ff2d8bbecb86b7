"""“Edit and submit again”: the filled form makes the job that `rerun` would."""

import html
import re
import shutil

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpulane.client.describing import describe
from gpulane.client.editable import EditableJob
from gpulane.client.reports import TargetInfo
from gpulane.config.value import Value
from gpulane.job.description import with_defaults
from gpulane.job.write import given_entries
from gpulane.web.typed_job import TypedJob, as_typed

SLURM = TargetInfo(name="hpc", scheduler="slurm", options={}, defaults={}, supports={}, notes={})
DEFAULTS = {"gpus": "T4:2", "retries": 3, "nodes": 2, "grace": "1m", "hosts": ["h"], "pack": 2}
TEXT = st.lists(st.sampled_from([*"ab1 ,='\"\\#:{[(\n\r\té-", "range(2)", "null"])).map("".join)
WORD = TEXT.filter(str.strip)
WORDS = st.lists(WORD, max_size=2)
NAMES = st.sampled_from(["A", "lr"])
TASKS = st.one_of(
    st.fixed_dictionaries({}, optional={"array": st.integers(1, 3)}),
    st.fixed_dictionaries({"sweep": st.dictionaries(NAMES, st.lists(TEXT, min_size=1))}),
    st.fixed_dictionaries({"sweep": st.lists(st.fixed_dictionaries({"v": TEXT}), min_size=1)}),
)
OTHERS = {
    "name": WORD,
    "setup": TEXT.filter(bool),
    "workdir": WORD,
    "inputs": WORDS,
    "hosts": st.lists(st.sampled_from(["a", "b.c"])),
    "env": st.dictionaries(NAMES, TEXT),
    "pass_env": st.lists(st.sampled_from(["*", "KEY"])),
    "gpus": st.sampled_from(["0", "1", "RTX 4090,T4:2", {"memory": "7.5GB", "share": True}]),
    "memory": st.sampled_from(["1500MB", "2GiB"]),
    "retries": st.integers(0, 1),
    "nodes": st.integers(1, 2),
    "grace": st.sampled_from(["0s", "90s"]),
    "pack": st.sampled_from([1, 2, "auto"]),
    "runtime": st.just("podman"),
    "native": st.dictionaries(st.sampled_from(["slurm", "htcondor"]), WORDS),
}


@st.composite
def jobs(draw):
    keys = {"command": draw(WORD | st.lists(WORD, min_size=1))} | draw(TASKS)
    return keys | {key: draw(OTHERS[key]) for key in draw(st.sets(st.sampled_from([*OTHERS])))}


def as_posted(form):
    """A browser drops newlines from a one-line field, and posts each other as one newline."""
    return {
        name: re.sub(r"\r\n?|\n", "\n" if form.fields[name].kind in ("box", "file") else "", text)
        for name, text in form.typed.items()
    }


class Describer:
    """A client that gives the job that it was asked to submit."""

    def submit(self, file, *, on, force, **keys):
        return describe(file, keys)

    rerun = None


def on_target(described):
    defaults = {key: Value.of(value, key) for key, value in DEFAULTS.items()}
    return with_defaults(described, defaults).job


@settings(max_examples=150)
@given(jobs(), st.booleans())
@example({"command": ["python", "a b"], "sweep": {"lr": ["1,2", "", " x", "it's"]}}, False)
def test_a_change_to_one_field_changes_nothing_else(keys, wants_text):
    original = describe(None, keys)
    old = EditableJob(id="1", on=SLURM, keys=given_entries(original.job, original.places))
    typed = as_typed(old, wants_text=wants_text)

    def entered(typed):
        return TypedJob(Describer(), {"hpc": "slurm"}, typed, is_pasted="pasted" in typed, old=old)

    posted = as_posted(entered(typed).form) | {"cpus": "7"}
    assert on_target(entered(posted).submit()) == on_target(describe(original, {"cpus": 7}))


def opened(console, job):
    """The form's action, and what a browser would post."""
    page = console.get("/jobs/new", again=job)
    action = html.unescape(re.search(r'method="post" action="/\w+([^"]*)"', page.html)[1])
    names = re.findall(r'<(?:input|textarea) id="[^"]*" name="([^"]*)"', page.html)
    form = {name: page.typed(name) for name in names}
    return page, action, form | {"on": re.search("<option selected>(.*?)<", page.html)[1]}


def request_of(user, job):
    [run] = user.home.glob(f"jobs/{job}-*/run.1.json")
    return re.sub(r'^\{"id":"\d+","token":"\w+"', "", run.read_text())


@pytest.mark.parametrize(
    ("words", "is_text"),
    [
        (["--pass-env", "MY_KEY", "--sweep", "lr=1,2", "--", "echo", "{{lr}}"], False),
        (["--commands", "lines.txt", "--port", "8888"], True),
        (["job.sbatch", "--gpus", "T4:1", "--env", "A=two\nlines", "--args", "a b"], True),
    ],
)
def test_an_old_job_is_submitted_again_as_rerun_would(user, console, words, is_text):
    user.write("lines.txt", "echo 1\necho 2\n")
    user.write("job.sbatch", '#!/bin/bash\r\n#SBATCH -a 3,5\r\necho "$1" $SLURM_JOB_NAME\r\n')
    job = user.submit(*words, env={"MY_KEY": "hunter2hunter2"})
    page, action, form = opened(console, job)
    assert ("pasted" in form) == is_text and "hunter2" not in page.html
    assert "Submitted job 2" in console.post(action, form).text
    assert request_of(user, 2) == request_of(user, user.gpulane("rerun", job).stdout.strip())
    assert "Submitted job 4" in console.post(action, form | {"retries": "1"}).text
    rerun = user.gpulane("rerun", job, "--retries", "1").stdout.strip()
    assert request_of(user, 4) == request_of(user, rerun)


def test_an_edited_file_keeps_its_folder_and_outlives_the_original(user, console):
    user.write("job.sbatch", "#!/bin/bash\n#SBATCH -J j\necho old\n")
    _, action, form = opened(console, user.submit("job.sbatch"))
    console.post(action, form | {"pasted": form["pasted"].replace("old", "new")})
    assert user.gpulane("logs", "-f", user.gpulane("rerun", "2").stdout.strip()).stdout == "new\n"

    elsewhere = user.write("else where/job.sbatch", "#!/bin/bash\n#SBATCH -J j\npwd\n").parent
    page, action, form = opened(console, user.submit("job.sbatch", cwd=elsewhere))
    assert form["workdir"] == str(elsewhere) and "was submitted from" in page.text
    console.post(action, form)
    assert user.gpulane("logs", "-f", "last").stdout == f"{elsewhere}\n"
    assert console.get("/jobs/new", again="99").status == 404


def test_a_job_whose_target_and_folder_are_gone_still_opens(user, console):
    folder = user.write("gone/file", "").parent
    user.gpulane("targets", "add", "old", "--scheduler", "local")
    user.gpulane("run", "--on", "old", "--", "true", cwd=folder)
    user.gpulane("targets", "remove", "old")
    shutil.rmtree(folder)
    page, action, form = opened(console, "1")
    assert "The target of job 1, old, is gone." in page.text and form["on"] == "local"
    assert [*console.post(action, form).errors()] == ["form-workdir"]


def test_a_job_that_has_its_targets_defaults_in_it_gets_them_once(user, console):
    user.gpulane("targets", "add", "own", "--scheduler", "local")
    settings = user.home / "targets.yaml"
    text = re.sub(
        r"(?m)^( +)scheduler.*", r"\g<0>\n\1defaults: {setup: echo set}", settings.read_text()
    )
    settings.write_text(text)
    assert user.gpulane("run", "--on", "own", "--", "true").stdout == "set\n"
    [origin] = user.home.glob("jobs/1-*/origin.json")
    origin.unlink()  # 0.1.0 wrote none
    page, action, form = opened(console, "1")
    assert "with that target's defaults" in page.text and form["setup"] == "echo set"
    console.post(action, form)
    assert user.gpulane("logs", "-f", "2").stdout == "set\n"
