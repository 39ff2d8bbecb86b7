"""The templates, and the filters that turn values into text for them."""

from __future__ import annotations

import re
import shlex
import time
from contextvars import ContextVar
from datetime import datetime

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from gpulane import __version__
from gpulane.job.params_text import params_texts
from gpulane.job.task import STATES, Attempt, Task
from gpulane.job.units import bytes_text, capitalized, counted, time_text
from gpulane.store.home import this_host
from gpulane.web.advice import Controls, reworded

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))|[\0-\x08\x1b]")
_COMMAND = re.compile(r"'((?:gpulane|kubectl|ssh) [^']*)'")
_CONTROLS: ContextVar[Controls] = ContextVar("controls")  # of the page that is being rendered
_PLAIN_START = re.compile(
    r"(?:a|an|the|this|there|it|its|no|not|only|without|line|job|task|unknown|unexpected) "
)


def render(template: str, controls: Controls, values: dict[str, object]) -> str:
    """A page, whose advice names these controls."""
    earlier = _CONTROLS.set(controls)
    try:
        return TEMPLATES.get_template(template).render(values)
    finally:
        _CONTROLS.reset(earlier)


def sentence(message: str) -> str:
    """One of gpulane's messages with a capital and a full stop. A leading name keeps its case."""
    message = re.sub(r"^(?:pasted|YAML):(?=\d+: )", "line ", message)
    text = capitalized(message) if _PLAIN_START.match(message) else message
    first, newline, rest = text.partition("\n")  # further lines are a list, or a program's words
    stop = "" if first.endswith((".", "?", "!", ":")) else "."
    return f"{first}{stop}{newline}{rest}"


def with_commands(message: str) -> Markup:
    """A message as a page shows it: in the page's words, line by line, with commands as code.

    Every message passes through here, by this filter or by `sentence`.
    """
    if isinstance(message, Markup):  # it has been here already
        return message
    parts = _COMMAND.split(reworded(message, _CONTROLS.get(Controls())))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if at % 2 else _with_breaks(part)
        for at, part in enumerate(parts)
    )


def _with_breaks(text: str) -> Markup:
    return Markup(" <br>").join(re.split(r"\n[ \t]*", text))


def terminal_text(text: str) -> str:
    """The text as a terminal would leave it: no colours, and each progress bar's last state."""
    lines = _ESCAPES.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def duration(seconds: float) -> str:
    """A length of time in its two largest units."""
    if 0 < seconds < 9.95 and seconds % 1:
        return f"{seconds:.1f}s"
    return " ".join(re.findall(r"\d+\w", time_text(max(0, round(seconds))))[:2])


def ago(moment: float) -> str:
    seconds = time.time() - moment
    return "just now" if seconds < 10 else f"{duration(seconds).split()[0]} ago"


def clock(moment: float) -> str:
    return datetime.fromtimestamp(moment).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def run_time_s(task: Task | Attempt) -> float | None:
    """How long it ran, or has run so far, if that is known."""
    until = task.ended or (time.time() if task.state == "running" else None)
    return until - task.started if until and task.started else None


def run_time(task: Task | Attempt) -> str:
    seconds = run_time_s(task)
    return "" if seconds is None else duration(seconds)


TEMPLATES = Environment(
    loader=PackageLoader("gpulane.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    finalize=lambda value: "" if value is None else value,
)
TEMPLATES.filters |= {
    **{f.__name__: f for f in (with_commands, duration, ago, clock, run_time, counted)},
    "sentence": lambda message: with_commands(sentence(message)),
    "size": bytes_text,
    "mib": lambda mib: bytes_text(mib << 20),
    "params": params_texts,
    "number": "{:,}".format,
    "shell_line": lambda words: words if isinstance(words, str) else shlex.join(words),
    "terminal": terminal_text,
}
TEMPLATES.globals |= {"STATES": STATES, "VERSION": __version__, "HOST": this_host()}
