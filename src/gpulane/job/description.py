"""A job with its origins: built from a file, flags and a target's defaults."""

from __future__ import annotations

from collections.abc import Container, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpulane.config import limits
from gpulane.config.text import Text
from gpulane.config.value import Value
from gpulane.errors import BadInput
from gpulane.gpu.card import GpuRequest
from gpulane.job.directives import NativeTerms
from gpulane.job.keys import KEYS, TASK_KEYS, Fields, flatten
from gpulane.job.model import Job
from gpulane.job.placeholders import with_placeholders

_BLANK = Job()


class Description(Struct, frozen=True, kw_only=True):
    """A job as gpulane read it."""

    job: Job = Job()
    format: str = "gpulane"
    warnings: tuple[str, ...] = ()
    places: dict[str, str] = {}  # where each key was given: a file and line, or a flag
    source: Text | None = None
    keys: dict[str, Value] = {}  # those that were given beside the file
    terms: NativeTerms | None = None  # of a native file, until the job is adapted to a target

    def error(self, key: str, message: str, fix: str | None = None) -> BadInput:
        """An error that points at the place where the key was given."""
        origin = self.source.origin if self.source else None
        return BadInput(message, where=self.places.get(key, origin), fix=fix)

    def warn(self, *warnings: str) -> Description:
        return replace(self, warnings=(*self.warnings, *warnings))


def read_job_file(text: Text) -> Description:
    """Read a job file in gpulane's own format."""
    from gpulane.config.document import load_mapping

    entries = load_mapping(text, "command: python train.py")
    if not entries:
        raise BadInput("this file is empty", where=text.origin, fix="Start with 'command: ...'.")
    described = overridden(Description(source=text), entries)
    if text.encoding == "latin-1":
        return described.warn(f"{text.origin} is not UTF-8, and was read as Latin-1")
    return described


def overridden(described: Description, entries: Mapping[str, Value]) -> Description:
    """The job with these keys set. `env` and `native` are merged name by name."""
    flat = flatten(entries)
    for rivals in (TASK_KEYS, ("command", "commands")):
        given = [key for key in flat if key in rivals]
        if len(given) > 1:
            raise flat[given[1]].error(f"a job can't have both '{given[0]}' and '{given[1]}'")
    job, places = described.job, dict(described.places)
    for key, value in flat.items():
        fields = KEYS[key].kind.read(value)
        if key in ("env", "native"):
            fields = {key: getattr(job, key) | fields[key]}
        job = _with_fields(job, key, fields)
        places[key] = value.where
        if key in ("inputs", "data"):
            places |= {f"{key}.{item.data}": item.where for item in value.items()}
    return replace(described, job=job, places=places)


def with_defaults(described: Description, defaults: Mapping[str, Value]) -> Description:
    """The job with these keys set wherever it says nothing itself. Its `setup` follows theirs."""
    job, places = described.job, dict(described.places)
    for key, value in flatten(defaults).items():
        fields = KEYS[key].kind.read(value)
        own, blank = (job.gpus, _BLANK.gpus) if key.startswith("gpus.") else (job, _BLANK)
        if key == "env":
            added = (
                name for name, text in fields[key].items() if "{{" in text and name not in job.env
            )
            places |= {f"default.env.{name}": value.where for name in added}
            job = replace(job, env=fields[key] | job.env)
        elif key == "setup":
            places |= {"default.setup": value.where} if "{{" in fields[key] else {}
            job = replace(job, setup="\n".join(filter(None, (fields[key], job.setup))) or None)
            places.setdefault(key, value.where)
        elif key == "native":  # the job's options come last, so that they win
            joined = {
                name: (*lines, *job.native.get(name, ())) for name, lines in fields[key].items()
            }
            job = replace(job, native=job.native | joined)
        elif key not in places and all(getattr(own, f) == getattr(blank, f) for f in fields):
            job, places[key] = _with_fields(job, key, fields), value.where
    return _without_unfit(replace(described, job=job, places=places), described.places)


def _without_unfit(described: Description, own: Container[str]) -> Description:
    """The job without the defaults that need more `time` than it has. `own` has its own keys."""
    job, unfit = described.job, {}
    if job.resume and not (job.time_s or job.written_time_s):
        unfit["resume"] = "resume"
    if job.grace_s and job.grace_s >= (job.time_s or 0):
        unfit["grace"] = "grace_s"
    if job.signal != "TERM" and (not job.grace_s or "grace" in unfit):
        unfit["signal"] = "signal"
    lapsed = [key for key in unfit if key in described.places and key not in own]
    if not lapsed:
        return described
    job = replace(job, **{unfit[key]: getattr(_BLANK, unfit[key]) for key in lapsed})
    cause = "too short a 'time' or no 'grace'" if job.time_s else "no 'time'"
    warning = f"the job has {cause}, so it goes without the target's default {', '.join(lapsed)}"
    return replace(described, job=job).warn(warning)


def checked(
    described: Description, *, needs_command: bool = True, is_new: bool = True
) -> Description:
    """Refuse keys that contradict each other, and warn of likely slips.

    The placeholders of a job that has been submitted before stay as they were then read.
    """
    job = described.job
    if needs_command and not (job.command or job.commands or job.image):
        raise described.error(
            "command", "there is nothing to run", "Give a command, as in: gpulane run -- nvidia-smi"
        )
    if (
        needs_command
        and job.setup
        and not (job.command or job.commands or job.is_written("command"))
    ):
        raise described.error("setup", "setup needs a command to follow it")
    if job.tasks > limits.TASKS:
        key = "commands" if job.commands else "sweep"
        raise described.error(key, f"{job.tasks:,} tasks are over the limit of {limits.TASKS:,}")
    if job.grace_s and job.grace_s >= (job.time_s or 0):
        raise described.error("grace", "grace needs a time limit that is longer than it")
    if job.signal != "TERM" and not job.grace_s:
        raise described.error(
            "signal", "signal says what grace sends, and the job has no grace", "Add --grace 5m."
        )
    if job.resume and not (job.time_s or job.written_time_s):
        raise described.error(
            "resume", "resume needs a time limit", "Add --time with the most that the site allows."
        )
    if job.runtime and not job.image and "runtime" in described.places:
        described = described.warn("runtime has no effect without an image")
    if job.gpus.share and job.gpus.count and not job.gpus.memory_mib:
        raise described.error(
            "gpus.share", "a task that shares a card must declare its memory", "Add --gpu-memory."
        )
    if not job.gpus.count and job.gpus.has_terms:
        described = replace(described, job=replace(job, gpus=GpuRequest(count=0)))
        described = described.warn("the job asks for no GPU, so its other GPU terms don't apply")
    return with_placeholders(described) if is_new else described


def _with_fields(job: Job, key: str, fields: Fields) -> Job:
    if key.startswith("gpus."):
        return replace(job, gpus=replace(job.gpus, **fields))
    return replace(job, **fields)
