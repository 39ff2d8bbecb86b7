"""The manual's examples work, and its tables and links are current."""

import argparse
import re
import shlex
import sys

import pytest

import gpulane
from gpulane.cli.dispatch import parse_command
from gpulane.config.text import decode
from gpulane.job.description import read_job_file
from gpulane.job.keys import KEYS
from gpulane.schedulers.registry import names_with_targets, supports_of
from gpulane.store.stored import TargetEntry
from gpulane.targets.support import FEATURES
from testbed import pools
from tests.docs.reader import ROOT

PAGES = [
    page
    for pattern in ("*.md", "docs/*.md", "examples/*/README.md")
    for page in sorted(ROOT.glob(pattern))
    if page.name != "hardware-report.md"  # which `make test-hardware` leaves
]
MOST_WORDS_IN_A_CELL = 45


def blocks(language, marker=""):
    pattern = re.compile(rf"^{marker}```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [
        pytest.param(block, id=page.name)
        for page in PAGES
        for block in pattern.findall(page.read_text())
    ]


@pytest.mark.parametrize("block", blocks("sh", "<!-- runs -->\n"))
def test_shell_examples_run(user, block):
    shell = user.popen(["bash", "-ec", block])
    output, errors = shell.communicate()
    assert shell.returncode == 0, output + errors


@pytest.mark.parametrize("block", blocks("python", "<!-- runs -->\n"))
def test_python_examples_run(user, block):
    python = user.popen([sys.executable, "-c", block])
    output, errors = python.communicate()
    assert python.returncode == 0, output + errors


@pytest.mark.parametrize(
    "block", [b for b in blocks("sh") if re.search("(?m)^gpulane ", b.values[0])]
)
def test_every_command_in_the_manual_is_understood(block):
    for line in re.findall(r"(?m)^gpulane .*", block.replace("\\\n", " ")):
        words = shlex.split(
            re.split(r" (?:\||>|&&|<) ?", line + " ")[0] if "'" not in line else line, comments=True
        )
        assert parse_command(words[1:], argparse.Namespace()) in line


@pytest.mark.parametrize(
    "block", [b for b in blocks("yaml") if re.search("(?m)^command:", b.values[0])]
)
def test_job_files_in_the_manual_are_valid(block):
    assert read_job_file(decode(block.encode(), "example")).job.command


def test_the_reference_has_every_key():
    reference = (ROOT / "docs/job-file.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in reference] == []


def support_table():
    words = {"yes": "Yes", "approximate": "Partly", "no": "No"}
    rows = [["", *names_with_targets()], ["---"] * (len(names_with_targets()) + 1)]
    for feature in FEATURES:
        levels = [
            supports_of(TargetEntry(name=name, scheduler=name))[feature].level
            for name in names_with_targets()
        ]
        rows.append([f"`{feature}`", *(words[level] for level in levels)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_table_of_targets_is_what_they_declare():
    assert support_table() in (ROOT / "docs/targets.md").read_text(), support_table()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/python.md").read_text()
    names = [*gpulane.__all__, *(name for name in vars(gpulane.Client) if name[0] != "_")]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []


def test_excerpts_are_as_in_their_files():
    pattern = re.compile(r"^<!-- from (\S+) -->\n```\w+\n(.*?)^```", re.MULTILINE | re.DOTALL)
    excerpts = [found for page in PAGES for found in pattern.findall(page.read_text())]
    assert excerpts
    assert [text for name, text in excerpts if text not in (ROOT / name).read_text()] == []


def test_the_testbed_s_page_lists_every_site():
    page = (ROOT / "docs/testbed.md").read_text()
    sites = [(name, site) for name in pools.names() for site in pools.find(name).sites]
    assert [each for each in sites if not re.search("`{}`.*`{}`".format(*each), page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_flags_within_a_sentence_exist(page, capsys):
    text = " ".join(page.read_text().split())
    for command, rest in re.findall(r"`gpulane ([a-z]+(?: [a-z]+)?)\b([^`&|]*)", text):
        with pytest.raises(SystemExit, match="0"):
            parse_command([*command.split(), "--help"], argparse.Namespace())
        known = re.findall(r"--[a-z-]+", capsys.readouterr().out)
        used = re.findall(r"--[a-z-]+", rest.partition(" -- ")[0])
        assert set(used) <= set(known), command + rest


def sentences(text):
    """Those of the prose, with each heading and each row of a table as one."""
    prose = re.sub(r"(?ms)^```.*?^```", "", text)
    return [
        " ".join(each.split()) for each in re.split(r"(?<=\.) (?=[A-Z])|\.\n|\n(?=[\n|#-])", prose)
    ]


def tells_what_has_run(sentence):
    has_run = r"\b(has|have|had)(n't| not| never| also| only| yet)* (run|been (run|tested|tried))\b"
    on_what = r"\b(real|hardware|stand-ins?|simulated|mock|against|what has)\b"
    return bool(
        re.search(r"(?i)\bpassed once\b", sentence)
        or (re.search(has_run, sentence, re.I) and re.search(on_what, sentence, re.I))
    )


@pytest.mark.parametrize(
    ("sentence", "tells"),
    [
        ("No output has run on a real GPU node.", True),
        ("## What has run where", True),
        ("It hasn't been tried on real cards.", True),
        ("The console has run in Chromium against Slurm.", True),
        ("This passed once on Slurm 24.11.", True),
        ("The sampler starts only for a task that has run for half a second.", False),
        ("`make test-hardware` runs gpulane on a real card.", False),
    ],
)
def test_a_sentence_on_what_has_run_is_recognised(sentence, tells):
    assert any(map(tells_what_has_run, sentences(f"First.\n{sentence}\n\nLast."))) == tells


def test_only_two_pages_say_what_has_run_on_real_hardware():
    allowed = (ROOT / "README.md", ROOT / "docs/versions.md")
    assert [
        f"{page.name}: {sentence}"
        for page in PAGES
        for sentence in sentences(page.read_text())
        if page not in allowed and tells_what_has_run(sentence)
    ] == []


def test_no_table_cell_holds_a_paragraph():
    assert [
        f"{page.name}: {cell}"
        for page in PAGES
        for row in re.findall(r"(?m)^ *\|.*", page.read_text())
        for cell in re.split(r"(?<!\\)\|", row)
        if len(cell.split()) > MOST_WORDS_IN_A_CELL
    ] == []
