"""The labels, plots and previews of a job's pages, on any input."""

import math
import re
import zlib
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpulane.client.labels import LONGEST, told_apart, value_labels
from gpulane.client.reports import JobStatus
from gpulane.client.results.rows import ResultColumn, TaskResult
from gpulane.gpu.card import Holder
from gpulane.job.model import Job
from gpulane.job.task import Task
from gpulane.web.mentions import JobLinks
from gpulane.web.pages.gpus import job_behind
from gpulane.web.plot import MOST_POINTS, plot_of
from gpulane.web.previews import TEXT_BYTES, FilePreview, preview_of, start_of
from gpulane.web.results_table import ResultsTable
from gpulane.web.timeline import card_label

X, Y = ResultColumn("x", "params", "x"), ResultColumn("y", "metrics", "y")
PIECES = st.sampled_from(["a", "b", "/", " ", "…", "\n", "\\n", "'", "x" * 30, "/scratch/data" * 3])


@settings(max_examples=200)
@given(st.lists(st.lists(PIECES, max_size=10).map("".join), max_size=8))
def test_texts_that_differ_get_labels_that_differ(texts):
    labels = told_apart(texts)
    assert len(set(labels.values())) == len(set(texts))
    assert all(label.isprintable() for label in labels.values())


def test_a_label_keeps_each_word_that_differs_and_the_end():
    pattern = "/scratch/projects/vision/{}/preprocessed/224px/all/{}/shards/of/it/train.tar"
    labels = told_apart([pattern.format(a, b) for a in ("cats", "dogs") for b in ("v1", "v2")])
    assert labels[pattern.format("dogs", "v1")] == "…/dogs/…/v1/…/train.tar"
    assert told_apart(["a" * LONGEST, "b"]) == {"a" * LONGEST: "a" * LONGEST, "b": "b"}


def test_a_page_with_one_value_shows_how_it_differs_from_the_next_page_s():
    paths = tuple(f"/{'long/' * 10}{name}/{'long/' * 10}end" for name in ("cats", "dogs"))
    labels = value_labels(Job(sweep={"p": paths}), [Task(index=0, params={"p": paths[0]})])
    assert "cats" in labels["p"][paths[0]]


def test_slices_that_are_named_by_their_card_are_told_apart():
    assert len({card_label(f"MIG-GPU-5f0c2d1e-aaaa-bbbb/{n}/0", {}) for n in range(3)}) == 3


def result(task, params, metrics):
    fields = {"state": "succeeded", "file": None, "problems": (), "note": None}
    return TaskResult(task=task, params=params, metrics=metrics, **fields)


def plotted(xs, ys):
    pairs = enumerate(zip(xs, ys, strict=True))
    return plot_of([result(task, {"x": str(x)}, {"y": y}) for task, (x, y) in pairs], Y, X)


@pytest.mark.parametrize(
    ("second", "usual"),
    [({"acc": 0.9}, "acc"), ({"acc": math.nan, "loss": 3}, "loss"), ({"epoch": 9}, "acc")],
)
def test_the_first_plot_is_of_an_accuracy_or_a_loss_that_varies(second, usual):
    first = {"epoch": 1, "loss": 2, "acc": 0.5}
    rows = [result(0, {}, first), result(1, {}, first | second)]
    assert ResultsTable(rows).usual_metric.name == usual


CELLS = st.floats() | st.integers() | st.none() | st.sampled_from(["adam", "93.5%", True, 10**400])


@settings(max_examples=300)
@given(st.lists(st.tuples(st.floats() | st.sampled_from(["adam", 0, 1]), CELLS), max_size=16))
@example([(0, 1e308), (5e-324, -1e308), (1e308, 5e-324)])
@example([(1, 1e15), (2, 1e15 + 0.125), (3, 1e15 + 0.25)])
def test_every_task_is_inside_the_plot_or_counted(pairs):
    plot = plotted([x for x, _ in pairs], [y for _, y in pairs])
    if plot:
        assert len(plot.points) + plot.lacking == len(pairs)
        assert all(0 < point.x < 100 and 0 < point.y < 100 for point in plot.points)
        for axis in (plot.across, plot.down):
            assert axis.ticks and all(0 < tick.at < 100 for tick in axis.ticks)
            assert len({tick.label for tick in axis.ticks}) == len(axis.ticks)


@pytest.mark.parametrize(
    ("values", "is_log"),
    [
        (["1e-5", "1e-4", "3e-4", "0.01"], True),
        ([0, 1e-4, 1e-3, 1e-2], True),
        ([16, 32, 64, 128], True),
        ([1, 2, 4], False),
        (range(100), False),
        ([-1, 0.001, 0.01, 0.1], False),
    ],
)
def test_numbers_run_across_in_order_on_the_scale_that_suits_them(values, is_log):
    plot = plotted(reversed(values), range(len(values)))
    assert plot.across.is_log == is_log and not plot.has_named_rows
    xs, ys = [point.x for point in plot.points], [point.y for point in plot.points]
    assert xs == sorted(set(xs), reverse=True) and ys == sorted(set(ys), reverse=True)


