"""Find each task's own metrics file: in its folder, or where it ran in place."""

from __future__ import annotations

import os
import posixpath
import re
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from math import inf
from shlex import join, quote

from msgspec import Struct
from msgspec.structs import replace

from gpulane.client.context import Context
from gpulane.client.written import listings, runs_in_place
from gpulane.errors import BadInput, GpulaneError, StoreError, did_you_mean
from gpulane.job.model import PLACEHOLDER, Job, variable_of
from gpulane.job.patterns import has_wildcard, matcher, plain
from gpulane.job.task import Task
from gpulane.launch.shell import path_word
from gpulane.store.copies import Copies
from gpulane.store.stored import StoredJob
from gpulane.targets.files.disk import Disk

_ENDINGS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_SURELY = re.compile(r"((all|final)[-_])?(metrics?|results?)\.\w+")
_LIKELY = re.compile(r"metric|result|score|summary|eval|history|progress")
_NEVER = re.compile(r"config|params?\b|args\b|setting|token|vocab|meta|\.index\.|prediction")
_NOT_WILD = str.maketrans("*?", "\1\2")
_STAT_LINE = re.compile(r"(\d+)\|(\d+)\|[^|]*?(\.\d+)?[^|.]*\|(.+)", re.DOTALL)
_NOT_SEARCHED = (".?*", "gpulane-out", "node_modules", "site-packages")
_SEARCH_DEPTH = 6
_CHOICES_SHOWN = 8
_NEIGHBOURS = 200  # the jobs before and after it that are looked at
_TICK_S = 0.02  # files are dated by a coarser clock than tasks


class Candidate(Struct, frozen=True, kw_only=True):
    """A file that may hold a task's metrics."""

    path: str  # as the task would name it
    modified: float
    disk: Disk | None  # None is this machine
    folder: str  # on that disk
    name: str  # within that folder
    inode: str = ""  # tells one file under several names
    is_output: bool = False
    is_earlier: bool = False  # an earlier attempt wrote it last
    is_outdated: bool = False  # it is a copy, and the task may have written more since
    neighbour: str | None = None  # another job that ran in the same folder when it was written


class Lack(Struct, frozen=True):
    """Why a task has no file of its own."""

    problem: str
    note: str


