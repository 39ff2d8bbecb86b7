"""Grid Engine, through qsub, qstat and qconf."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from shlex import quote

from msgspec.structs import replace

from gpulane.errors import Refused
from gpulane.gpu.card import Host
from gpulane.job.model import Job
from gpulane.launch.site import Run
from gpulane.schedulers.gridengine import (
    assignment,
    cluster,
    drains,
    placement,
    queue,
    request,
    stopping,
)
from gpulane.schedulers.gridengine.format import ARRAY
from gpulane.schedulers.gridengine.handle import GridEngineExtra, GridEngineHandle
from gpulane.schedulers.gridengine.native import Native
from gpulane.schedulers.gridengine.node import launch_site
from gpulane.schedulers.gridengine.settings import GridEngineSettings
from gpulane.store.stored import StoredJob
from gpulane.targets.accounts import Accounts
from gpulane.targets.batch import sending
from gpulane.targets.batch.array import ArrayPlan, ArrayTarget, unit_word
from gpulane.targets.batch.handle import PartState
from gpulane.targets.batch.spool import Place
from gpulane.targets.contract import SiteAdvice, Submission

# Drops the variables of a job that this client may itself be running in.
_SCRUB = """\
unset SGE_GPU $(env | sed -En 's/^(SGE_(O_|HGR_|TASK_|JOB_|STD|CWD_|GPU)[A-Za-z0-9_]*)=.*/\\1/p')
[ -z "${JOB_ID-}" ] || unset JOB_ID NSLOTS PE_HOSTFILE CUDA_VISIBLE_DEVICES"""
_SINGLE_HOST_PES = """\
for pe in $(qconf -spl); do
    qconf -sp "$pe" | grep -q '^allocation_rule *\\$pe_slots' && echo "$pe" $(qselect -pe "$pe")
