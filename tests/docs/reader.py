"""Follow a page of the manual: type its commands in order, and compare what they print.

In a `console` block, a line that begins with `$ ` is a command, and the lines below it are its
output. Those must be printed in that order, maybe among others. `...` stands for any text.
"""

import re
import shlex
import subprocess
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from tests.harness import until

ROOT = Path(__file__).parents[2]
QUESTION = "[y/N] "
_BLOCK = re.compile(r"^(<!-- from \S+ -->\n)? *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


@dataclass
class Step:
    command: str
    shown: list[str]

    @property
    def answers(self):
        """What the page has the reader type at the command's questions."""
        return [line.partition(QUESTION)[2] for line in self.shown if QUESTION in line]


def steps_of(text):
    """Every command of a page. Any other block must be an excerpt, which test_docs checks."""
    steps = []
    for excerpt, language, block in _BLOCK.findall(text):
        if excerpt:
            continue
        assert language == "console" and block.startswith("$ "), f"nothing checks:\n{block}"
        for line in block.splitlines():
            if line.startswith("$ "):
                steps.append(Step(line.removeprefix("$ "), []))
            else:
                steps[-1].shown.append(line)
    return steps


def first_missing(shown, output, varying=()):
    """The first shown line that the output lacks, or None.

    Whatever matches a pattern in `varying` may be any other match of it. Spacing doesn't count.
    """

    def plain(line):
        for number, pattern in enumerate(varying):
            line = re.sub(pattern, f"<{number}>", line)
        return " ".join(line.split())

    printed = map(plain, output.splitlines())
    for line in shown:
        pattern = ".*".join(map(re.escape, plain(line).split("...")))
        if not any(re.fullmatch(pattern, each) for each in printed):
            return line
    return None


class Reader:
    """A user at one shell, who can only go on with the page's next command."""

    def __init__(self, user, page, varying=()):
        self._user, self._varying = user, varying
        self._steps = deque(steps_of((ROOT / page).read_text()))
        self._state = shlex.quote(str(user.folder.parent / "shell-state"))

    def follow_until(self, words):
        """Run all the commands before the next one that holds these words."""
        while words not in self._steps[0].command:
            self.run()

    def follow_to_the_end(self):
        while self._steps:
            self.run()

    def run(self, code=0):
        """Run the next command, and give its output."""
        return self.finish(self.start(), code)

    def repeat(self, meanwhile):
        """Run the next command until it prints what the page shows, as when a job has to start."""
        step = self._steps[0]

        def is_as_shown():
            meanwhile()
            shell = self.start()
            output = shell.stdout.read()
            print(output)
            return shell.wait() == 0 and not first_missing(step.shown, output, self._varying)

        until(is_as_shown, f"{step.command} to print {step.shown}")
        self._steps.popleft()

    def start(self):
        """Start the next command, with the folder and the variables that the last one left."""
        step = self._steps[0]
        print(f"$ {step.command}")
        script = f"""
            exec 2>&1
            [ ! -e {self._state} ] || . {self._state}
            trap '{{ export -p; echo "cd ${{PWD@Q}}"; }} >'{shlex.quote(self._state)} EXIT
            {step.command}
        """
        shell = self._user.popen(
            ["bash", "-c", script],
            env={"PYTHONUNBUFFERED": "1"},  # keeps the order that a terminal would show
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        with shell.stdin:
            shell.stdin.writelines(f"{answer}\n" for answer in step.answers)
        return shell

    def finish(self, shell, code=0, already_read=""):
        """Wait for a started command, check it against the page, and give its output."""
        step = self._steps.popleft()
        output = already_read + shell.stdout.read()
        for answer in step.answers:  # a terminal would echo it
            output = output.replace(QUESTION, f"{QUESTION}{answer}\n", 1)
        print(output)
        assert shell.wait() == code, f"$ {step.command}\n{output}"
        missing = first_missing(step.shown, output, self._varying)
        assert missing is None, f"$ {step.command}\ndid not print: {missing}\n{output}"
        return output
