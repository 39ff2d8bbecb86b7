"""The real console, with shorter rests between its questions to a cluster."""

import sys

from tests.web.visitor import open_console

_HURRIED = """
import runpy
from gpulane.web import console, questions
console._CLUSTER_FRESH_S = questions._RETRY_AFTER_S = 1
questions._LONGEST_RETRY_S = questions._LONGEST_ALLOWANCE_S = 2
runpy.run_module("gpulane", run_name="__main__")
"""


def open_hurried_console(user):
    def start(*words, **options):
        return user.popen([sys.executable, "-c", _HURRIED, *words], **options)

    user.start = start
    try:
        return open_console(user)
    finally:
        del user.start
