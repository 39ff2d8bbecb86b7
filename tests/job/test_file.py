import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import gpulane.launch
from gpulane.config.text import decode
from gpulane.config.value import Value
from gpulane.errors import BadInput
from gpulane.gpu.card import GpuRequest
from gpulane.job.description import checked, overridden, read_job_file, with_defaults
from gpulane.job.keys import KEYS, is_settable
from gpulane.job.model import Job, Mount
from gpulane.job.schema import job_schema

WHOLE = """\
version: 1
name: train
setup: module load cuda
command: python train.py --lr "$lr"
gpus:
  count: 2
  model: [A100, H100]
  memory: 40GB
  capability: 7.0..8.9
  cuda: 12.10
cpus: 8
memory: 32GB
time: 2h30m
grace: 2m
image: docker://example.org/train:3
inputs: [train.py, data/]
outputs: [model.pt]
mounts: ["/data:/in:ro"]
env: {MODE: no, ZIP: 010, NOTHING: null}
pass_env: [KEY]
sweep: {lr: [0.10, 1e-3], seed: [1, 2]}
max_parallel: 4
pack: 2
retries: 1
after: [3]
nodes: 2
native: {slurm: ["--account=lab"]}
"""


def read(content):
    return checked(
        read_job_file(
            decode(content if isinstance(content, bytes) else content.encode(), "job.yaml")
        )
    )


def values(**keys):
    return {key: Value.of(value, "a flag") for key, value in keys.items()}


def test_every_key_is_read_as_typed():
    assert read(WHOLE).job == Job(
        name="train",
        setup="module load cuda",
        command='python train.py --lr "$lr"',
        gpus=GpuRequest(
            count=2,
            models=("A100", "H100"),
            memory_mib=40960,
            memory_is_nominal=True,
            min_capability=(7, 0),
            max_capability=(8, 9),
            cuda=(12, 10),
        ),
        cpus=8,
        memory_mib=32768,
        time_s=9000,
        grace_s=120,
        image="docker://example.org/train:3",
        inputs=("train.py", "data/"),
        outputs=("model.pt",),
        mounts=(Mount("/data", "/in", read_only=True),),
        env={"MODE": "no", "ZIP": "010", "NOTHING": "null"},
        pass_env=("KEY",),
        sweep={"lr": ("0.10", "1e-3"), "seed": ("1", "2")},
        max_parallel=4,
        pack=2,
        retries=1,
        after=("3",),
        nodes=2,
        native={"slurm": ("--account=lab",)},
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_saved_on_another_system_reads_the_same(encoding, newline):
    assert read(WHOLE.replace("\n", newline).encode(encoding)).job == read(WHOLE).job


@pytest.mark.parametrize(
    ("text", "count", "models"),
    [("2", 2, ()), ("A100:2", 2, ("A100",)), ("L4", 1, ("L4",)), ("T4,L4:3", 3, ("T4", "L4"))],
)
def test_short_forms_of_gpus(text, count, models):
    assert read(f"command: x\ngpus: {text}").job.gpus == GpuRequest(count=count, models=models)


def test_anchors_and_merges():
    job = read("command: x\nsweep:\n- &base {a: 1, b: 2}\n- {<<: *base, b: 3}").job
    assert [job.values(task) for task in (0, 1)] == [{"a": "1", "b": "2"}, {"a": "1", "b": "3"}]


BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)
)


@pytest.mark.parametrize(
    ("lines", "line", "told"),
    [
        ("memroy: 1GB", 2, "Did you mean 'memory'?"),
        ("gpu: 2", 2, "Did you mean 'gpus'?"),
        ("gpu_memory: 2GB", 2, "belongs under gpus"),
        ("gpus:\n  count: 1\n  modle: T4", 4, "Did you mean 'model'?"),
        ("gpus: 0.5", 2, "share"),
        ("gpus: -1", 2, "outside the limits"),
        ("gpus: {share: true}", 2, "must declare its memory"),
        ("gpus: {capability: 80}", 2, "with its dot"),
        ("memory: 32", 2, "no unit"),
        ("time: 1h\ngrace: 2h", 3, "longer than it"),
        ("array: 2\nsweep: {a: [1]}", 3, "both 'array' and 'sweep'"),
        ("array: 1000001", 2, "1,000,000"),
        ("sweep: {" + ", ".join(f"v{n}: [1, 2]" for n in range(99)) + "}", 2, "1,000,000"),
        ("sweep: {lr: []}", 2, "no values"),
        ("sweep: [{a: 1}, {b: 2}]", 2, "same names"),
        ("env: {CUDA_VISIBLE_DEVICES: 0}", 2, "gpulane sets"),
        ("env: {_gpulane_file: x}", 2, "its own scripts"),
        ("env: {a-b: 0}", 2, "can't name"),
        ("outputs: [../up]", 2, "outside the task's folder"),
        ("outputs: [{{lr}}]", 2, "Quote text"),
        ("mounts: [data]", 2, "not a mount"),
        ("command: y", 2, "given twice"),
        ("gpus:\n\tcount: 1", 3, "not tabs"),
        ("version: 99", 2, "Upgrade gpulane"),
        ("---\nname: b", 3, "second document"),
        ("name: a\0", 2, "not a text file"),
        pytest.param("env: " + "[" * 100_000, 2, "nested deeper", id="deep"),
        pytest.param(BOMB, 13, "aliases are expanded", id="bomb"),
        ("env: &loop [*loop]", 2, "no earlier anchor"),
    ],
)
def test_a_mistake_is_told_with_its_line_and_fix(lines, line, told):
    with pytest.raises(BadInput) as caught:
        read(f"command: x\n{lines}\n")
    assert caught.value.where == f"job.yaml:{line}"
    assert told in str(caught.value)


