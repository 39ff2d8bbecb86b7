"""Advice on a page names the page's controls, and leaves others' words alone."""

import ast
import re
from pathlib import Path

import pytest

import gpulane
from gpulane.web.advice import FIELDS, Controls, reworded
from gpulane.web.job_fields import PASTE
from gpulane.web.pages.health import _DOCTOR, _VERIFY
from gpulane.web.rendering import with_commands

SOURCE = Path(gpulane.__file__).parent
FLAG = re.compile(r"(?<![\w=-])--[a-z][a-z-]*(?![\w=-])")
# What only commands with no page say.
OFF_THE_PAGES = re.compile(
    r"cli/|cluster/|client/cluster/|schedulers/\w+/setup/|checks/probe/|checks/verify/draining"
    r"|client/(cleanup|images|targets_file|visit)|/trial\.py|web/(advice|app)\.py"
)
KEPT = (
    # Other programs' flags.
    "Start the container with its GPUs: --gpus",
    "Docker reads --gpus",
    "Quote it twice: --gpus",
    "give your own --gres and --partition",
    "#SBATCH --array",
    # Part of a sentence, which another test has whole.
    "goes on in the same folder",
    # Said only of a flag that was given, or by `targets add`.
    "keep their quotes from your shell",
    "the site hides its nodes",
    "--cluster can name one",
    "Slurm counts no GPUs here",
)
NOT_OF_JOBS = re.compile(r"checks/|client/executor/")
# Advice on what no page can do.
NO_CONTROL = ("--task", "retry --force", "--dry-run", "To show a program", "takes changes")


def texts_in(path):
    """The file's strings but for its docstrings, with a number in each hole."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    skipped = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            skipped |= set(map(id, node.values))
            yield "".join(p.value if isinstance(p, ast.Constant) else "4" for p in node.values)
        elif isinstance(node, ast.Constant) and id(node) not in skipped:
            yield str(node.value)


def test_no_advice_in_the_source_reaches_a_page_with_a_flag_of_gpulane():
    having_flags = [path for path in SOURCE.rglob("*.py") if "--" in path.read_text()]
    texts = {path.relative_to(SOURCE).as_posix(): [*texts_in(path)] for path in having_flags}
    own = {t for name in texts if name.startswith("cli/") for t in texts[name] if FLAG.fullmatch(t)}
    sentences = [
        text
        for name in texts
        if not OFF_THE_PAGES.search(name)
        for text in texts[name]
        if own & {*FLAG.findall(text)} and re.search(r"(?<!\S)[A-Za-z]+ [a-z]+(?![\w-])", text)
        if not re.search(r"[$|]|\bs(control|acct) --", text)  # shell
    ]
    assert len(sentences) > 80 and FIELDS.keys() <= own
    shown = (re.sub("<code>.*?</code>", "", with_commands(text)) for text in sentences)
    left = [text for text in shown if own & {*FLAG.findall(text)}]
    assert [text for text in left if not any(kept in text for kept in KEPT)] == []


def test_no_advice_about_jobs_names_a_command_that_a_page_stands_for():
    having_pages = re.compile(
        r"<code>gpulane (status|files|logs|gpus|rerun|retry|wait|cancel|run)\b"
    )
    shown = {
        str(with_commands(text))
        for path in SOURCE.rglob("*.py")
        if not OFF_THE_PAGES.search(name := path.relative_to(SOURCE).as_posix())
        and not NOT_OF_JOBS.search(name)
        and "'gpulane " in path.read_text()
        for text in texts_in(path)
    }
    sentences = [text for text in shown if re.search("[a-z]", re.sub("<code>.*?</code>", "", text))]
    left = [text for text in sentences if having_pages.search(text)]
    assert [text for text in left if not any(kept in text for kept in NO_CONTROL)] == []


def test_each_control_that_advice_names_is_on_a_page():
    fields = {(field.name, field.label) for field in (*PASTE, *_DOCTOR, *_VERIFY)}
    assert set(FIELDS.values()) <= fields


@pytest.mark.parametrize(
    ("message", "on_page"),
    [
        (
            "Ask for less, or add --force if it grows.",
            "Ask for less, or tick “Anyway” if it grows.",
        ),
        (
            "'gpulane retry 4' goes on in the same folder, and takes --time and --resume.",
            "“Retry” goes on in the same folder. "
            "For more time, raise “Time limit” or add “Resume”.",
        ),
        ("Add --grace 5m.", "Add “Grace: 5m”."),
        ("With --input . it gets today's.", "With “Inputs: .” it gets today's."),
        ("--timeout: '3' has no unit", "“Time limit”: '3' has no unit"),
        (
            "It may start sooner: --time 10m --memory 1.5GB --gpus 'RTX 4090:1'",
            "It may start sooner: “Time limit: 10m”, “Host memory: 1.5GB”, “GPUs: 1”",
        ),
    ],
)
def test_flags_become_fields(message, on_page):
    assert reworded(message, Controls({"force": "Anyway"})) == on_page


@pytest.mark.parametrize(
    "message",
    [
        "Task 3 (args='run with --timeout 5') exited with code 1.",
        "It's so: 'gpulane retry 4 with --force' starts it, and that's all.",
        "Slurm refused it: sbatch: error: please add --time to your job",
        "job.sbatch:3: --output is ignored with --gpus-per-task, and with --time=5",
        "in command at `train with --force`, {{lr}} can't stand there",
        "the folder /data/--force doesn't exist",
    ],
)
def test_others_words_stay(message):
    assert reworded(message, Controls({}, "Elsewhere")) == message


def test_a_jobs_page_says_where_the_field_is(user, console):
    job = user.submit("-c", "echo 'torch.OutOfMemoryError: CUDA out of memory.' >&2; exit 1")
    user.until_state(job, "failed")
    text = console.until(f"/jobs/{job}", "Ask for a larger card with “GPU memory”").text
    assert "“Edit and submit again” has that field." in text and "--gpu-memory" not in text
