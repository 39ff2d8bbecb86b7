"""Starts the database, the services and the site's workers."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from testbed import apptainer_release, hosts, ssh
from testbed.install import SYSTEM_PATH, make_folder
from testbed.pool import DRIVER_FAULTS, Pool
from testbed.pools.dirac import config, credentials, release
from testbed.pools.dirac.config import DATABASE_USER, WMS

CARDS = ["T4"] * 2
APPTAINER = Path("/cvmfs/oasis.opensciencegrid.org/mis/apptainer/bin/apptainer")
EXAMPLE_IMAGE = Path("/cvmfs/softdrive.nl/lodewijkn/cuda_example_unpacked.sif")
"""Where SURF's GPU example looks for its image. This one lists the GPUs when it is run."""

IMAGE_ROOT = Path("/run/image")
"""The Singularity element's image: the worker's root, without what is mounted in it."""

# A process for each: one that serves several drops all but one of the clients that call at once.
SERVICES = {service.partition("/")[2]: service for service in config.PORTS}
# Each of these makes the tables of one database, and later services would race it to them.
FIRST = ("ResourceStatus", "OptimizationMind", "SandboxStore")
FOR_USERS = ("JobManager", "JobMonitoring")
FOR_PILOTS = ("Matcher", "JobStateUpdate")


@dataclass(frozen=True)
class Element:
    """How a pilot with the Singularity computing element is set up."""

    has_nv: bool = True
    names_card: bool = True


