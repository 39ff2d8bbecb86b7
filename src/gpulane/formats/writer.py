"""What a format's writer works with: the job, and the warnings of what it could not say."""

from __future__ import annotations

import re
from collections.abc import Collection

from msgspec.structs import replace

from gpulane.formats.contract import ArraySyntax, NamedFormat
from gpulane.formats.numbering import Numbering, counted
from gpulane.formats.script import registry_name
from gpulane.gpu.catalogue import identify
from gpulane.gpu.families import family
from gpulane.gpu.known_cards import SIZE_WORDS
from gpulane.gpu.names import parse, respelt
from gpulane.job.description import Description
from gpulane.job.directives import Streams
from gpulane.job.model import Job
from gpulane.launch.image import for_apptainer

_ALWAYS = (
    *("name", "setup", "command", "commands", "gpus.count", "cpus", "memory", "image", "env"),
    *("array", "sweep", "native"),
)


class Writing:
    """One job on its way into a file. `Format.write` is given this."""

    def __init__(
        self,
        described: Description,
        to: NamedFormat,
        streams: Streams,
        numbering: Numbering | None,
        script_name: str | None,
    ) -> None:
        self.job: Job = described.job
        syntax = to.format.array or ArraySyntax("GPULANE_TASK")
        self.numbering = numbering or counted(syntax, self.job.tasks)
        self.streams = streams  # the files for standard input, output and error, as templates
        # If this is given, a format that is not a script runs this file, and puts its text below.
        self.script_name = script_name
        self.script: str | None = None
        self.warnings: list[str] = []
        self._places = described.places
        self._to = to

    @property
    def native(self) -> tuple[str, ...]:
        """The job's `native` lines for this scheduler."""
        return self.job.native.get(self._to.name, ())

    def warn(self, key: str, message: str) -> None:
        """Warn about a job key. `message` goes on from the key's name: "is rounded up"."""
        place = self._places.get(key)
        self.warnings.append(f"{place}: {key} {message}" if place else f"{key} {message}")

    def can_say(self, keys: Collection[str]) -> None:
        """Declare the optional keys that this writer says. Each other one gets a warning.

        Not optional are the name, GPU count, CPUs, memory, tasks and `native` lines, and all that
        a script can say. The writer says those, or warns of them itself.
        """
        from gpulane.job.write import entries  # targets load this module, and need no PyYAML

        for key in entries(self.job):
            if key not in _ALWAYS and key not in keys:
                self.warn(key, f"is left out: it has no portable form in {self._to.title}")
        for scheduler, lines in self.job.native.items():
            if scheduler != self._to.name and lines:
                self.warn("native", f"is left out where it is for {scheduler}: {' '.join(lines)}")

    def take_data_as_inputs(self) -> None:
        """Move `data` into `inputs`, for a format that sends files but can't share them."""
        if self.job.data:
            self.warn("data", "is written as inputs, so each task gets a copy of its own")
            self.job = replace(self.job, inputs=(*self.job.inputs, *self.job.data), data=())

    def spell_out_families(self, *, by_capability: bool) -> None:
        """Replace words such as volta, for a format that matches cards by the driver's names.

        An architecture becomes its capabilities if the format can say those, and else its models.
        """
        gpus = self.job.gpus
        kin = [family(model) for model in gpus.models]
        if not any(kin):
            return
        given = ", ".join(gpus.models)
        only = kin[0] if len(kin) == 1 else None
        if any(one and not one.members for one in kin):
            gpus = replace(gpus, models=())
        elif by_capability and only and only.capabilities and not only.size_gb:
            least, most = only.capabilities
            least = max(least, gpus.min_capability or least)
            most = min(most, gpus.max_capability or most)
            gpus = replace(gpus, models=(), min_capability=least, max_capability=most)
            self.warn("gpus.model", f"is written as the compute capabilities of {given}")
        else:
            pairs = zip(gpus.models, kin, strict=True)
            names = (name for model, one in pairs for name in (one.names if one else [model]))
            gpus = replace(gpus, models=tuple(dict.fromkeys(names)))
            self.warn("gpus.model", f"is written as the models that {given} stands for")
        self.job = replace(self.job, gpus=gpus)

    def respelt(self, key: str, given: str | None, written: str, reason: str) -> str:
        """Give `written` back, with a warning if it is not what the job said."""
        if given is not None and given != written:
            self.warn(key, f"is written as '{written}', {reason}")
        return written

    def image_name(self) -> str:
        """The image as the job's runtime spells it, with a warning if that differs."""
        image = self.job.image or ""
        if self.job.runtime in ("docker", "podman"):
            return self.respelt("image", image, registry_name(image) or image, "as Docker needs")
        return self.respelt("image", image, for_apptainer(image), "as Apptainer needs")


def card_name_words(model: str) -> list[str]:
    """Words that the driver's name for this model holds, in order: A100 and 40GB.

    A written file can't consult the catalogue, so it matches cards by these.
    """
    words = re.findall(r"[A-Za-z0-9]+", respelt(model))
    card = identify(model)
    if card is None:
        return words
    known = re.findall(r"[A-Za-z0-9]+", card.name)
    if [word.lower() for word in words] == [word.lower() for word in known[: len(words)]]:
        return words
    bare = [word for word in known if word != f"{card.size_gb}GB"]
    if parse(model).size_word in SIZE_WORDS.get((" ".join(bare), card.size_gb), ()):
        return [*bare, str(parse(model).size_word).upper()]
    return known if parse(model).size_gb else bare
