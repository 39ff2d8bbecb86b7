"""What the launcher records of a task's use: with real processes, and with made-up readings."""

import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from gpulane.gpu.card import GpuRequest
from gpulane.launch.record import latest_attempts
from gpulane.launch.shell import part
from gpulane.schedulers.local import processes
from testbed import driver
from testbed.driver.fixture import StandIn
from tests.harness import PATIENCE_S, until
from tests.launch.units import Node

NONE = GpuRequest(count=0)
GATE = "until [ -e go ]; do sleep 0.05; done"
WAIT = "import os, time\ndef gate(name):\n    while not os.path.exists(name): time.sleep(0.05)\n"
MARK = 'echo "$GPULANE_MARK"'
UUIDS = driver.uuids("node", 3)
AWKS = [awk for awk in (["mawk"], ["gawk"], ["busybox", "awk"]) if shutil.which(awk[0])]


def python(code):
    return shlex.join([sys.executable, "-S", "-c", WAIT + code])


def figure(unit, name):
    with suppress(FileNotFoundError, KeyError):
        return getattr(unit.task(), name) or 0
    return 0


@pytest.fixture
def dash(tmp_path):
    with Node(tmp_path, "dash") as node:
        yield node


@pytest.fixture
def cards(node, tmp_path):
    stand_in = StandIn(tmp_path / "driver")
    path = stand_in.env["PATH"].partition(":")[0] + ":" + node.env["PATH"]
    node.env = stand_in.env | node.env | {"PATH": path}
    return stand_in.has


def test_memory_is_of_all_processes_with_shared_pages_counted_once(node):
    forking = "held = b'x' * (60 << 20)\nfor _ in 1, 2, 3:\n    if not os.fork(): break\ngate('go')"
    other = "held = b'x' * (40 << 20); gate('go')"
    unit = node.unit(f"{MARK}; {python(forking)} & {python(other)}; wait", gpus=NONE)
    launcher = unit.start()
    until(lambda: figure(unit, "peak_memory_mib") >= 100, "a sample")
    (node.root / "go").touch()
    assert launcher.wait(PATIENCE_S) == 0
    assert unit.task().peak_memory_mib < 135 and unit.task().peak_address_space_mib is None
    assert unit.task().peak_gpu_memory_mib is unit.task().mean_gpu_use is None
    assert not processes.marked(int(unit.output()) + 1)


@pytest.mark.long
def test_a_spike_between_samples_counts_and_outlasts_a_killed_launcher(dash):
    unit = dash.unit(f"{MARK}; " + python("b'x' * (80 << 20); gate('go')"), gpus=NONE)
    launcher = unit.start()
    until(lambda: figure(unit, "peak_memory_mib") >= 80, "a sample")
    launcher.kill()
    until(lambda: not processes.marked(int(unit.output()) + 1), "the sampler's end")
    (dash.root / "go").touch()
    assert 80 <= unit.task().peak_memory_mib < 110


@pytest.mark.long
def test_cpu_time_has_the_children_that_ended_and_each_attempt_its_own(node):
    burn = python("while time.process_time() < 0.3: pass")
    unit = node.unit(f"{burn}; {burn}; [ $GPULANE_ATTEMPT = 2 ]", gpus=NONE, retries=1)
    assert unit.run() == 0
    assert unit.task().attempt == 2 and 0.55 <= unit.task().cpu_time_s < 1.1


def test_gpu_figures_are_of_the_task_s_own_cards(node, cards):
    cards("T4 used=9000 use=100", "T4 used=3000 use=80", "T4 used=5 use=0")
    unit = node.unit(GATE, gpus=GpuRequest(count=2))
    launcher = unit.start(CUDA_VISIBLE_DEVICES="1,2")
    until(lambda: figure(unit, "peak_gpu_memory_mib"), "a sample")
    (node.root / "go").touch()
    assert launcher.wait(PATIENCE_S) == 0
    task = unit.task()
    assert (task.peak_gpu_memory_mib, task.mean_gpu_use, task.gpus_used) == (3000, 40, 1)


