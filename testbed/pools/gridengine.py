"""Grid Engine from Debian. It has no RSMAP, so a starter method tells jobs their GPUs."""

import subprocess
from pathlib import Path
from types import MappingProxyType

from testbed import admin, modules
from testbed.batch import CARDS, CPUS, FAULTY_HOST, MEMORY_MIB, BatchPool
from testbed.bed import Bed
from testbed.install import apt

SHARE = Path("/usr/share/gridengine")
PROGRAMS = Path("/usr/lib/gridengine")
ROOT = Path("/var/lib/gridengine")
STARTER = "/usr/local/libexec/gpulane-gpu-starter"
FOREGROUND = {"SGE_ND": "1"}
SCHEDULER = {
    "schedule_interval": "0:0:1",  # Anything shorter stops the scheduler for good.
    "flush_submit_sec": "1",
    "flush_finish_sec": "1",
    "schedd_job_info": "true",
    "job_load_adjustments": "NONE",
}
QUEUE = {
    "slots": str(CPUS),
    "load_thresholds": "NONE",
    "shell": "/bin/sh",
    "shell_start_mode": "unix_behavior",
    "pe_list": "smp",
}
HOST_LISTS = "load_scaling user_lists xuser_lists projects xprojects usage_scaling report_variables"
SMP = {
    "pe_name": "smp",
    "slots": "999",
    "user_lists": "NONE",
    "xuser_lists": "NONE",
    "start_proc_args": "NONE",
    "stop_proc_args": "NONE",
    "allocation_rule": "$pe_slots",
    "control_slaves": "FALSE",
    "job_is_first_task": "TRUE",
    "urgency_slots": "min",
    "accounting_summary": "FALSE",
    "qsort_args": "NONE",
}


def edited(text: str, changes: dict[str, str]) -> str:
    """One of Grid Engine's `name value` files, with some values changed or added."""
    lines = text.replace("\\\n", "").splitlines()
    kept = [line for line in lines if line.strip() and line.split()[0] not in changes]
    return "\n".join([*kept, *(f"{name} {value}" for name, value in changes.items()), ""])


