"""What a job takes from the jobs that it follows."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from gpulane.client.context import Context
from gpulane.client.monitor import poll_or_raise
from gpulane.errors import BadInput, Refused
from gpulane.job.description import Description
from gpulane.job.model import PLACEHOLDER, Job
from gpulane.job.patterns import fixed_part, has_wildcard, matcher, plain
from gpulane.launch.site import Followed
from gpulane.schedulers.registry import supports_of
from gpulane.store.stored import StoredJob
from gpulane.targets.contract import AnyTarget


class Chain(Struct, kw_only=True):
    """How the outputs of the jobs in `after` reach a job."""

    follows: list[Followed] = []  # the launcher takes these from their own folders
    added: dict[str, str] = {}  # others go with the inputs: each name with its file here
    # For a job that runs in place they are brought first: each job, and the outputs that it names.
    brought: list[tuple[StoredJob, list[str]]] = []
    claims: list[Callable[[str], bool]] = []  # for each job, whether a name comes from it alone
    warnings: list[str] = []

    def taken(self, name: str) -> bool:
        """Whether an input, or a file among the inputs, comes from an earlier job alone."""
        return any(claim(name) for claim in self.claims)

    def bring(self, context: Context, workdir: str) -> None:
        """Put in workdir the outputs that must be there before the job is submitted."""
        for other, named in self.brought:
            from gpulane.client.outputs import bring_for_follower

            bring_for_follower(context, other, workdir, named)


def chain_of(
    context: Context,
    described: Description,
    target: AnyTarget,
    after: Sequence[str],
    *,
    is_in_place: bool,
) -> Chain:
    """Decide how the outputs of each job in `after` reach this one.

    `described` is anchored. `after` is as the user gave it, with the jobs that have ended.
    """
    job, chain = described.job, Chain()
    makers: dict[str, str] = {}  # for each output's name, the last job that names it
    earlier = {other.id: other for other in map(context.store.find_accepted, after)}
    for other in sorted(earlier.values(), key=lambda other: int(other.id)):
        before = context.store.run(other).job
        if not before.outputs:
            if job.inputs and not other.has_ended:
                chain.warnings.append(
                    f"job {other.id} names no outputs, so this job gets its inputs as they are now"
                )
            continue
        share = _Share(described, other.id, before)
        chain.claims.append(share.claims)
        for name in sorted(filter(matcher(share.wanted), share.named)):
            rival, makers[name] = makers.get(name), other.id
            if rival and rival not in other.takes_from:
                both = f"jobs {rival} and {other.id} both name {name}"
                chain.warnings.append(f"{both}, and this job gets job {other.id}'s")
        is_at_hand = (
            other.target == target.entry and supports_of(target.entry)["after"].level != "no"
        )
        if is_at_hand or not other.has_ended:
            shape: Literal["files", "folder"] = "files" if is_in_place else "folder"
            followed = Followed(
                id=other.id,
                folder=target.folder_of(other),
                tasks=other.size,
                shape="array" if before.is_array else shape,
                submitted=context.store.folder(other).submitted_ns() / 1e9,
                wanted=tuple(share.wanted),
                needed=tuple(share.named if is_in_place else share.needed),
                likely=tuple(share.likely),
                shared=_shared(job, share.needed),
            )
            chain.follows.append(followed)
        elif is_in_place and target.shares_files:
            chain.brought.append((other, share.named))
        elif is_in_place:
            chain.warnings.append(f"the outputs of job {other.id} are not sent to {job.workdir}")
        else:
            chain.added |= _relayed(context, described, other, share)
    return chain


class _Share:
    """Which outputs of one earlier job a job gets, and which of the files here they displace."""

    def __init__(self, described: Description, other: str, before: Job) -> None:
        import glob  # late, as most jobs follow none

        job = described.job
        self._outputs = [plain(PLACEHOLDER.sub("*", output)) for output in before.outputs]
        self._own = f"gpulane-out/{other}" if before.is_array else None
        self._given: set[str] = set()  # entries of `inputs` and `data` that come from it alone
        self._kept: set[str] = set()  # files here that stay, though they lie among its outputs
        self.wanted: list[str] = []  # patterns of the outputs to take
        self.needed: list[str] = []  # inputs that the earlier job must have made
        self.likely: list[str] = []  # inputs that are here, and that a pattern of its outputs fits
        # A pattern such as *.pt also fits files that the job was never going to write.
        self._is_surely_its = matcher(filter(_starts_with_a_name, self._outputs))
        # The outputs that it names in full. An array's arrive under other names.
        whole_names = [name for name in self._outputs if fixed_part(name) == name != "."]
        self.named = [] if before.is_array else whole_names
        for key, entry in _entries(job):
            path = os.path.join(job.workdir, os.path.expanduser(entry))
            name = os.path.relpath(path, job.workdir)
            is_here = os.path.exists(path) or bool(glob.glob(name, root_dir=job.workdir))
            if self._own:
                self._take_from_array(entry, name, is_here)
            elif not self._take(entry, name, is_here):
                self._check_its_name(described, key, other, os.path.relpath(path, before.workdir))
        if not self.wanted:
            self.wanted = [self._own or "."]
        self._is_displaced = matcher([self._own]) if self._own else self._is_surely_its

    def claims(self, name: str) -> bool:
        """Whether this name comes from the earlier job alone, so that a file here isn't sent."""
        return name not in self._kept and (name in self._given or self._is_displaced(name))

    def keep(self, names: Iterable[str]) -> None:
        """Let these files here stand for the earlier job's unchanged inputs."""
        from pathlib import PurePosixPath

        for name in names:
            self._kept |= {name, *map(str, PurePosixPath(name).parents)}

    def _take(self, entry: str, name: str, is_here: bool) -> bool:
        """Note what an input takes from a single job. Gives whether it overlaps the outputs."""
        self.wanted.append(name)
        lies_within = matcher(self._outputs)(name)
        is_related = lies_within or any(map(matcher([name]), self._outputs))
        is_its = name in self._outputs or self._is_surely_its(name) or (is_related and not is_here)
        if is_its and name != ".":
            self._given |= {entry, name}
            if not has_wildcard(name):
                self.needed.append(name)
        elif matcher(filter(_names_a_kind, self._outputs))(name) and not has_wildcard(name):
            self.likely.append(name)
        return is_related

    def _take_from_array(self, entry: str, name: str, is_here: bool) -> None:
        """Note what an input takes from an array, whose outputs lie in gpulane-out/JOB/TASK."""
        own, top = self._own or "", "/".join(name.split("/")[:2])
        is_output = self._is_surely_its if is_here else matcher(self._outputs)
        if name.startswith("gpulane-out") and matcher([top])(own):
            self.wanted.append(name)
            if top == own or not is_here:
                self._given |= {entry, name}
            if top == own and not has_wildcard(name):
                self.needed.append(name)
        elif name != "." and is_output(name):
            self.wanted.append(f"{own}/*/{name}")
            self._given |= {entry, name}

    def _check_its_name(self, described: Description, key: str, other: str, name: str) -> None:
        """Refuse an input that the earlier job makes as `name`, in a workdir of its own."""
        if not name.startswith("..") and self._is_surely_its(name):
            raise described.error(
                key,
                f"job {other} makes that input as '{name}', in another workdir",
                f"Name it as '{name}' to take it from that job.",
            )


