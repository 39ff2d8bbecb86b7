"""Read what a submit file runs, with which environment and files."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase

from gpulane.config.value import Value
from gpulane.formats import script, template
from gpulane.formats.reader import Reading, brief
from gpulane.formats.shell_words import word_list
from gpulane.formats.task_files import SUBMIT_FOLDER
from gpulane.job.directives import Streams
from gpulane.job.keys import is_settable
from gpulane.schedulers.htcondor.format import match
from gpulane.schedulers.htcondor.format.expressions import unquoted
from gpulane.schedulers.htcondor.format.tasks import PROCESS, Tasks
from gpulane.schedulers.htcondor.format.write import RUN_LINES

# The submit commands that this module reads.
COMMANDS = word_list(
    """executable arguments args environment env getenv initialdir initial_dir iwd input output
    error stdin stdout stderr transfer_input_files transfer_output_files transfer_output_remaps
    transfer_executable preserve_relative_paths should_transfer_files when_to_transfer_output
    stream_output stream_error shell checkpoint_exit_code transfer_checkpoint_files"""
)
FOLDER_COMMANDS = ("initialdir", "initial_dir", "iwd")
_INPUTS = "transfer_input_files"
_QUOTED_WORD = re.compile(r"(?:'(?:[^']|'')*'|[^\s'])+|(')")
_QUOTED_PART = re.compile(r"'((?:[^']|'')*)'")
_UNTIL_DONE = """\
while :; do
  ({command}
  )
  _gpulane_code=$?
  [ $_gpulane_code -eq {code} ] || exit $_gpulane_code