@pytest.mark.long
@pytest.mark.parametrize("node", ["dash"], indirect=True)
@pytest.mark.parametrize("how", ["share", "MIG", "hook"])
def test_of_a_part_of_a_card_only_its_own_processes_count(node, cards, how):
    card = "A100-40GB mig=3g.20gb,3g.20gb" if how == "MIG" else "A100-40GB use=90"
    site = {"hooks": ("before_unit() { gpulane_gpus_are_shared=1; }",)} if how == "hook" else None
    cards(card)
    listed = subprocess.check_output(["nvidia-smi", "-L"], env=node.env, text=True)
    unit = node.unit(f"echo $$; {GATE}", site, gpus=GpuRequest(share=how == "share"))
    unit.start(CUDA_VISIBLE_DEVICES=listed.split()[-1].rstrip(")"))
    cards(f"{card} process={int(unit.until_output())}:700 process={os.getpid()}:5000")
    until(lambda: figure(unit, "peak_gpu_memory_mib"), "a sample")
    assert (unit.task().peak_gpu_memory_mib, unit.task().mean_gpu_use) == (700, None)


@pytest.mark.long
def test_a_hung_nvidia_smi_holds_nothing_up(node, cards):
    cards("T4")
    unit = node.unit(f"{MARK}; {GATE}; exit 3")
    launcher = unit.start(CUDA_VISIBLE_DEVICES="0")
    sampler = int(unit.until_output()) + 1
    cards("T4", hang="nvidia-smi")
    until(lambda: "nvidia-smi" in map(processes.program_of, processes.marked(sampler)), "a call")
    until(lambda: figure(unit, "peak_memory_mib"), "a sample")
    (node.root / "go").touch()
    assert launcher.wait(PATIENCE_S) == 3
    assert not processes.marked(sampler)


@pytest.mark.long
def test_sampling_goes_on_while_a_stopped_task_saves_its_work(dash):
    saving = "import signal\nsignal.signal(15, lambda *_: b'x' * (60 << 20))\n"
    unit = dash.unit("exec " + python(saving + "print('up'); gate('go')"), gpus=NONE)
    launcher = unit.start()
    unit.until_output()
    until(lambda: figure(unit, "peak_memory_mib") > 4, "a sample")
    os.killpg(launcher.pid, signal.SIGTERM)
    until(lambda: figure(unit, "peak_memory_mib") >= 60, "a later sample")


@pytest.mark.long
def test_address_space_is_told_where_the_node_limits_it(node):
    node.argv = ["sh", "-c", 'ulimit -v 8000000; exec "$@"', "sh", *node.argv]
    unit = node.unit(python("import mmap; held = mmap.mmap(-1, 2 << 30); gate('go')"), gpus=NONE)
    unit.start()
    until(lambda: figure(unit, "peak_address_space_mib") >= 2048, "a sample")
    assert unit.task().peak_address_space_mib < 2200 and unit.task().peak_memory_mib < 40


class Readings:
    """Feeds use.awk as use.sh does, and gives the task that its notes make."""

    def __init__(self, awk, key="use", shares=""):
        terms = [f"key={key}", f"cards={UUIDS[0]}", f"shares={shares}"]
        self.argv = [*awk, *(word for term in terms for word in ("-v", term)), part("use.awk")]
        self.key, self.state, self.record = key, "", "0 1 start\n"

    def take(self, now, *lines):
        given = "\n".join([self.state, *lines, f"{now:.2f} 1.00\n"])
        self.state = subprocess.check_output(self.argv, input=given, text=True)
        for note in self.state.partition("\n")[0].split()[2:]:
            self.record += f"0 1 {self.key} 0,{note}\n"
        return latest_attempts(self.record)[0].as_task()


def process(pid, *, parent=1, own=0, reaped=0, mib=1, share=None, high=None, stays=True):
    at = f"/proc/{pid}/status"
    size = f"{at}:VmHWM:\t{(high or mib) << 10} kB\n{at}:VmRSS:\t{mib << 10} kB"
    return "\n".join(
        [
            f"/proc/{pid}/stat:{pid} (a) b (c) S {parent} {'0 ' * 9}{own} 0 {reaped} 0 20",
            size,
            f"/proc/{pid}/smaps_rollup:Pss: {(share or mib) << 10} kB",
            size if stays else "",
        ]
    )


