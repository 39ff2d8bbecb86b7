"""Build a job from a file and keys, and make it ready for a target."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpulane.config.text import Text, read_text
from gpulane.config.value import Value
from gpulane.errors import BadInput, did_you_mean
from gpulane.job.description import Description, checked, overridden, with_defaults
from gpulane.job.keys import is_settable
from gpulane.job.model import Mount
from gpulane.job.placeholders import is_own, known_in
from gpulane.launch import image

if TYPE_CHECKING:
    from gpulane.formats.contract import NamedFormat
    from gpulane.targets.contract import AnyTarget

JobFile = str | os.PathLike[str] | Text | None
_OF_THIS_ACCOUNT = (
    r"PATH|HOME|USER|LOGNAME|SHELL|PYTHONPATH|PYTHONHOME|VIRTUAL_ENV|(LD|DYLD|CONDA|SSH|XDG)_\w+"
)


def describe(
    file: JobFile | Description,
    keys: Mapping[str, object],
    ask: Callable[[Sequence[str]], str | None] | None = None,
    bound_for: str | None = None,
) -> Description:
    """Read `file`, if there is one, and override its keys with `keys`. Raises BadInput.

    `ask` runs a query on the target, for a file whose meaning depends on the site. `bound_for`
    names the scheduler that will run the job.
    """
    described = file if isinstance(file, Description) else Description()
    if file is not None and not isinstance(file, Description):
        from gpulane.formats.detection import read_any

        text = file if isinstance(file, Text) else read_text(file)
        described = read_any(text, _installed_formats, ask, bound_for)
    values = {key: Value.of(value, key) for key, value in keys.items()}
    described = replace(described, keys=dict(values))
    arguments = values.pop("args", None)
    described = overridden(described, values)
    if arguments is None or arguments.is_null:
        return described
    from gpulane.formats.arguments import with_arguments

    return with_arguments(described, [item.text() for item in arguments.items()])


def fitted(
    described: Description,
    target: AnyTarget,
    defaults: Mapping[str, Value],
    *,
    interactive: bool = False,
) -> Description:
    """The job as this target must have it, with the target's defaults, and checked."""
    if interactive:  # a shell has one attempt
        defaults = {key: defaults[key] for key in defaults if key not in ("retries", "resume")}
    elif verbatim := target.verbatim(described, defaults):
        return verbatim
    described = adapted(
        described,
        target.entry.scheduler,
        shares_files=target.shares_files,
        is_interactive=interactive,
        defaults=defaults,
        largest_index=target.largest_index,
        is_elsewhere=target.is_elsewhere,
    )
    if described.job.image and target.builds_python != "in_task":  # the image has its own
        defaults = {key: value for key, value in defaults.items() if key != "python"}
    return checked(with_defaults(described, defaults), needs_command=not interactive)


def adapted(
    described: Description,
    scheduler: str,
    *,
    shares_files: bool,
    is_interactive: bool = False,
    defaults: Iterable[str] = (),
    largest_index: Callable[[], int | None] = lambda: None,
    is_elsewhere: bool = False,
) -> Description:
    """The job as it must be to run on a target of `scheduler`. Only a native file's changes.

    On a target that `is_elsewhere` it gets no variable of this machine unasked. The other arguments
    are as in `TargetTraits`.
    """
    if described.terms is None:
        return described
    from gpulane.client.formats import format_of
    from gpulane.formats.for_target import TargetTraits, for_target
    from gpulane.schedulers.registry import target_spec

    # Where a target needs a setting before it takes variables, none go to it unasked.
    pass_env = target_spec(scheduler).supports.get("pass_env")
    traits = TargetTraits(
        shares_files=shares_files,
        takes_environment=pass_env is not None and pass_env.level != "no" and not is_elsewhere,
        is_interactive=is_interactive,
        defaults=frozenset(defaults),
        largest_index=largest_index,
    )
    is_box = is_elsewhere and scheduler == "local"
    to = replace(format_of(scheduler), title="the box") if is_box else format_of(scheduler)
    return for_target(described, format_of(described.format), to, traits)


def _installed_formats() -> list[NamedFormat]:
    """The formats, imported late because a gpulane job file needs none of them."""
    from gpulane.client.formats import installed_formats

    return installed_formats()