def test_a_million_tasks_are_allowed():
    assert read("command: x\narray: 1000000").job.tasks == 1_000_000


def test_flags_beat_the_file_which_beats_a_target_s_defaults():
    described = read(
        "command: x\ngpus: {memory: 8GB}\nretries: 0\narray: 3\nenv: {A: file, B: file}"
    )
    described = overridden(described, values(gpus=2, sweep={"s": [1]}, env={"B": "flag"}))
    defaults = values(gpus="T4:4", retries=5, time="1h", array=9, env={"A": "site", "C": "site"})
    job = with_defaults(described, defaults).job
    assert (job.gpus.count, job.gpus.memory_mib, job.gpus.models) == (2, 8192, ("T4",))
    assert (job.retries, job.time_s, job.tasks) == (0, 3600, 1)
    assert job.env == {"A": "file", "B": "flag", "C": "site"}


def test_defaults_that_need_more_time_than_a_job_has_lapse_with_a_warning():
    defaults = values(resume=3, grace="5m", signal="USR1")
    for time, left in (
        ("", (0, None, "TERM")),
        ("2m", (3, None, "TERM")),
        ("1h", (3, 300, "USR1")),
    ):
        described = checked(with_defaults(read(f"command: x\ntime: {time}"), defaults))
        assert (described.job.resume, described.job.grace_s, described.job.signal) == left
        assert ("default" in "".join(described.warnings)) == (time != "1h")
    with pytest.raises(BadInput, match="resume needs a time limit"):
        checked(with_defaults(read("command: x\nresume: 1"), defaults))


def test_a_target_s_default_setup_comes_before_the_job_s():
    defaults = values(setup="module load cuda")
    assert with_defaults(read("command: x"), defaults).job.setup == "module load cuda"
    assert (
        with_defaults(read("command: x\nsetup: . v"), defaults).job.setup == "module load cuda\n. v"
    )


def test_a_placeholder_that_will_not_expand_is_pointed_out():
    assert "{{rl}}" in read("command: [echo, '{{rl}}']\nsweep: {lr: [1]}").warnings[0]


def test_the_published_schema_is_current_and_agrees_with_the_reader():
    published = Path(__file__).parents[2] / "docs/schemas/job.json"
    assert json.loads(published.read_text()) == job_schema(), "run: gpulane show --schema"
    jsonschema.validate(yaml.safe_load(WHOLE), job_schema())
    for wrong in ({"memroy": "1GB"}, {"memory": 32}, {"gpus": {"modle": "T4"}}, {"array": 0}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, job_schema())


NAMES = st.sampled_from([*(key.rpartition(".")[2] for key in KEYS), "gpus", "version"])
WORDS = st.text(max_size=8) | st.sampled_from(["1", "2GB", "1h", "T4:2", "/a:/b", "8.0..", "true"])
TREES = st.recursive(
    WORDS, lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner), max_leaves=6
)


@given(
    st.dictionaries(NAMES.filter("commands".__ne__), TREES, max_size=3).map(yaml.safe_dump)
    | st.text()
    | st.binary()
)
def test_any_file_gives_a_job_or_an_error_with_a_place(content):
    try:
        assert read(content).job.tasks >= 1
    except BadInput as error:
        assert error.where.startswith("job.yaml")


def test_a_job_can_set_no_variable_that_the_launcher_keeps_for_itself():
    shell = "".join(path.read_text() for path in Path(gpulane.launch.__path__[0]).glob("sh/*.sh"))
    names = set(re.findall(r"\$\{?([a-z]*_\w+)", shell))  # plain words are in child shells
    assert len(names) > 20 and not set(filter(is_settable, names))
    assert is_settable("_condor_SCRATCH") and is_settable("lr")
