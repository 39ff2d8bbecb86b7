import subprocess
from collections import Counter

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpulane.job.model import Job
from gpulane.launch import command
from gpulane.launch.script import launcher
from gpulane.launch.site import Run, Site
from gpulane.launch.starts import Starts
from gpulane.targets.packing import spread_evenly

STARTS = st.dictionaries(st.integers(0, 99), st.integers(2, 3), min_size=1).map(
    lambda attempts: sorted(attempts.items())
)
SCATTERED = [(task, 2 + task % 5 // 3) for task in range(3000) if task % 7]


def read(text):
    return msgspec.json.decode(text, type=Starts, dec_hook=Starts.decoded)


@given(STARTS)
def test_starts_are_read_back_from_spans_and_from_plain_pairs(pairs):
    stored = msgspec.json.encode(Starts(pairs), enc_hook=Starts.encoded)
    assert list(read(stored)) == list(read(msgspec.json.encode(pairs))) == pairs
    run = Run(id="1", token="0", job=Job(array=100), again=read(stored))
    assert [run.position_of(task) for task, _ in pairs] == list(range(len(pairs)))


@given(STARTS, st.integers(1, 40), st.booleans())
def test_each_task_of_a_round_has_the_unit_that_runs_it_and_no_other_has_any(pairs, pack, is_dealt):
    for again in (Starts(pairs), Starts()):
        job = Job(array=100, pack=pack, dealt=pack if is_dealt else 0)
        run = Run(id="1", token="0", job=job, again=again)
        assert sorted(map(run.start_at, range(run.count))) == list(
            again or [(n, 1) for n in range(100)]
        )
        units = {task: unit for unit in range(run.units) for task, _ in run.starts_of(unit)}
        assert list(map(run.unit_of, range(100))) == list(map(units.get, range(100)))


@pytest.mark.parametrize("slow", [range(10), range(0, 40, 4), range(3, 40, 4)])
def test_a_deal_spreads_slow_tasks_that_lie_together_or_in_step(slow):
    run = Run(id="1", token="0", job=spread_evenly(Job(array=40, max_parallel=4), 40, list))
    assert sorted(Counter(map(run.unit_of, slow)).values()) == [2, 2, 3, 3]


@settings(max_examples=25)
@given(STARTS, st.booleans(), st.sampled_from(["queue", "scheduler"]), st.integers(0, 9))
@example(SCATTERED, False, "queue", 0)
@example(SCATTERED, True, "scheduler", 7)
def test_the_launcher_finds_each_position_of_a_later_round(
    tmp_path, pairs, has_lines, started_by, dealt
):
    job = Job(commands=tuple(f"é{n}" for n in range(3000))) if has_lines else Job(array=3000)
    run = Run(
        id="1",
        token="0",
        job=msgspec.structs.replace(job, dealt=dealt),
        round=2,
        again=Starts(pairs),
    )
    probe = 'for n do _gl_select "$n"; echo $gpulane_task $gpulane_attempt $_gl_line; done'
    script = tmp_path / "launch.sh"
    site = Site(
        folder="/none", started_by=started_by, hooks=(f"before_unit() {{ {probe}; exit; }}",)
    )
    script.write_text(launcher(run, site))
    positions = [*range(0, len(pairs), 1 + len(pairs) // 20), len(pairs) - 1]
    shown = subprocess.check_output(["sh", script, *map(str, positions)], text=True)
    assert [line.split() for line in shown.splitlines()] == [
        [str(task), str(attempt), *([f"é{task}"] if has_lines else [])]
        for task, attempt in map(run.start_at, positions)
    ]


def test_a_round_of_every_second_task_needs_no_table():
    again = Starts((task, 2) for task in range(1, 100_000, 2))
    assert again.encoded() == [(1, 2, 50_000, 2)]
    assert not list(command.table_blocks(Run(id="1", token="0", job=Job(), again=again)))
