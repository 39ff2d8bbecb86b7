"""Metrics files as training code writes them."""

import csv
import io
import json
import math
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane.client.results import metrics
from gpulane.client.results.metrics import read_metrics


def read(content, **options):
    data = content if isinstance(content, bytes) else content.encode()
    return read_metrics(io.BytesIO(data), **options)


LAST = {"step": 2, "loss": 0.25}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"val": {"top": {"1": 0.5}}, "ok": true}', {"val.top.1": 0.5, "ok": True}),
        ('[{"step": 1, "loss": 1},\n {"step": 2, "loss": 0.25}]', LAST),
        ('{"step": 1, "loss": 0.25}\n\n{"step": 2, "loss": null}\n', LAST),
        ('{\n "step": 1\n}{\n "step": 2,\n "loss": 0.25\n}', LAST),
        ('{"step": [1, 2], "loss": [1, 0.25]}', LAST),
        ('{"n": 1, "losses": [1, 0.5], "none": []}', {"n": 1, "losses.last": 0.5}),
        ('{"log": [{"loss": 1}, {"acc": 2}], "n": 1}', {"log.loss": 1, "log.acc": 2, "n": 1}),
        ('{"low": -Infinity, "seed": 1' + "0" * 30 + "}", {"low": -math.inf, "seed": str(10**30)}),
        ('\ufeff{"step": 2,\r\n"loss": 0.25}\r\n', LAST),
        ('{"step": 2, "loss": 0.25}'.encode("utf-16"), LAST),
        ("step,loss,acc\n1,0.25,\n1,,0.5\n2,,NA\n", LAST | {"acc": 0.5}),
        ("\ufeffstep,loss\r\n1,1\r\n2,0.25\r\n", LAST),
        ("step\tloss\n2\t0.25", LAST),
        ("step;loss\n2;0,25\n", LAST),
        ("A title\t\nstep\tloss\n2\t0.25\n", LAST),
        ("   step,   loss\n      2,   0.25\n", LAST),
        (",step,loss\n0,2,0.25\n", LAST),
        ("# step,loss\n2,2.5e-01\n", LAST),
        ('#{"t_start": 1, "env": "x"}\nstep,loss\n2,0.25\n', LAST),
        ("step,loss\n1,1\nstep,acc,loss\n2,3,0.25\n", LAST | {"acc": 3}),
        ("step,loss\n2,\"tensor(0.2500, device='cuda:0')\"\n", LAST),
        ("step,2\nloss,0.25\n", LAST),
        (",0\nstep,2\nloss,0.25\n", LAST),
        ("step,metric,value\n1,loss,0.25\n2,acc,1\n", LAST | {"acc": 1}),
        ("a,a,id\n1,2,007\n", {"a": 1, "a.2": 2, "id": "007"}),
        ("loss\n1\n-0.5\n", {"loss": -0.5}),
        ("0.93\n", {"value": 0.93}),
    ],
)
def test_a_metric_is_its_last_value(content, expected):
    found = read(content)
    assert (found.metrics, found.remark, found.is_broken) == (expected, None, False)


@pytest.mark.parametrize(
    ("content", "is_finished"),
    [
        ('{"step": 2, "loss": 0.25}\n{"step": 3, "loss": 0.1', True),
        ("step,loss\n2,0.25\n3", True),
        ("step,loss\n2,0.25\n3,0.", True),
        ("step,loss\n2,0.25\n3,0.1", False),
    ],
)
def test_a_half_written_last_line_is_left_out(content, is_finished):
    found = read(content, is_finished=is_finished)
    assert (found.metrics, found.is_broken) == (LAST, False) and "half-written" in found.remark


@pytest.mark.parametrize(
    ("content", "stopped"),
    [
        ("epoch,loss,acc\n0,1,0.3\n1,0.2,0.9\n2,,0.1\n3,,0.1\n", ("loss",)),
        ("loss,val\n1,2\n,\n", ("loss", "val")),
        ('loss\n1\n""\n', ("loss",)),
        ("step,metric,value\n1,loss,1\n1,acc,1\n2,loss,\n2,acc,1\n", ("loss",)),
        ('{"step": 1, "loss": 1}\n{"step": 2, "loss": null}\n', ("loss",)),
        ('{"step": 1, "loss": 1}\n{"step": 2}\n', ()),
        ("step,loss,val\n1,1,\n2,0.5,\n2,,0.7\n", ()),  # Lightning
        ("epoch,loss,val\n1,1,1\n2,1,\n3,1,1\n4,1,\n", ()),
        ("epoch,remark\n1,warm-up\n2,\n\n", ()),
    ],
)
def test_a_nan_that_was_written_as_nothing_is_told_from_a_sparse_column(content, stopped):
    assert read(content).stopped == stopped


def test_rows_after_a_crash_in_mid_line_count():
    found = read('{"step": 0}\n{"step": \n{"loss": 1{"step": 1}\n{"step": 2, "loss": 0.25}\n')
    assert (found.metrics, found.is_broken) == (LAST, False) and "can't be read" in found.remark


@pytest.mark.parametrize(
    "content",
    [
        *("", "{}", "[]", "[1, 2]", "step,loss\n", '{"loss": 0.', "{'loss': 1}", "1,2\n3,4\n"),
        *('[{"loss": 1}, {"lo', '{"loss": 1}\nTraceback\n', "not json\nat all\n", "a,b\n1,2,3\n"),
        *("{not json, really", "not json, really\nno, it is not\n", b"\x80\x02\0\0,\n1,2\n"),
        pytest.param('{"a":' * 100_000, id="deep"),
        pytest.param(json.dumps(dict.fromkeys(range(10_001), 1)), id="wide"),
    ],
)
def test_a_broken_file_is_called_so(content):
    assert read(content).is_broken


ROWS = st.lists(
    st.dictionaries(st.sampled_from("abc"), st.floats(allow_nan=False), min_size=1), min_size=1
)


@settings(max_examples=40)
@given(ROWS, st.integers(30, 60), st.sampled_from(["lines", "list", "indented", ",", "\t"]))
def test_no_block_s_end_changes_what_is_read(rows, block, form):
    text = io.StringIO()
    if form in ",\t":
        writer = csv.DictWriter(text, "abc", delimiter=form)
        writer.writeheader()
        writer.writerows(rows)
    elif form == "list":
        json.dump(rows, text, indent=0)
    else:
        text.writelines(json.dumps(row, indent=form == "indented" or None) + "\n" for row in rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "_BLOCK_BYTES", block)
        found = read(text.getvalue())
    assert found.metrics == {name: value for row in rows for name, value in row.items()}
    assert found.remark is None


@settings(max_examples=150)
@given(st.text('{}[]",:;\t\n\r#a1.- \0é', max_size=30), st.booleans())
def test_any_text_gives_metrics_or_a_reason(text, is_finished):
    found = read(text, is_finished=is_finished)
    assert found.metrics or (found.is_broken and found.remark)


@pytest.mark.parametrize("row", ['{{"step": {}, "pad": "{}"}}\n', "{},{}\n"])
def test_a_big_file_takes_little_memory(row):
    lines = [row.format(step, "x" * 4000) for step in range(2000)]
    file = io.BytesIO("".join(["step,pad\n" if row[1] == "}" else "", *lines]).encode())
    tracemalloc.start()
    try:
        assert read_metrics(file).metrics["step"] == 1999
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
    finally:
        tracemalloc.stop()