class Finder:
    """Looks for the files of one job. `pattern` is what the user named, if anything."""

    def __init__(
        self, context: Context, stored: StoredJob, tasks: Sequence[Task], pattern: str | None
    ) -> None:
        self._context, self._stored, self._tasks = context, stored, tasks
        self._run = context.store.run(stored)
        self._job = self._run.job
        self._pattern = None if pattern is None else self._checked(pattern)
        self._lacks: dict[int, Lack] = {}

    def find(self) -> Iterator[list[Candidate] | Lack]:
        """For each task, its files with the one to read last, or why it has none."""
        is_in_place = runs_in_place(self._run, self._context.target(self._stored.target))
        if is_in_place or (self._pattern or "").startswith("/"):
            found = self._in_place(self._job.workdir if is_in_place else "/")
        else:
            found = self._in_folders()
        for task in self._tasks:
            files = found.get(task.index, [])
            files.sort(key=lambda file: (not file.is_earlier, file.modified, file.path))
            yield files or self._lacks.get(task.index) or self._no_file(task)

    def _checked(self, pattern: str) -> str:
        if not pattern or "\0" in pattern:
            raise BadInput("the metrics file needs a name", fix="For example: --from metrics.json")
        known = ["task", *_values(self._job, 0)]
        for name in PLACEHOLDER.findall(pattern):
            if name not in known:
                problem = f"job {self._stored.id} has no value named '{name}'"
                raise BadInput(problem, where=pattern, fix=did_you_mean(name, known))
        return plain(os.path.expanduser(pattern))

    def _no_file(self, task: Task) -> Lack:
        name = _filled(self._job, task.index, self._pattern or "metrics file", is_shown=True)
        return Lack("no_file", f"no {name}" if task.has_ended else f"no {name} yet")

    # Tasks with folders of their own.

    def _in_folders(self) -> dict[int, list[Candidate]]:
        files = self._written()
        if not self._pattern:
            return self._obvious(files)
        # A bare name that no task has at the top of its folder may lie deeper.
        for pattern in [self._pattern, f"**/{self._pattern}"]:
            found = {}
            for index, own in files.items():
                matches = _matcher(_filled(self._job, index, pattern))
                if matching := [file for file in own if matches(file.path)]:
                    found[index] = matching
            if found:
                break
        else:
            paths = [file.path for own in files.values() for file in own]
            if paths := [path for path in paths if path.lower().endswith(_ENDINGS)]:
                self._context.notify(f"no task wrote {self._pattern}. They wrote {_listed(paths)}")
        for index, own in found.items():
            if self._job.tasks > 1 and (path := own[0].path).startswith("written-outside/"):
                self._lacks[index], found[index] = Lack("shared", f"the tasks share {path}"), []
        return found

    def _written(self) -> dict[int, list[Candidate]]:
        """What each task wrote. Where that is out of reach or gone, the copies here stand in."""
        files: dict[int, list[Candidate]] = defaultdict(list)
        listed: set[int] = set()
        failure = None
        try:
            for listing in listings(self._context, self._stored):
                disk = listing.disk
                listed |= listing.tasks.keys()
                for entry in listing.entries:
                    if entry.has_content and self._is_of_interest(entry.path):
                        task, modified = listing.tasks[entry.task], float(entry.modified)
                        file = Candidate(
                            path=entry.path,
                            modified=modified,
                            disk=disk if disk.host else None,
                            folder=f"{disk.folder}/work",
                            name=f"{entry.task}/{entry.source}",
                            is_output=entry.is_output,
                            is_earlier=entry.attempt < task.attempt or _is_earlier(task, modified),
                        )
                        files[entry.task].append(file)
        except GpulaneError as error:
            failure = error
            self._context.notify(f"warning: {error.message}. Only files that are here are read")
        for task in self._tasks if failure else ():
            if task.index not in listed and _has_begun(task):
                self._lacks[task.index] = Lack("unreachable", "its files can't be reached")
        return {**self._copies(but=files.keys()), **files}

    def _is_of_interest(self, path: str) -> bool:
        """A first sieve, since tasks may have written millions of files."""
        ending = re.split(r"[*?/]|\}\}", self._pattern or "")[-1]
        return path.lower().endswith(_ENDINGS) or bool(self._pattern and path.endswith(ending))

    def _copies(self, but: Iterable[int]) -> dict[int, list[Candidate]]:
        """The other tasks' files whose last fetched version lies unchanged on this machine."""
        stored, skipped = self._stored, set(but)
        files: dict[int, list[Candidate]] = defaultdict(list)
        known = Copies(self._context.store.database, stored.id).of(0, stored.size)
        for (index, path), copies in known.items():
            if index in skipped or not self._is_of_interest(path):
                continue
            dated = [(float(copy.version.split()[1]), copy) for copy in copies if copy.version]
            latest = max((modified for modified, _ in dated), default=0)
            places = [copy.place for when, copy in dated if when == latest and copy.is_intact()]
            outputs = [_filled(self._job, index, output) for output in self._job.outputs]
            is_output = matcher(outputs)(path.translate(_NOT_WILD))
            is_final = stored.fetched_round == stored.round or (is_output and stored.is_delivered)
            for place in places[:1]:
                file = Candidate(
                    path=path,
                    modified=latest,
                    disk=None,
                    folder="/",
                    name=place,
                    is_output=is_output,
                    is_earlier=_is_earlier(self._tasks[index], latest),
                    is_outdated=not is_final,
                )
                files[index].append(file)
        return files

    def _obvious(self, files: dict[int, list[Candidate]]) -> dict[int, list[Candidate]]:
        """Each task's file of the likeliest kind. Raises BadInput if two are as likely."""
        rated = [
            ((rating, file.is_output, -file.path.count("/")), index, file)
            for index, own in files.items()
            for file in own
            if (rating := _rating(file.path))
        ]
        best = max((rank for rank, _, _ in rated), default=None)
        found = defaultdict(list)
        for rank, index, file in rated:
            if rank == best:
                found[index].append(file)
        chosen = [(index, file.path) for index, own in found.items() for file in own]
        kinds = {self._kind(index, path) for index, path in chosen}
        has_rivals = any(sum(not file.is_earlier for file in own) > 1 for own in found.values())
        if has_rivals:
            raise self._unclear(self._templates(chosen))
        others = [(index, file.path) for rank, index, file in rated if rank != best]
        others = [other for other in others if self._kind(*other) not in kinds]
        if others or len(kinds) > 1:
            advice = f". --from takes another, such as {_listed(self._templates(others))}"
            self._context.notify(
                f"the metrics are from {_listed(self._templates(chosen))}{advice if others else ''}"
            )
        # A value with a slash in it puts a task's file deeper than the others'.
        for _, index, file in sorted(rated, key=lambda each: each[0], reverse=True):
            if index not in found and self._kind(index, file.path) in kinds:
                found[index].append(file)
        if not rated:
            self._say_none_found(file.path for own in files.values() for file in own)
        return found

    def _kind(self, index: int, path: str) -> str:
        """The file's name without what differs from task to task."""
        name = posixpath.basename(path)
        for value in sorted(_values(self._job, index).values(), key=len, reverse=True):
            if value and value in name:
                stem, ending = posixpath.splitext(name)
                name = re.sub(_as_a_word(value), "0", stem) + ending
        return re.sub(r"[0-9]+([-_.:eT]+[0-9]+)*", "0", name)

    # Tasks that ran in place.

    def _in_place(self, workdir: str) -> dict[int, list[Candidate]]:
        """A file is a task's own if no other task could be meant, and it dates from its time."""
        pattern = self._pattern or self._obvious_in_place(workdir)
        if not pattern:
            return {}
        seekers: dict[str, list[int]] = defaultdict(list)  # the tasks, by their filled pattern
        for task in self._tasks:
            seekers[_filled(self._job, task.index, pattern)].append(task.index)
        roots, depth = set(), 0
        for each in seekers:
            root = each[: _start_of(each).rfind("/") + 1] if has_wildcard(each) else each
            roots.add(root.replace("\1", "*").replace("\2", "?"))
            depth = max(depth, each[len(root) :].count("/") + (root != each))
        limit = "" if "**" in pattern else f"-maxdepth {depth}"
        files = self._search(workdir, roots, f'-L "$@" {limit}')
        found, neighbours = defaultdict(list), self._neighbours(pattern) if files else []
        shared: dict[str, Lack] = {}
        for owners in _claims(seekers, files):
            count = sum(len(seekers[each]) for each in owners)
            for each, file in owners.items():
                task = self._tasks[seekers[each][0]]
                if count > 1:
                    shared[each] = Lack("shared", f"{count:,} tasks share {file.path}")
                elif objection := self._objection(task, file.modified):
                    self._lacks[task.index] = Lack("not_its_own", f"{file.path} {objection}")
                else:
                    is_earlier = _is_earlier(task, file.modified)
                    beside = (id for id, start, end in neighbours if start <= file.modified <= end)
                    file = replace(file, is_earlier=is_earlier, neighbour=next(beside, None))
                    found[task.index].append(file)
        self._lacks |= {index: lack for each, lack in shared.items() for index in seekers[each]}
        if not found and shared:
            self._context.notify(
                "the tasks ran in one folder, so each needs a file name of its own, as in "
                "--from 'runs/{{task}}/metrics.json'. With --output, each gets a folder"
            )
        return found

    def _neighbours(self, pattern: str) -> list[tuple[str, float, float]]:
        """Other jobs of the same time and folder that may use the same names, with their times."""
        store, stored, found = self._context.store, self._stored, []
        near = range(int(stored.id) - _NEIGHBOURS, int(stored.id) + _NEIGHBOURS)
        for other in store.matching(
            state="", target=stored.target.name, name="", ids=near, limit=len(near)
        ):
            start, end = other.submitted, other.ended or inf
            is_apart = start > (stored.ended or inf) or end < stored.submitted
            if is_apart or other.id == stored.id or other.has_folders or other.state == "pending":
                continue
            with suppress(StoreError):
                job = store.run(other).job
                is_alike = "{{" not in pattern or job.command == self._job.command
                if job.workdir == self._job.workdir and is_alike:
                    found.append((other.id, start, end))
        return found

    def _objection(self, task: Task, modified: float) -> str | None:
        """Why a file of this date is not the task's, as a clause that follows its name."""
        starts = [attempt.started for attempt in task.attempts if attempt.started]
        # The submitter's clock is good only for files on this machine, and is the finer one.
        since = 0.0 if self._run.has_remote_workdir else self._stored.submitted - _TICK_S
        if not _has_begun(task) or modified < max(since, min(starts, default=0) - _TICK_S):
            return "is older than the task"
        if not starts and not since:
            return "may be older than the task"
        ends = [attempt.ended for attempt in task.attempts if attempt.ended]
        if task.has_ended and task.ended and modified > max([task.ended, *ends]) + _slack_s(task):
            return "has changed since the task ended"
        return None

    def _obvious_in_place(self, workdir: str) -> str | None:
        """The pattern for the likeliest file of the job's time. Raises BadInput if in doubt."""
        minutes = int(time.time() - self._stored.submitted) // 60 + 10
        skipped = " -o ".join(f"-name {quote(name)}" for name in _NOT_SEARCHED)
        named = " -o ".join(f"-iname '*{ending}'" for ending in _ENDINGS)
        terms = rf"\( {skipped} \) -prune -o \( {named} \) -mmin -{minutes}"
        files = self._search(workdir, [""], f". -maxdepth {_SEARCH_DEPTH} {terms}")
        begun = list(islice(filter(_has_begun, self._tasks), 50))
        timely = [f for f in files if any(not self._objection(t, f.modified) for t in begun)]
        timely.sort(key=lambda file: (-_rating(file.path), file.modified))
        pairs = [
            (task.index, file.path)
            for file in timely[:100]
            for task in begun
            if not self._objection(task, file.modified)
        ]
        if not (best := max((_rating(path) for _, path in pairs), default=0)):
            self._say_none_found(path for _, path in pairs)
            return None
        pairs = [(index, path) for index, path in pairs if _rating(path) == best]
        templates = self._templates(pairs)
        if templates[1:] or any(map(self._may_be_chance, PLACEHOLDER.finditer(templates[0]))):
            raise self._unclear(templates)
        self._context.notify(
            f"job {self._stored.id} ran in place, and the metrics are from {templates[0]}"
        )
        return templates[0]

    def _may_be_chance(self, placeholder: re.Match[str]) -> bool:
        """Whether a name's number may be a counter: version_1 need not be task 1's."""
        name, job = placeholder[1], self._job
        values = (_values(job, task.index).get(name, "0") for task in self._tasks[:50])
        if not all(value.isdecimal() and len(value) < 3 for value in values):
            return False
        before = placeholder.string[: placeholder.start()].rpartition("}}")[2][-4:]
        variable = variable_of(name) if name in job.variables else "GPULANE_TASK"
        used = rf"""["']?(\$\{{?{re.escape(variable)}|\{{\{{{re.escape(name)})\b"""
        texts = job.commands[:50] or [str(job.command)]
        return not (before and all(re.search(re.escape(before) + used, text) for text in texts))

    def _search(self, workdir: str, roots: Iterable[str], terms: str) -> list[Candidate]:
        """The files that `find` lists from these roots."""
        finding = f"find {terms} -type f -exec stat -Lc '%i|%Y|%y|%n//' {{}} +"
        named = join(root if root.startswith("/") else f"./{root}" for root in roots)
        script = (
            f"cd {path_word(workdir)} && printf '%s//\\n' \"$PWD\" || exit\n"
            f"printf '%s\\0' {named} | xargs -0 sh -c {quote(finding)} sh 2>/dev/null; exit 0"
        )
        try:
            disk, output = self._disk(), bytearray()
            if disk.shell(script, output.extend):
                raise GpulaneError(f"there is no folder {workdir} on {disk.host or 'this machine'}")
        except GpulaneError as error:
            self._context.notify(f"warning: {error.message}")
            lack = Lack("unreachable", "its files can't be reached")
            self._lacks |= {task.index: lack for task in self._tasks if _has_begun(task)}
            return []
        folder, *lines = os.fsdecode(bytes(output)).split("//\n")
        files = {}
        for line in filter(None, map(_STAT_LINE.fullmatch, lines)):
            path, modified = plain(line[4]), float(line[2] + (line[3] or ""))
            file = Candidate(
                path=path,
                modified=modified,
                disk=disk if disk.host else None,
                folder=folder,
                name=path,
                inode=line[1],
            )
            files[path] = file
        return list(files.values())

    def _disk(self) -> Disk:
        """A way to where the job's paths mean what they meant to its tasks."""
        target = self._context.target(self._stored.target)
        tasks = sorted(filter(_has_begun, self._tasks), key=lambda task: task.state != "running")
        if not target.is_elsewhere:
            return Disk.here("/")
        for disk, _ in target.disks(self._stored, tasks[:1]):
            if disk.host:
                return disk
        raise GpulaneError(f"folders on {target.entry.name} can be read only while a task runs")

    # Advice.

    def _templates(self, pairs: Sequence[tuple[int, str]]) -> list[str]:
        """The fewest patterns for these tasks' paths, with placeholders where those fit."""
        covered: dict[str, set[str]] = defaultdict(set)
        for index, path in pairs[:5000]:
            spellings = [path]
            values = {**_values(self._job, index), "task": str(index)}
            for name, value in values.items() if self._job.tasks > 1 else ():
                for spelling in spellings[:32] if value and value in path else ():
                    for word in re.finditer(_as_a_word(value), spelling):
                        before, after = spelling[: word.start()], spelling[word.end() :]
                        spellings.append(f"{before}{{{{{name}}}}}{after}")
            for spelling in spellings:
                covered[spelling].add(path)

        def rank(spelling: str) -> tuple[int, int, int]:
            labels = len(re.findall(r"([^\W_]+)[-_=/]?\{\{\1\}\}", spelling))  # as in lr={{lr}}
            return -len(covered[spelling]), -labels, spelling.count("{{")

        chosen: list[str] = []
        seen: set[str] = set()
        for spelling in sorted(covered, key=rank):
            # Two names with the same values fit the same files, and only the user knows which.
            is_rival = chosen and rank(spelling) == rank(chosen[0]) and len(covered[spelling]) > 1
            if is_rival or not covered[spelling] <= seen:
                chosen.append(spelling)
                seen |= covered[spelling]
                if len(chosen) == 1:  # it has the files of tasks that the pairs leave out too
                    seen |= {_filled(self._job, task.index, spelling) for task in self._tasks}
        return chosen

    def _unclear(self, templates: Sequence[str]) -> BadInput:
        return BadInput(
            f"the metrics of job {self._stored.id} could be in {_listed(templates)}",
            fix=f"Name the file, as in: --from {quote(templates[0])}",
        )

    def _say_none_found(self, paths: Iterable[str]) -> None:
        if not self._lacks and any(task.has_ended for task in self._tasks):
            advice = f", such as {named}" if (named := _listed(paths)) else ""
            self._context.notify(
                f"job {self._stored.id} has no file that looks like metrics in JSON, JSON Lines "
                f"or CSV. --from takes any file{advice}"
            )


