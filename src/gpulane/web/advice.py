"""Reword advice that was written for the command line, so that it names a page's controls.

Only a flag of gpulane's that follows a word of advice, as in "add --force", is replaced. So a
scheduler's flags, another program's errors and all that is quoted stay as they are.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from msgspec import Struct

_EDIT_AGAIN = "Edit and submit again"

# The name of each flag's field, and the label that it has unless the page gives it another.
FIELDS = {
    "--on": ("on", "Target"),
    "--force": ("force", "Submit even if no host can meet the request today"),
    "--workdir": ("workdir", "Folder"),
    "--command": ("command", "Command"),
    "--args": ("args", "Arguments"),
    "--setup": ("setup", "Set-up"),
    "--gpus": ("gpus.count", "GPUs"),
    "--gpu-model": ("gpus.model", "Model"),
    "--gpu-memory": ("gpus.memory", "GPU memory"),
    "--capability": ("gpus.capability", "Compute capability"),
    "--cuda": ("gpus.cuda", "CUDA version"),
    "--share": ("gpus.share", "Share the card with other tasks"),
    "--cpus": ("cpus", "CPUs"),
    "--memory": ("memory", "Host memory"),
    "--disk": ("disk", "Scratch space"),
    "--time": ("time", "Time limit"),
    "--grace": ("grace", "Grace"),
    "--resume": ("resume", "Resume"),
    "--retries": ("retries", "Retries"),
    "--python": ("python", "Python"),
    "--image": ("image", "Image"),
    "--input": ("inputs", "Inputs"),
    "--data": ("data", "Data"),
    "--output": ("outputs", "Outputs"),
    "--discard": ("discard", "Discard"),
    "--env": ("env", "Environment"),
    "--pass-env": ("pass_env", "Secrets"),
    "--max-parallel": ("max_parallel", "At once"),
    "--pack": ("pack", "Pack"),
    "--host": ("hosts", "Hosts"),
    "--timeout": ("timeout", "Time limit"),
    "--max-jobs": ("max_jobs", "Jobs at once"),
    "--strict": ("strict", "Fail weak isolation, and any GPU left unproved"),
    "--compute": ("compute", "Compute even if a scheduler manages this node"),
}
_TICKED = ("--force", "--share", "--strict", "--compute")

# Advice that needs other words, since the console does the thing in another way.
_REWORDED = {
    r"--from(?= takes an)": "“Metrics file”",
    r"Name the file, as in: --from": "Name it in “Metrics file”, as in",
    r"(?<=For example:) --from": "",
    r"(?<=of its own, as in) --from": "",
    r"'gpulane retry \d+' goes on in the same folder, and takes --time and --resume": (
        "“Retry” goes on in the same folder. For more time, raise --time or add --resume"
    ),
    r"'gpulane retry \d+'(?= runs again)": "“Retry”",
    r"Run 'gpulane retry (\d+)' first": r"Press “Retry” on the page of job \1 first",
    r"run 'gpulane retry' after": "press “Retry” after",
    r"'gpulane rerun \d+'(?= takes today's| makes a new job)": f"“{_EDIT_AGAIN}”",
    r"Run 'gpulane wait (\d+)' first": r"Wait for job \1 to end first",
    r"run 'gpulane wait (\d+)' first": r"wait for job \1 to end first",
    r", and then use 'gpulane wait'": "",
    r"Run 'gpulane wait' first": "Wait for its end first",
    r"with 'gpulane cancel'": "with “Cancel job” on its page",
    r"Use 'gpulane run'\.": "The job's page follows it to its end.",
    r"(?<=If so, )'gpulane status'": "the page “Jobs”",
    r"'gpulane status'(?= lists your jobs)": "The page “Jobs”",
    r"'gpulane status (?:\d+|ID)'(?= lists the other| shows each)": "The job's table “Tasks”",
    r"(?<=in )'gpulane logs'|(?<=; )'gpulane logs'": "the task's log",
    r"'gpulane logs'(?= gives the output)": "The job's page",
    r"'gpulane files \d+' lists what it keeps, and 'gpulane fetch \d+ --all' brings that": (
        "Each task's table “Files” shows and downloads them"
    ),
    r"'gpulane files \d+'(?= lists what)": "The table “Files”",
    r"(?<=if )'gpulane gpus'": "the page “GPUs”",
    r"'gpulane verify --on (?:TARGET|NAME)'": "“Run verify”",
    r"'gpulane gpus[^']*'(?= lists the rest| shows what)": "The page “GPUs”",
    r", or name the tasks that have ended with --task": "",
    r"\. Use --task to keep them": "",
    r" After -- each word is one argument: give shell text with --command\.": "",
    r"Give its needs as flags: gpulane run --gpus 1 -- \w+ \S+": (
        "To run a plain script, put it in “Command” on the tab “Form”."
    ),
    r"add '--discard \.'": "put a dot in “Discard”",
    r"Use --dry-run\.": "“Preview” shows the request.",
    r"with --on or GPULANE_TARGET\. (For a Linux machine with GPUs:) (gpulane .* HOST)": (
        r"with --on. \1 '\2'"
    ),
    r"(?:add|try this with) --simulate T4:2": "start the console as 'gpulane ui --simulate T4:2'",
    r"--force(?= also serves for a QoS)": "Adding --force",
    r"(?<=\. )--env(?= NCCL_IB_DISABLE)": "Adding --env",
    r"a shorter 'time', and --resume": "a shorter --time and --resume",
    r"for less 'time' and add": "for a shorter --time and add",
    r"under 'native'": "in “Scheduler options”",
}

_FLAG = rf"(?:{'|'.join(FIELDS)})(?![\w=-])"
# A value has a digit, a capital or a sign in it, or else is a last word.
_VALUE = r"'[^']*'|\.(?= |$)|(?!--)(?:[a-z]*[^a-z\s,.;:]\S*?|[a-z]+(?=[,.]))(?=[,.;:]?(?:\s|$))"
_SETTING = re.compile(rf"(?P<flag>{_FLAG})(?: (?P<value>{_VALUE}))?")
_PLACE = re.compile(rf"^(?P<flag>{_FLAG})(?P<value>)(?=: )")  # where an error lies
_LEAD = r"add|adding|with|give|set|raise|try|see|use|in|longer|shorter|under|needs|sooner:"
_OTHERS_WORDS = r"""(?<!\w)'.*?'(?!\w)|".*?"|`.*?`|(?i:error): .*"""
_ONE = rf"{_FLAG}(?: (?:{_VALUE}))?"
_ADVICE = re.compile(
    rf"{_OTHERS_WORDS}|\b(?P<lead>(?i:{_LEAD})) (?P<flags>{_ONE}(?:(?: and| or)? {_ONE})*)"
)


class Controls(Struct, frozen=True):
    """What a page has: its fields' labels by name, and the link that leads to the others."""

    labels: Mapping[str, str] = {}
    elsewhere: str | None = None