class Dirac(Pool):
    hostname = config.HOST
    faults = (*DRIVER_FAULTS, "shared-gpu")
    sites = MappingProxyType(
        {
            "container-element": "GPU pilots run each job in a container, with DIRAC's Singularity "
            "element and --nv. They name their card in DIRAC_CUDA_VISIBLE_DEVICES."
        }
    )

    @property
    def remote_home(self) -> Path:
        """The home of the account that TEST_SSH logs in to."""
        return ssh.remote_home(self.bed)

    def install(self) -> None:
        ssh.install()
        self._apptainer, _ = apptainer_release.install()
        self._release = release.install()

    def start(self) -> None:
        bed = self.bed
        self._folder = folder = make_folder(bed.dir / "dirac")
        self._gpu_tags = {} if bed.bare else config.GPU_TAGS
        self._services: dict[str, subprocess.Popen[str]] = {}
        credentials.make_certificates(bed, folder)
        self._write_configuration()
        self._start_services("Server")
        self._start_database()
        credentials.make_proxies(bed, folder, self._release / "bin/python")
        self._await_services("Server")
        self._start_services(*FIRST)
        self._mount_cvmfs()
        ssh.start(bed)
        self._equip_users()
        self._await_services(*FIRST)
        self._activate_site()
        self._start_services(*FOR_USERS, *FOR_PILOTS)
        self._daemon("optimizers", "dirac-executor", f"{WMS}/Optimizers")
        pilots = self._start_workers()
        self._await_services(*FOR_USERS, *FOR_PILOTS)
        self._await_pilots(pilots)

    def stop_controller(self) -> None:
        """Kill the services that take jobs and answer queries. Running jobs carry on."""
        for name in FOR_USERS:
            self._services[name].kill()
            self._services[name].wait()

    def start_controller(self) -> None:
        self._start_services(*FOR_USERS)
        self._await_services(*FOR_USERS)

    @contextmanager
    def in_containers(self, *elements: Element) -> Iterator[None]:
        """Replace the GPU pilots, which must be idle, with one for each element for a while."""
        self._replace_gpu_pilots(elements)
        try:
            yield
        finally:
            self._replace_gpu_pilots([None] * len(CARDS))

    def _replace_gpu_pilots(self, elements: Sequence[Element | None]) -> None:
        for pilot in self._gpu_pilots:
            os.killpg(pilot.pid, signal.SIGKILL)
            pilot.wait()
        self._await_pilots(self._start_gpu_pilots(elements))

    def _await_pilots(self, logs: list[Path]) -> None:
        self.bed.wait_for("the pilots", lambda: all("is ready" in p.read_text() for p in logs))

    def _write_configuration(self) -> None:
        folder = self._folder
        files = {
            f"etc/{config.VO}.cfg": config.served(folder, self.bed.user, self._gpu_tags),
            "master.cfg": config.configuration_server(folder),
            "server.cfg": config.server(folder),
            "client.cfg": config.user_interface(self.bed.user),
        }
        for name, options in files.items():
            self.bed.write(folder / name, config.render(options))

    def _daemon(self, name: str, program: str, *arguments: str) -> subprocess.Popen[str]:
        own_file = self._folder / ("master.cfg" if name == "Server" else "server.cfg")
        env = {"DIRAC_ROOT_PATH": str(self._folder), "DIRACSYSCONFIG": str(own_file)}
        command = [f"{self._release}/bin/{program}", *arguments]
        return self.bed.daemon(name, command, {**env, "X509_USER_PROXY": None})

    def _start_services(self, *names: str) -> None:
        for name in names:
            self._services[name] = self._daemon(name, "dirac-service", SERVICES[name])

    def _await_services(self, *names: str) -> None:
        ports = [config.PORTS[SERVICES[name]] for name in names]
        self.bed.wait_for(" and ".join(names), lambda: self._listening(*ports))

    def _listening(self, *ports: int) -> bool:
        listing = self.bed.admin(["ss", "--listening", "--tcp", "--numeric"])
        return all(f":{port} " in listing for port in ports)

    def _start_database(self) -> None:
        bed = self.bed
        options = ["--no-defaults", "--user=root", f"--datadir={self._folder}/database"]
        options += ["--innodb-flush-log-at-trx-commit=0", "--innodb-log-file-size=8M"]
        options += ["--skip-name-resolve", "--debug-no-sync"]
        bed.admin(["mariadb-install-db", *options, "--skip-test-db"])
        bed.daemon("mariadb", ["mariadbd", *options, "--socket=/run/mariadb.sock"])
        bed.wait_for("MariaDB", lambda: self._listening(3306))
        script = [f"GRANT ALL ON *.* TO {DATABASE_USER} IDENTIFIED BY '{DATABASE_USER}';"]
        for name in config.WMS_DATABASES:
            schema = release.workload_management(self._release) / "DB" / f"{name}.sql"
            script += [f"CREATE DATABASE {name}; USE {name};", schema.read_text()]
        self._sql("\n".join([*script, "CREATE DATABASE ResourceStatusDB;"]))

    def _sql(self, script: str) -> None:
        self.bed.admin(["mariadb", "--no-defaults", "--socket=/run/mariadb.sock"], script)

    def _activate_site(self) -> None:
        rows = [("SiteStatus", "Site", config.SITE, "all")]
        for access in ("Read", "Write", "Check", "Remove"):
            rows.append(("ResourceStatus", "StorageElement", "SandboxSE", f"{access}Access"))
        self._sql(
            "".join(
                f"INSERT INTO ResourceStatusDB.{table} SET ElementType='{kind}', Name='{name}',"
                f" StatusType='{aspect}', Status='Active', DateEffective=NOW();"
                for table, kind, name, aspect in rows
            )
        )

    def _mount_cvmfs(self) -> None:
        bed, layer, image = self.bed, self._folder / "example", apptainer_release.CVMFS_IMAGE
        apptainer_release.offer(bed)
        hosts.hide_other_tools(bed)
        bed.write(layer / ".singularity.d/runscript", "#!/bin/sh\nexec nvidia-smi -L\n", 0o755)
        bed.admin(f"""
            mkdir -p {APPTAINER.parent} {EXAMPLE_IMAGE}
            ln -s {self._apptainer}/bin/apptainer {APPTAINER}
            mount -t overlay -o lowerdir={layer}:{image} overlay {EXAMPLE_IMAGE}
        """)
        bed.env["TEST_IMAGE"] = bed.env["TEST_CVMFS_IMAGE"]

    def _equip_users(self) -> None:
        """Put DIRAC's commands on PATH, without its Python, and hand out the proxies."""
        bed, folder, programs = self.bed, self._folder, self._release / "bin"
        script = f"""#!/bin/sh
            export DIRACSYSCONFIG={folder}/client.cfg
            exec {programs}/python -I "{programs}/${{0##*/}}" "$@"
        """
        bed.write(folder / "command", script, 0o755)
        commands = make_folder(folder / "bin")
        for program in programs.glob("dirac-*"):
            (commands / program.name).symlink_to(folder / "command")
        bed.admin(f"""
            cp -P {commands}/* /usr/local/bin
            install -m 600 -o {bed.user} {folder}/*.proxy {bed.home}
            install -m 600 -o {ssh.REMOTE_USER} {folder}/valid.proxy /tmp/x509up_u{ssh.REMOTE_UID}
        """)
        bed.add_to_path(commands)
        bed.env["X509_USER_PROXY"] = str(bed.home / "valid.proxy")
        bed.env["TEST_EXPIRED_PROXY"] = str(bed.home / "expired.proxy")
        bed.env["X509_CERT_DIR"] = credentials.TRUSTED

    def _start_workers(self) -> list[Path]:
        """Give the pilots' logs."""
        bed = self.bed
        bed.write(self._folder / "wrapper.py", release.quick_wrapper(self._release))
        bed.write(self._folder / "pilot.py", Path(__file__).with_name("pilot.py").read_text())
        for host in ("gpu1", "cpu1"):
            hosts.add_host(bed, host, hide=self._submitters_folders())
        hosts.add_gpus(bed, "gpu1", CARDS, bed.fault)
        self._prepare_containers()
        self._start_pilot("cpu1", "cpu0", None)
        elements = [Element() if bed.site else None] * len(CARDS)
        return [bed.log("pilot-cpu0"), *self._start_gpu_pilots(elements)]

    def _start_gpu_pilots(self, elements: Sequence[Element | None]) -> list[Path]:
        """Give their logs."""
        bed, self._gpu_pilots = self.bed, []
        logs = [bed.log(f"pilot-gpu{slot}") for slot in range(len(elements))]
        for slot, element in enumerate(elements):
            card = 0 if bed.fault == "shared-gpu" else slot
            given = [] if bed.bare else [f"CUDA_VISIBLE_DEVICES={card}"]
            if element and element.names_card:
                given += [f"DIRAC_{variable}" for variable in given]
            logs[slot].write_text("")
            self._gpu_pilots.append(self._start_pilot("gpu1", f"gpu{slot}", element, *given))
        return logs

    def _prepare_containers(self) -> None:
        """Lay out what the Singularity element expects of DIRAC's own distribution."""
        bed, release_folder, own = self.bed, self._release, self._folder / "diracos"
        bed.write("/usr/diracosrc", f"export PATH={release_folder}/bin:{SYSTEM_PATH}\n")
        template = release.workload_management(release_folder) / "JobWrapper/JobWrapperTemplate.py"
        script = f"""
            mkdir -p {own}/bin {IMAGE_ROOT}
            mount --bind / {IMAGE_ROOT}
            ln -s {release_folder}/lib {release_folder}/pyvenv.cfg {own}
            ln -s {release_folder}/bin/python {self._apptainer}/bin/apptainer {own}/bin
            mount --bind {self._folder}/wrapper.py {template}
        """
        bed.admin(script, host="gpu1")

    def _submitters_folders(self) -> list[Path]:
        bed = self.bed
        folders = [path for path in bed.mounts if path.is_dir()]
        private = {path for path in folders if not bed.scratch.is_relative_to(path)}
        return [self.remote_home, *(path for path in private if not private & set(path.parents))]

    def _start_pilot(
        self, host: str, slot: str, element: Element | None, *variables: str
    ) -> subprocess.Popen[str]:
        bed, name, queue = self.bed, f"pilot-{slot}", slot.rstrip("0123456789")
        root = self._folder / name
        tags = self._gpu_tags if queue == "gpu" else {}
        settings = config.pilot(queue, tags, self._folder / "wrapper.py")
        if element:
            settings |= config.singularity(
                IMAGE_ROOT, [self._release, bed.scratch], has_nv=element.has_nv
            )
        for file in ("etc/dirac.cfg", "pilot.cfg"):
            bed.write(root / file, config.render(settings))
        bed.admin(f"cp -p {self._folder}/valid.proxy {root}; chown -R {bed.user}: {root}")
        command = ["env", "--ignore-environment", f"--chdir={root}", *variables]
        command += [f"PATH={SYSTEM_PATH}", f"HOME={root}", f"USER={bed.user}", "LANG=C.UTF-8"]
        command += [f"DIRAC_ROOT_PATH={root}", f"X509_USER_PROXY={root}/valid.proxy"]
        distribution = self._folder / "diracos" if element else self._release
        command += [f"{distribution}/bin/python", f"{self._folder}/pilot.py"]
        return bed.daemon(name, [*command, config.HOST, DATABASE_USER], host=host, root=False)
