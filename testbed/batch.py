"""What the three batch pools have in common: a submit host and two GPU hosts."""

from abc import abstractmethod
from pathlib import Path

from testbed import admin, apptainer_release, hosts, modules, ssh
from testbed.errors import BedError
from testbed.pool import DRIVER_FAULTS, Pool

CARDS = {"gpu1": ["T4"] * 2, "gpu2": ["A100-40GB"] * 2}
FAULTY_HOST = "gpu2"
CPUS = 8
MEMORY_MIB = 16384


class BatchPool(Pool):
    hostname = "submit"
    faults = (*DRIVER_FAULTS, "shared-gpu")
    shared_files = True

    queue_commands: tuple[str, str]
    """A script that prints the id of every job, and the command that removes such jobs."""

    @property
    def has_modules(self) -> bool:
        """Whether Apptainer is only a module."""
        return self.bed.site in (modules.SITE, "strict")

    @property
    def has_guarded_login(self) -> bool:
        """Whether TEST_SSH asks for a one-time code, and starts tcsh with a banner."""
        return self.bed.site == "strict"

    @property
    def remote_home(self) -> Path:
        """The home of the account that TEST_SSH logs in to."""
        return ssh.remote_home(self.bed)

    def install(self) -> None:
        if self.bed.bare and self.bed.fault == "shared-gpu":
            raise BedError("shared-gpu is a fault in the GPU configuration, which --bare omits.")
        ssh.install(self.has_guarded_login)
        if self.has_modules:
            modules.install()
        apptainer_release.install()
        self.install_scheduler()

    def start(self) -> None:
        bed = self.bed
        hosts.hide_other_tools(bed, bed.name)
        apptainer_release.offer(bed)
        if self.has_modules:
            modules.offer(bed)
        ssh.start(bed, self.has_guarded_login)
        private = [] if self.shared_files else [bed.home.parent, self.remote_home]
        for host, cards in CARDS.items():
            hosts.add_host(bed, host, hide=private)
            hosts.add_gpus(bed, host, cards)
        if self.shared_files:
            ssh.start_box(bed, FAULTY_HOST)
        admin.allow_root_logins(bed)
        self.start_scheduler()
        # The driver breaks under a running scheduler, which goes on advertising what it found.
        hosts.describe_gpus(bed, FAULTY_HOST, CARDS[FAULTY_HOST], bed.fault)

    def clear(self) -> None:
        listing, removal = self.queue_commands

        def is_empty() -> bool:
            if jobs := sorted(set(self.bed.admin(listing).split())):
                self.bed.run([removal, *jobs], root=True)
            return not jobs

        self.bed.wait_for("the queue to empty", is_empty)

    @abstractmethod
    def install_scheduler(self) -> None: ...

    @abstractmethod
    def start_scheduler(self) -> None: ...

    @abstractmethod
    def stop_controller(self) -> None:
        """Stop the daemon that takes jobs and answers queries. Running jobs carry on."""

    @abstractmethod
    def start_controller(self) -> None:
        """Start it again, and return when it answers."""
