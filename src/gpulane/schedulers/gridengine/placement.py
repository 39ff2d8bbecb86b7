"""Choose the queues and resource requests that give a job the cards that it asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpulane.errors import Refused
from gpulane.gpu.card import Host
from gpulane.job.model import Job
from gpulane.job.units import time_text
from gpulane.launch.script import KILL_DELAY_S
from gpulane.launch.site import Run
from gpulane.schedulers.gridengine.cluster import Complex, GridEngineCluster, Instance
from gpulane.schedulers.gridengine.format import write
from gpulane.schedulers.gridengine.native import Native
from gpulane.targets.batch.cards import called_by, steered, vetted
from gpulane.targets.capacity import FORCE_ADVICE, RESUME_ADVICE, able_hosts

_MARGIN_S = 60  # h_rt ends in SIGKILL, so the launcher must be done with the outputs before it


class GridEnginePlacement(Struct, frozen=True, kw_only=True):
    """What qsub must be told so that the job gets cards that fit."""

    resources: dict[str, str] = {}
    pe: str | None = None
    instances: tuple[str, ...] = ()  # empty where any that Grid Engine picks will do
    wall_time_s: int | None = None
    most_time_s: int | None = None  # the shortest limit of the queues that may run it
    is_site_word: bool = False  # the job's model is the site's own name for its cards
    warnings: tuple[str, ...] = ()


def asks_anything(job: Job) -> bool:
    """Whether gpulane has a request to spell. For a qsub script, only a flag gives it one."""
    asks = (steered(job).gpus.count, job.cpus, job.memory_mib, job.time_s, job.hosts)
    return not job.as_written or any(asks)


def place(
    run: Run,
    cluster: GridEngineCluster,
    native: Native,
    pes: Mapping[str, Sequence[str]],
    *,
    force: bool,
    requeues: bool = False,
) -> GridEnginePlacement:
    """Choose where the job runs, or refuse it.

    `pes` has the single-host parallel environments, best first, with their queue instances.
    """
    job = steered(run.job)
    own = {c.name for c in cluster.complexes.values() if {c.name, c.shortcut} & native.resources}
    if run.job.gpus_to_ask_for and not cluster.gpu:
        raise Refused(
            "Grid Engine has no consumable resource that looks like GPUs",
            fix="Name it with the target's 'gpu_resource', or add --gpus 0. 'qconf -sc' lists all.",
        )
    hosts, is_site_word = _called_cards(job, cluster.idle_hosts())
    any_model = replace(job, gpus=replace(job.gpus, models=()))
    if hosts:
        hosts, warnings = vetted(any_model if is_site_word else job, hosts, force=force)
    else:
        unseen = "Grid Engine shows no hosts, so a task checks its own card"
        warnings = [unseen] if job.gpus.has_terms else []
    names = {host.host for host in hosts}
    able = [
        i for i in cluster.instances if i.host.host in names and able_hosts(any_model, [i.host])
    ]
    pe = None if native.slots or (job.cpus or 1) == 1 else _choose_pe(pes, able)
    able = [instance for instance in able if not pe or instance.name in pes[pe]]
    needed_s = run.least_time_s if requeues else run.unit_time_s
    able = _with_time(able, None if "h_rt" in own else needed_s, force)
    wall_time_s = _wall_time_s(run, needed_s, able)
    resources = _resources(run.job, cluster, native.slots or job.cpus or 1, warnings)
    resources |= {"h_rt": write.time_text(wall_time_s)} if wall_time_s else {}
    is_ours = not job.as_written or run.job.gpus_to_ask_for  # a script names what is forced
    only_gpu_queues = able and all(instance.host.gpus for instance in able)
    if cluster.gpu and cluster.gpu.default and only_gpu_queues and not job.as_written:
        resources.setdefault(cluster.gpu.name, "0")  # or a job without GPUs would be given one
    forced = _choose_forced(able, {*resources, *own}, cluster) if is_ours else {}
    is_narrowed = bool(job.hosts) or any(
        len(instance.host.gpus) >= job.gpus.count > 0 and instance.host.host not in names
        for instance in cluster.instances
    )
    forced_hosts = tuple(f"*@{host}" for host in job.hosts)
    return GridEnginePlacement(
        resources={k: v for k, v in (resources | forced).items() if k not in own},
        pe=pe,
        instances=(tuple(i.name for i in able) or forced_hosts) if is_narrowed else (),
        wall_time_s=None if "h_rt" in own else wall_time_s,
        most_time_s=min((i.most_time_s for i in able if i.most_time_s), default=None),
        is_site_word=is_site_word,
        warnings=tuple(warnings),
    )


def _called_cards(job: Job, hosts: list[Host]) -> tuple[list[Host], bool]:
    """The hosts, and whether each of the job's models is the site's own name for some cards.

    If so, each host has only the cards of those names.
    """
    models, names = job.gpus.models, {gpu.name for host in hosts for gpu in host.gpus}
    if not models or not all(called_by([model], names) for model in models):
        return hosts, False
    return [
        replace(host, gpus=tuple(gpu for gpu in host.gpus if called_by(models, [gpu.name])))
        for host in hosts
    ], True


def _choose_pe(pes: Mapping[str, Sequence[str]], able: Sequence[Instance]) -> str:
    for name, instances in pes.items():
        if not able or any(instance.name in instances for instance in able):
            return name
    raise Refused(
        "'cpus' can't be honoured: no parallel environment keeps a job on one of these hosts",
        fix="Name one with the target's 'pe' ('qconf -spl' lists them), or ask for one CPU.",
    )


def _with_time(able: list[Instance], time_s: int | None, force: bool) -> list[Instance]:
    long_enough = [i for i in able if not i.most_time_s or (time_s or 0) <= i.most_time_s]
    if able and not long_enough and not force:
        most = time_text(max(instance.most_time_s or 0 for instance in able))
        raise Refused(
            f"the job needs {time_text(time_s or 0)} of 'time' in one allocation; "
            f"the queues that can run it allow {most}",
            fix=f"{RESUME_ADVICE} {FORCE_ADVICE}",
        )
    return long_enough or able


def _wall_time_s(run: Run, needed: int | None, able: Sequence[Instance]) -> int | None:
    """The h_rt to ask for: a unit's time and a margin, as far as every able queue allows one."""
    if not needed or not run.job.time_s:
        return None
    whole = max(needed, run.allocation_time_s or 0)
    wanted = whole + _MARGIN_S + whole // run.job.time_s * KILL_DELAY_S
    return max(needed, min([wanted, *(i.most_time_s for i in able if i.most_time_s)]))


