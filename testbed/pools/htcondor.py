"""HTCondor, whose execute hosts see neither the user's home nor GPULANE_HOME."""

import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import MappingProxyType

from testbed import admin, condor_release, driver, hosts, image
from testbed.batch import CARDS, CPUS, FAULTY_HOST, MEMORY_MIB, BatchPool
from testbed.bed import NETWORK, Bed
from testbed.install import apt
from testbed.pools.docker import start_daemon, write_hook
from testbed.runtime import IMPORT_OPTIONS

DOCKER_HOST = "gpu2"
SETTINGS = """\
RELEASE_DIR = {release}
LIBEXEC = $(RELEASE_DIR)/libexec/condor
LOCAL_DIR = {state}/$(HOSTNAME)
LOG = {log}/$(HOSTNAME)
LOCK = $(LOCAL_DIR)/lock
RUN = $(LOCAL_DIR)/run
LOCAL_CONFIG_DIR = /etc/condor/config.d
LOCAL_CONFIG_FILE = /etc/condor/$(HOSTNAME).config
CONDOR_IDS = 1.1
CONDOR_HOST = submit
NETWORK_INTERFACE = {network}.*
ENABLE_IPV6 = false

# Leave this machine's kernel, control groups and mail alone.
ENABLE_KERNEL_TUNING = false
DISCARD_SESSION_KEYRING_ON_STARTUP = false
BASE_CGROUP =
MAIL = /bin/true
SENDMAIL = /bin/true
CONDOR_ADMIN =
RUNBENCHMARKS = false
ENABLE_URL_TRANSFERS = false

# Fit only for a closed network: hosts share no /tmp, so between them a name is taken on trust.
SEC_PASSWORD_DIRECTORY = $(LOCAL_DIR)/passwords.d
SEC_TOKEN_SYSTEM_DIRECTORY = $(LOCAL_DIR)/tokens.d
TRUST_DOMAIN_CAFILE = $(LOCAL_DIR)/ca.pem
TRUST_DOMAIN_CAKEY = $(LOCAL_DIR)/ca.key
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, CLAIMTOBE
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
ALLOW_ADMINISTRATOR = *
UID_DOMAIN = testbed
TRUST_UID_DOMAIN = true
FILESYSTEM_DOMAIN = $(HOSTNAME)

NUM_CPUS = {cpus}
MEMORY = {memory}
MOUNT_UNDER_SCRATCH =
SINGULARITY = /usr/local/bin/apptainer
SINGULARITY_BIND_EXPR = "/cvmfs"
SSH_TO_JOB_SSHD_CONFIG_TEMPLATE = {sshd_template}

NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 2
PERIODIC_EXPR_INTERVAL = 2
UPDATE_INTERVAL = 2
POLLING_INTERVAL = 2
# Until then condor_tail waits.
STARTER_INITIAL_UPDATE_INTERVAL = 1
"""

DOCKER_SETTINGS = """\
DOCKER = {client}
DOCKER_PERFORM_TEST = false
DOCKER_TRUST_LOCAL_IMAGES = true
DOCKER_EXTRA_ARGUMENTS = --network=none --gpus all
"""