def _entries(job: Job) -> Iterator[tuple[str, str]]:
    yield from (("inputs", entry) for entry in job.inputs)
    yield from (("data", entry) for entry in job.data)


def _shared(job: Job, needed: list[str]) -> tuple[str, ...]:
    """Those of the paths that are `data` as a whole, and that the job writes nothing under."""
    data = {plain(entry) for entry in job.data}
    others = [*map(fixed_part, job.outputs), *map(plain, job.inputs), *data]
    return tuple(
        name
        for name in dict.fromkeys(needed)
        if name in data
        and others.count(name) == 1
        and not any(other.startswith(f"{name}/") for other in others)
    )


def _starts_with_a_name(pattern: str) -> bool:
    return fixed_part(pattern) not in ("", ".")


def _names_a_kind(pattern: str) -> bool:
    """Whether the pattern holds more than wildcards, as *.pt does and * doesn't."""
    return bool(pattern.strip("*/."))


def _relayed(
    context: Context, described: Description, other: StoredJob, share: _Share
) -> dict[str, str]:
    """The wanted outputs of a job that has ended elsewhere, by way of this machine."""
    from gpulane.client.outputs import relay

    files, left_inputs = relay(context, other, matcher(share.wanted))
    here = [name for name in left_inputs if os.path.isfile(f"{described.job.workdir}/{name}")]
    share.keep(here)
    for name in share.needed:
        if not any(map(matcher([name]), [*files, *here])):
            raise described.error("after", f"job {other.id} did not make the input '{name}'")
    return files


def unfinished_dependencies(
    context: Context, described: Description, target: AnyTarget
) -> tuple[StoredJob, ...]:
    """The jobs in `after` that have yet to end. One that failed, or runs elsewhere, is refused."""
    unfinished = {}
    for reference in described.job.after:
        try:
            other = context.store.find_accepted(reference)
        except BadInput as error:
            raise described.error("after", error.message, error.fix) from None
        if not other.has_ended:
            poll_or_raise(context, [other])
            other = context.store.find(other.id)
        where = described.places.get("after")
        if other.has_ended and other.state != "succeeded":
            problem = f"'after' names job {other.id}, which ended as {other.state}"
            raise Refused(problem, where=where, fix=f"Run 'gpulane retry {other.id}' first.")
        if not other.has_ended and other.target.name != target.entry.name:
            problem = (
                f"{target.entry.name} can't honour 'after': job {other.id} is on "
                f"{other.target.name}"
            )
            raise Refused(problem, where=where, fix=f"Run 'gpulane wait {other.id}' first.")
        if not other.has_ended:
            unfinished[other.id] = other
    return tuple(unfinished.values())
