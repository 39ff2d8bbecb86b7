"""Work out one node's GPUs, CPUs and memory from sbatch's many ways of asking."""

from __future__ import annotations

import re
from fractions import Fraction
from typing import NamedTuple

from gpulane.formats.reader import NUMBER, Reading, brief, rounded_up
from gpulane.schedulers.slurm.format.options import OptionsLeft, SbatchOption

_GRES = re.compile(r"(?:gres[/:])?gpu(?:[:=](.*))?", re.DOTALL)
_SHARE = re.compile(r"(?:gres[/:])?(?:shard|mps)(?:[:=].*)?", re.DOTALL)
_CARD_MEMORY = re.compile(r"(?:gpu_?mem|vram)(?::no_consume)?:([0-9]{1,9}[mg]b?)", re.IGNORECASE)
_MOST = 10_000_000


class GpuOption(NamedTuple):
    """What one option asks for: a number of GPUs, and their GRES types."""

    number: int
    types: tuple[str, ...]
    option: SbatchOption


def read_resources(reading: Reading, options: OptionsLeft) -> None:
    """Read the nodes, GPUs, CPUs and memory, and take their options out of `options`."""
    as_written = dict(options)
    _split_tres(reading, options)
    layout = [options[name] for name in ("ntasks", "ntasks-per-node") if name in options]
    nodes, ranks = _layout(reading, options)
    ranks = ranks or _ranks_from_gpus(reading, options, nodes)
    gpus = _gpus(reading, options, nodes, ranks)
    if per_gpu := options.pop("ntasks-per-gpu", None):
        ranks = ranks or _count(per_gpu) * gpus or None
        layout.append(per_gpu)
    reading.note(ranks_per_node=ranks)
    cpus = _cpus(reading, options, layout, gpus)
    _memory(reading, options, cpus, gpus)
    for name, option in as_written.items():
        if name not in options and (keys := keys_of(option, has_ranks=(ranks or 1) > 1)):
            _keep(reading, option, keys)
        if name.startswith("ntasks") and ranks == 1:  # it stays even beside a flag for the CPUs
            reading.keep(option.text, option.where, "ranks")


def keys_of(option: SbatchOption, *, has_ranks: bool) -> tuple[str, ...]:
    """The job keys that stand for an option here. A flag for any of them replaces it."""
    name, items = option.name, (option.value or "").split(",")
    keys: list[str] = []
    is_list = name in ("gres", "tres-per-task")
    has_gpus = any(_GRES.fullmatch(item) or _SHARE.fullmatch(item) for item in items)
    if name.startswith("gpus") or (is_list and (has_gpus or items == ["none"])):
        keys += ["gpus.count", "gpus.share"]
    if is_list and keys and any(map(_CARD_MEMORY.fullmatch, items)):
        keys.append("gpus.memory")
    if name.startswith(("ntasks", "cpus")) or (has_ranks and name == "gpus-per-task"):
        keys.append("cpus")
    if is_list and any(item.startswith(("cpu=", "cpu:")) for item in items):
        keys.append("cpus")
    return ("nodes",) if name == "nodes" else tuple(keys)


def _keep(reading: Reading, option: SbatchOption, keys: tuple[str, ...]) -> None:
    """Keep an option. One that names a GPU type is also kept without, for a flag with another."""
    start = "gpu:" if option.name == "gres" else ""
    untyped = re.sub(rf"(?<![^,]){start}[^:,]+:(\d+)(?![^,])", rf"{start}\1", option.value or "")
    if option.name.startswith(("gpus", "gres")) and untyped != option.value:
        if "," not in untyped:
            reading.keep(option._replace(value=untyped).text, option.where, *keys)
        keys = (*keys, "gpus.model")
    reading.keep(option.text, option.where, *keys)


def parse_memory(option: SbatchOption) -> int:
    """Parse a size into MiB, which is also its unit if it has none."""
    found = re.fullmatch(rf"({NUMBER})(?:([kmgt])(?:i?b)?)?", option.value or "", re.IGNORECASE)
    if not found:
        raise option.given.error(f"'{brief(option.text)}' is not a size", "Write it as in 16G.")
    return rounded_up(Fraction(found[1]) * 1024 ** "kmgt".index((found[2] or "m").lower()) / 1024)


def _count(option: SbatchOption) -> int:
    return option.given.whole(1, _MOST)


def _split_tres(reading: Reading, options: OptionsLeft) -> None:
    """Rewrite --tres-per-task as --cpus-per-task and --gpus-per-task, as far as it goes."""
    if not (tres := options.pop("tres-per-task", None)):
        return
    others = []
    for item in (tres.value or "").split(","):
        if item.startswith(("cpu=", "cpu:")):
            options["cpus-per-task"] = SbatchOption("cpus-per-task", item[4:], tres.where)
        elif found := _GRES.fullmatch(item):
            cards = (found[1] or "1").replace("=", ":")
            options["gpus-per-task"] = SbatchOption("gpus-per-task", cards, tres.where)
        else:
            others.append(item)
    if others:
        reading.keep(tres._replace(value=",".join(others)).text, tres.where)


def _layout(reading: Reading, options: OptionsLeft) -> tuple[int, int | None]:
    """Read the number of nodes. Gives that, and the ranks on each if the file says."""
    given = options.pop("nodes", None)
    total, each = options.pop("ntasks", None), options.pop("ntasks-per-node", None)
    nodes = 1
    if given:
        least = re.split(r"[-,:]", given.value or "")[0]
        nodes = _count(given._replace(value=least))
        nodes = min(nodes, _count(total)) if total else nodes
    elif total and each:
        nodes = rounded_up(Fraction(_count(total), _count(each)))
    if source := given or (each if nodes > 1 else None):
        reading.set("nodes", source.where, nodes=nodes, spread=nodes == 1)
    if total:
        return nodes, _per_node(reading, total, _count(total), nodes)
    return nodes, _count(each) if each else None


