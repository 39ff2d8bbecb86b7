"""Debian's Lmod, with Apptainer as a module.

It is unpacked and not installed, or every login shell of this machine would load it.
"""

from pathlib import Path

from testbed.bed import Bed
from testbed.install import apt, cached, call

SITE = "apptainer-module"
LINE = "Apptainer is not on PATH. It is a module of Lmod, which only login shells have."
FOLDER = Path("/etc/lmod/modules")
PROGRAMS = Path("/opt/apps/apptainer/bin")
APPTAINER = f"""\
whatis("Runs containers without privileges")
prepend_path("PATH", "{PROGRAMS}")
setenv("APPTAINER_MODULE_ROOT", "{PROGRAMS.parent}")
LmodMessage("Apptainer is for compute nodes only.")
"""


def install() -> Path:
    """Give the folder that holds the package's files."""
    apt("lua5.3", "lua-filesystem", "lua-json", "lua-posix", "lua-term", "tcl")

    def unpack(cache: Path) -> None:
        call(["apt-get", "update"])
        call(["env", f"--chdir={cache}", "apt-get", "download", "lmod"])
        call(["dpkg", "-x", next(cache.glob("*.deb")), cache / "root"])

    return cached("lmod", unpack) / "root"


def offer(bed: Bed) -> None:
    """Give login shells `module`, and move Apptainer from PATH into a module."""
    bed.admin(f"""
        cp -a {install()}/etc {install()}/usr /
        mkdir -p /etc/csh/login.d {PROGRAMS}
        ln -sf /usr/share/lmod/lmod/init/cshrc /etc/csh/login.d/lmod.csh
        mv /usr/local/bin/apptainer /usr/local/bin/singularity {PROGRAMS}
    """)
    bed.write(FOLDER / "apptainer/1.lua", APPTAINER)
