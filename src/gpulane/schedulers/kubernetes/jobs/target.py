"""The Kubernetes target. It finds each job's cluster, and hands the work to the other modules.

submission.py sends a job, observation.py looks at it, and upkeep.py acts on what was seen.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec

from gpulane.backoff import Backoff
from gpulane.errors import BadInput, Refused, Unreachable
from gpulane.gpu.card import Host
from gpulane.job.model import Job
from gpulane.job.task import Task
from gpulane.job.units import capitalized
from gpulane.launch.site import Run
from gpulane.schedulers.kubernetes.connection import Address, ApiServer, Manifest
from gpulane.schedulers.kubernetes.jobs import (
    disks,
    failure_policy,
    labels,
    native,
    shell,
    single_tasks,
    trial,
    upkeep,
    way_in,
)
from gpulane.schedulers.kubernetes.jobs.depot import Depot, state_in
from gpulane.schedulers.kubernetes.jobs.file_pod import DeadFilePod
from gpulane.schedulers.kubernetes.jobs.file_pod_choice import NoFilePod
from gpulane.schedulers.kubernetes.jobs.job_manifest import has_launcher
from gpulane.schedulers.kubernetes.jobs.observation import BEHIND, JobObjects, Observation
from gpulane.schedulers.kubernetes.jobs.submission import (
    Fallback,
    KubernetesHandle,
    KubernetesRequest,
    last_handle,
    plan_round,
    recover_round,
    send_round,
)
from gpulane.schedulers.kubernetes.jobs.waiting_folders import WaitingFolders
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.survey import hosts_with_holders
from gpulane.schedulers.kubernetes.watch import ChangeSignal
from gpulane.store.jobs import Store
from gpulane.store.stored import Progress, StoredJob, TargetEntry
from gpulane.targets.contract import Receipt, SiteAdvice, Submission, Target
from gpulane.targets.files.cache import Cache
from gpulane.targets.files.disk import Disk
from gpulane.targets.packing import spread_evenly
from gpulane.transport.line import ScriptLine

_UNTIDY = "untidy"  # this file says that the job has yet to be tidied after its end
_TICKS = Backoff(0.25, 2, share=1 / 30)  # for logs and events, which aren't watched
_PAUSE_PER_POD_S = 0.0005  # gathers a large job's changes, as each look reads all its Pods


@contextmanager
def _asking() -> Iterator[None]:
    """Report a refusal, such as a lost right, as Unreachable: it says nothing about a job."""
    try:
        yield
    except (Refused, BadInput) as error:
        raise Unreachable(error.message, where=error.where, fix=error.fix) from error


class KubernetesTarget(Target[KubernetesHandle, KubernetesRequest]):
    """Runs each round of a job as an Indexed Job.

    A job is followed in the namespace that it was sent to, which need not be the target's.
    """

    settings: KubernetesSettings
    gives_shares = True
    handle_type = KubernetesHandle

    def __init__(self, entry: TargetEntry, settings: KubernetesSettings, store: Store) -> None:
        super().__init__(entry, settings, store)
        self._namespaces: dict[Address, JobObjects] = {}
        self._runs: dict[tuple[str, int], Run] = {}  # by token and round
        self._file_pods = upkeep.FilePodKeeper()
        self._folders = WaitingFolders(lambda message: self.on_notice(message))
        self._warned: set[str] = set()

    @property
    def shares_files(self) -> bool:
        return False

    @property
    def is_elsewhere(self) -> bool:
        return True

    @property
    def server(self) -> ApiServer:
        return self._namespace(Address.of(self.settings)).cluster

    def hosts(self) -> list[Host]:
        tolerations = native.extras(self.defaults).pod.get("tolerations") or ()
        return hosts_with_holders(self.server, tolerations)

    def try_out(self, defaults: Job) -> list[SiteAdvice]:
        with _asking():
            return trial.try_out(self.server, self.settings, defaults)

    def close(self) -> None:
        for namespace in list(self._namespaces.values()):
            namespace.close()

    # Sending.

    def packed(self, job: Job, tasks: int) -> Job:
        return spread_evenly(job, tasks, self.hosts)

    def plan(self, submission: Submission) -> KubernetesRequest:
        depot = self._new_depot(submission)
        if submission.run.job.ports:
            way_in.check_allowed(depot.cluster)
        return plan_round(self.settings, submission, depot)

    def submit(self, submission: Submission, request: KubernetesRequest) -> Receipt:
        """Send the request. If its file Pod can't be had, a job without files is planned anew."""
        depot = self._new_depot(submission)
        with Cache(self.store.path).archives(submission):
            while True:
                try:
                    return send_round(submission, request, depot)
                except NoFilePod as error:
                    had_claim = bool(request.file_pod and request.file_pod.has_claim)
                    had_claim &= error.may_be_the_claim
                    has_files = submission.run.job.self_contained or depot.state.had_files
                    if has_files or (self.settings.keep_logs == "always" and not had_claim):
                        raise
                    fallback = Fallback(error.message, error.fix, has_file_pod=had_claim)
                request = plan_round(self.settings, submission, depot, fallback)
                for warning in request.warnings:
                    self.on_notice(f"warning: {warning}")
                for name, content in request.files.items():
                    submission.folder.write(name, content)

    def recover(self, job: StoredJob, run: Run) -> Receipt | None:
        folder = self.store.folder(job)
        if not (handle := last_handle(folder)):
            return None
        with _asking():
            cluster = self._namespace(handle.cluster).cluster
            return recover_round(
                handle, Depot(cluster, run, folder, self.on_notice, self.on_transfer)
            )

    def shell(self, job: StoredJob, submission: Submission, request: KubernetesRequest) -> int:
        receipt = self.submit(submission, request)
        with self.store.editing(job.id) as job:
            job.is_accepted, job.native_id = True, receipt.native_id
            job.handle = msgspec.to_builtins(receipt.handle)
        return shell.attach(self._depot(job).cluster, self._await_pod(job))

    def enter(
        self, job: StoredJob, task: Task, node: int, script: str, terminal: os.terminal_size | None
    ) -> ScriptLine:
        with _asking():
            [seen] = self._observe([job])
        if not (pod := seen.running_pod(task.index)):
            raise Refused(f"job {job.id} has no running Pod for task {task.index}")
        return way_in.enter(
            seen.cluster, pod, script, terminal, has_launcher=has_launcher(seen.run)
        )

    def _await_pod(self, job: StoredJob) -> str:
        """The name of a shell's Pod, once its launcher is at work."""
        told = None
        with closing(self.changes([job])) as changes:
            while not job.has_ended:
                next(changes)
                [progress] = self.poll([job])
                self.store.apply(progress)
                job = self.store.find(job.id)
                if progress.wants_tidying:
                    self.tidy(job)
                [seen] = self._observe([job])
                for pod in seen.all_pods:
                    if pod.is_running and seen.has_told_start(pod):
                        return pod.name
                if job.state == "pending" and job.reason not in (told, None):
                    told = job.reason
                    self.on_notice(f"job {job.id} is pending: {told}")
        raise Refused(f"the shell's job ended as {job.state} before it began: {job.reason}")

    # Looking.

    def poll(self, jobs: Sequence[StoredJob]) -> list[Progress]:
        """Besides reading, it only starts a missing file Pod whose claim holds logs it needs."""
        with _asking():
            return [self._progress(seen) for seen in self._observe(jobs, may_delete=False)]

    def _progress(self, seen: Observation) -> Progress:
        if not seen.handle.has_depot:  # A depot's own state says as much.
            with suppress(OSError):
                Path(seen.depot.folder.file(_UNTIDY)).touch(0o600)
        try:
            progress = seen.progress(self._known(seen.job))
        except DeadFilePod:
            return Progress(id=seen.job.id, round=seen.job.round, wants_tidying=True)
        if seen.handle.has_depot and not progress.end_rest:
            progress.wants_tidying |= self._folders.save(seen)
            progress.wants_tidying |= self._file_pods.needs_repair(seen.depot)
        return progress

    def changes(self, jobs: Sequence[StoredJob]) -> Generator[bool, None, None]:
        """Step on each change to the jobs' objects, and by the clock."""
        changed = ChangeSignal()
        with _asking(), ExitStack() as stack:
            pod_watches = [
                stack.enter_context(namespace.watching([job.token for job in own], changed))
                for namespace, own in self._by_namespace(jobs).items()
            ]

            def pause(seconds: float) -> None:
                self.pause(sum(len(pods.items()) for pods in pod_watches) * _PAUSE_PER_POD_S)
                changed.await_next(seconds)

            for _ in _TICKS.tries(sleep=pause):
                yield True

    def pull_logs(self, job: StoredJob, tasks: Sequence[Task]) -> None:
        # The poll that saw a task end has copied its log, unless its node didn't answer.
        if not os.path.exists(self.store.folder(job).file(BEHIND)):
            tasks = [task for task in tasks if not task.has_ended]
        if not tasks:
            return
        try:
            with _asking():
                [seen] = self._observe([job])
                for unit, task in {seen.run.unit_of(task.index): task for task in tasks}.items():
                    has_log = task.has_ended or unit in seen.pods
                    if unit is not None and has_log and (lack := seen.pull_logs(unit)):
                        self._warn_once(f"task {task.index} of job {job.id}: {lack}")
        except Unreachable as error:
            self._warn_once(f"the logs may be behind: {error.message}")

    def disks(self, job: StoredJob, tasks: Sequence[Task]) -> Iterator[tuple[Disk, Sequence[Task]]]:
        if job.has_ended and state_in(self.store.folder(job)).stage == "gone":
            if os.path.exists(self.store.folder(job).file(_UNTIDY)):
                with suppress(Unreachable):
                    self.tidy(job)  # a client died before it could
            return super().disks(job, tasks)  # which needs no cluster
        with _asking():
            depot, running = self._depot(job), {}
            if job.has_ended:
                self.tidy(job)  # in case a client died before it could
            elif self.handle_of(job).has_depot and depot.state.round:
                [seen] = self._observe([job])
                for task in tasks:
                    if task.state == "running" and (pod := seen.running_pod(task.index)):
                        running[task.index] = disks.in_task_pod(seen.cluster, pod, task.index)
            found: list[tuple[Disk, Sequence[Task]]] = [
                (running[task.index], [task]) for task in tasks if task.index in running
            ]
            if others := [task for task in tasks if task.index not in running]:
                found += disks.at_rest(depot, others)
            return iter(found)

    def explain(self, job: StoredJob) -> list[str]:
        with _asking():
            [seen] = self._observe([job])
            if job.has_ended:
                troubles = [seen.verdict()]
            else:
                troubles = [*(each for _, each in seen.hindrances), seen.refusal()]
        sentences = []
        for each in filter(None, troubles):
            if each.cause != job.reason:  # which the client has said already
                sentences.append(f"{capitalized(each.cause).rstrip('.')}.")
            if each.fix:
                sentences.append(each.fix)
        return sentences

    # Acting.

    def cancel(self, job: StoredJob) -> None:
        with _asking():
            upkeep.delete_job(*self._observe([job]))

    def cancel_tasks(self, job: StoredJob, tasks: Sequence[Task]) -> bool:
        with _asking():
            [seen] = self._observe([job])
        if not single_tasks.reads_list(seen):
            single_tasks.delete_pods(seen, tasks)
            return False
        single_tasks.write_list(seen)
        with suppress(Unreachable), _asking():
            [seen] = self._observe([job])  # with the Pods that were made meanwhile
            single_tasks.hurry(seen, tasks)
        return True

    def tidy(self, job: StoredJob) -> None:
        """Do what polls have left undone. It looks again, and so needs nothing from them."""
        with _asking():
            if job.has_ended:
                self._tidy_ended(job)
                return
            [seen] = self._observe([job])
            try:
                upkeep.remove(seen, seen.removals(self._known(seen.job)))
            except Refused as error:  # The job would otherwise wait without a word.
                self._warn_once(f"job {job.id} can't be ended: {error.message}")
                raise
            if seen.handle.has_depot:
                self._file_pods.repair(seen.depot)
                self._folders.release(seen)

    def _tidy_ended(self, job: StoredJob) -> None:
        depot, has_depot = self._depot(job), self.handle_of(job).has_depot
        # These Jobs could otherwise start Pods for tasks that have ended.
        has_verdicts = any(Path(depot.folder.path).glob(f"records/{job.round}.*.verdict"))
        if job.is_cancelled or has_verdicts or (depot.run.job.pack > 1 and not has_depot):
            [seen] = self._observe([job])
            if has_verdicts and depot.run.job.retries:  # It would replace the Pods given up on.
                upkeep.delete_job(seen)
            else:
                upkeep.remove(seen, seen.removals(self._known(job)))
        if job.round in job.cancelled_tasks:  # Its last Pods would only start to skip their tasks.
            [seen] = self._observe([job])
            if seen.manifest and not failure_policy.is_finished(seen.manifest):
                upkeep.delete_job(seen)
        if not has_depot:
            upkeep.set_lifetime(depot)
        if depot.state.stage != "gone":
            upkeep.close_depot(job, depot)
            if loss := upkeep.lost_files(job, depot, self.store.tasks_changed(job, 0)):
                self.on_notice(f"warning: {loss}")
        Path(depot.folder.file(_UNTIDY)).unlink(missing_ok=True)

    def discard(self, job: StoredJob) -> None:
        with _asking():
            upkeep.discard(self._depot(job))

    # Finding a job's parts.

    def _observe(self, jobs: Sequence[StoredJob], *, may_delete: bool = True) -> list[Observation]:
        """Look at these jobs, with one list of Jobs and one of Pods for each namespace.

        Without `may_delete`, reading a depot raises DeadFilePod rather than replace that Pod.
        """
        observations = []
        for namespace, own in self._by_namespace(jobs).items():
            all_jobs, all_pods = namespace.read([job.token for job in own])
            manifests = {labels.round_of(each): each for each in all_jobs}
            pods: dict[tuple[str, int], list[Manifest]] = defaultdict(list)
            for pod in all_pods:
                pods[labels.round_of(pod)].append(pod)
            for job in own:
                # Read after the cluster, so that another client's cancel is known with its effects.
                now = self.store.get(job.id)
                if now and now.round == job.round:
                    job = now
                key, depot = (job.token, job.round), self._depot(job, may_delete=may_delete)
                observations.append(
                    Observation(job, self.handle_of(job), depot, manifests.get(key), pods[key])
                )
        return observations

    def _known(self, job: StoredJob) -> dict[int, Task]:
        return {task.index: task for task in self.store.tasks_changed(job, 0)}

    def _depot(self, job: StoredJob, *, may_delete: bool = True) -> Depot:
        """The depot of a job that has been sent, whether or not it exists."""
        key = job.token, job.round
        if key not in self._runs:
            self._runs[key] = self.store.run(job)
        cluster = self._namespace(self.handle_of(job).cluster).cluster
        run, folder = self._runs[key], self.store.folder(job)
        return Depot(cluster, run, folder, self.on_notice, self.on_transfer, may_delete=may_delete)

    def _new_depot(self, submission: Submission) -> Depot:
        """The depot of a round to be sent: where the round before went, or where the job says."""
        if submission.previous:
            address = msgspec.convert(submission.previous, KubernetesHandle).cluster
        else:
            named = native.extras(submission.run.job).metadata.get("namespace")
            address = Address.of(self.settings, str(named) if named else None)
        cluster = self._namespace(address).cluster
        return Depot(cluster, submission.run, submission.folder, self.on_notice, self.on_transfer)

    def _by_namespace(self, jobs: Sequence[StoredJob]) -> dict[JobObjects, list[StoredJob]]:
        groups = defaultdict(list)
        for job in jobs:
            groups[self._namespace(self.handle_of(job).cluster)].append(job)
        return groups

    def _namespace(self, address: Address) -> JobObjects:
        """One connection for each namespace, however its address is spelt."""
        if address not in self._namespaces:
            cluster = ApiServer(address)
            shared = self._namespaces.setdefault(cluster.address, JobObjects(cluster))
            self._namespaces[address] = shared
        return self._namespaces[address]

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self.on_notice(f"warning: {warning}")
