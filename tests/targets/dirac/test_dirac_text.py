"""What the target writes for DIRAC and reads from it, without a grid."""

import os
import re
import subprocess
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulane.errors import BadInput, Refused
from gpulane.gpu.card import GpuRequest
from gpulane.job.model import Job
from gpulane.launch.record import latest_attempts
from gpulane.launch.site import Run
from gpulane.schedulers.dirac import preflight, request, sandbox, status, trial
from gpulane.schedulers.dirac.node import launch_script
from gpulane.schedulers.dirac.settings import DiracSettings
from gpulane.targets.batch.handle import Part
from gpulane.targets.settings import read_settings

NO_GPU = GpuRequest(count=0)


def jdl(options=None, **keys):
    run = Run(id="7", token="abc", job=Job(**keys))
    return request.jdl(run, Part(0, 1), read_settings(DiracSettings, options or {}))


def on_a_worker(folder, options=None, again=(), in_place=None, **keys):
    """Run the launcher as DIRAC's wrapper does, and give its exit code and its tasks."""
    run = Run(id="7", token="abc", job=Job(gpus=NO_GPU, **keys), again=again)
    script = launch_script(run, read_settings(DiracSettings, options or {}), in_place)
    (folder / "launch.sh").write_text(script)
    code = subprocess.run(["sh", f"{folder}/launch.sh", "0"], cwd=folder, timeout=60).returncode
    attempts = latest_attempts((folder / ".gpulane/records/1.0").read_text()).values()
    return code, *(attempt.as_task() for attempt in attempts)


def in_a_small_sandbox(folder, command, **keys):
    """As `on_a_worker`, where `noise NAME KIB` and `zeros NAME KIB` write files."""
    writers = 'noise() { head -c "$2"k /dev/urandom >"$1"; }; zeros() { truncate -s "$2"k "$1"; }'
    result = on_a_worker(folder, {"max_sandbox": "1MiB"}, command=f"{writers}; {command}", **keys)
    with tarfile.open(folder / "sandbox", "w|bz2") as archive:
        for path in (*folder.glob(".gpulane/tasks/*"), *folder.glob(".gpulane/records/*")):
            archive.add(path, path.name)
    assert (folder / "sandbox").stat().st_size < 1 << 20
    return result


def carried(folder, task=0):
    if not (path := folder / f".gpulane/tasks/{task}.tar").exists():
        return set()
    with tarfile.open(path) as archive:
        return {each.name[2:] for each in archive if each.isfile()} - {".gpulane-wrote"}


@given(st.text(st.sampled_from('";[]%sj\\\n {},$'), min_size=1))
def test_users_text_never_reaches_the_jdl(text):
    def without_name(text):
        return re.sub(r'JobName = "[\w-]+";', "", text)

    awkward = jdl(name=text, command=text, env={"A": text}, inputs=(text,), outputs=(text,))
    assert without_name(awkward) == without_name(jdl())


def test_the_target_s_settings_become_tags_and_sites():
    tag_map = "A100=a100, RTX 4090=rtx, 16GB=small, 40GB=big, 80GB=huge, 2=pair"
    options = {"gpu_tag": "GPU", "tags": "lab", "site": "A.b.nl, C.d.uk", "tag_map": tag_map}
    gpus = GpuRequest(count=2, models=("H100", "rtx-4090"), memory_mib=24576)
    text = jdl(options, gpus=gpus, cpus=4, memory_mib=8192, time_s=60)
    assert 'Tags = {"GPU", "pair", "rtx", "big", "lab"};\n  Site = {"A.b.nl", "C.d.uk"};' in text
    assert "NumberOfProcessors = 4;\n  MinRAM = 8192;\n  CPUTime = 600;" in text
    assert 'Tags = {"lab"};' in jdl(options, gpus=NO_GPU)


@pytest.mark.parametrize("options", [{"site": 'a"b'}, {"tag_map": "A100"}, {"max_parametric": "0"}])
def test_a_bad_setting_is_named(options):
    with pytest.raises(BadInput, match=next(iter(options))):
        read_settings(DiracSettings, options)


def test_a_native_attribute_gets_the_values_of_each_task_of_its_part():
    line = 'InputSandbox = {"LFN:/{{x}}.{{task}}"}'
    job = Job(sweep={"x": ("a", "b", "c", "d;e")}, native={"dirac": (line,)})
    run = Run(id="7", token="abc", job=job, round=2, again=((1, 2), (2, 2), (3, 2)))
    pair, single = (request.jdl(run, Part(0, n), read_settings(DiracSettings, {})) for n in (2, 1))
    assert '"LFN:/%(x)s.%(GPULANE_TASK)s"}' in pair and 'Parameters.x = {"b", "c"}' in pair
    assert '"LFN:/b.1"}' in single and "Parameters" not in single
    with pytest.raises(Refused, match="d;e"):
        request.jdl(run, Part(2, 1), read_settings(DiracSettings, {}))


