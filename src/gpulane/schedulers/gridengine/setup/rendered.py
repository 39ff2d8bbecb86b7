"""The files for setting a Grid Engine up by hand."""

from __future__ import annotations

from importlib.resources import files
from os.path import basename
from shlex import quote

from gpulane.cluster.model import Cluster, Group
from gpulane.cluster.setup import HEADER
from gpulane.schedulers.gridengine.cluster import parse_complex
from gpulane.schedulers.gridengine.setup import complexes, draining, objects, section, starter
from gpulane.schedulers.gridengine.setup.health import install as health
from gpulane.schedulers.gridengine.setup.queues import OWN_VALUES
from gpulane.schedulers.gridengine.setup.section import GridEngineSection

GUIDE = """\
These files are for a site that offers no GPUs yet. On any other, use `gpulane cluster apply`.

1. If there is a `gridengine/gpu-starter`, install it with mode 755 on each GPU host, at the path
   that `starter` has in `gridengine/configure.sh`.
2. Run `gridengine/configure.sh` as a manager. It loads `complexes` and `queue`, and sets up each
   host. Nothing restarts, and running jobs carry on. It changes nothing if the site counts its GPUs
   already, or if it would shadow a starter method or escape a quota.

Where Grid Engine has RSMAP, say `gridengine: {assign: rsmap}` and render again."""
HEALTH_GUIDE = """\
The files are in `gridengine/health`.

1. Install each `gpulane-*` with mode 755 in `/usr/local/libexec` on each GPU host.
2. Add the rows of `complexes` with `qconf -mc`, and run `qconf -Arqs quota`.
3. With `qconf -mconf HOST`, set each GPU host's `load_sensor` to those that it has now, a comma and
   `/usr/local/libexec/gpulane-load-sensor`.
4. In the GPU queues on those hosts, make `/usr/local/libexec/gpulane-job-hook prolog inherited` the
   prolog, and the same with `epilog` the epilog, unless `after_job` is false. Put the site's own
   command after that, and its `user@` before."""


def render(cluster: Cluster) -> dict[str, str]:
    settings = cluster.section(GridEngineSection)
    rsmap = settings.assign == "rsmap"
    queues = {g.name: settings.queues_of(g) or (section.QUEUE,) for g in cluster.gpu_groups}
    level = settings.count_on or (
        "host" if rsmap or any(len(names) > 1 for names in queues.values()) else "queue"
    )
    resource, forced = settings.resource or section.RESOURCE, settings.forced or section.FORCED
    rows, gpu = {}, None
    if resource == section.NO_RESOURCE:
        resource, level = "", "slots"
    else:
        per, in_queue = settings.per or "job", level == "queue"
        rows[resource] = complexes.counter_row(resource, per, rsmap=rsmap, in_queue=in_queue)
        gpu = parse_complex([resource, *rows[resource].split()])
    rows |= {forced: complexes.guard_row(forced, is_classic=level != "host"), **complexes.CARD_ROWS}
    variables = {
        "resource": resource,
        "count_on": level,
        "forced": forced,
        "general": settings.general_queue or section.GENERAL_QUEUE,
        "group": settings.host_group or section.HOST_GROUP,
        "starter": "" if settings.assign == "none" else settings.starter_path,
    }
    head = "".join(f"{name}={quote(value)}\n" for name, value in variables.items())
    calls = "".join(_calls(settings, g, queues[g.name], level) for g in cluster.gpu_groups)
    columns = "# name shortcut type relop requestable consumable default urgency\n"
    made = {
        "gridengine/complexes": f"# {HEADER}\n{columns}{objects.spelt(rows)}",
        "gridengine/queue": f"# {HEADER}\n# Where a GPU queue differs from the general one.\n"
        + objects.spelt(OWN_VALUES),
        "gridengine/configure.sh": f"#!/bin/sh\n# {HEADER}\n{head}\n"
        f"hosts() {{\n# add_host HOST CARDS GPU_SLOTS GENERAL_SLOTS\n{calls}}}\n\n"
        + (files(__package__) / "configure.sh").read_text(),
    }
    if settings.assign != "none":
        names = {name for names in queues.values() for name in names}
        slices, is_checked = section.has_slices(cluster), bool(cluster.health)
        made["gridengine/gpu-starter"] = starter.script(
            starter.settings_for(gpu, names, rsmap=rsmap, slices=slices, health=is_checked)
        )
    if cluster.health:
        made |= _health(cluster, {name for names in queues.values() for name in names})
    return made


def _health(cluster: Cluster, gpu_queues: set[str]) -> dict[str, str]:
    settings = cluster.section(GridEngineSection)
    texts = health.file_texts(
        cluster,
        gpu_queues=gpu_queues,
        locking_starters=set() if settings.assign in ("rsmap", "none") else {settings.starter_path},
        reports_patience_s=draining.reports_patience_s(""),
    )
    hosts = [host for group in cluster.gpu_groups for host in group.hosts]
    quota = objects.spelt(health.quota_fields(hosts)).replace("limit.1", "limit")
    return {
        **{f"gridengine/health/{basename(path)}": text for path, text in texts.items()},
        "gridengine/health/complexes": f"# {HEADER}\n{objects.spelt(health.ROWS)}",
        "gridengine/health/quota": f"# {HEADER}\n{{\n{quota}}}\n",
    }


def _calls(settings: GridEngineSection, group: Group, queues: tuple[str, ...], level: str) -> str:
    """The script's lines for a group's hosts."""
    section.require_cpus(group)
    count = complexes.count_value(group.offered_count, None, rsmap=settings.assign == "rsmap")
    slots = settings.slots_of(group) or max(group.cpus or 0, group.offered_count)
    cards = quote(objects.with_values("", section.card_values(group)))
    slots = group.offered_count if level == "slots" else slots
    rest = f"{cards} {slots} {section.general_slots(group)}"
    shared = f"queues={quote(' '.join(queues))} gpus={quote(count)} cpus={group.cpus}\n"
    return shared + "".join(f"add_host {host} {rest}\n" for host in group.hosts)
