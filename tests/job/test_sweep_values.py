"""A sweep's names and values, in flags and files."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane.client.describing import anchored, describe
from gpulane.config.text import Text
from gpulane.errors import BadInput
from gpulane.job.description import checked, read_job_file
from gpulane.job.model import variable_of
from gpulane.job.sweep_values import split_values
from gpulane.job.write import job_file_text


def read(text):
    return checked(read_job_file(Text(content=f"command: echo\n{text}", origin="job.yaml")))


def described(**keys):
    return checked(describe(None, {"command": "echo"} | keys))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3,010,no,null", ["1e-3", "010", "no", "null"]),
        ('"64,64","128,128"', ["64,64", "128,128"]),
        ("'a,b', 'c',d", ["a,b", "c", "d"]),
        ("[1,2],[3,[4,5]]", ["[1,2]", "[3,[4,5]]"]),
        ("{a:1,b:'}'},(0.9,0.99)", ["{a:1,b:'}'}", "(0.9,0.99)"]),
        ("it's,[it's,b],a)", ["it's", "[it's,b]", "a)"]),
        (r'"a\"b","c\d\\"', ['a"b', "c\\d\\"]),
        ("", [""]),
        (",a=b,''", ["", "a=b", ""]),
        ("1-5,1..5,1:5, a,(b", ["1-5", "1..5", "1:5", " a", "(b"]),
        ("'range(3)',range(2),7", ["range(3)", "0", "1", "7"]),
    ],
)
def test_values_are_split_at_commas_outside_quotes_and_brackets(text, values):
    assert split_values(text) == values


@pytest.mark.parametrize("text", ['"a,b', '"a"b,c', "[1,2],[3,4"])
def test_an_open_quote_or_bracket_is_refused(text):
    with pytest.raises(BadInput, match="close"):
        split_values(text)


@settings(max_examples=60)
@given(st.lists(st.text("ab,\"'[]() =\né"), min_size=1, max_size=4))
def test_any_values_can_be_quoted(values):
    quoted = ['"' + value.replace('"', '\\"') + '"' for value in values]
    assert split_values(",".join(quoted)) == values


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("range(3)", "0 1 2"),
        ("range(1, 10, 4)", "1 5 9"),
        ("range(3,0,-1)", "3 2 1"),
        ("range(1,3,1)", "1 2"),
        ("range(0,6,step=3)", "0 3"),
        ("range(start=4,stop=6)", "4 5"),
        ("range(0.1,0.5,0.1)", "0.1 0.2 0.3 0.4"),
        ("range(-0.5,1.1,.5)", "-0.5 0.0 0.5 1.0"),
        ("range(1e-5,3e-5,1e-5)", "0.00001 0.00002"),
    ],
)
def test_a_range_is_the_same_in_a_flag_and_in_each_style_of_yaml(text, values):
    values = tuple(values.split())
    assert tuple(split_values(text)) == values
    assert read(f"sweep:\n  a: {text}").job.sweep == {"a": values}
    assert read(f"sweep: {{a: {text}, b: {text}}}").job.sweep == {"a": values, "b": values}
    assert read(f"sweep: {{a: [x, {text}, y]}}").job.sweep == {"a": ("x", *values, "y")}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("range(0)", "holds no value"),
        ("range(5,1)", "holds no value"),
        ("range(0,1,0)", "step of zero"),
        ("range(1e30)", "over the limit"),
        ("range(0,1,1e-99)", "over the limit"),
        ("range(1e999999999)", "not a range"),
        ("range(a,b)", "not a range"),
        ("range(1,2,3,4)", "not a range"),
        ("range()", "not a range"),
    ],
)
def test_a_bad_range_is_refused_with_its_line(text, problem):
    with pytest.raises(BadInput, match=f"job.yaml:2: .*{problem}"):
        read(f"sweep: {{a: {text}}}")


@pytest.mark.parametrize(
    "sweep", ["{a: range(0,5}", "{a: range(0,5, b: [1]}", "{a: [range(0,5]}", "[{a: range(0,5)}]"]
)
def test_an_open_range_or_one_in_a_row_is_refused(sweep):
    with pytest.raises(BadInput, match="range"):
        read(f"sweep: {sweep}")


def test_a_quoted_range_is_text_and_is_written_back_as_text():
    job = read('sweep: {+a.b: "range(3)", c-d: ["range(1,2)"]}').job
    assert job.sweep == {"+a.b": ("range(3)",), "c-d": ("range(1,2)",)}
    assert read_job_file(Text(content=job_file_text(job), origin="-")).job == job


@pytest.mark.parametrize("value", ["1-5", "1..5", "1:5", "choice(a,b)"])
def test_what_only_looks_like_several_values_stays_one_with_a_warning(value):
    result = described(sweep={"a": value})
    assert result.job.sweep == {"a": (value,)}
    assert "range(START,STOP)" in result.warnings[0]


def test_each_name_has_a_variable_and_fits_the_schema():
    import jsonschema

    from gpulane.job.schema import job_schema

    names = ["lr", "optimizer.lr", "batch-size", "++a.0.b", "model/size", "db@backup"]
    variables = ["lr", "optimizer_lr", "batch_size", "a_0_b", "model_size", "db_backup"]
    for sweep in dict.fromkeys(names, "1"), [dict.fromkeys(names, "1")]:
        jsonschema.validate({"sweep": sweep}, job_schema())
        assert [*map(variable_of, read(f"sweep: {json.dumps(sweep)}").job.variables)] == variables


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"sweep": {"a.b": 1, "a-b": 1}}, "both 'a.b' and 'a-b' would be the variable a_b"),
        ({"sweep": [{"a_b": 1, "+a.b": 1}]}, "would be the variable a_b"),
        ({"sweep": {"a.b": 1}, "env": {"a_b": 2}}, "both 'env' and the sweep's 'a.b'"),
        ({"sweep": {"a": 1}, "env": {"a": "x{{a}}"}}, "both 'env' and the sweep's 'a'"),
        ({"sweep": {"RANDOM": 1}}, "the task's own variable RANDOM"),
        ({"sweep": {"RANDOM": 1}}, "the task's own variable RANDOM"),
        ({"sweep": {"GPULANE.TASK": 1}}, "gpulane sets GPULANE_TASK"),
        ({"sweep": {"a b": 1}}, "can't be a name"),
        ({"sweep": {"--lr": 1}}, "can't be a name"),
        *(
            ({"sweep": {"a.b": 1}, key: "/x{{a.b}}"}, f"can't stand in '{key}'")
            for key in ("name", "image", "inputs", "data", "mounts", "workdir", "python")
        ),
        ({"array": 2, "native": {"slurm": "--comment={{task}}"}}, "can't stand in native.slurm"),
    ],
)
def test_what_would_go_wrong_in_silence_is_refused(keys, problem):
    with pytest.raises(BadInput, match=problem):
        anchored(described(**keys), shares_files=True)


@pytest.mark.parametrize(
    "keys",
    [
        {"command": "echo {{optimiser.lr}} '{{.Id}}'"},
        {"command": ["echo", "{{optimiser.lr}}"]},
        {"setup": "echo {{optimiser.lr}}"},
        {"env": {"A": "{{optimiser.lr}}"}},
    ],
)
def test_a_misspelt_name_gets_a_warning(keys):
    assert described(sweep={"optimizer.lr": 1}, **keys).warnings == (
        "{{optimiser.lr}} is not in the sweep, and stays as it is. Did you mean {{optimizer.lr}}?",
    )