def test_native_attributes_win():
    native = {"dirac": ("CPUTime = 900;", 'Site="X.y.z"', 'Tags = {"NVidiaGPU"}')}
    text = jdl({"site": "A.b.nl"}, time_s=60, native=native)
    assert re.findall(r"(?:CPUTime|Site|Tags) = (.*);", text) == ['"X.y.z"', "900", '{"NVidiaGPU"}']


@pytest.mark.parametrize(
    "line",
    ['A = "x[0]"', 'A = 1; Executable = "x"', 'A = "x', 'Arguments = "x"', 'InputSandbox = {"f"}'],
)
def test_a_native_attribute_can_neither_break_the_jdl_nor_displace_the_launcher(line):
    with pytest.raises(Refused, match=r"native\.dirac"):
        jdl(native={"dirac": (line,)})


@pytest.mark.parametrize(
    ("state", "detail", "error", "phase"),
    [
        ("Matched", "Assigned", "", "pending"),
        ("Stalled", "Job stalled", "", "running"),
        ("Failed", "Application Finished With Errors", "", "ended"),
        ("Done", "Execution Complete", "ERROR 5: Can't connect", "running"),
        ("Done", "Execution Complete", "ERROR 5: No Output sandbox found for job 5", "ended"),
        ("Killed", "Marked for termination", "", "removed"),
        ("Failed", "Received Kill signal", "ERROR 5: Not connected", "removed"),
        ("Failed", "Job has exceeded maximum wall clock time", "", "time_limit"),
        ("Failed", "Job stalled: pilot not running", "", "node_failure"),
        ("Failed", "Input Data Not Available", "", "failed"),
    ],
)
def test_states_are_read_among_the_noise(state, detail, error, phase):
    line = f"JobID=5 ApplicationStatus=Unknown; MinorStatus={detail}; Status={state}; Site=A.b.c; "
    [seen] = status.parse(f"Cannot contact CS\n{line}\n{error}\n")
    assert (seen.id, seen.phase) == ("5", phase)


@pytest.mark.parametrize("state", ["Killed", "Failed"])
def test_a_job_that_is_killed_while_it_runs_ends_with_its_sandbox(state):
    line = f"JobID=5 MinorStatus=Received Kill signal; Status={state}; \n"
    outputs = (f"{line}ERROR 5: No Output sandbox found for job 5\n", line)
    assert [next(status.parse(f"awaited 5\n{each}")).phase for each in outputs] == [
        "running",
        "removed",
    ]


def test_the_sandbox_s_limit_applies_after_compression(tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(2 << 20))
    (tmp_path / "noise").write_bytes(os.urandom(2 << 20))
    preflight.check_sandbox([tmp_path / "zeros"], 1)
    with pytest.raises(Refused, match=r"'inputs'.* 2\.0 MiB"):
        preflight.check_sandbox([tmp_path / "noise"], 1)


def test_the_exit_code_that_asks_for_a_reschedule_stays_in_the_record(tmp_path):
    code, task = on_a_worker(tmp_path, command="exit 222")
    assert (code, task.exit_code) == (1, 222)


def test_a_log_that_is_too_big_loses_its_start_and_not_the_result(tmp_path):
    command = "head -c 2000000 /dev/urandom; echo last; noise made 900"
    code, task = in_a_small_sandbox(tmp_path, command, outputs=("made",))
    log = (tmp_path / ".gpulane/tasks/0.1.out").read_bytes()
    assert log.startswith(b"gpulane: the start") and log.endswith(b"last\n")
    assert (code, task.state, carried(tmp_path)) == (0, "succeeded", {"made"})


def test_the_log_of_a_job_that_runs_in_place_is_fitted_too(tmp_path):
    command = "head -c 2000000 /dev/urandom; echo last"
    code, task = in_a_small_sandbox(tmp_path, command, in_place=str(tmp_path))
    assert (tmp_path / ".gpulane/tasks/0.1.out").read_bytes().endswith(b"last\n")
    assert (code, task.state) == (0, "succeeded")


def test_settings_may_have_white_space_around_them_as_a_block_of_yaml_has():
    plain = {"site": "A.b, C.d", "gpu_tag": "G", "tag_map": "2=pair", "grid_storage": "yes"}
    plain |= {"tags": "x", "apptainer": "/a/apptainer", "max_parametric": "3", "max_sandbox": "1G"}
    spaced = {name: f" {text}\n" for name, text in plain.items()}
    assert read_settings(DiracSettings, spaced) == read_settings(DiracSettings, plain)


def test_only_what_is_too_big_after_compression_is_left_and_it_is_named(tmp_path):
    command = (
        "zeros 'a result' 9000; mkdir many; for n in $(seq 150); do zeros many/$n 10; done; "
        "zeros table 5000; noise small 300; noise checkpoint 2000; seq 200000"
    )
    code, task = in_a_small_sandbox(tmp_path, command, outputs=("a result", "many", "absent"))
    assert {"a result", "many/150", "table", "small"} < carried(tmp_path)
    assert (code, task.state, task.other_files.count) == (0, "succeeded", 2)
    assert task.reason == (
        "the output absent was not made; files were left behind for lack of room: checkpoint"
    )
    assert (tmp_path / ".gpulane/tasks/0.1.out").read_text().startswith("1\n2\n")


