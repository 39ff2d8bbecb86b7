"""What was typed into New job, as arguments for the client, with all that is wrong with it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from gpulane.client.api import Client
from gpulane.client.editable import EditableJob
from gpulane.client.reports import DryRun, Shown, TargetInfo
from gpulane.config import limits
from gpulane.config.text import PASTED, Text, decode
from gpulane.errors import BadInput, GpulaneError, Refused
from gpulane.job.write import keys_text
from gpulane.targets.capacity import OverCapacity
from gpulane.web.forms import Form
from gpulane.web.job_fields import FORM, PASTE, typed_keys
from gpulane.web.rendering import sentence

T = TypeVar("T")
# The form shows these as shell text. Left unchanged, a list stays one, and a last newline stays.
_SCRIPTS = ("command", "setup")
# Keys that need another. While that one has an error it is left out, and theirs would mislead.
_DEPENDS_ON = {
    "grace": "time",
    "resume": "time",
    "signal": "grace",
    "gpus.share": "gpus.memory",
    "mounts": "image",
    **dict.fromkeys(("inputs", "data", "python"), "workdir"),
}


def as_typed(job: EditableJob, *, wants_text: bool) -> dict[str, str]:
    """The fields' text for a stored job. It has "pasted" if the form alone can't hold the job."""
    keys, typed = dict(job.keys), {"on": job.on.name}
    own, left = typed_keys(keys, job.on.scheduler)
    if job.file:
        return typed | own | {"pasted": job.file.content, "keys": keys_text(left) if left else ""}
    for key in left.keys() & _SCRIPTS:
        script = left[key].rstrip("\n") if isinstance(left[key], str) else shlex.join(left[key])
        if fitting := typed_keys({key: script}, job.on.scheduler)[0]:
            own |= fitting
            del left[key]
    if not (left or wants_text):
        return typed | own
    if "workdir" in own:
        typed["workdir"] = own["workdir"]
        del keys["workdir"]
    return typed | {"pasted": keys_text(keys)}


class TypedJob:
    """The form, the client's calls for it, and the stored job that it began as, if any."""

    def __init__(
        self,
        client: Client,
        schedulers: Mapping[str, str],
        typed: Mapping[str, str],
        *,
        is_pasted: bool,
        old: EditableJob | None = None,
    ) -> None:
        self.client, self.is_pasted, self.old = client, is_pasted, old
        self.form = Form(PASTE if is_pasted else FORM, typed)
        self.on, self.force = self.form.typed["on"], bool(self.form.typed["force"])
        self.main_field = "pasted" if is_pasted else "command"
        self.schedulers = {**schedulers, self.on: schedulers.get(self.on, self.on)}
        self._opened = as_typed(old, wants_text=is_pasted) if old else {}
        self._left_out: set[str] = set()

    def copy(self) -> TypedJob:
        """The same text with no errors yet, for another thread."""
        typed = self.form.typed
        return TypedJob(self.client, self.schedulers, typed, is_pasted=self.is_pasted, old=self.old)

    @property
    def is_blank(self) -> bool:
        """Whether there is nothing to run."""
        typed = self.form.typed
        return not (typed[self.main_field].strip() or (typed["image"] and not self.is_pasted))

    def checked(self) -> Shown | None:
        """The job, or None once each field that is wrong in itself has its error."""
        if self.is_blank:
            wanted = "Paste a job file." if self.is_pasted else "Give a command, or an image."
            self.form.errors[self.main_field] = wanted
        try:
            self.client.target(self.on)
        except BadInput as error:
            self.form.reject(error, "on")
        shown = self._without_mistakes(
            lambda: self.client.show(self._file(), **self._keys()), self.main_field
        )
        return None if self.form.errors else shown

    def dry_run(self) -> DryRun | None:
        """The request, or None once each field that the target refuses has its error too."""
        self.checked()
        if {"on", "pasted"} & self.form.errors.keys():
            return None
        request = self._without_mistakes(
            lambda: self._send(self.client.dry_run, self.client.dry_rerun), "on"
        )
        return None if self.form.errors else request

    def submit(self) -> str:
        return self._send(self.client.submit, self.client.rerun)

    def reject(self, error: GpulaneError, otherwise: str) -> None:
        """Put the error beside the fields that it is about, else beside `otherwise`."""
        if isinstance(error, OverCapacity) and error.by_key:
            self._reject_keys(error)
            return
        where = error.where or self._key_named_in(error.message) or ""
        if self.old and self.old.file and where.partition(":")[0] == self.old.file.origin:
            where = "pasted" + where.removeprefix(self.old.file.origin)
        is_unreadable = error.message.startswith("'")  # as in "'5x' is not a time"
        if _DEPENDS_ON.get(where) in {*self.form.errors, *self._left_out} and not is_unreadable:
            self._left_out.add(where)
        else:
            self.form.reject(GpulaneError(error.message, where=where, fix=error.fix), otherwise)

    def _reject_keys(self, error: OverCapacity) -> None:
        problems: dict[str, list[str]] = {}
        for key, problem in error.by_key.items():
            is_the_files = self.is_pasted and not self.form.typed[key]
            problems.setdefault("pasted" if is_the_files else key, []).append(sentence(problem))
        for name, sentences in problems.items():
            self.form.errors.setdefault(name, "\n".join(sentences))
        hosts = error.message.partition("\n")[2].strip()
        self.form.errors.setdefault("", "\n".join(filter(None, (hosts, error.fix))))

    def _key_named_in(self, message: str) -> str | None:
        """The filled field that a refusal is about, going by its words.

        It names the key, as in "can't honour 'image'" and "the image x doesn't exist", or quotes
        a word of the scheduler options, as in "no node in a partition 'big'".
        """
        quoted = set(re.findall(r"(?<!\w)'([^']+)'", message))
        for name, text in self.form.typed.items():
            if text and (name in quoted or message.startswith(f"the {name} ")):
                return name
        return "native" if quoted & set(re.split(r"[\s=]", self.form.typed["native"])) else None

    def _without_mistakes(self, call: Callable[[], T], otherwise: str) -> T | None:
        """Call, and after each error call again without the field that it is about.

        The client raises one error at a time, and this is how the form comes to show them all.
        """
        while True:
            self._keys()  # gives an error to each field that can't be read
            known = len(self.form.errors) + len(self._left_out)
            try:
                return call()
            except (BadInput, Refused) as error:
                self.reject(error, otherwise)
            is_new_error = len(self.form.errors) + len(self._left_out) > known
            if not is_new_error or {"on", "pasted"} & self.form.errors.keys():
                return None

    def _send(self, anew: Callable[..., T], again: Callable[..., T]) -> T:
        """Call `again` for a stored job that has not been changed, and otherwise `anew`."""
        old = self.old
        is_same = all(self._is_as_opened(name) for name in self.form.fields if name != "force")
        if old and is_same and old.can_rerun and not self.form.errors:
            return again(old.id, force=self.force)
        on: str | TargetInfo = old.on if old and old.on.name == self.on else self.on
        return anew(self._file(), on=on, force=self.force, **self._keys())

    def _is_as_opened(self, name: str) -> bool:
        typed, opened = self.form.typed[name], self._opened.get(name, "")
        if self.form.fields[name].kind == "flag":
            return bool(typed) == bool(opened)
        return typed == opened

    def _file(self) -> Text | None:
        """The pasted job file, if the page is the one for pasting."""
        if not self.is_pasted:
            return None
        file = self.old and self.old.file
        if file and self._is_as_opened("pasted"):
            return file
        data = self.form.typed["pasted"].encode(errors="replace")
        if len(data) > limits.FILE_BYTES:
            limit = limits.FILE_BYTES >> 20
            raise BadInput(f"this text is over the limit of {limit} MiB", where="pasted")
        # It keeps its name, which a scheduler gives to the job and its output files.
        return replace(decode(data, file.origin if file else PASTED), is_pasted=True)

    def _keys(self) -> dict[str, Any]:
        """The job's keys, from the fields that have no error."""
        if self.form.typed["native"].strip() and self.schedulers[self.on] == "local":
            self.form.errors["native"] = f"{self.on} has no scheduler to give options to."
        not_keys = {"on", "force", "pasted", *self._left_out}
        keys: dict[str, Any] = {k: v for k, v in self.form.values().items() if k not in not_keys}
        if "native" in keys:
            keys["native"] = {self.schedulers[self.on]: keys["native"]}
        if self.old:
            unchanged = filter(self._is_as_opened, keys.keys() & _SCRIPTS)
            keys |= {key: self.old.keys[key] for key in unchanged}
        if not (self.is_pasted or "command" in keys) and self.form.errors:
            keys["command"] = "true"  # so that the other fields are judged too
        return {**keys.pop("keys", {}), **keys}
