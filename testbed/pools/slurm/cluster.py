"""Starts Slurm's daemons, configured as the plain pool or as one of the sites."""

import os
import re
import subprocess
from pathlib import Path
from types import MappingProxyType

from testbed import admin, cgroups, slurm_release, ssh
from testbed.batch import CARDS, FAULTY_HOST, BatchPool
from testbed.bed import Bed
from testbed.errors import BedError
from testbed.install import apt
from testbed.pools.slurm import pyxis
from testbed.pools.slurm.sites import BARE, PLAIN, SECOND_CLUSTER, SITES, Site

CLUSTER = "testbed"
SECOND, SECOND_HOST = "second", "gpu2"
DEVICES = cgroups.ROOT / "devices"
ONE_PARTITION = "PartitionName=gpu Nodes=ALL Default=YES State=UP\n"
UNCONFINED = "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none"
CONFINED = "ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup"
SETTINGS = """\
ClusterName={cluster}
SlurmctldHost={controller}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={state}/munge/socket,cred_expire=20
StateSaveLocation={state}/controller{suffix}
SlurmdSpoolDir={state}/spool-%n
MailProg=/bin/true
{tracking}
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1024
SlurmdParameters=config_overrides
ReturnToService=2
JobCompType=jobcomp/filetxt
JobCompLoc={state}/jobcomp{suffix}.txt
MinJobAge={min_job_age}
KillWait=5
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
"""
ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=submit
AccountingStoragePass={state}/munge/socket
AccountingStorageEnforce=associations,limits,qos
AccountingStorageTRES=gres/gpu
"""
DATABASE_DAEMON = """\
DbdHost=submit
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={state}/munge/socket
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageUser=slurm
"""
# A real mistake: a prolog written for a site whose cgroups renumber each job's devices from 0.
RENUMBERING_PROLOG = f"""\
#!/bin/sh
[ "$SLURMD_NODENAME" = {FAULTY_HOST} ] && [ "$CUDA_VISIBLE_DEVICES" = 1 ] || exit 0
for name in CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL SLURM_JOB_GPUS; do echo "export $name=0"; done
"""
# The driver's numbers for the first compute instance in each GPU instance of two cards.
SLICE_DEVICES = """
mount -t tmpfs -o mode=755 tmpfs /proc/driver
mkdir /proc/driver/nvidia-caps /dev/nvidia-caps
for card in 0 1; do for gi in 0 1 2 3 4 5 6; do
    minor=$((3 + 135 * card + 9 * gi))
    echo "gpu$card/gi$gi/access $minor"
    echo "gpu$card/gi$gi/ci0/access $((minor + 1))"
    for n in $minor $((minor + 1)); do mknod -m 444 /dev/nvidia-caps/nvidia-cap$n c 510 $n; done
