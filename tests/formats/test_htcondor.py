import time

import pytest

from gpulane.errors import Refused
from gpulane.formats.script import command_words
from gpulane.formats.template import filled
from gpulane.gpu.card import GpuRequest
from tests.formats.reading import adapted, read, refusal, submit_file, warned


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.txt").write_text("a 1\n\nb, 2 3\n")
    (tmp_path / "common.sub").write_text("request_gpus = 3\n")
    for name in ("x.dat", "y.dat"):
        (tmp_path / name).touch()
    (tmp_path / "z.dat").mkdir()
    return tmp_path


def arguments(described):
    job = described.job
    tasks = ({"GPULANE_TASK": str(task), **job.values(task)} for task in range(job.tasks))
    return [[filled(word, values) for word in command_words(job)[1:]] for values in tasks]


@pytest.mark.parametrize(
    ("words", "queue", "expected"),
    [
        ("$(Process)", "queue 1+1", [["0"], ["1"]]),
        ("$(Item)$(Step)", "queue 2 in a b", [["a0"], ["a1"], ["b0"], ["b1"]]),
        ("$(x)$(Row)", "queue x in [1::2] (a, b, c, d)", [["b1"], ["d3"]]),
        ("$(x)", "queue x in (\n a, b\n # c\n d\n)", [["a"], ["b"], ["d"]]),
        ("\"$(x) '$(y)'\"", "queue x,y from rows.txt", [["a", "1"], ["b", "2 3"]]),
        ("$Fn(f)", "queue f matching files *.dat", [["x"], ["y"]]),
        ("$(f)", "queue f matching dirs *.dat", [["z.dat/"]]),
        ("$(MY.Size)", "+Size = 3\nqueue", [["3"]]),
        ("", "queue arguments from (\n-a 1\n-b 2\n)", [["-a", "1"], ["-b", "2"]]),
        ("a$(Process)", "queue\narguments = b$(Process)\nqueue", [["a0"], ["b1"]]),
        ("$INT(n,%02d)", "n = $(Process) + 1\nqueue 2", [["01"], ["02"]]),
        ("$$([$(Process)*2])", "queue 2", [["0"], ["2"]]),
        ("$CHOICE(Process, a, b) $SUBSTR(s,1,-1)", "s = wxyz\nqueue 2", [["a", "xy"], ["b", "xy"]]),
        ("$(a:$(b:c)) $(DOLLAR)(d) $(e)", "e = 1\ne = $(E)2\nqueue", [["c", "$(d)", "12"]]),
        ("\"'it''s' \"\"x\"\" ''\"", "queue", [["it's", '"x"', ""]]),
        ("a \\\n# no\n b", "queue", [["a", "b"]]),
        ("$(OpSys) $(Year) $(IsLinux)", "year = 1999\nqueue", [["LINUX", "1999", "1"]]),
        ("$(Month)", "queue", [[time.strftime("%m")]]),
        ("$$(DOLLARDOLLAR)(x)", "queue", [["$$(x)"]]),
    ],
)
def test_each_job_gets_its_arguments(words, queue, expected):
    assert arguments(submit_file(f"arguments = {words}", queue=queue)) == expected


@pytest.mark.parametrize(
    ("lines", "gpus"),
    [
        ("RequestGPUs = 2", 2),
        ("+RequestGPUs = 2", 2),
        ("include : common.sub", 3),
        ("if defined big\nrequest_gpus = 8\nelif version >= 9.0\nrequest_gpus = 2\nendif", 2),
        ("n = 0\nif $(n) > 1\nif true\nrequest_gpus = 8\nendif\nelse\nrequest_gpus = 1\nendif", 1),
        ("if ! yes\nthis is never read\nendif", 0),
    ],
)
def test_statements(lines, gpus):
    assert submit_file(lines).job.gpus.count == gpus