def _values(job: Job, index: int) -> Mapping[str, str]:
    """What a task's file may be named by: the sweep's values, or a native file's variables."""
    return job.params(index) if job.own_values else job.values(index)


def _filled(job: Job, index: int, pattern: str, *, is_shown: bool = False) -> str:
    """The pattern with a task's values. Unless it `is_shown`, wildcards in those are disarmed."""
    values = {"task": str(index), **_values(job, index)} if "{{" in pattern else {}
    table = {} if is_shown else _NOT_WILD
    return plain(PLACEHOLDER.sub(lambda at: values.get(at[1], at[0]).translate(table), pattern))


def _start_of(filled: str) -> str:
    """What comes before the first wildcard."""
    return re.split(r"[*?]", filled)[0]


def _claims(patterns: Iterable[str], files: list[Candidate]) -> Iterator[dict[str, Candidate]]:
    """For each file, the filled patterns that it fits, each with the file under its own name."""
    files = sorted(files, key=lambda file: file.path.translate(_NOT_WILD))
    paths = [file.path.translate(_NOT_WILD) for file in files]
    claims: dict[object, dict[str, Candidate]] = defaultdict(dict)
    for pattern in patterns:
        start = _start_of(pattern)
        for file in files[bisect_left(paths, start) : bisect_left(paths, f"{start}\U0010ffff")]:
            if _matcher(pattern)(file.path):
                claims[file.inode, file.modified][pattern] = file
    for rivals in claims.values():
        # Of out-1* and out-10*, the one that spells more of a name has it.
        is_one_name = len({file.path for file in rivals.values()}) == 1
        longest = max(len(_start_of(each)) for each in rivals) if is_one_name else 0
        yield {each: file for each, file in rivals.items() if len(_start_of(each)) >= longest}