done; :"""
_MOST_PROJECTS = 20
_USUAL_PES = ("smp", "openmp", "threaded", "shared", "omp")


class GridEngineTarget(ArrayTarget[GridEngineHandle]):
    handle_type = GridEngineHandle
    settings: GridEngineSettings
    title = "Grid Engine"
    program = "qsub"
    id_filter = "sed -En 's/^([0-9]+)([.][0-9:-]+)?$/\\1/p'"
    outage = r"commlib|unable to (contact|send message to) qmaster|gdi request|timeout|timed out"
    limit = r"only \d+ jobs are allowed"
    preamble = f"{_SCRUB}\nexport SGE_SINGLE_LINE=1 LC_ALL=C"
    submit_preamble = _SCRUB
    script_suffix = "qsub"
    array_syntax = ARRAY
    release = ("qrls",)

    def accounts(self) -> Accounts:
        from gpulane.schedulers.gridengine.accounts import GridEngineAccounts

        return GridEngineAccounts(self)

    def hosts(self) -> list[Host]:
        return self._survey(self._queues)[0].all_hosts()

    def hosts_with_holders(self) -> list[Host]:
        found = self._survey(self._queues)[0]
        hosts = found.all_hosts()
        if not found.gpu or found.gpu.type != "RSMAP":
            return hosts
        grants = self.ask_accounts(assignment.grants_query(hosts))
        return assignment.numbered(hosts, grants, found.gpu, self._sizes_from_one(found))

    def may_requeue(self, job: Job) -> bool:
        return not _forbids_requeue(self.survey("qconf -sconf")[0])

    def plan_arrays(self, submission: Submission, place: Place) -> ArrayPlan[GridEngineHandle]:
        run, native = place.run, Native(place.run.job)
        needs_config = run.units > 1 or run.job.outlasts_allocations
        [config] = self.survey("qconf -sconf") if needs_config else [""]
        requeues = _requeues(run.job, config)
        chosen, found = self._place(run, native, force=submission.force, requeues=requeues)
        queues = native.queues or self._queues
        options = request.resources(run, chosen, queues, self.settings.project, native)
        site = self.site(submission, place)
        site = replace(site, checks_model=not chosen.is_site_word, requeues=requeues)
        unit, sizes = unit_word(run, self.array_syntax), self._sizes_from_one(found)
        cap = re.search(r"^max_aj_tasks +(\d+)", config, re.MULTILINE)
        return ArrayPlan(
            handle=GridEngineHandle(
                extra=GridEngineExtra(
                    request.tag(run),
                    chosen.wall_time_s or run.job.written_time_s,
                    chosen.most_time_s,
                ),
                is_judged=bool(found.instances) and not (run.job.as_written or chosen.is_site_word),
            ),
            site=launch_site(site, run, unit, found.gpu, sizes, chosen),
            script="" if run.interactive else request.batch_script(run, options, place),
            submit_command=partial(request.submit_command, run, native),
            shell_command=request.shell_command(options),
            array_size=int(cap[1]) if cap else None,
            release=() if native.has("-h") else None,
            warnings=chosen.warnings,
        )

    def try_out(self, defaults: Job) -> list[SiteAdvice]:
        run, native = Run(id="trial", token="", job=defaults), Native(defaults)
        try:
            chosen, _ = self._place(run, native, force=False)
        except Refused as refusal:
            return [SiteAdvice(f"a job with one GPU would be refused: {refusal}")]
        queues, project = native.queues or self._queues, self.settings.project
        options = request.resources(run, chosen, queues, project, native)
        if (said := self._refusal_of(options)) is None:
            return []
        if not defaults.time_s and self._refusal_of([*options, ["-l", "h_rt=3600"]]) is None:
            finding = "the site wants each job to have a time limit"
            return [SiteAdvice(finding, ("--default", "time=1h"))]
        listed = [] if project else self.survey("qconf -sprjl")[0].split()
        projects = [name for name in listed if not drains.OWN_NAME.match(name)]
        for name in projects[:_MOST_PROJECTS]:
            if self._refusal_of([*options, ["-P", name]]) is None:
                finding = f"the site wants a project. It has: {', '.join(projects)}"
                return [SiteAdvice(finding, ("--project", name))]
        return [SiteAdvice(f"the site refuses a trial job with one GPU: {said}")]

    def given_time_s(self, job: StoredJob) -> int | None:
        handle = self.handle_of(job)
        said = self.ask_accounts(f"qstat -j {','.join(handle.ids)}")
        asked = re.search(r"^hard.resource_list.*[ ,]h_rt=([\d:]+)", said, re.MULTILINE)
        return (asked and cluster.seconds(asked[1])) or handle.extra.queue_time_s

    def queue_script(self, handles: Sequence[GridEngineHandle]) -> str:
        return queue.QUERY

    def parse_queue(self, output: str) -> list[PartState]:
        return queue.parse_queue(output)

    def identified(self, states: list[PartState]) -> list[PartState]:
        """Asks for the context of the jobs whose token the listing lacks, if there are any."""
        if not (ids := sorted({state.id for state in states if not state.token})):
            return states
        tokens = queue.parse_contexts(self.ask(queue.context_query(ids))[0].text)
        return [
            replace(state, token=state.token or tokens[state.id])
            for state in states
            if state.token or state.id in tokens
        ]

    def own_ids(self, handle: GridEngineHandle) -> list[str]:
        states, ids = queue.parse_queue(self.ask(queue.QUERY)[0].text), handle.ids
        states = self.identified([state for state in states if state.token or state.id in ids])
        return sorted({state.id for state in states if handle.owns(state)}, key=int)

    def find_script(self, handle: GridEngineHandle) -> str:
        return (
            f"all=$({queue.QUERY}) || exit\n"
            "ids=$(echo \"$all\" | sed -n 's/.*<JB_job_number>\\([0-9]*\\)<.*/\\1/p' | sort -nu)\n"
            '[ -z "$ids" ] || qstat -j "$(echo $ids | tr " " ,)" |\n'
            f'awk -v tag={quote(handle.extra.tag)} \'$1 == "job_number:" {{ id = $2 }}\n'
            '$1 == "context:" && index("," $2 ",", "," tag ",") { print id }\''
        )

    def cancel(self, job: StoredJob) -> None:
        # The query comes first, so that a cancel that can't reach the qmaster stops nothing.
        self.ask(queue.QUERY, stopping.asking(self.handle_of(job), job.round))
        super().cancel(job)

    def may_overlap(self, job: StoredJob) -> bool:
        return True

    def cancel_units(self, job: StoredJob, units: Sequence[int]) -> None:
        elements = self.elements_of(job, units)
        if self.reads_list(job):  # qdel sends only SIGKILL
            tasks = self.tasks_of(job, units)
            self.tell_launchers(job, tasks)
            self.ask(stopping.awaiting(self.handle_of(job), job.round, units))
        spans = ((id, *span) for id, own in elements.items() for span in own)
        self.tell("\n".join(f"qdel {id} -t {first + 1}-{end}" for id, first, end in spans))

    def cancel_script(self, handle: GridEngineHandle, ids: Sequence[str]) -> str:
        return f"qdel {' '.join(ids)}"

    def history(self, handle: GridEngineHandle) -> list[PartState]:
        # Without its folder, nothing says that a job never started.
        script = f"{sending.period_reading(handle)} && {queue.history_query(handle.open_ids)}"
        return queue.parse_history(self.ask_accounts(script), handle.extra.wall_time_s)

    def survey_for(self, handle: GridEngineHandle) -> tuple[list[Host], list[str]]:
        id = handle.queued_ids[0]
        # The job's environment stays out of the reply, and so out of the debug log.
        analysing = f"{{ qstat -j {id}; qalter -w p {id}; }} 2>&1 | grep -v '^env_list:' || :"
        found, [analysis] = self._survey(self._queues, analysing)
        return found.hosts(), queue.in_plain_words(analysis)

    @property
    def _queues(self) -> list[str]:
        return (self.settings.queue or "").replace(",", " ").split()

    def _place(
        self, run: Run, native: Native, *, force: bool, requeues: bool = False
    ) -> tuple[placement.GridEnginePlacement, cluster.GridEngineCluster]:
        """Where the round runs, and what the site has told. A script of its own asks it little."""
        if not placement.asks_anything(run.job):
            [table] = self.survey(cluster.COMPLEXES)
            found = cluster.parse_cluster(table, "", self.settings)
            if found.gpu and found.gpu.type == "RSMAP":  # the hosts' ids say which card is which
                [listing] = self.survey(cluster.QUEUES)
                found = cluster.parse_cluster(table, listing, self.settings)
            return placement.GridEnginePlacement(), found
        pe_query = self._pe_query() if (run.job.cpus or 1) > 1 else ":"
        found, [pes] = self._survey(native.queues or self._queues, pe_query)
        chosen = placement.place(
            run, found, native, _parse_pes(pes), force=force, requeues=requeues
        )
        return chosen, found

    def _refusal_of(self, options: list[list[str]]) -> str | None:
        """What qsub says against a job with these options, if anything."""
        [reply] = self.ask(request.trial_script(options))
        if self.is_outage(reply.text):
            raise self.no_answer(reply)
        return None if reply.text.split()[-1:] == ["taken"] else reply.complaint

    def _sizes_from_one(self, found: cluster.GridEngineCluster) -> list[int]:
        if not found.gpu or found.gpu.type != "RSMAP":
            return []
        [hosts] = self.ask(assignment.ids_query(found))
        return assignment.sizes_from_one(hosts.text, found.gpu)

    def _pe_query(self) -> str:
        """A script that prints each usable parallel environment with its queue instances."""
        named = quote(self.settings.pe or "")
        return f"echo {named} $(qselect -pe {named})" if named != "''" else _SINGLE_HOST_PES

    def _survey(
        self, queues: Sequence[str], *more: str
    ) -> tuple[cluster.GridEngineCluster, list[str]]:
        """What the user may use of these queues, or of all, and the output of further scripts."""
        chosen = f" -q {quote(','.join(queues))}" if queues else ""
        selecting = f'qselect -U "$(id -un)"{chosen}', f"qselect{chosen}" if queues else ":"
        table, listing, quotas, usable, meant, *others = self.survey(
            cluster.COMPLEXES, cluster.QUEUES, drains.QUOTAS, *selecting, *more
        )
        found = cluster.parse_cluster(table, listing, self.settings, quotas)
        if found.gpu and any(instance.holders for instance in found.instances):
            [able] = self.ask(f"qselect -l {quote(found.gpu.name)}=1 || :")
            found = found.with_gpus_only_in(able.text.split()) if able.output else found
        names = found.usable_after_drains(usable.split())
        instances = [instance for instance in found.instances if instance.name in names]
        if queues and found.instances and not instances:
            known = dict.fromkeys(cluster.queue_of(one.name) for one in found.instances)
            raise Refused(
                f"Grid Engine has no queue '{','.join(queues)}' that you may use",
                fix=f"Its queues are: {', '.join(known)}.",
            )
        shut = set(meant.split() if queues else (one.name for one in found.instances)) - names
        closed = [instance for instance in found.instances if instance.name in shut]
        return replace(found, instances=instances, closed=closed), others


def _requeues(job: Job, config: str) -> bool:
    """Whether further attempts get allocations of their own. Refuses a `resume` that can't."""
    if not _forbids_requeue(config):
        return job.outlasts_allocations
    if job.resume:
        raise Refused(
            "'resume' can't be honoured: this site lets no job queue itself again "
            "(FORBID_RESCHEDULE)",
            fix="Do without it, and run 'gpulane retry' after each time limit.",
        )
    return False


def _forbids_requeue(config: str) -> bool:
    return bool(re.search(r"FORBID_RESCHEDULE(=(true|1))?(?![=\w])", config, re.IGNORECASE))


def _parse_pes(output: str) -> dict[str, list[str]]:
    """Read the output of `_pe_query`, and put those with a usual name first."""
    rows = [line.split() for line in output.splitlines() if line.strip()]
    return {row[0]: row[1:] for row in sorted(rows, key=lambda row: row[0] not in _USUAL_PES)}
