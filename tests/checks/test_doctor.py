"""Each of doctor's checks, on a node whose /sys, /proc, /dev and /etc are folders of the test."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpulane.checks.doctor import cards
from gpulane.checks.doctor.kernel_log import logged_faults
from gpulane.checks.doctor.run import doctor
from gpulane.diagnosis.survey import Survey
from gpulane.gpu.nvml import InstalledCard
from gpulane.schedulers.local import locks
from testbed.driver import uuids
from tests.checks.nodes import ADDRESSES, DRIVER, FakeNode, only, problems

IDS = uuids("node", 2)
XID_79 = "NVRM: Xid (PCI:0000:17:00): 79, pid=0, GPU has fallen off the bus."


@pytest.fixture
def node(tmp_path, monkeypatch):
    return FakeNode(tmp_path, monkeypatch)


def test_a_healthy_node_passes_every_link_and_is_left_as_it_was(node, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    steps = []
    report = node.doctor(on_progress=lambda *step: steps.append(step))
    assert report.ok and {c.status for c in report.checks if c.id != "fabric"} == {"pass"}
    assert [c.gpu for c in report.checks if c.id == "compute"] == IDS
    assert [(cell.gpu, cell.status) for cell in report.grid] == [(one, "pass") for one in IDS]
    assert report.summary == "2 of 2 GPUs computed. No failure."
    assert [done for _, done, _ in steps] == list(range(steps[0][2]))
    assert sorted(tmp_path.rglob("*")) == before


def test_a_working_driver_outranks_links_that_cannot_be_seen(node):
    node.remove("sys", "proc", "dev")
    report = node.doctor()
    unseen = {c.id for c in report.checks if c.status == "skip"}
    assert report.ok and not problems(report) and unseen >= {"pci", "module", "devices", "xid"}
    assert report.summary.startswith("2 of 2")


@pytest.mark.parametrize("has_libraries", [True, False])
def test_a_machine_without_a_gpu_is_told_so_and_nothing_else(node, monkeypatch, has_libraries):
    node.remove("sys", "proc", "dev")
    node.has(fault="no-driver")
    if not has_libraries:
        node.break_libraries()
    else:
        node.write("dev/nvidiactl", "")
    report = node.doctor()
    assert [c.message for c in report.checks] == ["This machine has no NVIDIA GPU."]
    assert not report.ok


def test_amd_cards_are_named(node):
    node.unload()
    node.remove("sys", "dev")
    node.add_pci("0000:03:00.0", vendor="0x1002", driver="amdgpu")
    assert "/dev/kfd" in only(node.doctor(), "pci").fix


@pytest.mark.parametrize(("driver", "said"), [("nouveau", "Blacklist"), ("vfio-pci", "virtual")])
def test_another_driver_holds_the_cards(node, driver, said):
    node.unload()
    for address in ADDRESSES:
        node.add_pci(address, driver=driver)
    report = node.doctor()
    assert said in only(report, "module").fix and report.checks[-1].id == "module"


@pytest.mark.parametrize(
    ("built_for", "lockdown", "said"),
    [
        ("4.19.0-old", "", "dkms"),
        (None, "", "Install"),
        (os.uname().release, "[none] integrity", "modprobe"),
        (os.uname().release, "none [integrity]", "Secure Boot"),
    ],
)
def test_why_the_module_is_not_loaded(node, built_for, lockdown, said):
    node.unload()
    node.write(f"lib/modules/{os.uname().release}/modules.dep", "kernel/forcedeth-nvidia.ko:\n")
    node.write("sys/kernel/security/lockdown", lockdown)
    if built_for:
        node.write(f"lib/modules/{built_for}/modules.dep", "updates/dkms/nvidia.ko.xz: drm.ko\n")
    assert said in only(node.doctor(), "module").fix


def test_a_library_of_another_version_is_named_beside_the_module(node):
    node.has("T4", "T4", fault="driver-mismatch")
    node.install_library("libnvidia-ml.so", "560.35.03")
    report = node.doctor()
    check = only(report, "libraries")
    assert DRIVER in check.message and "libnvidia-ml.so.560.35.03" in check.message
    assert "reboot" in check.fix and report.checks[-1] == check


def test_a_mismatch_is_found_where_the_module_cannot_be_seen(node):
    node.remove("sys", "proc", "dev")
    node.has("T4", fault="driver-mismatch")
    assert "reboot" in only(node.doctor(), "libraries").fix


def test_missing_libraries(node):
    node.break_libraries()
    assert "libcuda.so.1 can't be loaded" in only(node.doctor(), "libraries").message


def test_the_toolkits_stub_is_not_the_driver(node):
    node.install_library("libcuda.so", DRIVER, folder="cuda/lib64/stubs")
    assert "stub" in only(node.doctor(), "libraries").message


def test_a_compatibility_library_is_only_for_data_centre_cards(node):
    node.install_library("libcuda.so", "570.86.10", folder="cuda/compat")
    assert node.doctor().ok
    node.has("RTX4090", "RTX4090")
    assert "compat" in only(node.doctor(), "libraries").message


def test_device_files_for_one_group(node):
    (node.root / "dev/nvidiactl").chmod(0o660)
    assert "mode 660" in only(node.doctor(), "devices", "warn").message
    node.has("T4", "T4", fault="no-permission")
    node.write("sys/fs/selinux/enforce", "1")
    assert "SELinux is enforcing" in only(node.doctor(), "devices").message


def test_missing_device_files(node):
    node.has()
    node.remove("dev")
    assert "/dev/nvidiactl is missing" in only(node.doctor(), "devices").message


def test_a_container_whose_cgroup_has_lost_the_devices(node, monkeypatch):
    node.has()
    node.write(".dockerenv", "")
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "systemd reload" in only(node.doctor(), "devices").message


@pytest.mark.parametrize(
    ("call", "step"), [("nvmlInit", "while starting"), ("nvmlDeviceGetName", "about GPU 0")]
)
@pytest.mark.long
def test_a_driver_that_hangs(node, call, step):
    node.has("T4", "T4", hang=call)
    node.log("NVRM: Xid (PCI:0000:10:00): 119, Timeout waiting for RPC from GSP!")
    check = only(node.doctor(timeout="5s"), "driver")
    assert "did not answer within 5 seconds" in check.message
    assert step in check.message and "119" in check.message


@pytest.mark.long
def test_cuda_that_hangs(node):
    node.has("T4", "T4", hang="cuInit")
    assert "did not answer" in only(node.doctor(timeout=5), "cuda").message


def test_a_card_off_the_bus_is_one_finding(node):
    node.has("T4", "T4", fault="lost-gpu")
    node.log(XID_79, "NVRM: Xid (PCI:0000:17:00): 119, Timeout waiting for RPC from GSP!")
    report = node.doctor()
    check = only(report, "cards")
    assert check.gpu == ADDRESSES[1] and XID_79 in check.message
    assert [c.gpu for c in report.checks if c.id == "compute"] == IDS[:1]


def test_a_card_off_the_bus_in_a_message_of_several_lines(node):
    node.has("T4")
    node.log(r"NVRM: The NVIDIA GPU 0000:17:00.0\x0aNVRM: (PCI ID: 10de:1eb8) installed in this "
             r"system has\x0aNVRM: fallen off the bus and is not responding")  # fmt: skip
    assert "left the PCIe bus" in only(node.doctor(), "cards").message


def test_a_card_that_did_not_start_differs_from_one_that_is_kept_from_us(node):
    node.has("T4")
    assert only(node.doctor(), "cards").gpu == ADDRESSES[1]
    node.remove("dev/nvidia1")
    assert not problems(node.doctor())
    node.log("NVRM: GPU 0000:17:00.0: RmInitAdapter failed! (0x26:0xffff:1290)")
    assert "RmInitAdapter" in only(node.doctor(), "cards").message


def test_without_a_bus_spare_device_files_hint_at_a_missing_card(node):
    node.has("T4")
    node.remove("sys")
    assert "2 cards have device files" in only(node.doctor(), "cards", "warn").message


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        *((f"{number}, pid=7", "reset") for number in (109, 110, 136, 143, 155, 156, 158)),
        *((f"{number}, pid=7", None) for number in (31, 43, 63, 92, 94)),
        ("149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 00 (0x021405c6 0x00000000)", "NVLink"),
        ("145, RLW_REMAP Nonfatal XC0 i0 Link 00 (0x00000004 0x00000001)", None),
        ("154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)", "reset"),
        (
            "154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)",
            "reboot",
        ),
        ("154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", None),
    ],
)
def test_an_xid_gets_the_advice_of_nvidia_s_catalogue(text, advice):
    faults = logged_faults(SimpleNamespace(kernel_log=[f"NVRM: Xid (PCI:0000:10:00): {text}"]))
    assert [advice in fault.advice for fault in faults] == ([True] if advice else [])


@pytest.mark.parametrize("earlier", [63, 109, 48])
def test_no_earlier_xid_hides_that_a_card_has_left_the_bus(earlier):
    log = [f"NVRM: Xid (PCI:0000:17:00): {earlier}, pid=7", XID_79]
    assert [fault.line for fault in logged_faults(SimpleNamespace(kernel_log=log))] == [XID_79]


def test_only_xids_that_blame_the_card_count(node):
    node.log("NVRM: Xid (PCI:0000:10:00): 13, pid=7, Graphics Exception")
    assert not problems(node.doctor())
    node.log("NVRM: Xid (PCI:0000:10:00): 95, pid=7, Uncontained: FBHUB")
    assert only(node.doctor(), "xid", "warn").gpu == IDS[0]


@pytest.mark.parametrize(
    ("card", "check", "status", "said"),
    [
        ("A100-40GB persistence=0", "persistence", "warn", "off on GPU 1"),
        ("A100-40GB mode=prohibited", "mode", "fail", "Prohibited"),
        ("A100-40GB mig=", "mig", "fail", "no instance"),
        ("A100-40GB ecc=3", "ecc", "fail", "3 uncorrected ECC errors and bad memory"),
        ("A100-40GB used=9000", "holders", "warn", "9,000 MiB in use, but no process"),
        ("A100-40GB mode=exclusive process=77:10", "holders", "warn", "process 77"),
        ("A100-40GB fault=dead-gpu", "compute", "fail", "LAUNCH_FAILED"),
        ("A100-40GB fault=wrong-result", "compute", "fail", "wrong result"),
    ],
)
def test_a_fault_of_one_card_is_one_finding(node, card, check, status, said):
    node.has("A100-40GB", card)
    report = node.doctor()
    assert said in only(report, check, status).message
    assert report.grid[0].status == "pass"


def test_states_that_the_stand_in_lacks():
    survey = Survey(
        cards=[InstalledCard(index=0, uuid="GPU-1", mig_pending=True, repair_failed=True)]
    )
    assert [(c.status, c.fix) for c in cards.ecc(survey)] == [("fail", "Replace the card.")]
    assert [c.status for c in cards.mig(survey)] == ["warn"]
    pending = Survey(
        cards=[InstalledCard(index=0, uuid="GPU-1", ecc_errors=0, repair_pending=True)]
    )
    assert [c.status for c in cards.ecc(pending)] == ["warn"]


def test_a_missing_compiler_is_not_blamed_on_the_card(node):
    node.has("T4", "T4", fault="no-jit")
    assert all("libnvidia-ptxjitcompiler" in c.message for c in problems(node.doctor()))
    assert not node.doctor().ok


def test_each_slice_computes(node):
    node.has("A100-40GB mig=3g.20gb,1g.5gb", "A100-40GB")
    assert node.doctor().summary == "3 of 3 GPUs computed. No failure."


def test_missing_uvm(node):
    node.has("T4", "T4", fault="no-uvm")
    node.remove("dev/nvidia-uvm")
    assert "nvidia-modprobe -u" in only(node.doctor(), "uvm").fix
    node.remove("dev")
    assert "nvidia-modprobe -u" in only(node.doctor(), "cuda").fix


def test_uvm_that_cuda_would_load_is_left_unloaded(node):
    node.remove("dev/nvidia-uvm")
    node.program("nvidia-modprobe", "").chmod(0o4755)
    report = node.doctor()
    assert "containers fail" in only(report, "uvm", "warn").message
    assert report.summary.startswith("0 of 2")
    assert node.doctor(compute=True).summary.startswith("2 of 2")


def test_fabric_manager(node):
    node.add_pci("0000:c4:00.0", kind="0x068000", driver="nvidia-nvswitch")
    assert not problems(node.doctor())
    node.has("H100", "H100", fault="no-fabric-manager")
    assert "system not yet initialized" in only(node.doctor(), "fabric").message


def test_a_b200s_switches_are_found_off_the_pci_bus(node):
    node.write("sys/class/infiniband/mlx5_0/device/vpd", "V3\0SMDL=SW_MNG\0")
    assert any("serves the board's NVSwitches" in one.message for one in node.doctor().checks)
    node.has("H100", "H100", fault="no-fabric-manager")
    assert "nvlsm" in only(node.doctor(), "fabric").fix


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("The NVIDIA vGPU 0000:17:00.0 installed in this system is not supported by open", "guest"),
        ("The GeForce GTX 460 GPU is supported through the NVIDIA 390.xx Legacy drivers", "390.xx"),
    ],
)
def test_a_card_that_this_driver_refuses(node, line, advice):
    node.has("T4", "T4", fault="no-driver")
    node.log(f"NVRM: {line}")
    assert advice in only(node.doctor(), "driver").fix


@pytest.mark.parametrize(
    ("podman", "cdi", "complaint"),
    [
        ("3.4.4", "0.5.0", "has no CDI"),
        ("4.3.1", "0.6.0", "reads none after 0.5"),
        ("4.9.3", "0.7.0", "reads none after 0.6"),
        ("4.9.3", "0.6.0", None),
        ("5.1.0", "0.7.0", None),
    ],
)
def test_podman_must_read_the_cdi_files_version(node, podman, cdi, complaint):
    node.program("podman", f"echo podman version {podman}")
    node.write("etc/cdi/nvidia.yaml", f"cdiVersion: {cdi}\nkind: nvidia.com/gpu\n")
    [check] = [one for one in node.doctor().checks if one.id == "podman"]
    assert check.status == ("fail" if complaint else "pass")
    assert (complaint or "gets GPUs") in check.message


def test_busy_cards_are_left_alone(node):
    node.has("T4 process=77:10 fault=dead-gpu", "T4 fault=dead-gpu")
    lock = locks.open_lock(IDS[1])
    assert locks.claim(lock)
    report = node.doctor()
    os.close(lock)
    left = [c.message for c in report.checks if c.id == "compute" and c.status == "skip"]
    assert report.ok and "process 77" in left[0] and "gpulane job" in left[1]


def test_a_desktop_does_not_make_a_card_busy_but_a_large_program_that_draws_does(node):
    node.has("T4 process=7:90 graphics=7:90 graphics=8:2000", "T4 process=9:4000 graphics=9:4000")
    report = node.doctor()
    assert [cell.status for cell in report.grid] == ["pass", "skip"] and not problems(report)


def test_a_busy_slice_leaves_the_others_to_compute(node):
    node.has("A100-40GB mig=3g.20gb,1g.5gb process=77:3000:0", "A100-40GB")
    assert [cell.status for cell in node.doctor().grid] == ["skip", "pass", "pass"]


def test_the_mps_server_is_no_stray_holder(node):
    node.has("T4 mode=exclusive process=77:30", "T4")
    node.add_process(77, "nvidia-cuda-mps")
    assert not problems(node.doctor())


def test_an_htcondor_gpu_job_in_a_slot_without_one(node, monkeypatch):
    for name in ("JOB", "MACHINE"):
        monkeypatch.setenv(f"_CONDOR_{name}_AD", f"/scratch/{name}")
    node.write("scratch/JOB", "Requirements = true\nRequestGPUs = 1\n")
    node.write("scratch/MACHINE", 'AssignedGPUs = "GPU-8932f937"\nGPUs = 1\n')
    assert not problems(node.doctor())
    node.write("scratch/MACHINE", "Cpus = 1\nGPUs = 0\n")
    node.remove("sys", "proc", "dev")
    node.has(fault="no-driver")
    assert "Requirements" in only(node.doctor(), "htcondor").fix


def test_a_managed_node_computes_only_when_asked(node):
    node.has("T4", "T4 fault=dead-gpu")
    node.add_process(50, "slurmd")
    assert node.doctor().ok
    assert only(node.doctor(compute=True), "compute").gpu == IDS[1]


def test_a_process_outside_any_job(node):
    node.has("T4 process=77:10", "T4 process=78:10")
    for pid, name, parent in [(50, "slurmd", 1), (60, "slurmstepd", 1), (77, "train", 60)]:
        node.add_process(pid, name, parent)
    node.add_process(78, "miner")
    check = only(node.doctor(), "holders", "warn")
    assert check.gpu == IDS[1] and "miner (process 78), which is no job of Slurm" in check.message


@pytest.mark.parametrize(
    ("variables", "status", "said"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, "warn", "fastest first"),
        ({"CUDA_VISIBLE_DEVICES": "7"}, "warn", "leaves 0 of 2"),
        ({"CUDA_VISIBLE_DEVICES": IDS[0]}, "warn", "some programs can't read"),
        ({"CUDA_VISIBLE_DEVICES": IDS[0][:12]}, "warn", "whole UUID"),
        ({"JOB_ID": "4", "SGE_O_HOST": "submit"}, "warn", "not told which GPU"),
        ({"KUBERNETES_SERVICE_HOST": "x", "NVIDIA_VISIBLE_DEVICES": "all"}, "warn", "every GPU"),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=13.0 brand=tesla"}, "fail", "needs CUDA 13.0"),
    ],
)
def test_variables(node, monkeypatch, variables, status, said):
    node.has("T4", "A100-40GB")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert said in only(node.doctor(), "environment", status).message


def test_a_scheduler_adds_its_fix_for_short_uuids(node, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", IDS[0][:12])
    assert "is whole. On HTCondor, add -uuid" in only(node.doctor(), "environment", "warn").fix


def test_several_slices_in_one_process(node, monkeypatch):
    node.has("A100-40GB mig=3g.20gb,1g.5gb", "A100-40GB")
    slices = [cell.gpu for cell in node.doctor().grid[:2]]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(slices))
    assert "only one MIG" in only(node.doctor(), "environment", "warn").message


@pytest.mark.parametrize(
    ("info", "settings", "status", "said"),
    [
        ({"DockerRootDir": "/var/snap/docker/common"}, "", "fail", "snap"),
        ({"SecurityOptions": ["name=rootless"]}, "#no-cgroups = true", "fail", "rootless"),
        ({"CgroupDriver": "systemd"}, "", "warn", "systemd reload"),
    ],
)
def test_dockers_that_the_testbed_cannot_be(node, info, settings, status, said):
    node.program("docker", f"echo '{json.dumps({'ServerVersion': '27.0'} | info)}'")
    node.program("nvidia-container-runtime-hook", "")
    node.write("etc/nvidia-container-runtime/config.toml", settings)
    assert said in only(node.doctor(), "docker", status).message


@pytest.mark.long
def test_a_runtime_that_hangs_is_skipped(node):
    node.program(
        "docker", f'[ "$1" = --version ] || exec {shutil.which("sleep", path=os.defpath)} 60'
    )
    [check] = [c for c in node.doctor(timeout="5s").checks if c.id == "docker"]
    assert check.status == "skip" and "did not answer" in check.message


def test_selinux_keeps_devices_from_podman(node):
    node.program("podman", "")
    node.write("etc/cdi/nvidia.yaml", "kind: nvidia.com/gpu\n")
    node.write("sys/fs/selinux/enforce", "1")
    node.write("sys/fs/selinux/booleans/container_use_devices", "0 0")
    assert "setsebool" in only(node.doctor(), "podman", "warn").fix


def test_the_command_gives_the_designs_json(user, node):
    node.has("T4 fault=dead-gpu")
    env = {name: os.environ[name] for name in ("STANDIN_GPUS", "LD_LIBRARY_PATH", "PATH")}
    report = user.json("doctor", "--size=50", "--compute", "--junit=r.xml", env=env, code=1)
    [check] = [c for c in report["checks"] if c["id"] == "compute" and c["status"] == "fail"]
    assert report["ok"] is False and {*check} == {"id", "status", "host", "gpu", "message", "fix"}
    assert (check["host"], check["gpu"]) == (os.uname().nodename, IDS[0])
    assert "<failure" in Path(user.folder, "r.xml").read_text()


def test_doctor_is_not_fooled_by_a_daemon_in_a_container(node):
    node.write("proc/50/status", "Name:\tkubelet\nPPid:\t1\nNSpid:\t50\t7\n")
    assert doctor(root=str(node.root), size=50).summary.startswith("2 of 2")
