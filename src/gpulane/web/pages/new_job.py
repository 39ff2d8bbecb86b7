"""New job: a form or a pasted file, with a preview of what the target would get."""

from __future__ import annotations

import os
from typing import Any

from starlette.responses import Response

from gpulane.client.reports import Shown
from gpulane.config import limits
from gpulane.config.text import Text, decode
from gpulane.errors import BadInput, GpulaneError, Unreachable
from gpulane.job.sweep_values import split_values
from gpulane.schedulers.registry import schedulers
from gpulane.web.forms import Field, Form, assignments, lines, words
from gpulane.web.visit import Visit, route

_PREVIEW_PATIENCE_S = 1.5
_MAY_HAVE_ARRIVED = (
    "If the target took the job before it fell silent, Jobs will list it once the target answers."
)


def _sweep(text: str) -> dict[str, list[str]]:
    """Read lines of NAME=A,B,..."""
    return {name: split_values(values, strips=True) for name, values in assignments(text).items()}


_SHARED = (
    Field("on", "Target"),
    Field("force", "Submit even if no host can meet the request today", kind="flag"),
    Field("workdir", "Folder", "Paths in the job start from here", kind="code"),
)
_FORM = (
    *_SHARED,
    Field("name", "Name", example="train"),
    Field("command", "Command", "Runs in a shell", "python train.py", "box"),
    Field("setup", "Set-up", "Shell lines that run first", "module load cuda", "box"),
    Field("gpus.count", "GPUs", example="1", kind="number"),
    Field("gpus.model", "Model", example="A100, H100"),
    Field("gpus.memory", "GPU memory", example="40GB"),
    Field("gpus.capability", "Compute capability", example="8.0"),
    Field("gpus.cuda", "CUDA version", example="12.2"),
    Field("cpus", "CPUs", kind="number"),
    Field("memory", "Host memory", example="32GB"),
    Field("time", "Time limit", example="2h"),
    Field("grace", "Grace", "A signal this early", "2m"),
    Field("signal", "Signal", "What grace sends", "TERM"),
    Field("resume", "Resume", "Further allocations", kind="number"),
    Field("python", "Python", "The file that its environment is built from", "uv.lock", "code"),
    Field("nodes", "Nodes", example="1", kind="number"),
    Field("image", "Image", "A registry name, a .sif file or a folder", kind="code"),
    Field("inputs", "Inputs", "One path to a line", "train.py", "box", lines),
    Field("outputs", "Outputs", "One path to a line", "model.pt", "box", lines),
    Field("mounts", "Mounts", "One to a line", "/data:/data:ro", "box", lines),
    Field("env", "Environment", "One NAME=VALUE to a line", "MODE=fast", "box", assignments),
    Field("pass_env", "Secrets", "Names of the console's own variables", kind="code", read=words),
    Field("sweep", "Sweep", "A task for each combination", "lr=0.1,0.01", "box", _sweep),
    Field("array", "Tasks", "Instead of a sweep", kind="number"),
    Field("max_parallel", "At once", "At most", kind="number"),
    Field("pack", "Pack", "Tasks per scheduler job, or auto"),
    Field("retries", "Retries", example="0", kind="number"),
    Field("after", "After", "Jobs that must succeed first", read=words),
    Field("hosts", "Hosts", "Any of these", read=words),
    Field(
        "native",
        "Scheduler options",
        "For the target's scheduler, one to a line",
        "--account=lab",
        "box",
        lines,
    ),
)
_PASTE = (
    *_SHARED,
    Field(
        "pasted",
        "Job file",
        f"For gpulane or any of: {', '.join(each.title for each in schedulers() if each.format)}",
        "gpus: 1\ncommand: nvidia-smi",
        "file",
    ),
)


