"""Look at a host's startd, and at the slots of the whole pool."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpulane.cluster.hosts import short_name
from gpulane.cluster.machine import Machine
from gpulane.errors import Refused
from gpulane.schedulers.htcondor import machines
from gpulane.schedulers.htcondor.drain_records import ALLOWS, ATTRIBUTE, DRAIN_MARK, DrainRecord
from gpulane.schedulers.htcondor.machines import Ad, amount, text
from gpulane.schedulers.htcondor.setup import config
from gpulane.schedulers.htcondor.setup.settings import DUMP, ConfigValue, StartdConfig

DRAIN_SETTING = "GPULANE_DRAIN"
DRAINS_SCRIPT = "gpulane-drains.sh"  # makes the settings for the drains that a host has on record
HIDES_GPUS = "GpulaneHidesGPUs"  # an attribute of the hosts to which we applied gpus: 0
_ATTRIBUTES = (
    "Machine,Name,MyAddress,SlotID,SlotTypeID,SlotType,State,Activity,Start,Requirements,Draining,"
    "DrainReason,NumCODClaims,TotalCpus,TotalMemory,TotalGPUs,TotalSlotCpus,"
    f"TotalSlotMemory,TotalSlotGPUs,AssignedGPUs,DetectedGPUs,OfflineGPUs,{HIDES_GPUS}," + ATTRIBUTE
)
# Not -startd, which in newer versions lists daemons rather than slots.
POOL_SCRIPT = f"condor_status -long -attributes {_ATTRIBUTES} -constraint 'DynamicSlot =!= true'"
_WORKING = ("Claimed", "Preempting")
BUSY_SCRIPT = """condor_status -af Machine -constraint \\
    '(State == "Claimed" || State == "Preempting") && Activity != "Idle"'"""
ADDRESS = 'address=$(head -n 1 "$(condor_config_val STARTD_ADDRESS_FILE)" 2>/dev/null)'
_PART = "--- gpulane ---"
_PROCESS_SCRIPT = f"""\
{ADDRESS}
condor_who -quick; echo "Boot $(cat /proc/sys/kernel/random/boot_id)"
if grep -qsx condor_startd /proc/[0-9]*/comm; then
    [ -z "$address" ] && condor_config_val HOSTNAME >/dev/null || echo MayRun
fi
[ -z "$address" ] || for name in START {DRAIN_SETTING}; do
    echo "$name:" "$(condor_config_val -address "$address" -startd $name)"
