"""The targets at the user's disposal."""

from __future__ import annotations

from gpulane.client.context import Context
from gpulane.client.reports import TargetInfo
from gpulane.errors import BadInput
from gpulane.store.stored import TargetEntry
from gpulane.targets.registry import NamedTarget, schedulers, target_class
from gpulane.targets.support import with_settings


def list_targets(context: Context) -> list[TargetInfo]:
    found = {}
    for scheduler in schedulers():
        try:
            if target_class(scheduler).is_present():
                found[scheduler] = NamedTarget(TargetEntry(name=scheduler, scheduler=scheduler))
        except BadInput as error:
            context.notify(f"warning: {error}")
    found |= {named.entry.name: named for named in context.targets_file.named()}
    return [_info(named) for named in found.values()]


def _info(named: NamedTarget) -> TargetInfo:
    supports = with_settings(target_class(named.entry.scheduler).supports, named.entry.options)
    return TargetInfo(
        name=named.entry.name,
        scheduler=named.entry.scheduler,
        options=named.entry.options,
        defaults={key: value.plain() for key, value in named.defaults.items()},
        supports={feature: support.level for feature, support in supports.items()},
        notes={feature: support.note for feature, support in supports.items() if support.note},
    )