def anchored(described: Description, *, shares_files: bool) -> Description:
    """The job with the paths that mean this machine made absolute, and checked."""
    job = described.job
    is_here = shares_files or job.self_contained or not job.workdir.startswith(("/", "~"))
    workdir = _folder_here(described) if is_here else job.workdir

    def absolute(path: str) -> str:
        return os.path.normpath(os.path.join(workdir, os.path.expanduser(path)))

    reference = job.image and image.anchored(job.image, workdir)
    mounts = tuple(
        replace(mount, source=absolute(mount.source)) if shares_files else mount
        for mount in job.mounts
    )
    job = replace(job, workdir=workdir, image=reference, mounts=mounts)
    if job.image and not image.usable_runtimes(job, ["apptainer", "docker", "podman"]):
        raise described.error("runtime", f"{job.runtime} can't run {job.image}; Apptainer can")
    _check_native(described)
    return replace(described, job=job).warn(*_bare_mount_warnings(described, mounts))


def _folder_here(described: Description) -> str:
    """The absolute path of the job's `workdir`, which must exist on this machine."""
    advice = "Change to another folder, or give --workdir."
    try:
        workdir = os.path.abspath(os.path.expanduser(described.job.workdir))
        workdir.encode()
    except FileNotFoundError:
        raise BadInput("the current folder has been deleted", fix=advice) from None
    except UnicodeEncodeError:
        raise BadInput("this folder's name is not valid UTF-8", where=workdir, fix=advice) from None
    is_the_nodes = described.job.is_written("workdir") and not described.job.self_contained
    if not os.path.isdir(workdir) and not is_the_nodes:
        raise described.error("workdir", f"the folder {workdir} doesn't exist")
    return workdir


def passed_variables(described: Description, target: AnyTarget) -> tuple[dict[str, str], list[str]]:
    """The variables that the launcher must give the job, and a warning for each that isn't set.

    They are those of `pass_env`, and those that the job inherits and its scheduler doesn't carry.
    """
    job, names = described.job, described.job.pass_env
    unset = [name for name in names if name != "*" and name not in os.environ]
    is_beside_user = target.shares_files and not job.image
    wants_all = "*" in names or (is_beside_user and described.format == "gpulane")
    is_carried = not job.image and (
        job.is_written("environment") or (is_beside_user and target.carries_environment)
    )
    everything = _portable_variables() if wants_all and not is_carried else set()
    if job.image:  # it has its own, unless `pass_env` names them
        everything -= {"PATH", "HOME", "LD_LIBRARY_PATH", "LD_PRELOAD"}
    if "ssh" in target.entry.options:  # the account there has its own too
        everything = {name for name in everything if not re.fullmatch(_OF_THIS_ACCOUNT, name)}
    if wants_all and is_beside_user:  # sh drops these on the way, such as bash's `module`
        everything |= {name for name in os.environ if not re.fullmatch(r"\w*", name, re.ASCII)}
    chosen = sorted(everything | (set(names) & os.environ.keys()))
    warnings = [f"pass_env names {name}, which is not set here" for name in unset]
    return {name: os.environ[name] for name in chosen}, warnings


def _portable_variables() -> set[str]:
    """The variables here that mean the same on another host, in another scheduler job."""
    of_this_shell = ("PWD", "OLDPWD", "SHLVL", "_", "HOSTNAME", "SHELLOPTS", "BASHOPTS")
    of_this_host = ("TMPDIR", "TMP", "XDG_RUNTIME_DIR")
    read_only = ("UID", "EUID", "PPID", "OPTIND")
    of_a_job = ["GPULANE_NODE_"]
    for named in _installed_formats():
        of_a_job += named.format.own_variables
    names = os.environ.keys() - {*of_this_shell, *of_this_host, *read_only}
    return {name for name in names if is_settable(name) and not name.startswith(tuple(of_a_job))}


def _check_native(described: Description) -> None:
    """Refuse `native` lines for a scheduler that is not installed, or can't fill them in."""
    if not described.job.native:
        return
    from gpulane.schedulers.registry import scheduler_names

    known = [name for name in scheduler_names() if name != "local"]
    for name in described.job.native:
        if name not in known:
            fix = did_you_mean(name, known)
            raise described.error("native", f"unknown scheduler '{name}'", fix)
        names = known_in("\0".join(described.job.native[name]), described.job)
        if names and is_own(described, "native"):
            from gpulane.client.formats import format_of

            if not format_of(name).format.fills_native:
                problem = f"{{{{{names[0]}}}}} can't stand in native.{name}"
                raise described.error("native", f"{problem}, which is the same for all tasks")


def _bare_mount_warnings(described: Description, mounts: tuple[Mount, ...]) -> list[str]:
    """Check the mounts of a job with no image, which can only see folders where they are."""
    if described.job.image:
        return []
    for mount in mounts:
        if os.path.normpath(mount.source) != os.path.normpath(mount.destination):
            raise described.error(
                "mounts",
                f"'mounts' can't show {mount.source} at {mount.destination} without an image",
                "Give an image, or use the same path on both sides.",
            )
    return [f"without an image, {m.source} can't be made read-only" for m in mounts if m.read_only]