done
echo '{_PART}'
[ -z "$address" ] || condor_status -direct "$address" -long -attributes {_ATTRIBUTES}"""
_CONFIG_SCRIPT = f"""\
echo '{_PART}'; [ -z "$address" ] || condor_config_val -address "$address" -startd {DUMP}
echo '{_PART}'; condor_config_val {DUMP}
echo '{_PART}'; uname -n
echo '{_PART}'; GPULANE_SITE_ONLY=1 condor_config_val -subsystem STARTD {DUMP}"""


class SlotAds:
    """What one host's slots say of it. It is false if there are none."""

    def __init__(self, ads: Sequence[Ad] = ()) -> None:
        self.ads = ads
        self.fixed = machines.fixed(ads)
        self.ids = machines.gpu_ids(ads)
        self.records = machines.drains_of(ads)
        ours = {id for record in self.records for id in record.ids}
        self._drained = [id for id in machines.offline_ids(ads) if id in ours]
        self.offline = machines.kept_back(ads)
        self.first = ads[0] if ads else {}

    def __bool__(self) -> bool:
        return bool(self.ads)

    @property
    def gpu_count(self) -> int:
        """Without the site's offline cards, and a shared card once for each share."""
        return (amount(self.first, "totalgpus") or 0) + len(self._drained) * self.shares

    @property
    def shares(self) -> int:
        """How many jobs may have one card."""
        return max(machines.shares_of(self.ads).values(), default=1)

    @property
    def card_count(self) -> int:
        """The cards and MIG slices, offline ones too."""
        return len(self.ids) or self.gpu_count

    @property
    def is_one_partitionable(self) -> bool:
        return [text(ad, "slottype") for ad in self.fixed] == ["Partitionable"]

    @property
    def type_numbers(self) -> list[int]:
        return sorted({amount(ad, "slottypeid") or 0 for ad in self.fixed})

    @property
    def job_count(self) -> int:
        working = (ad for ad in self.ads if text(ad, "state") in _WORKING)
        on_demand = sum(amount(ad, "numcodclaims") or 0 for ad in self.ads)
        return on_demand + sum(text(ad, "activity") != "Idle" for ad in working)

    @property
    def has_our_drain(self) -> bool:
        return any(DRAIN_MARK in ad.get("start", "") for ad in self.ads)

    @property
    def drained_for(self) -> str | None:
        """Why 'node drain' or the health check keeps the whole host out, if so."""
        return "; ".join(record.reason for record in self.records if not record.ids) or None

    def obeys(self, record: DrainRecord) -> bool:
        """Whether no job can start on what a drain covers. Closed slots show no START."""
        shown = (ad["start"] for ad in self.ads if "start" in ad and ad.get("draining") != "true")
        is_closed = all(ALLOWS in start or DRAIN_MARK in start for start in shown)
        return is_closed and all(id in self._drained for id in self.ids if id in record.ids)

    @property
    def drain_reason(self) -> str | None:
        """The reason of a condor_drain that is in force, which may be empty."""
        return machines.drain_reason(self.ads)

    @property
    def is_leaving(self) -> bool:
        """Whether the startd exits once its jobs have ended, as after condor_off -peaceful."""
        return machines.is_leaving(self.ads)

    @property
    def closure(self) -> str | None:
        """Why the host takes no jobs, if that is someone else's doing."""
        return machines.closure(self.ads)


class StartdProcess(Struct, frozen=True):
    """A host's startd, by the word of the host itself."""

    runs: bool
    pid: int | None
    boot: str  # the host's boot id
    is_off: bool  # condor_off has stopped it
    has_master: bool
    has_read_our_drain: bool
    start: str  # the site's own, which our drain covers in the slots
    slots: SlotAds  # none if it doesn't answer

    @property
    def is_drained(self) -> bool:
        """Whether our drain holds for each slot. One that others have closed shows no START."""
        ads = self.slots.ads
        shown = (ad for ad in ads if "start" in ad and ad.get("draining") != "true")
        return self.has_read_our_drain and all(DRAIN_MARK in ad["start"] for ad in shown)

    @property
    def closure(self) -> str | None:
        if self.runs:
            is_covered = self.has_read_our_drain and machines.is_false(self.start)
            return self.slots.closure or (machines.FALSE_START if is_covered else None)
        return "its startd was turned off" if self.is_off else "its startd doesn't run"


class Startd(Struct, frozen=True, kw_only=True):
    """A host's startd and its configuration, without our drain."""

    process: StartdProcess
    config: StartdConfig  # in force: the running startd's, unless our files have changed since
    files: StartdConfig  # what the host's files say now
    beneath: StartdConfig  # the same, without the STARTD.NAME settings that cover others
    is_behind: bool  # it runs on an earlier state of our files
    host_names: tuple[str, ...]  # what $(HOSTNAME) may be while its files are read

    @property
    def slots(self) -> SlotAds:
        return self.process.slots

    def path(self, name: str) -> str:
        """Where a file of ours belongs."""
        return f"{self.files.folders[-1]}/{name}"

    def only_here(self, lines: Sequence[str]) -> str:
        """Lines of configuration that count on this host alone."""
        body = "".join(f"  {line}\n" for line in lines)
        is_here = " || ".join(f'"$(HOSTNAME)" == "{name}"' for name in self.host_names)
        return f"""\
# Other hosts may read this folder too, so the lines name the one that they are for.
GPULANE_IS_HERE = ({is_here}) ? 1 : 0
if $INT(GPULANE_IS_HERE)
{body}endif
"""