done"""


def split_arguments(value: Value) -> list[str]:
    """Split a value into words: in the new syntax, with double quotes around it all, or the old."""
    text = str(value.data).strip()
    if not text.startswith('"'):
        return text.replace('\\"', '"').split()
    if len(text) < 2 or not text.endswith('"') or '"' in text[1:-1].replace('""', ""):
        raise value.error(
            "the double quotes here don't pair up",
            'Put one pair around the whole value, group words with \', and write "" for a quote.',
        )
    words = []
    for found in _QUOTED_WORD.finditer(text[1:-1].replace('""', '"')):
        if found[1]:
            raise value.error("a ' quote is not closed")
        words.append(_QUOTED_PART.sub(lambda part: part[1].replace("''", "'"), found[0]))
    return words


def is_true(text: str) -> bool:
    return text.lower() in ("true", "yes", "t", "y", "1")


class CommandReader:
    """Reads the program, arguments, environment, streams and files of a submit file."""

    def __init__(self, reading: Reading, tasks: Tasks) -> None:
        self._reading, self._tasks = reading, tasks

    def read(self) -> None:
        """Gather all templates first, since their holes decide which variables the tasks have."""
        reading, tasks = self._reading, self._tasks
        folder = self._text(*FOLDER_COMMANDS)
        # Jobs with a folder each either have their files sent from it, or run in it.
        source = ""
        if template.holes(folder) and self._sends_files(folder):
            source, folder = folder, ""
        if shell := self._text("shell"):
            program, words, shell_words = "/bin/sh", ["-c", shell], None
        else:
            program = self._program(has_own_folder=bool(folder))
            words, shell_words = self._arguments()
        environment = self._environment()
        names = (("input", "stdin"), ("output", "stdout"), ("error", "stderr"))
        stdin, stdout, stderr = (self._text(*pair).removesuffix("/dev/null") for pair in names)
        stdin = stdin and _within(source, stdin)
        reading.note(streams=Streams(stdin or None, stdout or None, stderr or None))
        has_folder_each = bool(template.holes(folder))
        inputs, outputs = ([], []) if has_folder_each else (self._inputs(source), self._outputs())
        tasks.make_tasks(reading)
        reading.set_environment(environment)
        self._set_command(program, words, shell_words)
        self._read_checkpoints()
        self._read_getenv()
        if has_folder_each:
            self._enter(folder)
        else:
            self._set_files(folder, inputs, outputs)

    def _key(self, *names: str) -> str | None:
        """The first of these commands that the file has."""
        return next((name for name in names if name in self._tasks.macros), None)

    def _where(self, *names: str) -> str:
        """The place of the first of these commands, or else of the queue statement."""
        key = self._key(*names)
        return self._tasks.macros[key].where if key else self._tasks.where

    def _text(self, *names: str) -> str:
        """The template for the first of these commands, or ""."""
        if not (key := self._key(*names)):
            return ""
        return match.with_holes(self._reading, self._tasks.text(key), self._where(key))

    def _is_plain(self, key: str) -> bool:
        """Whether one template will do for all jobs' words. If not, $$(...) is warned of."""
        if self._tasks.has_plain_template(key):
            return True
        texts = "".join(self._tasks.distinct(key))
        match.warn_of_the_rest(self._reading, texts, self._where(key))
        return False

    def _insists_on_transfer(self) -> bool:
        return is_true(self._setting("should_transfer_files"))

    def _sends_files(self, folder: str) -> bool:
        """Whether files are sent from each job's own folder, which must lie inside this one."""
        has_program = self._setting("executable", "/")[0] != "/"
        is_asked = self._key(_INPUTS) or (self._insists_on_transfer() and has_program)
        return bool(is_asked) and all(
            path.count("/") == folder.count("/") and not path.startswith(("/", ".."))
            for path in self._tasks.distinct(self._key(*FOLDER_COMMANDS) or "")
        )

    def _setting(self, name: str, default: str = "") -> str:
        """A command's value for the first job."""
        return (self._tasks.distinct(name)[0] if self._key(name) else "") or default

    def _program(self, *, has_own_folder: bool) -> str:
        """The template of the program's path. One of the user's own is noted as `executable`."""
        path = self._text("executable")
        is_sent = is_true(self._setting("transfer_executable", "true"))
        if not path or (self._reading.job.image and not is_sent):
            return path
        if path.startswith("\0"):
            return self._tasks.computed("executable", os.path.abspath, "executable")
        if has_own_folder or path.startswith(("/", "../")):
            path = os.path.normpath(os.path.join(os.getcwd(), path))
            self._reading.note(executable=path if is_sent else None)
            return path
        path = path.removeprefix("./")
        self._reading.note(executable=path)
        self._reading.look_beside_file(path, self._where("executable"))
        return f"./{path}"

    def _arguments(self) -> tuple[list[str], str | None]:
        """Templates of the words or, if their number varies, one of them all as shell text."""
        if not (key := self._key("arguments", "args")):
            return [], None

        def split(text: str) -> list[str]:
            return split_arguments(Value(text, self._where(key)))

        if self._is_plain(key):
            return split(self._text(key)), None
        if (words := self._tasks.words(key, split)) is not None:
            return words, None

        def quoted(text: str) -> str:
            return " ".join(map(template.shell_word, split(text)))

        return [], self._tasks.computed(key, quoted, key)

    def _set_command(self, program: str, words: list[str], shell_words: str | None) -> None:
        """Set the command from what `_program` and `_arguments` gave."""
        reading, where = self._reading, self._where("shell", "executable", "arguments")
        if not program and words and words[0].startswith("-"):
            message = "gpulane can't pass arguments to an image's own command"
            reading.obstruct(where, message, "Name that command as the executable.")
        elif not program and (words or shell_words):
            reading.warn(where, "with no executable, the arguments run as the whole command")
        if program == "/usr/bin/env" and words and not re.match(r"-|.*=", words[0]):
            program = ""
        words = [program, *words] if program else words
        if shell_words:
            start = template.shell_word(template.shell_command(words)) if words else ""
            reading.set(
                "command", where, command=f"eval {start} {template.shell_word(shell_words)}"
            )
        elif words[1:3] == ["-c", RUN_LINES] and "\0" not in (lines := "\n".join(words[4:])):
            reading.set("command", where, command=lines)
        elif words:
            reading.set_command(words, where)

    def _read_checkpoints(self) -> None:
        """Start the program again whenever it exits with `checkpoint_exit_code`."""
        key, reading = "checkpoint_exit_code", self._reading
        if not (text := self._setting(key)) or not reading.job.command:
            return
        code = Value(text, self._where(key)).whole(0, 255)
        loop = _UNTIL_DONE.format(command=script.command_text(reading.job), code=code)
        reading.set("command", reading.places["command"], command=loop)
        reading.warn(self._where(key), "checkpoints stay on the node, and an eviction loses them")

    def _environment(self) -> dict[str, Value]:
        """The template of each variable in `environment`."""
        if not (key := self._key("environment", "env")):
            return {}
        where = self._where(key)

        def pairs(text: str) -> dict[str, str]:
            is_new = text.startswith('"')
            items = split_arguments(Value(text, where)) if is_new else text.split(";")
            parts = (item.partition("=") for item in items if item.strip())
            return {name.strip(): value for name, _, value in parts}

        if self._is_plain(key):
            templates = pairs(self._text(key))
            if not any("\0" in name for name in templates):
                return {name: Value(text, where) for name, text in templates.items()}
        rows = [pairs(text) for text in self._tasks.each(key)]
        names = dict.fromkeys(name for row in rows for name in row if "\0" not in name)
        return {
            name: Value(self._tasks.column(name, [row.get(name, "") for row in rows]), where)
            for name in names
        }

    def _read_getenv(self) -> None:
        text, where = self._setting("getenv"), self._where("getenv")
        if text.lower() in ("", "false", "no", "f", "n", "0"):
            return
        names = ["*"] if is_true(text) else re.findall(r"[^\s,;]+", text)
        if names != ["*"] and not all(map(is_settable, names)):
            names = _matching_variables(names)
        self._reading.set("pass_env", where, pass_env=tuple(names))

    def _paths(self, key: str) -> list[str]:
        """The paths that a command lists: templates if the jobs' lists are alike, else all."""
        if not self._key(key):
            return []
        words = self._tasks.words(key, _split_paths)
        return words if words is not None else self._all_paths(key)

    def _all_paths(self, key: str) -> list[str]:
        return [path for text in self._tasks.distinct(key) for path in _split_paths(text)]

    def _inputs(self, source: str) -> list[str]:
        """The paths of all jobs' inputs. `source` is the template of each one's folder, or ""."""
        if not self._key(_INPUTS):
            return []
        paths, where = self._all_paths(_INPUTS), self._where(_INPUTS)
        if source:
            each = zip(
                *map(self._tasks.each, (self._key(*FOLDER_COMMANDS) or "", _INPUTS)), strict=True
            )
            paths = [_within(own, path) for own, text in each for path in _split_paths(text)]
        has_folders = any("/" in path and "://" not in path for path in paths)
        if has_folders and (source or not self._keeps_folders()):
            moved = (_within(source, path) for path in self._paths(_INPUTS) if "://" not in path)
            self._reading.note(flat_inputs=tuple(moved))
        if urls := dict.fromkeys(path for path in paths if "://" in path):
            listed = self._tasks.shared(_INPUTS) or ""
            is_spelt = template.holes(listed) and set(template.holes(listed)) <= PROCESS.keys()
            own = [url for url in _split_paths(listed) if "://" in url] if is_spelt else urls
            self._reading.keep(f"{_INPUTS} = {template.filled(', '.join(own), PROCESS)}", where)
        # All that the machine or the job's id might choose are sent.
        chosen = r"\$\$\([^()]*\)|\0\w+\0"
        return [re.sub(chosen, "*", path) for path in paths if path not in urls]

    def _keeps_folders(self) -> bool:
        return is_true(self._setting("preserve_relative_paths"))

    def _outputs(self) -> list[str]:
        """The templates of the outputs. Their new names are noted as `renamed_outputs`."""
        key, renames = "transfer_output_remaps", []
        for item in unquoted(self._text(key)).split(";"):
            old, equals, new = (part.strip() for part in item.partition("="))
            if equals and "://" not in new:
                renames.append((old, new))
            elif item.strip():
                label = f"{key} = {brief(item.replace(chr(0), ''))}"
                self._reading.keep("", self._where(key), label=label)
        paths, names = self._paths("transfer_output_files"), dict(renames)
        if not self._keeps_folders():
            self._rename_to_base_names(paths, names)
        self._reading.note(renamed_outputs=tuple(names.items()))
        return paths

    def _rename_to_base_names(self, paths: list[str], renames: dict[str, str]) -> None:
        """Add to `renames` that each output comes back without its folders, as under HTCondor."""
        for path in paths:
            name = os.path.basename(path)
            if not name:
                message = f"the files in {template.shown(path)} come back inside that folder"
                self._reading.warn(self._where("transfer_output_files"), message)
            elif path not in renames and name != path.removeprefix("./") and path[0] != "/":
                renames[path] = name if name in paths else renames.pop(name, name)

    def _set_files(self, folder: str, inputs: list[str], outputs: list[str]) -> None:
        """Set the folder, inputs and outputs of jobs that all start from one folder."""
        reading = self._reading
        if folder:
            reading.set("workdir", self._where(*FOLDER_COMMANDS), workdir=folder)
        program = reading.terms.executable or "/"
        is_sent = inputs or outputs or (self._key(*FOLDER_COMMANDS) and not folder)
        if is_sent and not program.startswith("/") and "\0" not in program:
            inputs.insert(0, program)
        elif not self._insists_on_transfer():
            reading.note(folder=SUBMIT_FOLDER)
        reading.set_inputs(inputs, self._where(_INPUTS, "executable"))
        reading.set_outputs(outputs, self._where("transfer_output_files"))
        reading.note(returns_new_files=not self._key("transfer_output_files"))

    def _enter(self, folder: str) -> None:
        """Let jobs with a folder each run in it, where their files already are."""
        where = self._where(*FOLDER_COMMANDS)
        self._reading.note(folder=folder)
        if self._key("transfer_input_files", "transfer_output_files", "transfer_output_remaps"):
            self._reading.warn(where, "each job runs in its own initialdir, and no files are sent")


def _within(folder: str, path: str) -> str:
    """A path as seen from outside `folder`. A URL stays as it is, and so does a final slash."""
    if not folder or "://" in path:
        return path
    joined = os.path.normpath(os.path.join(folder, path))
    return f"{joined}/" if path.endswith("/") else joined


def _split_paths(text: str) -> list[str]:
    return [path for part in unquoted(text).split(",") if (path := part.strip())]


def _matching_variables(patterns: list[str]) -> list[str]:
    """The variables here that `getenv` picks with patterns. One that starts with ! excludes."""
    wanted = [pattern for pattern in patterns if not pattern.startswith("!")] or ["*"]
    barred = [pattern.lstrip("!") for pattern in patterns if pattern.startswith("!")]

    def matches(name: str, choices: list[str]) -> bool:
        return any(fnmatchcase(name.upper(), pattern.upper()) for pattern in choices)

    names = filter(is_settable, os.environ)
    return [name for name in names if matches(name, wanted) and not matches(name, barred)]