class GridEngine(BatchPool):
    sites = MappingProxyType({modules.SITE: modules.LINE})
    queue_commands = "qstat -u '*' | awk 'NR > 2 { print $1 }'", "qdel"

    def __init__(self, bed: Bed, assign_gpus: bool = True) -> None:
        """Without `assign_gpus`, it is a site that only counts GPUs, and does so per slot."""
        super().__init__(bed)
        self._assign_gpus = assign_gpus or bed.fault == "shared-gpu"
        self._execds: dict[str, subprocess.Popen[str]] = {}

    def install_scheduler(self) -> None:
        apt("gridengine-master", "gridengine-exec", "gridengine-client")

    def start_scheduler(self) -> None:
        bed = self.bed
        bed.env |= {"SGE_ROOT": str(ROOT), "SGE_CELL": "default"}
        # Each client first runs this script, which costs far more than the client itself.
        arch = SHARE / "util/arch"
        answer = bed.admin([arch]).strip()
        bed.admin(["sed", "-i", f"1a [ $# != 0 ] || {{ echo {answer}; exit; }}", arch])
        self._create_cell()
        self.start_controller()
        bed.admin(["qconf", "-as", ",".join([self.hostname, *CARDS])])
        bed.admin(["qconf", "-ah", ",".join(CARDS)])
        self.load("-Msconf", SCHEDULER, bed.admin(["qconf", "-ssconf"]))
        self.load("-Ap", SMP)
        for number, host in enumerate(CARDS):
            # Hosts share one process table, and an execd kills whatever has its job's group.
            self.load("-Aconf", {"gid_range": f"{50 + number}000-{50 + number}999"}, name=host)
            slots = {"hostname": host, "complex_values": f"slots={CPUS},mem_free={MEMORY_MIB}M"}
            self.load("-Ae", slots | dict.fromkeys(HOST_LISTS.split(), "NONE"))
        self._add_queue("all.q", {"hostlist": " ".join(CARDS)})
        if not bed.bare:
            (self._configure_gpus if self._assign_gpus else self._only_count_gpus)()
        for host in CARDS:
            self.start_execd(host)
        self.await_queues()

    def await_queues(self) -> None:
        """Wait until the qmaster has heard from every host that has a queue."""
        self.bed.wait_for("the queues", lambda: "@" not in self._unknown_queues())

    def _unknown_queues(self) -> str:
        return self.bed.admin(["qstat", "-f", "-qs", "u"])

    def start_execd(self, host: str) -> None:
        self._execds[host] = self.bed.daemon(f"execd-{host}", ["sge_execd"], FOREGROUND, host)

    def stop_execd(self, host: str) -> None:
        """Return once the execd has ended and the qmaster takes its host for down."""
        stop = ["qconf", "-ke", host]
        self.bed.admin(stop)
        self._execds[host].wait(60)

        def is_down() -> bool:
            # The command marks the host as down at once, and a last load report undoes that.
            if not (is_marked := f"@{host} " in self._unknown_queues()):
                self.bed.run(stop, root=True)
            return is_marked

        self.bed.wait_for(f"{host} to be down", is_down)

    def _create_cell(self) -> None:
        bed = self.bed
        state, common = bed.dir / "gridengine", ROOT / "default/common"
        bootstrap = {
            "admin_user": "none",
            "spooling_params": f"{state}/db",
            "qmaster_spool_dir": f"{state}/qmaster",
        }
        configuration = {
            "execd_spool_dir": f"{state}/execd",
            "mailer": "/bin/true",
            "administrator_mail": "none",
            "load_report_time": "00:00:01",
            "reporting_params": "accounting=true flush_time=0:0:1 accounting_flush_time=0:0:0",
        }
        bed.admin(
            f"rm -rf {common.parent}; mkdir -p {state}/db {state}/execd {state}/qmaster/job_scripts"
        )
        bed.write(common / "act_qmaster", f"{self.hostname}\n")
        bed.write(
            common / "bootstrap", edited((SHARE / "default-bootstrap").read_text(), bootstrap)
        )
        defaults = (SHARE / "default-configuration").read_text()
        bed.write(state / "configuration", edited(defaults, configuration))
        bed.admin(f"""
            ln -s {state}/qmaster/messages {bed.log("qmaster-messages")}
            cd {PROGRAMS}
            ./spoolinit berkeleydb libspoolb {state}/db init
            ./spooldefaults configuration {state}/configuration
            ./spooldefaults complexes {SHARE}/util/resources/centry
            ./spooldefaults usersets {SHARE}/util/resources/usersets
            ./spooldefaults managers root
        """)

    def _configure_gpus(self) -> None:
        bed, rendered = self.bed, admin.rendered(self.bed) / "gridengine"
        starter = (rendered / "gpu-starter").read_text()
        bed.write(STARTER, starter, 0o755)
        # Debian's qconf is a wrapper that takes longer than the program.
        bed.admin(f"PATH={PROGRAMS}:$PATH {rendered}/configure.sh")
        if bed.fault == "shared-gpu":
            bed.write(
                "/run/starter", starter.replace("--exclusive", "--shared"), 0o755, FAULTY_HOST
            )
            bed.admin(["mount", "--bind", "/run/starter", STARTER], host=FAULTY_HOST)

    def _only_count_gpus(self) -> None:
        bed = self.bed
        complexes = {"gpu": "gpu INT <= YES YES 0 0", "cuda": "cuda BOOL == FORCED NO 0 0"}
        complexes["gpu_model"] = "gpu_model RESTRING == YES NO NONE 0"
        self.load("-Mc", complexes, bed.admin(["qconf", "-sc"]))
        for host, cards in CARDS.items():
            values = f"gpu={len(cards)},gpu_model={cards[0]}"
            bed.admin(["qconf", "-aattr", "exechost", "complex_values", values, host])
        self.load("-Ahgrp", {"group_name": "@gpuhosts", "hostlist": " ".join(CARDS)})
        self._add_queue("cuda.q", {"hostlist": "@gpuhosts", "complex_values": "cuda=TRUE"})
        # Or a job that asks for a GPU but not for cuda would get one through the plain queue.
        bed.admin(["qconf", "-aattr", "queue", "complex_values", "gpu=0", "all.q"])

    def _add_queue(self, name: str, settings: dict[str, str]) -> None:
        self.load("-Aq", {"qname": name} | QUEUE | settings, self.bed.admin(["qconf", "-sq"]))

    def load(self, option: str, values: dict[str, str], base: str = "", name: str = "new") -> None:
        """Give qconf an object from a file: `base`, with these values changed."""
        path = self.bed.dir / "gridengine" / name
        path.write_text(edited(base, values))
        self.bed.admin(["qconf", option, path])

    def start_controller(self) -> None:
        self._controller = self.bed.daemon("qmaster", ["sge_qmaster"], FOREGROUND)
        self.bed.wait_for(
            "qmaster", lambda: not self.bed.run(["qconf", "-sh"], root=True).returncode
        )

    def stop_controller(self) -> None:
        self._controller.terminate()
        self._controller.wait(60)


POOL = GridEngine