def _per_node(reading: Reading, option: SbatchOption, total: int, nodes: int) -> int:
    """One node's share of a total, with a warning if it has to be rounded up."""
    each = rounded_up(Fraction(total, nodes))
    if total % nodes:
        reading.warn_away(
            option.where, f"{option.text} is uneven over {nodes} nodes: each gets {each}"
        )
    return each


def _ranks_from_gpus(reading: Reading, options: OptionsLeft, nodes: int) -> int | None:
    """The ranks on each node that --gpus and --gpus-per-task imply together."""
    if "gpus" not in options or "gpus-per-task" not in options:
        return None
    total, each = (
        _gpu_option(reading, options[name], (options[name].value or "").split(",")).number
        for name in ("gpus", "gpus-per-task")
    )
    return (total // each // nodes or None) if each else None


def _gpus(reading: Reading, options: OptionsLeft, nodes: int, ranks: int | None) -> int:
    """Read the GPUs on each node, and give their number. Of several options, --gres counts."""
    asked = {
        name: _gpu_option(reading, option, (option.value or "").split(","))
        for name in ("gpus-per-node", "gpus", "gpus-per-task", "gpus-per-socket")
        if (option := options.pop(name, None))
    }
    if gres := _gres(reading, options):
        asked = {"gres": gres} | asked
    if not asked:
        return 0
    name, cards = next(iter(asked.items()))
    count = cards.number
    if name == "gpus":
        count = _per_node(reading, cards.option, count, nodes)
    elif name == "gpus-per-task":
        count *= ranks or 1
    elif name == "gpus-per-socket" and (sockets := options.get("sockets-per-node")):
        count *= _count(sockets)
    reading.set("gpus.count", cards.option.where, count=count)
    if typed := next((cards for cards in asked.values() if cards.types), None):
        reading.set("gpus.model", typed.option.where, models=typed.types)
    return count


def _gres(reading: Reading, options: OptionsLeft) -> GpuOption | None:
    """Read --gres: give its GPUs, note their memory, and keep its other resources for Slurm."""
    if not (option := options.pop("gres", None)):
        return None
    items = (option.value or "").split(",")
    specs = [found[1] or "1" for item in items if (found := _GRES.fullmatch(item))]
    if share := next((found for item in items if (found := _SHARE.fullmatch(item))), None):
        reading.warn_away(option.where, f"outside Slurm, {share[0]} is read as one whole GPU")
        specs, items = specs or ["1"], [item for item in items if item != share[0]]
    others = [item for item in items if not _GRES.fullmatch(item) and item.lower() != "none"]
    sizes = [found for item in others if (found := _CARD_MEMORY.fullmatch(item))]
    for size in sizes:
        mib = parse_memory(option._replace(value=size[1])) or None
        is_nominal = "g" in size[1].lower()
        reading.set("gpus.memory", option.where, memory_mib=mib, memory_is_nominal=is_nominal)
    if others:
        keys = ("gpus.memory",) if len(sizes) == len(others) else ()
        reading.keep(f"--gres={','.join(others)}", option.where, *keys)
    return _gpu_option(reading, option, specs) if specs else None


def _gpu_option(reading: Reading, option: SbatchOption, specs: list[str]) -> GpuOption:
    """Add up items of the form [TYPE:]COUNT."""
    number, types = 0, []
    for spec in specs:
        kind, _, count = spec.rpartition(":")
        if not kind and re.fullmatch(r"[\w.-]*[A-Za-z][\w.-]*", count):
            kind, count = count, "1"
            if kind[0].isdigit():
                reading.warn(option.where, f"sbatch may read {kind} as a count: write {kind}:1")
        number += option._replace(value=count).given.whole(0, _MOST)
        types += [kind] if kind else []
    if len(set(types)) > 1:
        reading.warn_away(option.where, "outside Slurm a mix of GPU types is read as any of them")
    return GpuOption(number, tuple(dict.fromkeys(types)), option)


def _cpus(reading: Reading, options: OptionsLeft, layout: list[SbatchOption], gpus: int) -> int:
    """Read the CPUs on each node, and give their number. `layout` has the options for ranks."""
    ranks = reading.terms.ranks_per_node or 1
    per_task, per_gpu = options.pop("cpus-per-task", None), options.pop("cpus-per-gpu", None)
    if per_task:
        cpus = _count(per_task) * ranks
        reading.note(cpus_per_rank=_count(per_task))
    else:
        cpus = max(_count(per_gpu) * gpus, ranks) if per_gpu else ranks
    given = [option for option in (per_task, per_gpu, *layout) if option]
    if given:
        reading.set("cpus", given[0].where, cpus=cpus)
    return cpus


def _memory(reading: Reading, options: OptionsLeft, cpus: int, gpus: int) -> None:
    """Read the memory of each node, from the last of the three options for it."""
    factors = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}
    given = [options.pop(name) for name in list(options) if name in factors]
    if not given:
        return
    option = given[-1]
    if len(given) > 1:
        reading.warn(
            option.where,
            f"sbatch refuses --{option.name} beside --{given[0].name}; the last counts",
        )
    if mib := parse_memory(option) * factors[option.name]:
        reading.set("memory", option.where, memory_mib=mib)
        reading.keep(option.text, option.where, "memory")
    else:
        reading.keep(option.text, option.where, unless=("memory",))