def test_outputs_that_are_too_big_fail_the_task_and_cost_it_nothing_else(tmp_path):
    command = "noise big 2000; noise other 500; echo said"
    code, task = in_a_small_sandbox(tmp_path, command, outputs=("big",))
    assert (code, task.state, carried(tmp_path)) == (125, "failed", {"other"})
    assert task.reason == "outputs were left behind for lack of room: big"
    assert (tmp_path / ".gpulane/tasks/0.1.out").read_text() == "said\n"


def test_with_grid_storage_nothing_is_left(tmp_path):
    options = {"max_sandbox": "1MiB", "grid_storage": "yes"}
    _, task = on_a_worker(tmp_path, options, command="head -c 2000000 /dev/urandom >big")
    assert (task.state, carried(tmp_path)) == ("succeeded", {"big"})


def test_in_a_pack_all_outputs_go_first_and_the_rest_is_shared(tmp_path):
    command = (
        'for n in 1 2 3 4; do noise "extra$n" 100; done; '
        '[ "$GPULANE_TASK" = 2 ] && noise made 500 || noise made 1'
    )
    _, *tasks = in_a_small_sandbox(tmp_path, command, outputs=("made",), array=3, pack=3)
    for task in tasks:
        assert task.state == "succeeded" and "left behind" in task.reason
        assert "made" in (files := carried(tmp_path, task.index)) and len(files) in (2, 3)


def test_a_retry_finds_its_own_files_and_returns_no_other_task_s(tmp_path):
    for task in (5, 6):
        (tmp_path / "state").write_text(f"of {task}")
        (tmp_path / sandbox.FOLDER).mkdir(exist_ok=True)
        with tarfile.open(tmp_path / sandbox.FOLDER / f"{task}.tar", "w") as archive:
            archive.add(tmp_path / "state", "state")
            archive.addfile(tarfile.TarInfo(".gpulane-wrote"))
    on_a_worker(tmp_path, again=((5, 2), (6, 2)), array=9, command="cat state")
    assert (tmp_path / ".gpulane/tasks/5.2.out").read_text() == "of 5"
    assert (carried(tmp_path, 5), carried(tmp_path, 6)) == ({"state"}, set())


@given(st.lists(st.integers(0, 12), min_size=1, max_size=20), st.integers(-5, 20))
def test_the_tasks_of_a_retry_share_a_sandbox_only_if_their_files_fit(sizes, room):
    run = Run(id="7", token="abc", job=Job(array=len(sizes)))
    parts = sandbox.split_by_size(run, 4, dict(enumerate(sizes)), room)
    assert [unit for part in parts for unit in part.units] == list(range(len(sizes)))
    for part in parts:
        size = sum(sizes[unit] for unit in part.units)
        assert part.count <= 4 and (part.count == 1 or size <= max(room, 0))


def test_grid_files_reach_the_task_and_dirac_s_folder(tmp_path):
    (tmp_path / "delivered").write_text("data")
    native = {"dirac": ('OutputData = {"made/result"}',)}
    keys = {"command": "mkdir made; cp delivered made/result; : >x", "outputs": ("x",), "array": 9}
    _, task = on_a_worker(tmp_path, again=((5, 2),), native=native, **keys)
    assert (task.index, task.state, carried(tmp_path, 5)) == (5, "succeeded", {"x", "made/result"})
    assert (tmp_path / "made/result").read_text() == "data"


def test_a_trial_reads_tags_from_the_levels_above_a_queue():
    site = "/Resources/Sites/LCG/LCG.A.org"
    options = [
        f"{site}/CEs/ce/RequiredTag=vo",
        f"{site}/CEs/ce/LocalCEType=Pool/Singularity",
        f"{site}/CEs/ce/Queues/q/Tag=NVidiaGPU, long",
        "/Resources/Sites/LCG/LCG.Closed.org/CEs/ce/Tag=gpu",
        "/Systems/WorkloadManagement/Services/SandboxStore/MaxSandboxSizeMiB=100",
    ]
    advice = list(trial.findings(["LCG.A.org"], "\n".join(options), DiracSettings()))
    flags = " ".join(word for each in advice for word in each.flags)
    assert flags == "--gpu-tag NVidiaGPU --tags vo --max-sandbox 100MiB"
    assert "in containers" in advice[2].finding


@pytest.mark.parametrize(("model", "is_checked"), [("hungry", False), ("A100", True)])
def test_a_site_s_own_word_for_a_card_is_left_to_its_tag(model, is_checked):
    settings = read_settings(DiracSettings, {"tag_map": f"{model}=big"})
    run = Run(id="7", token="abc", job=Job(command="true", gpus=GpuRequest(models=(model,))))
    assert '"big"' in request.jdl(run, Part(0, 1), settings)
    assert (model.lower() in launch_script(run, settings, None).lower()) == is_checked
