"""From the GPUs that a scheduler offers to exactly those that the task asked for."""

import pytest

from gpulane.gpu.card import GpuRequest
from gpulane.job.model import AsWritten
from gpulane.launch import script
from gpulane.launch.site import Followed
from testbed import driver
from testbed.driver.fixture import StandIn
from tests.harness import PATIENCE_S

REPORT = 'echo "${CUDA_VISIBLE_DEVICES-unset}/$GPULANE_GPU_UUIDS"'
HOLD = f"{REPORT}; until [ -e go ]; do sleep 0.05; done"
MIXED = ["A100-40GB", "T4", "T4", "A100-80GB"]
UUIDS = driver.uuids("node", 4)


@pytest.fixture
def node(node, tmp_path):
    stand_in = StandIn(tmp_path / "driver")
    path = stand_in.env["PATH"].partition(":")[0] + ":" + node.env["PATH"]
    node.env = stand_in.env | node.env | {"PATH": path}
    node.has = stand_in.has
    node.has(*MIXED)
    return node


def given(*indices):
    return f"{','.join(map(str, indices))}/{','.join(UUIDS[index] for index in indices)}\n"


def outcome(node, offered=None, **asked):
    """What the command saw, or else why it didn't run."""
    unit = node.unit(REPORT, gpus=GpuRequest(**asked))
    code = unit.run(**{} if offered is None else {"CUDA_VISIBLE_DEVICES": offered})
    assert code == (0 if unit.output() else 125)
    return unit.output() or unit.task().reason


def as_written(node, count, offered=None):
    """As `outcome`, for a native file on its own scheduler."""
    mark = AsWritten(file_name="job")
    unit = node.unit(REPORT, gpus=GpuRequest(count=count), hand_over=False, as_written=mark)
    unit.run(**{} if offered is None else {"CUDA_VISIBLE_DEVICES": offered})
    return unit.output() or unit.task().reason


def test_a_native_file_keeps_what_it_was_given_unless_that_is_nothing(node):
    assert as_written(node, 0, "1,2") == as_written(node, 1, "1,2") == given(1, 2)
    assert as_written(node, 0) == as_written(node, 1) == "unset/\n"
    assert "has none of those" in as_written(node, 1, "7")
    node.has()
    assert "asked for a GPU" in as_written(node, 1, "0")
    assert as_written(node, 0, "0") == "0/\n"


def test_each_way_of_naming_cards_becomes_indices(node):
    assert outcome(node, "3,1", count=2) == given(1, 3)
    assert outcome(node, UUIDS[2]) == given(2)
    assert outcome(node, f"{UUIDS[3][:12]}, {UUIDS[0][:12]}", count=2) == given(0, 3)
    assert outcome(node, "CUDA1") == given(1)


def test_too_wide_an_offer_is_narrowed_to_the_smallest_cards_that_fit(node):
    assert outcome(node, "0,1,2,3") == given(1)
    assert outcome(node, "0,1,2,3", models=("A100",)) == given(0)
    assert outcome(node, "0,1,2,3", memory_mib=50_000) == given(3)
    assert outcome(node, "0,1,2,3", count=2, min_capability=(8, 0)) == given(0, 3)


def test_an_offer_that_doesn_t_fit_fails_before_the_command(node):
    assert "Tesla T4" in outcome(node, "1", models=("A100",))
    assert "needs 2 GPUs" in outcome(node, "1", count=2)
    assert "offered: 10000" in outcome(node, "10000")
    assert "only CUDA 12.4" in outcome(node, "0", cuda=(12, 10))


def test_the_cuda_version_is_read_from_the_banner_of_driver_610(node):
    banner = "| NVIDIA-SMI 610.43.02     KMD Version: 610.43.02     CUDA UMD Version: 13.3   |"
    newer = node.root / "newer/nvidia-smi"
    newer.parent.mkdir()
    older = f'PATH="{node.env["PATH"]}" exec nvidia-smi "$@"'
    newer.write_text(f'#!/bin/sh\n[ $# = 0 ] || {older}\necho "{banner}"\n')
    newer.chmod(0o755)
    node.env["PATH"] = f"{newer.parent}:{node.env['PATH']}"
    assert outcome(node, "0", cuda=(13, 3)) == given(0)
    assert "only CUDA 13.3" in outcome(node, "0", cuda=(13, 4))


def test_a_job_that_takes_outputs_from_another_gets_its_cards(node):
    earlier = Followed(
        id="6", folder=str(node.root), tasks=1, shape="files", submitted=0, wanted=()
    )
    unit = node.unit(REPORT, follows=(earlier,), gpus=GpuRequest(count=1))
    assert unit.run(CUDA_VISIBLE_DEVICES="2") == 0
    assert unit.output() == given(2)


def test_a_broken_driver_is_quoted(node):
    node.has("T4", fault="driver-mismatch")
    assert "version mismatch" in outcome(node, "0")


def test_a_task_that_asks_for_none_sees_none(node):
    assert outcome(node, "0,1", count=0) == "/\n"


def test_without_the_hand_over_the_offer_stays_as_it_is(node):
    unit = node.unit(REPORT, hand_over=False)
    unit.run(CUDA_VISIBLE_DEVICES="3,10000")
    assert unit.output() == "3,10000/\n"


def test_beside_mig_slices_cards_go_by_uuid(node):
    node.has("A100-40GB mig=3g.20gb", "T4")
    assert outcome(node) == f"{UUIDS[1]}/{UUIDS[1]}\n"
    assert outcome(node, "MIG-1234") == "MIG-1234/MIG-1234\n"


def test_where_none_are_assigned_units_claim_different_cards(node):
    units = [node.unit(HOLD, gpus=GpuRequest(count=count)) for count in (1, 2, 1)]
    processes = [unit.start() for unit in units]
    held = [unit.until_output().partition("/")[0] for unit in units]
    assert sorted(",".join(held).split(",")) == ["0", "1", "2", "3"]

    latecomer = node.unit(REPORT)
    processes.append(latecomer.start())
    (node.root / "go").touch()
    assert [process.wait(PATIENCE_S) for process in processes] == [0] * 4


def test_a_claim_passes_over_busy_cards_and_gives_up_in_the_end(node, monkeypatch):
    monkeypatch.setattr(script, "_CLAIM_PATIENCE_S", 0)
    node.has("T4 process=1:100", "T4")
    assert outcome(node) == given(1)
    assert "other programs hold" in outcome(node, count=2)


def test_a_killed_unit_s_claim_ends_with_it(node):
    node.has("T4")
    holder = node.unit(HOLD)
    holder.start()
    holder.until_output()
    node.__exit__()
    assert outcome(node) == given(0)
