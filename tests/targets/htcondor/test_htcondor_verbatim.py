"""A submit file that goes as it is: what flags make of it, and what its event log says."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulane.client.describing import describe
from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.launch.record import all_attempts
from gpulane.launch.site import Run
from gpulane.launch.starts import Starts
from gpulane.schedulers.htcondor.verbatim import history, request
from gpulane.schedulers.htcondor.verbatim.taking import taken, with_fitting_defaults

FILE = """\
executable = work.sh
RequestGPUs = 1
gpus_minimum_memory = 16GB
requirements = HasCVMFS && CUDACapability >= 7.0
+JobFlavour = "espresso"
queue 2
"""


def take(text, **keys):
    return taken(describe(Text(content=text, origin="job.sub"), keys), is_gated=False)


def commands(text):
    """The last value of each command."""
    return dict(re.findall(r"(?m)^(\S+) = ?(.*)", text))


def test_with_no_flag_not_a_byte_changes():
    text = f"# mine\n\nrequest_gpus = $$([1 + 1])\n{FILE}"
    described = take(text)
    assert (described.job.as_written.text, described.job.tasks) == (text, 2)
    assert described.warnings == ()


@pytest.mark.parametrize(
    ("keys", "changed"),
    [
        ({"gpus": 2}, {"RequestGPUs": None, "requestgpus": "", "request_gpus": "2"}),
        (
            {"disk": "5GB", "name": "a $(b)"},
            {"request_disk": "5GB", "batch_name": "a $(DOLLAR)(b)"},
        ),
        (
            {"gpus.capability": "8.0"},
            {
                "requirements": "(HasCVMFS)",
                "require_gpus": "($(require_gpus:true)) && (Capability >= 8.0)",
            },
        ),
        ({"native": {"htcondor": ['+JobFlavour = "workday"']}}, {"+JobFlavour": '"workday"'}),
    ],
)
def test_a_flag_changes_its_own_commands_alone(keys, changed):
    expected = {name: v for name, v in (commands(FILE) | changed).items() if v is not None}
    assert commands(take(FILE, **keys).job.as_written.text) == expected


def test_a_flag_s_time_reaches_the_file_s_own_attribute():
    written = commands(take(FILE, time="5h").job.as_written.text)
    assert (written["+JobFlavour"], written["allowed_execute_duration"]) == ('"workday"', "18000")


@pytest.mark.parametrize(
    "keys", [{"inputs": ["a"]}, {"env": {"A": "1"}}, {"pack": 2}, {"args": ["x"]}]
)
def test_a_key_that_no_command_can_say_needs_the_launcher(keys):
    assert take(FILE, **keys) is None


def test_a_file_that_changes_the_event_log_s_format_needs_the_launcher():
    assert take(f"log = a.xml\nlog_xml = true\n{FILE}") is None


def test_a_target_s_defaults_replace_nothing_that_the_file_says():
    text = 'executable = a\nrequest_memory = 2 * A\n+GPUJobLength = "long"\n+Team = "own"\nqueue\n'
    given = {
        "memory": "1GB",
        "time": "1h",
        "cpus": 3,
        "native": {"htcondor": ["+Team = 1", "+B = 2"]},
    }
    defaults = {key: Value.of(value, "targets.yaml") for key, value in given.items()}
    described = with_fitting_defaults(describe(Text(content=text, origin="a"), {}), defaults)
    written = commands(taken(described, is_gated=False).job.as_written.text)
    assert written == commands(text) | {"request_cpus": "3", "+B": "2"}


def test_mistakes_are_still_named():
    [warning] = take("executable = a\nrequest_gpu = 1\ncheckpoint_exit_code = 85\nqueue\n").warnings
    assert "request_gpu is not a submit command" in warning


@given(st.lists(st.text("ab,'=; ").map(lambda text: f"x{text}y"), min_size=3, max_size=3))
def test_a_retry_gives_each_task_the_values_that_it_had(items):
    listed = "".join(f"{item}\n" for item in items)
    job = take(f"executable = a\n+Mine = $(Process):$(item)\nqueue item from (\n{listed})\n").job
    run = Run(id="1", token="t", job=job, round=2, again=Starts([(0, 2), (2, 2)]))
    again = take(request.submit_file(run, ())).job
    values = (request._filled(again.as_written.templates["+Mine"], again, t, ()) for t in (0, 1))
    assert list(values) == [f"0:{items[0]}", f"2:{items[2]}"]


@pytest.mark.parametrize(
    "when", ["2026-01-01 10:00:0{}", "01/01 10:00:0{}", "2026-01-01T10:00:0{}.5Z"]
)
def test_an_event_log_gives_each_attempt(when):
    events = [
        ("001", 'host: <10.0.0.2:9618?alias=a>\n\tG = [ DeviceUuid = "ab-cd"; ]'),
        ("004", "Job was evicted.\n\t(0) CPU times"),
        ("001", "host: <10.0.0.3:9618>\n\tSlotName: slot1_1@b"),
        ("004", "Job was evicted.\n\t(1) Normal termination (return value 3)"),
        ("001", "host: <10.0.0.4:9618>"),
        ("005", "Job terminated.\n\t(0) Abnormal termination (signal 11)"),
    ]
    log = "".join(
        f"{c} (007.002.000) {when.format(n)} {s}\n...\n" for n, (c, s) in enumerate(events)
    )
    [attempts] = all_attempts(history.record(5, 2, history.starts(log)["7", 2])).values()
    tasks = [attempt.as_task() for attempt in attempts]
    assert [
        (t.attempt, t.host, t.gpus, t.state, t.exit_code, t.ended - t.started) for t in tasks
    ] == [
        (2, "a", ("GPU-ab-cd",), "cancelled", None, 1),
        (3, "b", (), "failed", 3, 1),
        (4, "10.0.0.4", (), "failed", 139, 1),
    ]