def own_file_name(host: str) -> str:
    return f"99-gpulane-{short_name(host)}.conf"


def drain_file_name(host: str) -> str:
    return f"zz-gpulane-drain-{short_name(host)}.conf"


def process_of(machine: Machine) -> StartdProcess:
    return _process(*_parts(machine.attempt(_PROCESS_SCRIPT).text, 2))


def look_at(machine: Machine) -> Startd:
    """Read a host's startd in one call. Raises Refused if HTCondor has no config.d there."""
    reply = machine.attempt(f"{_PROCESS_SCRIPT}\n{_CONFIG_SCRIPT}", is_private=True)
    who, ads, running, plain, node_name, on_disk = _parts(reply.text, 6)
    beneath = _without_drain(StartdConfig.read(plain, for_startd=False), {}, machine.host)
    live, files = (
        _without_drain(StartdConfig.read(dump), beneath.values, machine.host)
        for dump in (running, on_disk)
    )
    live = _without_records(live, files)
    if not files.folders:
        raise Refused(
            f"HTCondor's config.d can't be found: {reply.errors.strip() or 'it has none'}",
            where=machine.host,
            fix="Install HTCondor there with a LOCAL_CONFIG_DIR, or set access.setup.",
        )
    # The master's environment, which no file shows, may be what gives the startd its GPUs.
    ours = (config.FILE_NAME, own_file_name(machine.host))
    is_behind = bool(live.values) and _have_changed(live, files, ours)
    names = (files.text("HOSTNAME"), short_name(node_name.strip()))
    return Startd(
        process=_process(who, ads),
        config=files if is_behind or not live.values else live,
        files=files,
        beneath=beneath,
        is_behind=is_behind,
        host_names=tuple(dict.fromkeys(name for name in names if re.fullmatch(r"[\w.-]+", name))),
    )


def _have_changed(live: StartdConfig, files: StartdConfig, names: Sequence[str]) -> bool:
    """Whether a setting that the startd took from these files has gone from them, or is another."""
    for name, was in live.values.items():
        if was.file_name in names:
            now = files.get(name)
            if not now or (now.file_name in names and now.raw != was.raw):
                return True
    return False


def _without_drain(
    settings: StartdConfig, beneath: Mapping[str, ConfigValue], host: str
) -> StartdConfig:
    own = {n: v for n, v in settings.values.items() if v.file_name != drain_file_name(host)}
    return StartdConfig({n: v for n, v in beneath.items() if n in settings.values} | own)


def _without_records(live: StartdConfig, files: StartdConfig) -> StartdConfig:
    """The running startd's settings, with the site's own for those that its drains add to."""
    ours = {name for name, value in live.values.items() if DRAINS_SCRIPT in value.source}
    theirs = {name: value for name, value in live.values.items() if name not in ours}
    return StartdConfig(theirs | {name: files.values[name] for name in ours & files.values.keys()})


def _parts(output: str, count: int) -> list[str]:
    return [*f"{output}\n".split(f"{_PART}\n"), *[""] * count][:count]


def _process(who: str, ads: str) -> StartdProcess:
    """A silent master or a broken configuration doesn't mean that the jobs have ended."""
    pid = re.search(r"^STARTD_PID = (\d+)", who, re.MULTILINE)
    return StartdProcess(
        runs=pid[1] != "0" if pid else "MayRun" in who,
        pid=int(pid[1]) if pid else None,
        boot="".join(re.findall(r"^Boot (.*)", who, re.MULTILINE)),
        is_off='STARTD = "Hold"' in who,
        has_master=bool(re.search(r"^MASTER_PID = [1-9]", who, re.MULTILINE)),
        start="".join(re.findall(r"^START: (.*)", who, re.MULTILINE)).strip(),
        has_read_our_drain=DRAIN_MARK in who,
        slots=SlotAds(machines.ads(ads)),
    )