# Each site's line, and its configuration.
SITES = {
    "no-streaming": (
        "The schedd refuses a job that streams its output.",
        """\
SUBMIT_REQUIREMENT_NAMES = NoStream
SUBMIT_REQUIREMENT_NoStream = StreamOut =!= true && StreamErr =!= true
SUBMIT_REQUIREMENT_NoStream_REASON = "stream_out and stream_err are no longer supported"
""",
    ),
    "job-length": (
        "+GPUJobLength limits a job: short to 12 hours, medium (the default) to 24, long to 168.",
        """\
JOB_TRANSFORM_NAMES = Length
JOB_TRANSFORM_Length @=end
    DEFAULT GPUJobLength "medium"
@end
HOURS = [short = 12; medium = 24; long = 168][GPUJobLength]
SYSTEM_PERIODIC_REMOVE = JobStatus == 2 && time() - JobCurrentStartDate > 3600 * $(HOURS)
""",
    ),
    "max-runtime": (
        "A job is removed after +MaxRuntime seconds, or else after 20 minutes.",
        """\
USUAL_RUNTIME = 1200
SYSTEM_PERIODIC_REMOVE = JobStatus == 2 && \\
    time() - JobCurrentStartDate > (MaxRuntime ?: $(USUAL_RUNTIME))
""",
    ),
    "enforced-disk": (
        "A job is held when it uses more disk than it asked for, which is 10 MB by default.",
        """\
JOB_DEFAULT_REQUESTDISK = 10240
STARTER_UPDATE_INTERVAL = 1
SHADOW_QUEUE_UPDATE_INTERVAL = 1
SYSTEM_PERIODIC_HOLD = JobStatus == 2 && DiskUsage > RequestDisk
SYSTEM_PERIODIC_HOLD_REASON = "it used more disk than it asked for"
""",
    ),
    "hidden-machines": (
        "The collector doesn't answer users, so condor_status fails.",
        """\
COLLECTOR.SEC_READ_AUTHENTICATION = REQUIRED
COLLECTOR.DENY_READ = researcher@*, visitor@*
""",
    ),
    "glideins": (
        "The machines say that they are glideins, so others may come on demand.",
        'GLIDEIN_Site = "North"\nSTARTD_ATTRS = $(STARTD_ATTRS) GLIDEIN_Site\n',
    ),
    "own-card-names": (
        "The machines advertise their cards as 'small card' and 'a100l', unlike their driver.",
        "MACHINE_RESOURCE_INVENTORY_GPUs = /etc/condor/renaming $(LIBEXEC)/condor_gpu_discovery"
        " -properties $(GPU_DISCOVERY_EXTRA)\n",
    ),
}
SITE_FILE = "/etc/condor/config.d/95-site"
RENAMING = """#!/bin/sh\n"$@" | sed 's/Tesla T4/small card/g; s/NVIDIA A100[^"]*/a100l/g'\n"""


