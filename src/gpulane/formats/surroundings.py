"""Give a native script the variables and commands of its own scheduler, wherever it runs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress

from msgspec import Struct

from gpulane.config.text import Text
from gpulane.formats.script import named_scripts, own_interpreter
from gpulane.formats.shell_words import simple_commands
from gpulane.job.model import Job

HOSTS_VARIABLE = "_gpulane_hosts"
# For use in `Surroundings.variables`: the job's hosts, with white space between them.
HOSTS = f"${{{HOSTS_VARIABLE}:-$(uname -n)}}"
# Programs that start the command among their arguments.
_STARTERS = r"(?:exec|env|nohup|timeout|xargs|parallel|stdbuf|nice|/time|-c)\b"
_REPLACES_PATH = re.compile(r"\bPATH=(?![^\n]{0,1000}\$\{?PATH\b)|/etc/profile\b(?!\.d)")
_LOGS_IN = re.compile(r"\s(?:-[a-z]*l[a-z]*|--login)\b")
_MOST_CHARACTERS = 256 * 1024
_STANDS_IN = "_gpulane_stands_in"  # set where the variables are ours, and so the programs must be
# The launcher removes the folder that is named for its mark.
_MAKE_FOLDER = """\
_gpulane_bin=${TMPDIR:-/tmp}/gpulane-${GPULANE_MARK-}
[ -n "${GPULANE_MARK-}" ] && mkdir -m 700 "$_gpulane_bin" 2>/dev/null || _gpulane_bin=$(mktemp -d)
export _gpulane_bin PATH="$_gpulane_bin:$PATH\""""
# A login shell's profile sets PATH anew. Bash reads this file after that.
_MEND_PATH = """\
export _gpulane_env="${BASH_ENV-}" BASH_ENV="$_gpulane_bin/env.sh"
echo '[ -z "$_gpulane_env" ] || . "$_gpulane_env"; PATH=$_gpulane_bin:$PATH
[ ! -x "$_gpulane_bin/env.sh" ] || unset -f %s' >"$BASH_ENV"; chmod +x "$BASH_ENV\""""
# Unsets the variables of a job from inside which this one was submitted.
_FORGET = """[ -z "${%s-}" ] || unset $(env | grep -Eo '^(%s)=' | tr -d =)"""