class _TypedJob:
    """What was typed, as arguments for the client."""

    def __init__(self, visit: Visit) -> None:
        self.is_pasted = visit.query.get("from") == "file"
        typed = {"on": visit.query.get("on", visit.console.default_target)} | visit.form
        self.form = Form(_PASTE if self.is_pasted else _FORM, typed)
        self.on, self.force = self.form.typed["on"], bool(self.form.typed["force"])
        self.main_field = "pasted" if self.is_pasted else "command"
        self._client = visit.client
        self.schedulers = {target.name: target.scheduler for target in visit.console.targets()}
        self.schedulers.setdefault(self.on, self.on)

    def file(self) -> Text | None:
        """The pasted job file, if the page is the one for pasting."""
        if not self.is_pasted:
            return None
        data = self.form.typed["pasted"].encode(errors="replace")
        if len(data) > limits.FILE_BYTES:
            limit = limits.FILE_BYTES >> 20
            raise BadInput(f"this text is over the limit of {limit} MiB", where="pasted")
        return decode(data, "pasted")

    def keys(self) -> dict[str, Any]:
        """The job's keys, from the fields that have no error."""
        keys = {k: v for k, v in self.form.values().items() if k not in ("on", "force", "pasted")}
        if "native" in keys:
            keys["native"] = {self.schedulers[self.on]: keys["native"]}
        return keys

    def checked(self) -> Shown | None:
        """The job, or None once every field that is wrong has its error."""
        if not (self.form.typed[self.main_field].strip() or self.form.typed.get("image")):
            wanted = "Paste a job file." if self.is_pasted else "Give a command, or an image."
            self.form.errors[self.main_field] = wanted
        try:
            self._client.target(self.on)
        except BadInput as error:
            self.form.reject(error, "on")
        for _ in self.form.fields:  # each try leaves out one more wrong field
            try:
                shown = self._client.show(self.file(), **self.keys())
                return None if self.form.errors else shown
            except BadInput as error:
                if self.form.reject(error, self.main_field) == self.main_field:
                    break
        return None


def show(visit: Visit) -> Response:
    return _page(visit, _TypedJob(visit), None)


def preview(visit: Visit) -> Response:
    """The same page with the preview filled in. It submits nothing."""
    entered = _TypedJob(visit)
    if not (shown := entered.checked()):
        if not entered.form.typed[entered.main_field].strip():
            entered.form.errors.pop(entered.main_field, None)
        return _page(visit, entered, None)
    file, keys = entered.file(), entered.keys()
    answer = visit.console.questions.ask(
        (entered.on, "preview"),
        tuple(entered.form.typed.items()),
        lambda: visit.client.dry_run(file, on=entered.on, force=entered.force, **keys),
        fresh_s=10,
    ).answer(_PREVIEW_PATIENCE_S)
    if answer.error:
        entered.form.reject(answer.error, "on")
    request = None if answer.error else answer.value
    return _page(visit, entered, {"shown": shown, "answer": answer, "request": request})


def submit(visit: Visit) -> Response:
    entered = _TypedJob(visit)
    if entered.checked():
        try:
            job = visit.client.submit(
                entered.file(), on=entered.on, force=entered.force, **entered.keys()
            )
        except GpulaneError as error:
            entered.form.reject(error, "on")
            if isinstance(error, Unreachable):
                visit.messages.append(("warn", _MAY_HAVE_ARRIVED))
        else:
            visit.console.questions.expire(entered.on)
            return visit.redirect(f"/jobs/{job}", ("good", f"Submitted job {job} to {entered.on}."))
    return _page(visit, entered, None, status=422)


def _page(visit: Visit, entered: _TypedJob, preview: object, status: int = 200) -> Response:
    return visit.render(
        "new_job.html",
        status,
        form=entered.form,
        is_pasted=entered.is_pasted,
        targets=entered.schedulers,
        preview=preview,
        folder=os.getcwd(),
    )


ROUTES = [
    route("/jobs/new", show),
    route("/jobs/new", submit, "POST"),
    route("/jobs/new/preview", preview, "POST"),
]