def _resources(
    job: Job, cluster: GridEngineCluster, slots: int, warnings: list[str]
) -> dict[str, str]:
    resources = {}
    if job.gpus_to_ask_for and cluster.gpu:
        resources[cluster.gpu.name] = _gpus_per_request(job.gpus.count, cluster.gpu, slots)
    if job.memory_mib and (memory := cluster.memory):
        shares = slots if memory.is_per_slot else 1
        resources[memory.name] = write.size_text(-(-job.memory_mib // shares))
        if memory.name == "h_vmem":
            warnings.append(
                "'memory' is asked for as h_vmem, which counts the address space that CUDA "
                "reserves: ask for far more than the job uses"
            )
    elif job.memory_mib:
        raise Refused(
            "'memory' can't be honoured: Grid Engine has no resource that looks like it",
            fix="Name it with the target's 'memory_resource'.",
        )
    return resources


def _gpus_per_request(count: int, gpu: Complex, slots: int) -> str:
    """The amount to ask for. Grid Engine multiplies a resource that is per slot by the slots."""
    if not gpu.is_per_slot or count % slots == 0:
        return str(count // slots if gpu.is_per_slot else count)
    if gpu.type == "RSMAP":
        raise Refused(
            f"'cpus' can't be honoured: this site gives whole GPUs for each slot, and {count} "
            f"don't divide among {slots}",
            fix="Ask for one CPU, or as many as GPUs.",
        )
    # Rounded down, so that the shares never add up to more than a host has.
    return f"{count * 10**6 // slots / 10**6:.6f}".rstrip("0")


def _choose_forced(
    able: Sequence[Instance], asked: set[str], cluster: GridEngineCluster
) -> dict[str, str]:
    """The FORCED resources to ask for: the fewest that open a queue, and then the most queues."""
    needs = [tuple(pair for pair in i.forced if pair[0] not in asked) for i in able]
    least = min(needs, key=lambda need: (len(need), -needs.count(need)), default=())
    forced = {}
    for name, value in least:
        kind = cluster.complexes[name].type
        if kind != "BOOL" and "STRING" not in kind:
            key = {"h_rt": "time", cluster.memory and cluster.memory.name: "memory"}.get(name)
            raise Refused(
                f"this site wants every such job to ask for {name}",
                fix=f"Give '{key}'." if key else f"Add '-l {name}=...' under 'native'.",
            )
        if kind == "BOOL":
            forced[name] = "TRUE" if value[:1] in "1Tt" else "FALSE"
        else:
            forced[name] = value
    return forced