class Surroundings(Struct, frozen=True):
    """What one job's script may expect of its scheduler. `Format.surroundings` gives this."""

    # Shell words by variable. They may use $GPULANE_JOB, and $GPULANE_TASK, which counts from 0.
    variables: dict[str, str] = {}
    # The variables that are set even if the script doesn't name them, for programs that it starts.
    always: tuple[str, ...] = ()
    # Those that tell an array's tasks apart. Even a converted file sets them without being asked.
    of_array: tuple[str, ...] = ()
    # A pattern for all the scheduler's variables. Using one that is not given brings a warning.
    family: str | None = None
    # The variable that shows that the scheduler itself has started the script. Needs `family`.
    sign: str | None = None
    # Those, beside `of_array`, that it then sets wrongly for a job that gpulane has submitted.
    even_at_home: tuple[str, ...] = ()
    # Definitions of shell functions that stand in for the scheduler's commands, by name.
    programs: dict[str, str] = {}
    # As `programs`, but as the text of shell scripts. A call of any puts them all on PATH.
    scripts: dict[str, str] = {}
    # Those of them that the script calls through other files.
    called: tuple[str, ...] = ()
    # A pattern for the variables that the stand-ins give to what they start.
    set_by_programs: str | None = None
    # A pattern for the start of its other commands. Calling one brings a warning.
    absent_programs: str | None = None
    # Takes a script, and gives it without the calls that a converted file can do without.
    simplified: Callable[[str], str] = str

    def variable_lines(
        self, script: str, unnamed: Collection[str], *, is_away: bool = False
    ) -> list[str]:
        """Export lines for the variables that `script` names, and for those of `unnamed`.

        A converted file may come to run under the scheduler itself, whose values then stay.
        `is_away` says that this one won't, so any that it finds belong to some other job.
        """
        wanted = {*re.findall(r"\w+", script), *unnamed}
        if self._calls_scripts(script):
            wanted.update(self.always)
        lines = {
            name: f"export {name}={word}" for name, word in self.variables.items() if name in wanted
        }
        if not self.sign:
            return list(lines.values())
        own = [lines.pop(name) for name in (*self.of_array, *self.even_at_home) if name in lines]
        others = list(lines.values())
        if self.scripts and (is_away or self._calls_scripts(script)):
            others.append(f"export {_STANDS_IN}=1")
        if is_away:
            return [_FORGET % (self.sign, self.family), *others, *own]
        if not others:
            return own
        return [f'if [ -z "${{{self.sign}-}}" ]; then', *(f"  {one}" for one in others), "fi", *own]

    def program_lines(self, script: str) -> list[str]:
        """Lines that define the stand-ins that `script` calls."""
        lines = []
        interpreter = own_interpreter(script)
        for name, function in self.programs.items():
            if not _calls(script, name):
                continue
            lines.append(function)
            if interpreter:
                lines.append(f'[ -z "${{BASH_VERSION-}}" ] || export -f {name}')
            # Only bash can call a function of ours; other programs look along PATH.
            is_started = re.search(rf"{_STARTERS}[^\n]{{0,200}}\b{name}\b", script)
            if is_started or (interpreter and "bash" not in interpreter):
                lines += [_MAKE_FOLDER, *_saved(name, f'{function}\n{name} "$@"\n')]
        if not self._calls_scripts(script):
            return lines
        saving = [_MAKE_FOLDER]
        is_login = bool(interpreter and _LOGS_IN.search(interpreter))
        if is_login:
            # The functions are then needed only if the profile names another such file.
            needless = "" if _REPLACES_PATH.search(script) else " ".join(self.scripts)
            saving.append(_MEND_PATH % needless)
        for name, text in self.scripts.items():
            # A function finds it where PATH is set anew, or the folder's programs may not run.
            function = f'{name}() {{ "${{BASH:-sh}}" "$_gpulane_bin/{name}" "$@"; }}'
            is_hidden = is_login or _REPLACES_PATH.search(script)
            test = "" if is_hidden else f'[ -x "$_gpulane_bin/{name}" ] || '
            saving += [*_saved(name, text), test + function]
            if interpreter and not test:
                saving.append(f'[ -z "${{BASH_VERSION-}}" ] || export -f {name}')
        return [*lines, f'if [ -n "${{{_STANDS_IN}-}}" ]; then', *saving, "fi"]

    def _calls_scripts(self, script: str) -> bool:
        return any(name in self.called or _calls(script, name) for name in self.scripts)

    def missing(self, file: Text, target: str) -> list[str]:
        """Warnings of the variables and commands that the file's script won't find on `target`."""
        if not (self.family or self.absent_programs):
            return []
        warnings: dict[str, str] = {}
        for words in simple_commands(file.content):
            start = " ".join(word.text for word in words[:3])
            if self.absent_programs and (program := re.match(self.absent_programs, start)):
                message = f"{program[0]} won't reach this job on {target}"
                warnings.setdefault(program[0], f"{file.origin}:{words[0].line + 1}: {message}")
            for word in words:
                for name in self._unset_variables(word.text):
                    message = f"{name} is not set on {target}"
                    warnings.setdefault(name, f"{file.origin}:{word.line + 1}: {message}")
        return list(warnings.values())

    def _unset_variables(self, word: str) -> list[str]:
        """The scheduler's variables that `word` uses with no default, and that are not given."""
        if not self.family:
            return []
        uses = re.finditer(rf"\$\{{?({self.family})\b(?!:?[-=+])", word)
        unset = (use[1] for use in uses if use[1] not in self.variables)
        return [name for name in unset if not re.fullmatch(self.set_by_programs or "", name)]


def called_by_scripts(job: Job, programs: Collection[str]) -> tuple[str, ...]:
    """Those of the programs that are called in the files that the job runs."""
    texts = []
    for path in named_scripts(job):
        with suppress(OSError), open(os.path.join(job.workdir, path), errors="replace") as file:
            texts.append(file.read(_MOST_CHARACTERS))
    return tuple(name for name in programs if any(_calls(text, name) for text in texts))


def _calls(script: str, program: str) -> bool:
    return bool(re.search(rf"^[^#\n]*\b{program}\b", script, re.MULTILINE))


def _saved(name: str, text: str) -> list[str]:
    """Lines that save shell text as a program. Bash runs it if it can: sh drops its functions."""
    path = f'"$_gpulane_bin/{name}"'
    return [
        f"{{ echo \"#!${{BASH:-/bin/sh}}\"; cat; }} >{path} <<'END'\n{text}END",
        f"chmod +x {path}",
    ]