@lru_cache(maxsize=16)
def _matcher(filled: str) -> Callable[[str], bool]:
    """A test of whether a whole path matches, rather than a folder on the way to it."""
    if not has_wildcard(filled):
        return lambda path: path.translate(_NOT_WILD) == filled
    matches = matcher([f"{filled}/\0"])
    return lambda path: matches(f"{path.translate(_NOT_WILD)}/\0")


def _as_a_word(value: str) -> str:
    """An expression for the value where it is no part of a longer number or word."""
    if value[0].isdigit():
        return rf"(?<![0-9])(?<![0-9]\.){re.escape(value)}(?!\.?[0-9])"
    return rf"(?<![A-Za-z{{]){re.escape(value)}(?![A-Za-z}}])"


def _rating(path: str) -> int:
    """How much a path looks like a metrics file, from 0 to 3."""
    name = posixpath.basename(path).lower()
    if not name.endswith(_ENDINGS) or re.search(r"^written-outside/|(^|/)\.", path):
        return 0
    if _LIKELY.search(name):
        return 3 if _SURELY.fullmatch(name) else 2
    return 0 if _NEVER.search(name) else 1


def _has_begun(task: Task) -> bool:
    return task.has_started or task.attempt > 1 or task.state == "lost"


def _slack_s(task: Task) -> float:
    """How far a file's date may be past a task's end. A cluster's times are whole seconds."""
    return 0.25 if (task.ended or 0) % 1 else 2


def _is_earlier(task: Task, modified: float) -> bool:
    """Whether a file of this date is from before the task's latest attempt."""
    if task.attempt == 1:
        return False
    if not task.started:
        return not task.has_started
    # An archive keeps whole seconds only.
    return modified + (_TICK_S if modified % 1 else 1) <= task.started


def _listed(paths: Iterable[str]) -> str:
    names = list(dict.fromkeys(paths))
    more = len(names) - _CHOICES_SHOWN
    return ", ".join(names[:_CHOICES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