@pytest.mark.parametrize(
    ("line", "terms"),
    [
        ("gpus_minimum_memory = 1.5G", {"memory_mib": 1536}),
        ("gpus_maximum_capability = 8.6", {"max_capability": (8, 6)}),
        ("gpus_minimum_capability = sm_86", {"min_capability": (8, 6)}),
        ("requirements = CUDA0Capability >= 3.5", {"min_capability": (3, 5)}),
        ("gpus_minimum_runtime = 12.2", {"cuda": (12, 2)}),
        ("require_gpus = 16 * 1024 <= GlobalMemoryMb", {"memory_mib": 16384}),
        ("require_gpus = Capability < 9.0", {"max_capability": (8, 9)}),
        ("requirements = (TARGET.GPUs_DriverVersion >= 12.0) && X", {"cuda": (12, 0)}),
        ('require_gpus = (DeviceName == "A" || DeviceName =?= "B")', {"models": ("A", "B")}),
        ('requirements = regexp("A100|H100", CUDADeviceName)', {"models": ("A100", "H100")}),
        ("requirements = CUDACapability >= 8 || X", {}),
        ("requirements = X || Y && CUDACapability >= 8", {}),
        ('require_gpus = DeviceName != "A"', {}),
    ],
)
def test_gpu_terms(line, terms):
    assert submit_file("request_gpus = 1", line).job.gpus == GpuRequest(**terms)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("request_gpu = 1", "write request_gpus"),
        ("require_gpus = Capability > 7", "without request_gpus"),
        ("gpus_minimum_memory = 8G", "without request_gpus"),
        ("requirements = CUDACapability > 7", "without request_gpus"),
    ],
)
def test_classic_mistakes_get_no_gpu(line, message):
    described = submit_file(line)
    assert described.job.gpus == GpuRequest(count=0)
    assert warned(described, "job:2", message)


def test_environment(monkeypatch):
    monkeypatch.setenv("KELP_ONE", "1")
    job = submit_file("environment = \"A='x y' B=$ENV(KELP_ONE)\"", "getenv = KELP_*").job
    assert (job.env, job.pass_env) == ({"A": "x y", "B": "1"}, ("KELP_ONE",))
    assert submit_file("environment = A=1;B=x y").job.env == {"A": "1", "B": "x y"}


@pytest.mark.parametrize(
    "lines", ["include command : touch ran", "include : touch ran |", "queue x from touch ran |"]
)
def test_reading_runs_nothing(lines, folder):
    assert "job:2: this line runs a command" in refusal(submit_file, lines)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("a = $(b)\nb = $(a)\narguments = $(a)", "without end"),
        ("a = x\n" + "a = $(a)$(a)\n" * 40, "over the limit"),
        (
            "m0 = xxxxxxxx\narguments = $(m20)\n"
            + "".join(f"m{n + 1} = {f'$(m{n})' * 9}\n" for n in range(20)),
            "over the limit",
        ),
        ("queue 99999999999", "over the limit"),
        ("if true", "no endif"),
        ("else", "no if"),
        ("if maybe\nendif", "not a condition"),
        ("queue x in (\na", "no closing bracket"),
        ("queue many", "not a number of jobs"),
        ('arguments = "a', "don't pair up"),
        ("just words", "not a line of a submit file"),
        ("error : too old", "too old"),
    ],
)
def test_bad_files_are_refused_with_the_line(lines, message):
    error = refusal(submit_file, lines)
    assert message in error and error.split(":")[1].isdigit()


def test_a_file_that_includes_itself_is_refused(folder):
    (folder / "loop").write_text("include : loop\ninclude : loop\n")
    assert "loop:1: includes nest deeper" in refusal(submit_file, "include : loop")


@pytest.mark.parametrize(
    "queue",
    [
        *("queue x from absent.txt", "queue x from -", "queue x matching *.none"),
        "queue docker_image in a b",
    ],
)
def test_a_job_that_cannot_be_known_is_shown_but_not_run(queue):
    described = submit_file("request_gpus = 2", queue=queue)
    assert described.job.gpus.count == 2 and warned(described, "job:3")
    with pytest.raises(Refused, match="job:3"):
        adapted(described, "local")


def test_jobs_of_different_sizes_all_get_the_largest():
    described = submit_file("request_memory = $(m)G", queue="queue m in 1 4 2")
    assert described.job.memory_mib == 4096 and warned(described, "job:2", "differ")


def test_files_come_back_from_a_target_that_shares_none():
    described = submit_file("output = logs/$(Cluster).out", "input = in.txt")
    assert not adapted(described, "slurm").job.self_contained
    away = adapted(described, "slurm", shares_files=False).job
    assert (away.inputs, away.outputs) == (("work.sh", "in.txt"), ("*", "logs/*.out"))