def test_powers_of_ten_are_evenly_spaced():
    low, middle, high = (point.x for point in plotted([1e-4, 1e-3, 1e-2], [1, 2, 3]).points)
    assert math.isclose(middle - low, high - middle)


def test_values_too_close_to_label_get_round_ticks():
    rates = ["0.003", "0.01", "0.03", "0.1", "0.3", "1", "3", "10"]
    ticks = plotted(rates, range(8)).across.ticks
    assert [tick.label for tick in ticks] == ["0.01", "0.1", "1", "10"]


def test_names_get_a_row_each_even_with_no_number():
    plot = plotted(["sgd", "adam", 7, "sgd"], [1, math.nan, 2, 3])
    rows = {tick.label: tick.at for tick in plot.down.ticks}
    assert [*rows] == ["sgd", "adam", "7"] and plot.lacking == 1
    assert [point.y for point in plot.points] == [rows["sgd"], rows["7"], rows["sgd"]]


def test_an_empty_value_has_a_label():
    assert [tick.label for tick in plotted(["", "sgd"], [1, 2]).down.ticks] == ['""', "sgd"]


def test_too_many_names_are_all_left_out():
    plot = plotted([f"m{n}" for n in range(100)], range(100))
    assert not plot.down.ticks and len({point.y for point in plot.points}) == 100


def test_a_crowded_plot_keeps_its_outlier():
    heights = [zlib.crc32(b"%d" % n) % 1000 for n in range(5000)]
    heights[2345] = 2000
    plot = plotted(range(5000), heights)
    assert len(plot.points) <= MOST_POINTS and len(plot.points) + plot.covered == 5000
    assert 2345 in [point.row.task for point in plot.points]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.png", b"<html>", FilePreview(None, "<html>")),
        ("a.txt", b"\xff\xd8\xff\xe0", FilePreview("image/jpeg")),
        ("a.svg", b"<html>", FilePreview(None, "<html>")),
        ("a.html", b"<svg xmlns=''>", FilePreview(None, "<svg xmlns=''>")),
        ("A.SVG", b"<svg xmlns=''>", FilePreview("image/svg+xml", "<svg xmlns=''>")),
        ("a.txt", "wide é".encode("utf-16"), FilePreview(None, "wide é")),
        ("a.txt", b"caf\xe9", FilePreview(None, "caf\ufffd")),
        ("a.log", b"\x1b[31m10%\r99%\n", FilePreview(None, "99%\n")),
        ("mac.csv", b"a,b\r1,2", FilePreview(None, "a,b\n1,2")),
        ("a.txt", b"PK\x03\x04\0\0", FilePreview()),
        ("a.txt", bytes(range(128, 256)), FilePreview()),
        ("empty", b"", FilePreview(None, "")),
    ],
)
def test_a_file_is_shown_by_what_it_holds(name, content, expected):
    assert preview_of(name, content) == expected


def test_only_the_start_of_a_long_text_is_read_and_no_letter_is_broken():
    chunks = iter([b"a", *["é".encode() * 1000] * 1000])
    preview = preview_of("long", start_of(chunks))
    assert preview.is_cut and preview.text == "a" + "é" * (TEXT_BYTES // 2 - 1)
    assert len([*chunks]) > 900


@pytest.mark.parametrize(
    ("held", "native_id", "is_own"),
    [
        *[(held, "12", True) for held in ("12", "12_3", "12.0", "12+1")],
        ("13_0", "12,13", True),
        ("train-1.a", "kim/train-1.a", True),
        ("train", "lee/train", False),
        ("120", "12", False),
        ("1", "12", False),  # which is the job's id here
        (None, None, False),
    ],
)
def test_a_holder_is_known_by_the_scheduler_s_id_alone(held, native_id, is_own):
    fields = dict.fromkeys(["name", "reason", "exit_code", "ended"])
    fields |= {"target": "hpc", "state": "running", "simulated": False, "submitted": 0}
    job = JobStatus(id="1", native_id=native_id, counts={}, **fields)
    assert (job_behind(Holder(user="kim", job=held, text=""), [job]) is job) == is_own


@pytest.mark.parametrize(
    ("message", "ids"),
    [
        ("Of those that fit: 1 held by job 4; 1 kept for job 12", ["4", "12"]),
        ("it follows job 3, 4", ["3", "4"]),
        ("It waits for job 3 and job 4 to succeed.", ["3", "4"]),
        ("job 3, which it follows, did not succeed", ["3"]),
        ("job 5 may have written m.json too", ["5"]),
        ("scheduling info: job 4 dropped because it is full", []),
        ("The lock is held by job 4 (train) of kim", []),
    ],
)
def test_only_gpulane_s_own_mentions_of_a_job_are_links(message, ids):
    client = SimpleNamespace(status=lambda id, **_: SimpleNamespace(id=id, name="<b>", size=1))
    links = JobLinks(SimpleNamespace(client=client, url=lambda path, task: path))
    assert re.findall(r'"/jobs/(\d+)">job \1 \(&lt;b&gt;\)</a>', links.within(message)) == ids