def job_fields_from(path: str) -> str | None:
    """The link by which the page at this path leads to a job's fields, if it advises on jobs."""
    if path.startswith("/health"):
        return "New job"
    return _EDIT_AGAIN if path.startswith("/jobs") and not path.startswith("/jobs/new") else None


def reworded(message: str, controls: Controls) -> str:
    """The message with each flag that it advises as the label of a field, in “quotes”."""
    missing = []

    def control(setting: re.Match[str]) -> str:
        flag, value = setting["flag"], setting["value"]
        name, usual_label = FIELDS[flag]
        label = controls.labels.get(name, usual_label)
        if name not in controls.labels:
            missing.append(name)
        if not value:
            return f"“{label}”"
        if flag in _TICKED:  # it takes no value, so that is the next word of the sentence
            return f"“{label}” {value}"
        if flag == "--gpus":
            value = value.strip("'").rpartition(":")[2]
        return f"“{label}: {value}”"

    def advice(found: re.Match[str]) -> str:
        if not (lead := found["lead"]):
            return found[0]
        if found["flags"].startswith(_TICKED):
            lead = {"add": "tick", "Add": "Tick", "Adding": "Ticking"}.get(lead, lead)
        return f"{lead} " + _SETTING.sub(control, found["flags"]).replace("” “", "”, “")

    for pattern, words in _REWORDED.items():
        message = re.sub(pattern, words, message)
    message = _ADVICE.sub(advice, _PLACE.sub(control, message))
    if missing and controls.elsewhere:
        stop = "" if message.endswith(".") else "."
        fields = "those fields" if missing[1:] else "that field"
        return f"{message}{stop} “{controls.elsewhere}” has {fields}."
    return message
