"""A site's whole configuration, which Grid Engine calls a cell, and what holds on each host."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from gpulane.cluster.hosts import short_name
from gpulane.schedulers.gridengine.cluster import Complex, parse_complex
from gpulane.schedulers.gridengine.setup import objects
from gpulane.schedulers.gridengine.setup.objects import Fields

# qconf's lists fail when they are empty.
READ_CELL = """\
export SGE_SINGLE_LINE=1 LC_ALL=C
set -f
show() {
    echo "%% $1"
    names=$(qconf -s$2l 2>&1) || case $names in
        "no "*defined*) return 0 ;;
        *) echo "$names" >&2; exit 1 ;;
    esac
    for name in $names; do echo "-s$2 $name"; done | xargs -r -n 400 qconf || exit
}
echo '%% complex'; qconf -sc || exit
show host e; qconf -se global || exit
show hostgroup hgrp; show queue q; show quota rqs
"""
READ_CONFIGURATIONS = """\
names=$(qconf -sconfl 2>/dev/null) || names=
printf -- '-sconf %s\\n' global $names | xargs -n 400 qconf
"""
SENSORS = "sensors"  # the kind of a host's list of load sensors
OF_ONE_HOST = ("host", SENSORS)
_FIRST_FIELDS = {"host": "hostname", "hostgroup": "group_name", "queue": "qname", "quota": "name"}


class SgeCell:
    """The complexes, hosts, host groups, queues and quota sets.

    An object's key is its kind and its name, such as 'queue all.q', or 'complex' alone. Hosts go by
    their short names. Objects are replaced and never changed in place, so a copy is cheap.
    """

    def __init__(self, found: Mapping[str, Fields]) -> None:
        self.objects = dict(found)
        self._members: dict[str, frozenset[str]] = {}
        self._names: dict[str, list[str]] = {}

    @classmethod
    def parse(cls, output: str) -> SgeCell:
        """Read the output of READ_CELL."""
        found = {}
        for kind, text in re.findall(r"(?ms)^%% (\w+)\n(.*?)(?=^%% |\Z)", output):
            if kind == "complex":
                found[kind] = objects.parse(text)
                continue
            first = _FIRST_FIELDS[kind]
            start = r"\{" if kind == "quota" else rf"{first}\s"
            for fields in map(objects.parse, re.split(rf"(?m)^(?={start})", text)):
                if first in fields:
                    key = object_key(f"{kind} {fields[first]}")
                    found[key] = objects.undrained(fields) if kind == "host" else fields
        return cls(found)

    def copy(self) -> SgeCell:
        return SgeCell(self.objects)

    def text(self, key: str) -> str | None:
        """An object as plans and journals have it."""
        fields = self.objects.get(key)
        return None if fields is None else objects.settable(key.split()[0], fields)

    def put(self, key: str, fields: Fields | None) -> None:
        """Make, replace or with None remove an object."""
        if fields is None or key not in self.objects:
            self._names.clear()
        if key.startswith("hostgroup "):
            self._members.clear()
        if fields is None:
            self.objects.pop(key, None)
        else:
            self.objects[key] = fields

    def update(self, key: str, **fields: str) -> None:
        self.put(key, self.objects[key] | fields)

    def names(self, kind: str) -> list[str]:
        """The names of the objects of one kind. The pseudo-host `global` is no host."""
        if kind not in self._names:
            keys = (key for key in self.objects if key != "host global")
            names = (key.partition(" ") for key in keys)
            self._names[kind] = sorted(name for found, _, name in names if found == kind)
        return self._names[kind]

    def complex(self, name: str | None) -> Complex | None:
        """The complex that has this name or shortcut."""
        table = self.objects["complex"]
        if name not in table:
            name = next((key for key, row in table.items() if row.split()[0] == name), None)
        return parse_complex([name, *table[name].split()]) if name else None

    def hostname(self, host: str) -> str:
        """A host's name as Grid Engine spells it."""
        return self.objects.get(f"host {host}", {}).get("hostname", host)

    def members(self, hostlist: str) -> frozenset[str]:
        """The hosts of a list, with those of its groups at any depth."""
        if hostlist not in self._members:
            self._members[hostlist] = frozenset(
                name for name in self.reached(hostlist) if not name.startswith("@")
            )
        return self._members[hostlist]

    def reached(self, hostlist: str) -> Iterator[str]:
        """The hosts and groups of a list, outermost first."""
        waiting = list(map(objects.member_key, objects.words(hostlist)))
        seen = set()
        for name in waiting:
            if name not in seen:
                seen.add(name)
                yield name
                inner = self.objects.get(f"hostgroup {name}", {}).get("hostlist", "")
                waiting += map(objects.member_key, objects.words(inner))

    def hosts_of(self, queue: str) -> frozenset[str]:
        return self.members(self.objects.get(f"queue {queue}", {}).get("hostlist", ""))

    def queues_on(self, host: str) -> list[str]:
        return [queue for queue in self.names("queue") if host in self.hosts_of(queue)]

    def value(self, queue: str, name: str, host: str) -> str:
        """A queue's attribute on a host: its own override, else its group's, else the default.

        Overrides of two of its groups are ambiguous, and leave the default.
        """
        attribute = self.objects[f"queue {queue}"].get(name, "NONE")
        if own := objects.overrides_of(attribute).get(host):
            return own[1]
        shared = self.group_values(queue, name, host)
        return shared[0] if len(shared) == 1 else objects.default_of(attribute)

    def group_values(self, queue: str, name: str, host: str) -> list[str]:
        """What the overrides of a host's groups say of a queue's attribute."""
        overrides = objects.overrides_of(self.objects[f"queue {queue}"].get(name, "NONE"))
        groups = (pair for key, pair in overrides.items() if key.startswith("@"))
        return [value for group, value in groups if host in self.members(group)]

    def set_value(self, queue: str, name: str, host: str, value: str) -> None:
        """Make a queue's attribute this on one host, and leave it as it is on all others."""
        if value != self.value(queue, name, host) or len(self.group_values(queue, name, host)) > 1:
            attribute = self.objects[f"queue {queue}"][name]
            edited = objects.with_override(attribute, self.hostname(host), value)
            self.update(f"queue {queue}", **{name: edited})

    def slots(self, queue: str, host: str) -> int:
        return objects.amount(self.value(queue, "slots", host))

    def resources(self, host: str, queue: str | None = None) -> Fields:
        """The complex_values of a host, or of a queue on it."""
        if queue:
            return objects.values_of(self.value(queue, "complex_values", host))
        return objects.values_of(self.objects.get(f"host {host}", {}).get("complex_values", ""))

    def set_resources(self, host: str, queue: str | None, values: Mapping[str, str | None]) -> None:
        """Put these among the complex_values of a host, or of a queue on it."""
        if queue:
            listed = self.value(queue, "complex_values", host)
            self.set_value(queue, "complex_values", host, objects.with_values(listed, values))
        else:
            listed = self.objects[f"host {host}"]["complex_values"]
            self.update(f"host {host}", complex_values=objects.with_values(listed, values))

    def reported(self, host: str) -> Fields:
        """A host's load values."""
        return objects.values_of(self.objects.get(f"host {host}", {}).get("load_values", ""))


def configurations(output: str) -> dict[str, Fields]:
    """Read the output of READ_CONFIGURATIONS, by host and under `global`."""
    found = re.findall(r"(?ms)^#(\S+):$(.*?)(?=^#\S+:$|\Z)", output)
    return {short_name(host): objects.parse(text) for host, text in found}


def object_key(name: str) -> str:
    """The key in a SgeCell of the object that a plan or a journal names."""
    kind, _, own = name.partition(" ")
    return f"{kind} {short_name(own)}" if kind in OF_ONE_HOST else name