@pytest.mark.parametrize("awk", AWKS, ids=" ".join)
class TestReadings:
    def test_cpu_time_counts_a_process_once_whoever_waits_for_it(self, awk):
        readings = Readings(awk)
        tree = [process(10, own=100), process(11, parent=10, own=200), process(12, own=400)]
        assert readings.take(1, *tree).cpu_time_s == 7
        assert readings.take(2, process(10, own=100, reaped=250)).cpu_time_s == 7.5
        assert readings.take(3, process(13, own=2**32)).cpu_time_s == 7.5 + 2**32 / 100

    def test_workers_that_end_during_a_reading_do_not_inflate_the_peak(self, awk):
        readings = Readings(awk)
        steady = [process(pid, mib=900, share=300) for pid in (10, 11, 12)]
        assert readings.take(1, *steady).peak_memory_mib == 900
        ending = [process(11, mib=900, share=450, stays=False), process(12, mib=900)]
        assert readings.take(2, steady[0], *ending).peak_memory_mib == 900

    def test_a_spike_adds_to_what_the_others_held_but_not_to_what_came_after(self, awk):
        readings = Readings(awk)
        readings.take(1, process(10, mib=500), process(11, mib=100))
        spiked = [process(10, mib=500), process(11, mib=100, high=400), process(12, mib=200)]
        assert readings.take(2, *spiked).peak_memory_mib == 900

    def test_mean_gpu_use_is_over_time(self, awk):
        readings = Readings(awk, "gpu_use")
        readings.take(100, f"card {UUIDS[0]} 10 0")
        readings.take(101.5, f"card {UUIDS[0]} 10 0")
        assert readings.take(109.5, f"card {UUIDS[0]} 10 100").mean_gpu_use == 80

    @pytest.mark.parametrize(
        ("card", "holders", "figures"),
        [
            ("5000 70", ["unseen 4990"], (5000, 70)),  # from inside a container
            ("5000 70", ["own 4000", "other 90"], (5000, 70)),  # beside a desktop
            ("5000 70", ["own 1000", "other 3990"], (1000, None)),
            ("5000 70", ["own 1000", "unseen 3990"], (1000, None)),
            ("5000 70", ["other 4990"], (None, None)),
            ("[N/A] 70", ["own 300", "own 400"], (700, 70)),
            ("[InsufficientPermissions] [N/A]", ["own [N/A]"], (None, None)),
        ],
    )
    def test_a_card_s_figures_count_only_while_it_is_the_task_s(self, awk, card, holders, figures):
        lines = [holder.replace(" ", f" {UUIDS[0]} ") for holder in holders]
        task = Readings(awk, "gpu_use").take(1, *lines, f"card {UUIDS[0]} {card}")
        assert (task.peak_gpu_memory_mib, task.mean_gpu_use) == figures


def test_the_notes_of_a_week_are_few():
    readings = Readings(AWKS[0])
    readings.take(0, process(10))
    for second in range(600_000, 600_100, 2):
        readings.take(second, process(10, own=second, mib=second // 10))
    assert readings.record.count(" use ") == 2


def test_several_nodes_give_the_figures_of_the_hungriest():
    notes = [
        "use 0,100,500,",
        "use 1,300,200,",
        "cpu 0,550",
        "gpu_use 0,10,90,2",
        "gpu_use 1,20,50,1",
    ]
    task = latest_attempts("".join(f"0 1 {note}\n" for note in notes))[0].as_task()
    assert (task.peak_memory_mib, task.cpu_time_s) == (300, 5.5)
    assert (task.peak_gpu_memory_mib, task.mean_gpu_use, task.gpus_used) == (20, 70, 2)


def test_a_damaged_note_is_no_error():
    rng = random.Random(1)
    for _ in range(2000):
        value = "".join(
            rng.choices(["1", "0", ",", ",", " ", "-", "²", "9" * 20], k=rng.randrange(8))
        )
        key = rng.choice(["use", "cpu", "gpu_use"])
        task = latest_attempts(f"0 1 {key} {value}\n")[0].as_task()
        assert 0 <= (task.peak_memory_mib or 0) < 2**63