def test_htcondor_keeps_every_command_and_other_targets_name_them():
    described = read("""\
        executable = work.sh
        site = north
        +Site = "$(site)"
        future_command = $(DOLLAR)(x)
        request_gpus = 1
        requirements = HasCVMFS && (CUDACapability >= 7.0)
        queue
    """)
    home = adapted(described, "htcondor")
    assert set(home.job.native["htcondor"]) == {
        *('+Site = "north"', "future_command = $(DOLLAR)(x)", "request_gpus = 1"),
        "requirements = (HasCVMFS) && (CUDACapability >= 7.0)",
    }
    away = adapted(described, "slurm")
    assert away.job.gpus.min_capability == (7, 0)
    assert sorted(warning.split(" =")[0] for warning in away.warnings) == [
        *("job:3: +Site", "job:4: future_command", "job:6: requirements")
    ]


def test_a_request_that_is_an_expression_is_left_to_htcondor():
    line = "request_memory = ifthenelse(MemoryUsage =!= undefined, MemoryUsage * 2, 2048)"
    described = submit_file(line, "RequestCpus = TARGET.Cpus")
    assert described.warnings == ()
    assert adapted(described, "htcondor").job.native["htcondor"] == (
        line,
        "RequestCpus = TARGET.Cpus",
    )
    assert warned(adapted(described, "local"), "job:2: request_memory", "can't carry over")


def test_the_shell_command_is_the_job_s_command():
    assert read("shell = ./work | sort >out\nqueue").job.command == "./work | sort >out"
    job = read("shell = ./work $(x) >out\nqueue x in a b").job
    assert (job.command, job.tasks) == (("/bin/sh", "-c", "./work {{x}} >out"), 2)


def test_an_image_s_own_command_takes_no_options():
    described = read("container_image = a.sif\narguments = --fast\nqueue")
    with pytest.raises(Refused, match=r"job:2: .*image's own command"):
        adapted(described, "local")


def test_a_command_that_gpulane_needs_for_itself_is_named_and_does_not_stop_the_job():
    home = adapted(submit_file("max_idle = 9", "output_destination = osdf:///a"), "htcondor")
    assert home.job.native["htcondor"] == ("max_idle = 9",)
    assert warned(home, "job:3: output_destination")


def test_what_only_the_machine_knows_is_left_to_htcondor_and_named_elsewhere():
    described = submit_file("arguments = $$(Cpus) $$(Rack) $$([ Memory / 2 ])")
    [line] = adapted(described, "htcondor").job.native["htcondor"]
    assert line.startswith("environment = \"MATCH_CPUS='$$(Cpus)' MATCH_RACK='$$(Rack)' MATCH_")
    away = adapted(described, "slurm")
    assert [warning.split(" can't")[0] for warning in away.warnings] == [
        *("job:2: $$(Rack)", "job:2: $$([ Memory / 2 ])")
    ]


def test_each_job_s_own_files_are_sent():
    described = submit_file("input = in.$(Process)", queue="queue 2")
    assert adapted(described, "htcondor").job.inputs == ("work.sh", "in.0", "in.1")
    described = submit_file("initialdir = run$(Process)", "input = in", queue="queue 2")
    assert adapted(described, "htcondor").job.inputs == ("run0/in", "run1/in")
    described = submit_file(
        "transfer_input_files = osdf:///$(Process).tar, a.$$(Arch)", queue="queue 2"
    )
    home = adapted(described, "htcondor").job
    assert home.inputs == ("work.sh", "a.*")
    assert home.native["htcondor"] == ("transfer_input_files = osdf:///$(Process).tar",)


def test_an_output_is_not_moved_to_a_folder_that_only_the_submit_host_has():
    lines = ("transfer_output_files = a", 'transfer_output_remaps = "a = /staging/b"')
    home = adapted(submit_file(*lines), "htcondor")
    assert home.job.outputs == ("a",) and warned(home, "/staging/b")
    assert warned(adapted(submit_file("output = /logs/a"), "htcondor"), "/logs/a", "on the node")
