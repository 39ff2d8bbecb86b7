"""What the configuration of the submit host and its schedd means for a job."""

from __future__ import annotations

import re

from msgspec import Struct
from msgspec.structs import replace

from gpulane.schedulers.htcondor import run_time
from gpulane.schedulers.htcondor.run_time import TimeAttribute
from gpulane.schedulers.htcondor.settings import HTCondorSettings

_OF_THE_SCHEDD = (
    "MAX_JOBS_PER_|MAX_TRANSFER_OUTPUT|SCHEDD_ALLOW_LATE|SYSTEM_PERIODIC_|SUBMIT_REQUIREMENT|"
    "JOB_TRANSFORM|EXTENDED_SUBMIT_COMMANDS|FLOCK_TO|JOB_ROUTER_(ROUTE_NAMES|ENTRIES)$"
)
# The schedd may be on another host, with files of its own. It may also refuse to tell.
SCRIPT = f"""\
condor_config_val -dump '^(JOB_DEFAULT_REQUEST|APPEND_REQ|{_OF_THE_SCHEDD})' 2>/dev/null
condor_config_val -schedd -dump '^({_OF_THE_SCHEDD})' 2>/dev/null || :"""
# Prints each limit on jobs with the number that counts against it.
ROOM_SCRIPT = """\
count() { condor_q "$@" -af ProcId | wc -l; }
echo "$(condor_config_val MAX_JOBS_PER_OWNER)" $(count -constraint "Owner == \\"$(id -un)\\"")
echo "$(condor_config_val MAX_JOBS_SUBMITTED)" $(count -allusers)"""
_ENTRY = re.compile(r"^([\w.]+) (?:@=(\w+)\n((?s:.*?))^\s*@\2|=(.*))", re.MULTILINE)
_STREAMING = re.compile(r"\bStream(Out|Err)\b", re.IGNORECASE)
# HTCondor's own defaults, before and since 25.2. They are no choice of the site's.
_STOCK_MEMORY = re.compile(r"|.*ImageSize.*|128")
_STOCK_DISK = re.compile(r"|DiskUsage|MAX\(\{1024, .*TransferInputSizeMB.*")


class Rule(Struct, frozen=True):
    """A submit requirement: the schedd refuses a job that doesn't meet it."""

    name: str
    expression: str
    reason: str


class ScheddConfig(Struct, frozen=True, kw_only=True):
    most_at_once: int = 20_000
    most_queued: int = 100_000  # of one user
    most_output_mib: int | None = None  # that one start may send home
    makes_jobs_late: bool = True
    releases_holds: bool = False
    has_default_memory: bool = False
    default_disk: str | None = None  # the site's own, as an expression in KiB
    allows_streaming: bool = True
    time_attributes: tuple[TimeAttribute, ...] = ()
    sends_jobs_away: bool = False  # to other pools, by flocking or a job router
    rules: tuple[Rule, ...] = ()
    transforms: str = ""  # the text of all, which the schedd applies before its rules

    def overruled(self, settings: HTCondorSettings) -> ScheddConfig:
        """The same, with what the target's settings say in place of what was found."""
        config = self
        if settings.streaming is not None:
            config = replace(config, allows_streaming=settings.streaming)
        if settings.time_attribute is not None:
            config = replace(config, time_attributes=settings.time_attribute)
        return config


def read(output: str) -> ScheddConfig:
    """Read the output of SCRIPT."""
    values = {
        name.lower(): (block or line).strip() for name, _, block, line in _ENTRY.findall(output)
    }
    limits = {name: int(value) for name, value in values.items() if value.isdecimal()}
    releases = (v for name, v in values.items() if name.startswith("system_periodic_release"))
    rules = tuple(
        Rule(name, values[key], values.get(f"{key}_reason", "").strip('"'))
        for name, key in _listed(values, "submit_requirement")
        if values.get(f"{key}_is_warning", "").lower() != "true"
    )
    transforms = "\n".join(values[key] for _, key in _listed(values, "job_transform"))
    demands = "\n".join([transforms, *(rule.expression for rule in rules)])
    disk = values.get("job_default_requestdisk", "")
    return ScheddConfig(
        most_at_once=limits.get("max_jobs_per_submission", ScheddConfig().most_at_once),
        most_queued=limits.get("max_jobs_per_owner", ScheddConfig().most_queued),
        most_output_mib=limits.get("max_transfer_output_mb"),
        makes_jobs_late=values.get("schedd_allow_late_materialize", "").lower() != "false",
        releases_holds=any(value.lower() not in ("", "false") for value in releases),
        has_default_memory=not _STOCK_MEMORY.fullmatch(values.get("job_default_requestmemory", "")),
        default_disk=None if _STOCK_DISK.fullmatch(disk) else _in_kib(disk),
        allows_streaming=not _STREAMING.search(demands),
        time_attributes=run_time.named_in("\n".join(values.values())),
        sends_jobs_away=any(v for name, v in values.items() if name.startswith(("flock", "job_r"))),
        rules=rules,
        transforms=transforms,
    )


def room(output: str, *, has_gate: bool) -> int:
    """From the output of ROOM_SCRIPT: how many more jobs of an array the schedd would take."""
    limits = re.findall(r"^(\d+) (\d+)$", output, re.MULTILINE)
    free = min((int(most) - int(used) for most, used in limits), default=0)
    return max(0, free - 1 if has_gate else free)


def _listed(values: dict[str, str], prefix: str) -> list[tuple[str, str]]:
    """The name and the key of each entry that PREFIX_NAMES turns on."""
    names = re.findall(r"[\w.]+", values.get(f"{prefix}_names", ""))
    keys = ((name, f"{prefix}_{name.lower()}") for name in names)
    return [(name, key) for name, key in keys if key in values]


def _in_kib(size: str) -> str:
    """A request for disk as an expression, which can't have a unit."""
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt])b?", size, re.IGNORECASE):
        return str(int(float(found[1]) * 1024 ** "kmgt".index(found[2].lower())))
    return size
