"""The DIRAC grid as a target, through the site's dirac-wms-* commands."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence

from msgspec.structs import replace

from gpulane.errors import Refused, Unreachable
from gpulane.gpu.card import Host
from gpulane.job.model import Job
from gpulane.job.reason import ReasonCode
from gpulane.schedulers.dirac import SECRETS_KEPT, configuration, preflight, request, status
from gpulane.schedulers.dirac.carrier import Sandboxes
from gpulane.schedulers.dirac.handle import DiracExtra, DiracHandle
from gpulane.schedulers.dirac.node import launch_script
from gpulane.schedulers.dirac.settings import DiracSettings
from gpulane.store.stored import StoredJob
from gpulane.targets.batch.handle import Part, PartState
from gpulane.targets.batch.target import BatchRequest, BatchTarget
from gpulane.targets.contract import Receipt, SiteAdvice, Submission
from gpulane.targets.packing import spread_evenly
from gpulane.transport.shell import Reply

_KILL_PATIENCE_S = 45  # a sandbox that takes longer is collected when it is asked for
_MASK_SCRIPT = "dirac-admin-get-site-mask"
_PLACING = "Tags?|Site|BannedSites?|Platform|NumberOfProcessors|MinRAM|CPUTime"
_PROXY_FAULT = r"No proxy found|PEM file .*expired|Can't find proxy"


class DiracTarget(BatchTarget[DiracHandle]):
    handle_type = DiracHandle
    settings: DiracSettings
    title = "DIRAC"
    program = "dirac-wms-job-submit"
    id_filter = r"sed -n 's/^JobID = //p' | tr -cs 0-9 '\n' | grep ."
    outage = (
        r"URL for service \S+ not found|Can't connect|Error while connecting|Connection refused"
        rf"|Handshake|timed? ?out|Peer closed|{_PROXY_FAULT}"
    )
    longest_poll_interval_s = 60
    carrier_type = Sandboxes
    carrier: Sandboxes

    def no_answer(self, reply: Reply, fix: str | None = None) -> Unreachable:
        if not re.search(_PROXY_FAULT, reply.errors + reply.text):
            return super().no_answer(reply, fix)
        problem = f"the grid proxy on {self.transport.place} is missing or has expired"
        return Unreachable(problem, fix=preflight.PROXY_FIX)

    def hosts(self) -> list[Host]:
        [reply] = self.ask(_MASK_SCRIPT)
        sites = _sites(reply.text)
        self.on_notice("DIRAC names its open sites, but not their workers or GPUs")
        return [Host(host=site) for site in sorted(sites) if site in (self.settings.site or sites)]

    def packed(self, job: Job, tasks: int) -> Job:
        return spread_evenly(job, tasks, list)  # DIRAC doesn't show its workers

    def grid(self) -> configuration.GridConfiguration:
        """The grid's sites and queues, as any user may read them."""
        [reply] = self.ask(configuration.DUMP)
        return configuration.GridConfiguration(reply.text)

    def plan(self, submission: Submission) -> BatchRequest[DiracHandle]:
        warnings = tuple(request.check(submission.run.job, self.settings))
        place = self.spool.place(submission)
        run = place.run
        sets = self.carrier.parametric_sets(submission, place.folder)
        files = {
            f"job.{run.round}.{number}.jdl": request.jdl(run, part, self.settings)
            for number, part in enumerate(sets)
        }
        commands = tuple((self.program, name) for name in files)
        group, label = request.group(run), request.label(run)
        handle = DiracHandle(
            script=next(iter(files)),
            parts=[Part(unit, 1) for unit in range(run.units)],
            extra=DiracExtra(group, None if group == label else label, tuple(sets)),
        )
        workdir = place.workdir if run.has_remote_workdir else None
        files["launch.sh"] = launch_script(run, self.settings, workdir)
        return BatchRequest(
            files=files,
            commands=commands,
            warnings=warnings,
            handle=self.placed(handle, submission, place),
        )

    def submit(self, submission: Submission, request: BatchRequest[DiracHandle]) -> Receipt:
        self._check(submission)
        if submission.run.round > 1 and submission.run.has_secrets:
            self.on_notice(
                f"warning: 'pass_env' sends the first round's values again: {SECRETS_KEPT}"
            )
        try:
            return super().submit(submission, request)
        except Refused as error:
            if found := re.search(r"parametric jobs exceeds the limit of (\d+)", error.message):
                pack = -(-submission.run.count // int(found[1]))
                error.fix = f"Set the target's 'max_parametric' to {found[1]}"
                error.fix += f", or add --pack {pack}." if submission.run.round == 1 else "."
            raise

    def native_id(self, ids: Sequence[str]) -> str:
        return f"{ids[0]},...,{ids[-1]}" if len(ids) > 4 else ",".join(ids)

    def queue_script(self, handles: Sequence[DiracHandle]) -> str:
        return status.query_script(handles, [id for handle in handles for id in _awaited(handle)])

    def parse_queue(self, output: str) -> list[PartState]:
        return list({state.id: state for state in status.parse(output)}.values())

    def remembering(self, handle: DiracHandle, states: Sequence[PartState]) -> DiracHandle:
        """Notes which jobs run, and since when any that was killed has been waited for."""
        own = list(filter(handle.owns, states))
        running = tuple(state.id for state in own if state.phase == "running")
        killed = None
        if any(state.reason_code is ReasonCode.STOPPING for state in own):
            killed = handle.extra.killed or time.time()
        return replace(handle, extra=replace(handle.extra, running=running, killed=killed))

    def find_script(self, handle: DiracHandle) -> str:
        return status.members_script(handle)

    def own_ids(self, handle: DiracHandle) -> list[str]:
        """Spares a known job the reading of each JDL in a group of the user's own."""
        members = replace(handle, extra=replace(handle.extra, label=None))
        if not handle.ids:
            return super().own_ids(handle)
        return [id for id in super().own_ids(members) if not handle.extra.label or id in handle.ids]

    def try_out(self, defaults: Job) -> list[SiteAdvice]:
        from gpulane.schedulers.dirac import trial

        [proxy] = self.ask(preflight.PROXY_SCRIPT)
        try:
            preflight.check_proxy(proxy.text, self.transport.place)
        except Refused as error:
            raise Unreachable(error.message, fix=error.fix) from None
        mask, configured = self.ask(_MASK_SCRIPT, configuration.DUMP)
        return list(trial.findings(_sites(mask.text), configured.text, self.settings))

    def cancel_script(self, handle: DiracHandle, ids: Sequence[str]) -> str:
        return f"echo {' '.join(ids)} | xargs dirac-wms-job-kill"

    def explain(self, job: StoredJob) -> list[str]:
        if job.state == "running":
            return ["Its logs come back when it ends."]
        if job.state != "pending":
            return []
        jdl = self.store.folder(job).read(self.handle_of(job).script).decode()
        needs = re.findall(rf"^ *((?:{_PLACING}) = .*);", jdl, re.MULTILINE)
        return [
            f"It starts when a pilot asks for work and offers {'; '.join(needs) or 'a slot'}.",
            "DIRAC keeps a job waiting even if no queue has all that: check the site's tags.",
        ]

    def _check(self, submission: Submission) -> None:
        """Refuse a sandbox that is too large, and a proxy that is missing or has expired."""
        paths = [submission.folder.file("launch.sh")]
        paths += [source for tree in submission.trees for source in tree.sources.values()]
        preflight.check_sandbox(paths, self.settings.max_sandbox)
        [proxy] = self.ask(preflight.PROXY_SCRIPT)
        if warning := preflight.check_proxy(proxy.text, self.transport.place):
            self.on_notice(f"warning: {warning}")


def _sites(mask: str) -> list[str]:
    return re.findall(r"^[\w-]+\.[\w.-]+$", mask, re.MULTILINE)


def _awaited(handle: DiracHandle) -> Sequence[str]:
    """The ids whose sandboxes are worth waiting for if they are killed, since they were running."""
    killed = handle.extra.killed
    return () if killed and time.time() - killed > _KILL_PATIENCE_S else handle.extra.running
