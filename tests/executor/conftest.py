import sys
import textwrap

import pytest

from tests.harness import PATIENCE_S

PREAMBLE = """\
import os, signal, sys, time
import gpulane

def until(condition):
    while not condition():
        time.sleep(0.05)

def states():
    with gpulane.Client() as client:
        return [job.state for job in client.jobs()]
"""


@pytest.fixture
def start(user):
    """Start a program of the user's, which has no `__main__` guard."""

    def start(text, **options):
        script = user.write("program.py", PREAMBLE + textwrap.dedent(text))
        return user.popen([sys.executable, "-u", script], **options)

    return start


@pytest.fixture
def program(start):
    """Run such a program, which must succeed. Gives its output and its errors."""

    def run(text):
        process = start(text)
        output, errors = process.communicate(timeout=PATIENCE_S)
        assert process.returncode == 0, output + errors
        return output, errors

    return run