class HTCondor(BatchPool):
    shared_files = False
    sites = MappingProxyType({name: line for name, (line, _) in SITES.items()})
    queue_commands = "condor_q -allusers -af ClusterId", "condor_rm"

    def __init__(self, bed: Bed, config: str = "", gpu1: str = "", docker: bool = False) -> None:
        """`config` ends every host's condor_config. `gpu1` lists other cards for that host."""
        super().__init__(bed)
        self.cgroups = self._has_docker = docker
        self._config = config
        self._cards = gpu1.split(",") if gpu1 else CARDS["gpu1"]

    def install_scheduler(self) -> None:
        self._release = condor_release.install()
        if self._has_docker:
            apt("docker.io")

    def start_scheduler(self) -> None:
        bed, release = self.bed, self._release
        hosts.describe_gpus(bed, "gpu1", self._cards, None)
        state, log = bed.dir / "condor", bed.dir / "log"
        bed.admin(f"""
            rm -rf /etc/condor
            mkdir -p /etc/condor/config.d
            ln -sf {release}/bin/condor* {release}/sbin/condor* /usr/local/bin
            for host in {" ".join(bed.hosts)}; do
                install -d -o daemon -g daemon {log}/$host {state}/$host
                cd {state}/$host
                install -d -o daemon -g daemon spool execute lock run
            done
        """)
        settings = SETTINGS.format(
            release=release,
            state=state,
            log=log,
            network=NETWORK,
            cpus=CPUS,
            memory=MEMORY_MIB,
            sshd_template=next(release.parent.rglob("condor_ssh_to_job_sshd_config_template")),
        )
        bed.write("/etc/condor/condor_config", f"{settings}{self._config}\n")
        bed.write("/etc/condor/submit.config", "DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD\n")
        if not bed.bare:  # The hosts share config.d, and both groups' files are the same.
            bed.admin(f"cp {admin.rendered(bed)}/htcondor/t4/90-* /etc/condor/config.d")
        for host in CARDS:
            # HTCondor looks for GPUs even when nothing asks it to.
            gpus = "STARTD_DETECT_GPUS =\n" if bed.bare else self._fault_settings(host)
            bed.write(f"/etc/condor/{host}.config", f"DAEMON_LIST = MASTER STARTD\n{gpus}")
            # The job's own sshd can't hand a terminal to the group tty, so it must start there.
            bed.admin("mount -t devpts -o newinstance,gid=5,mode=620 devpts /dev/pts", host=host)
        bed.write("/etc/condor/renaming", RENAMING, 0o755)
        if bed.site:
            bed.write(SITE_FILE, SITES[bed.site][1])
        if self._has_docker:
            self._start_docker()
        for host in bed.hosts:
            bed.daemon(f"master-{host}", ["condor_master", "-f"], host=host)
        bed.wait_for("the execute hosts", lambda: set(self._advertised("-startd")) == set(CARDS))
        bed.wait_for("the schedd", lambda: self._advertised("-schedd") and self._answers())

    def as_site(self, name: str, more: str = "") -> AbstractContextManager[None]:
        """Be this kind of site for a while, with `more` lines. Cards keep their names."""
        return self.configured(SITES[name][1] + more)

    @contextmanager
    def configured(self, lines: str) -> Iterator[None]:
        """Have these lines in every host's configuration for a while."""
        self._reconfigure(lines)
        try:
            yield
        finally:
            self._reconfigure("")

    def _reconfigure(self, lines: str) -> None:
        bed, mark = self.bed, str(time.monotonic_ns())
        marking = f'Generation = "{mark}"\nSTARTD_ATTRS = $(STARTD_ATTRS) Generation\n'
        bed.write(SITE_FILE, lines + marking)
        for host in bed.hosts:
            bed.admin(["condor_reconfig"], host=host)

        def has_spread() -> bool:
            asked = [["condor_config_val", d, "Generation"] for d in ("-schedd", "-collector")]
            asked.append(["condor_status", "-constraint", "SlotID == 1", "-af", "Generation"])
            answers = (bed.run(words, root=True).stdout.replace('"', "") for words in asked)
            return all(set(answer.split()) == {mark} for answer in answers)

        bed.wait_for("the new configuration", has_spread)

    def _start_docker(self) -> None:
        """On one host, for HTCondor alone: no job finds the command on its PATH."""
        bed, host = self.bed, DOCKER_HOST
        client = bed.dir / "docker-client"
        shutil.copy("/usr/bin/docker", client)
        write_hook(bed)
        bed.admin("rm -rf /etc/docker; usermod -aG docker daemon")
        bed.admin(f"cat >>/etc/condor/{host}.config", DOCKER_SETTINGS.format(client=client))
        start_daemon(bed, host)
        bed.wait_for(
            "dockerd", lambda: not bed.run([client, "version"], root=True, host=host).returncode
        )
        options = [*IMPORT_OPTIONS, '--change=ENTRYPOINT ["/bin/false"]']
        bed.admin([client, "import", *options, image.archive(), image.NAME], host=host)
        bed.env["TEST_DOCKER_IMAGE"] = image.NAME

    def _fault_settings(self, host: str) -> str:
        if (host, self.bed.fault) != (FAULTY_HOST, "shared-gpu"):
            return ""
        # This version undoes discovery's -repeat, so a wrapper swaps the card instead.
        first, second = (uuid[: len("GPU-01234567")] for uuid in driver.uuids(host, 2))
        swap = f'[ "$CUDA_VISIBLE_DEVICES" != {second} ] || CUDA_VISIBLE_DEVICES={first}'
        self.bed.write("/etc/condor/wrapper", f'#!/bin/sh\n{swap}\nexec "$@"\n', 0o755)
        return "USER_JOB_WRAPPER = /etc/condor/wrapper\n"

    def _advertised(self, kind: str) -> list[str]:
        return self.bed.run(["condor_status", kind, "-af", "Machine"], root=True).stdout.split()

    def _answers(self) -> bool:
        return self.bed.run(["condor_q"]).returncode == 0

    def stop_controller(self) -> None:
        self.bed.admin(["condor_off", "-fast", "-daemon", "schedd"])
        self.bed.wait_for("the schedd to stop", lambda: not self._answers())

    def start_controller(self) -> None:
        self.bed.admin(["condor_on", "-daemon", "schedd"])
        self.bed.wait_for("the schedd", self._answers)


POOL = HTCondor