done; done >/proc/driver/nvidia-caps/mig-minors
"""


class Slurm(BatchPool):
    sites = MappingProxyType({name: site.line for name, site in SITES.items()})
    queue_commands = "squeue --all --noheader --format=%F", "scancel"

    def __init__(
        self, bed: Bed, min_job_age: int = 300, config: str = "", suite: str = "", mig: bool = False
    ) -> None:
        """`min_job_age` is the seconds that an ended job stays known; `config` ends slurm.conf.

        With `mig` the nodes have cgroups and the device files of slices, as where a site confines.
        """
        super().__init__(bed)
        self._min_job_age, self._config = min_job_age, config
        self._suite = os.environ.get("TESTBED_SLURM_SUITE", suite)
        if bed.bare and bed.site:
            raise BedError("a Slurm site has its own GPU configuration, which --bare would omit.")
        self._site = SITES[bed.site] if bed.site else BARE if bed.bare else PLAIN
        self._has_accounts = bool(self._suite) or self._site.has_accounts
        self._can_confine = mig or self._site.confines
        self.cgroups |= self._can_confine

    def install_scheduler(self) -> None:
        if self._can_confine and not DEVICES.is_dir():
            raise BedError(f"this site confines devices with cgroups v1, and {DEVICES} is missing.")
        apt("slurmctld", "slurmd", "slurm-client", "munge")
        if self._site.has_pyxis:
            if self._suite:
                raise BedError("the stand-in for Pyxis is built for Debian 12's own Slurm.")
            pyxis.install()
        if self._has_accounts:
            apt("mariadb-server-core", "mariadb-client-core")
        if self._suite:
            self._release = slurm_release.install(self._suite)
        elif self._has_accounts:
            apt("slurmdbd", "slurm-wlm-mysql-plugin")

    def start_scheduler(self) -> None:
        bed, site = self.bed, self._site
        state = bed.dir / "slurm"
        bed.admin(f"rm -rf /etc/slurm; mkdir -p {state}/munge; mungekey -c -k {state}/munge/key")
        files = [f"--{name}-file={state}/munge/{name}" for name in ("key", "pid", "seed")]
        bed.daemon("munged", ["munged", "--foreground", f"--socket={state}/munge/socket", *files])
        self._configure(site, CLUSTER, self.hostname)
        bed.wait_for("munged", (state / "munge/pid").exists)
        if self._suite:
            slurm_release.offer(bed, self._release)
        if self._has_accounts:
            self._start_accounts()
        if site.has_pyxis:
            pyxis.offer(bed)
        self.start_controller()
        if site.has_second_cluster:
            bed.admin("mount -t tmpfs -o mode=755 tmpfs /etc/slurm", host=SECOND_HOST)
            self._configure(SECOND_CLUSTER, SECOND, SECOND_HOST)
            self._start_slurmctld(f"slurmctld-{SECOND}", SECOND_HOST)
        for host in CARDS:
            bed.admin(["mkdir", state / f"spool-{host}"])
            if self._can_confine:
                self._give_own_cgroups(host)
                bed.admin(SLICE_DEVICES, host=host)
            bed.daemon(f"slurmd-{host}", ["slurmd", "-D"], host=host)
        states = ["sinfo", "--noheader", "--Node", "--format=%t"]
        for host in (None, SECOND_HOST) if site.has_second_cluster else (None,):
            bed.wait_for(
                "idle nodes",
                lambda host=host: (
                    set(bed.run(states, root=True, host=host).stdout.split()) == {"idle"}
                ),
            )

    def _configure(self, site: Site, cluster: str, controller: str) -> None:
        """Write /etc/slurm, as the controller's host has it."""
        bed, state = self.bed, self.bed.dir / "slurm"

        def write(name: str, text: str, mode: int = 0o644) -> None:
            bed.write(f"/etc/slurm/{name}", text, mode, controller)

        settings = SETTINGS.format(
            state=state,
            cluster=cluster,
            controller=controller,
            suffix="" if cluster == CLUSTER else f"-{cluster}",
            tracking=CONFINED if site.confines else UNCONFINED,
            min_job_age=self._min_job_age,
        )
        settings += ACCOUNTING.format(state=state) if self._has_accounts else ""
        if site.demands:
            write("job_submit.lua", _filter("job_submit.lua", "DEMANDS", site.demands))
            settings += "JobSubmitPlugins=lua\n"
        if site.refused_options:
            write("cli_filter.lua", _filter("cli_filter.lua", "REFUSED", site.refused_options))
            settings += "CliFilterPlugins=lua\n"
        if bed.fault == "shared-gpu":
            write("task-prolog", RENUMBERING_PROLOG, 0o755)
            settings += "TaskProlog=/etc/slurm/task-prolog\n"
        nodes, gres = (site.nodes, site.gres) if site.nodes else self._rendered(site)
        if gres:
            write("gres.conf", gres)
        partitions = site.partitions or (ONE_PARTITION if site.nodes else "")
        write("slurm.conf", f"{settings}{site.settings}{nodes}{partitions}{self._config}\n")
        # Even where no cgroups are used, slurmd must be told a version or it looks for one.
        plugin = "disabled" if self._suite and not self._can_confine else "cgroup/v1"
        limits = "ConstrainDevices=yes\n" if site.confines else ""
        write("cgroup.conf", f"CgroupPlugin={plugin}\n{limits}")

    def _rendered(self, site: Site) -> tuple[str, str]:
        """gpulane's lines for slurm.conf, and its gres.conf. A site's own partitions win."""
        rendered = admin.rendered(self.bed) / "slurm"
        lines = (rendered / "slurm-gpus.conf").read_text()
        if site.partitions:
            lines = re.sub(r"(?m)^PartitionName=.*\n", "", lines)
        lines = lines.replace("State=UP", "Default=YES State=UP")
        return lines, (rendered / "gres.conf").read_text()

    def _give_own_cgroups(self, host: str) -> None:
        """Or the nodes of one job would share its group, and so each other's limits."""
        for folder in (DEVICES, cgroups.ROOT / "freezer"):
            self.bed.admin(
                f"mkdir {folder}/{host}; mount --bind {folder}/{host} {folder}", host=host
            )

    def _start_accounts(self) -> None:
        """Both users belong to the account `lab`."""
        bed, state = self.bed, self.bed.dir / "slurm"
        bed.admin("mkdir /run/database")
        options = ["--no-defaults", "--user=root", "--datadir=/run/database"]
        options += ["--innodb-log-file-size=8M", "--socket=/run/database/socket"]
        server = ["mariadbd", *options, "--skip-grant-tables", "--skip-networking"]
        bed.admin(["mariadb-install-db", *options, "--skip-test-db"])
        bed.daemon("mariadb", server)
        bed.wait_for("MariaDB", lambda: "ready for connections" in bed.log("mariadb").read_text())
        bed.write("/etc/slurm/slurmdbd.conf", DATABASE_DAEMON.format(state=state), 0o600)
        # The client library would insist on TLS, and get in only at its second try.
        client = {"MARIADB_TLS_DISABLE_PEER_VERIFICATION": "1"}
        client["MYSQL_UNIX_PORT"] = "/run/database/socket"
        bed.daemon("slurmdbd", ["slurmdbd", "-D"], client)
        bed.wait_for("slurmdbd", lambda: " started" in bed.log("slurmdbd").read_text())
        clusters = [CLUSTER, SECOND] if self._site.has_second_cluster else [CLUSTER]
        bed.admin(f"""
            sacctmgr -i add cluster {" ".join(clusters)}
            sacctmgr -i add account lab
            sacctmgr -i add user {bed.user},{ssh.REMOTE_USER} account=lab
        """)

    def start_controller(self) -> None:
        self._controller = self._start_slurmctld("slurmctld", self.hostname)

    def _start_slurmctld(self, name: str, host: str) -> subprocess.Popen[str]:
        bed, log = self.bed, self.bed.log(name)
        before = log.stat().st_size if log.exists() else 0
        daemon = bed.daemon(name, ["slurmctld", "-D"], host=host)
        # A client that calls too early sleeps for a second, so the log is asked first.
        bed.wait_for(name, lambda: b"Running as primary" in log.read_bytes()[before:])
        bed.wait_for(name, lambda: "is UP" in bed.run(["scontrol", "ping"], host=host).stdout)
        return daemon

    def stop_controller(self) -> None:
        self._controller.terminate()
        self._controller.wait(60)


def _filter(file: str, variable: str, names: tuple[str, ...]) -> str:
    """One of the Lua files beside this one, after a line that lists what is in force."""
    listed = ", ".join(f'"{name}"' for name in names)
    return f"local {variable} = {{{listed}}}\n{Path(__file__).with_name(file).read_text()}"
