"""Find the scripts and programs that a job's command names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from gpulane.job.model import Job

_SCRIPT_ENDINGS = (".py", ".sh", ".bash", ".r", ".jl", ".pl", ".rb", ".lua", ".m", ".js", ".ipynb")
_COMMANDS_SEARCHED = 1000
_BLOCK_BYTES = 1 << 20


def named_scripts(job: Job) -> Iterator[str]:
    """The scripts under workdir that the job names, by their relative names."""
    for word in _words(job):
        name = os.path.normpath(word)
        if _is_inside(name) and _is_script(word, os.path.join(job.workdir, name)):
            yield name


def script_hashes(job: Job) -> dict[str, str]:
    """The SHA-256 of each script that the job names.

    Outside workdir, only its name's ending tells a script from one of the system's tools.
    """
    workdir = os.path.realpath(job.workdir)
    outside = [
        os.path.relpath(os.path.join(workdir, word), workdir)
        for word in _words(job)
        if not _is_inside(os.path.normpath(word))
        and word.lower().endswith(_SCRIPT_ENDINGS)
        and os.path.isfile(os.path.join(job.workdir, word))
    ]
    hashes = {}
    for name in dict.fromkeys([*named_scripts(job), *outside]):
        with suppress(OSError, UnicodeEncodeError):  # the run is stored as JSON
            name.encode()
            hashes[name] = _sha256(os.path.join(job.workdir, name))
    return hashes


def _words(job: Job) -> list[str]:
    """The words of the job's commands that might name a file. `-m NAME` gives NAME.py."""
    texts = [job.setup or "", *job.commands[:_COMMANDS_SEARCHED]]
    if job.as_written and job.as_written.script:
        texts.append(job.as_written.script)
    words = list(job.command) if isinstance(job.command, tuple) else []
    texts += [job.command] if isinstance(job.command, str) else [*words]
    for text in texts:
        words += [
            a or b or c for a, b, c in re.findall(r"'([^']*)'|\"([^\"]*)\"|([^\s;&|()<>]+)", text)
        ]
    modules = [f"{word}.py" for flag, word in pairwise(words) if flag == "-m"]
    return list(dict.fromkeys([*words, *modules]))


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and name.split("/")[0] != ".."


def _is_script(word: str, path: str) -> bool:
    if not os.path.isfile(path):
        return False
    if word.lower().endswith(_SCRIPT_ENDINGS) or ("/" in word and os.access(path, os.X_OK)):
        return True
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False


def _sha256(path: str) -> str:
    import hashlib

    hashed = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            hashed.update(block)
    return hashed.hexdigest()
