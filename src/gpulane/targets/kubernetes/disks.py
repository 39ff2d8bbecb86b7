"""Where a job's files are: in a running task's Pod, in the depot, or in the job's folder here."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from gpulane.errors import Refused, Unreachable
from gpulane.job.task import Task
from gpulane.launch.site import Run
from gpulane.store.folder import JobFolder
from gpulane.targets.disk import Disk, Sink
from gpulane.targets.kubernetes.arrivals import Arrivals
from gpulane.targets.kubernetes.connection import Cluster
from gpulane.targets.kubernetes.depot import Depot, OnTransfer
from gpulane.targets.kubernetes.execute import run_script
from gpulane.targets.kubernetes.job_manifest import OWN, WAITING, script
from gpulane.targets.kubernetes.labels import MAIN

SMALL_BYTES = 32 << 20  # less than this isn't worth a claim


def in_task_pod(cluster: Cluster, pod: str, task: int) -> Disk:
    preparation = [
        script("courier.sh"),
        script("workdir.sh"),
        "PATH=$PATH:$own/tools",
        f"(show_task {task}) || exit",
    ]

    def shell(text: str, sink: Sink) -> str | None:
        whole = "\n".join([*preparation, text])
        try:
            return _run_beside_task(cluster, pod, whole, sink)
        except (Refused, Unreachable) as error:
            fix = "The task may just have ended. Try again."
            raise Unreachable(f"task {task} can't be reached: {error.message}", fix=fix) from error

    return Disk(folder=f"{OWN}/view", shell=shell, host=f"{cluster.namespace}/{pod}")


def _run_beside_task(cluster: Cluster, pod: str, text: str, sink: Sink) -> str | None:
    return run_script(cluster, pod, MAIN, text, sink, busybox=f"{OWN}/busybox")


def take_waiting(
    cluster: Cluster,
    pod: str,
    task: Task,
    depot: Depot,
    run: Run,
    folder: JobFolder,
    on_transfer: OnTransfer,
    *,
    starts_again: bool,
) -> None:
    """Bring here the folder that a task's Pod can't hand in, and let that Pod go on.

    It joins what the depot has of earlier attempts. If the task `starts_again`, all goes there.
    """
    archive, taken = f"{OWN}/tasks/{task.index}.tar", f"{OWN}/taken.{task.index}"
    offer = f"""[ -e {WAITING} ] && [ -e {archive} ] && [ ! -e {taken} ] || {{ echo size 0; exit; }}
    echo "size $({OWN}/busybox stat -c %s {archive})" && cat {archive}"""
    here, ended = Disk.here(folder.path), replace(task, state="failed")
    with depot.alone(), TemporaryDirectory(dir=folder.path) as drafts:
        draft = os.path.join(drafts, "folder.tar")
        with closing(Arrivals([draft], partial(on_transfer, "files"))) as arrivals:
            complaint = _run_beside_task(cluster, pod, offer, arrivals.take)
        if not arrivals.are_complete:
            raise Unreachable(f"they did not arrive whole: {complaint}")
        if not os.path.exists(draft):
            return
        has_earlier = task.attempt > 1 and depot.wake() and task.index in depot.contents().tasks()
        if has_earlier:
            depot.bring([task.index])
            here.lists(run.job, [replace(ended, attempt=task.attempt - 1)])
        os.replace(draft, folder.archive(task.index))
        here.lists(run.job, [ended])
        if starts_again and depot.wake():
            _send_folders(depot, run, folder, [ended])
        elif has_earlier:
            depot.drop([task.index])
        _run_beside_task(cluster, pod, f": >{taken}", lambda data: None)


def at_rest(
    depot: Depot, folder: JobFolder, tasks: Sequence[Task]
) -> Iterator[tuple[Disk, Sequence[Task]]]:
    """For tasks that aren't running. An archive comes here if it can't be unpacked there."""
    there = []
    if depot.wake():
        contents = depot.contents()
        archives, held = contents.archives(), contents.tasks()
        fits = {
            task.index: depot.state.round and archives.get(task.index, 0) * 1.2 < contents.free
            for task in tasks
            if task.index in held
        }
        with depot.alone():
            depot.bring([index for index in fits if not fits[index]])
            depot.drop([t.index for t in tasks if t.has_ended and not fits.get(t.index, True)])
        if there := [task for task in tasks if fits.get(task.index)]:
            yield Disk(folder=depot.path, shell=depot.run, host=depot.place), there
    away = {task.index for task in there}
    if here := [task for task in tasks if task.index not in away]:
        yield Disk.here(folder.path), here


def settle(depot: Depot, round_number: int, *, may_stay: bool) -> bool:
    """Empty the depot of an ended round, unless a claim holds much. Says if its Pod goes too."""
    with depot.alone():
        state = depot.state
        if state.stage != "busy" or state.round not in (0, round_number):
            return False
        if depot.wake():
            contents = depot.contents()
            if state.round and depot.pod.has_claim and contents.task_bytes > SMALL_BYTES:
                depot.rest()
                return False
            depot.bring(sorted(contents.tasks()))
        return depot.remove(may_stay=may_stay and state.may_stay)


def supply(depot: Depot, run: Run, folder: JobFolder, archives: Mapping[str, str]) -> None:
    """Send what this round's tasks need and the depot lacks. `archives` are paths by name."""
    if not (archives or run.again):
        return
    contents = depot.contents()
    for name, path in archives.items():
        if contents.sizes.get(f"{name}.tar") != os.path.getsize(path):
            depot.send(path, f"{name}.tar", name)
    held = contents.tasks()
    earlier = [
        Task(index=task, attempt=attempt - 1, state="failed")
        for task, attempt in run.again
        if task not in held and is_here(folder, task)
    ]
    if earlier:
        _send_folders(depot, run, folder, earlier)


def _send_folders(depot: Depot, run: Run, folder: JobFolder, tasks: Sequence[Task]) -> None:
    Disk.here(folder.path).pack(run.job, tasks)
    for task in tasks:
        with suppress(FileNotFoundError):
            path = folder.archive(task.index)
            depot.send(path, f"tasks/{task.index}.tar", "files of earlier attempts")
            os.unlink(path)


def has_files(task: Task) -> bool:
    return task.has_outputs or bool(task.other_files and task.other_files.count)


def is_here(folder: JobFolder, task: int) -> bool:
    return os.path.exists(folder.archive(task)) or os.path.exists(folder.file("work", str(task)))
