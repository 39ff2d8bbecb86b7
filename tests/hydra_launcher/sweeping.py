"""Give a user the test's app, and sweep with it."""

import json
import sys
from pathlib import Path

from tests.harness import PATIENCE_S

CONFIG = """
x: 1
do: nothing
go: go
net: {_target_: __main__.Net, width: "${twice:${x}}"}
hydra:
  sweep: {dir: "runs/${now:%Y}"}
  job: {env_set: {MINE: "run-${hydra.job.num}"}}
  callbacks: {marks: {_target_: __main__.Marks}}
"""


def start(user, *overrides, config="", python=sys.executable, **options):
    user.write("train.py", Path(__file__).with_name("app.py").read_text())
    user.write("helper.py", "WORD, MODELS = 'helped', []")
    user.write("models/wide.py", "import helper; helper.MODELS.append('wide')")
    user.write("conf/config.yaml", CONFIG + config)
    return user.popen([python, "train.py", "-m", "hydra/launcher=gpulane", *overrides], **options)


def sweep(user, *overrides, code=0, **options):
    """Gives all that the sweep printed."""
    process = start(user, *overrides, **options)
    printed = "".join(process.communicate(timeout=PATIENCE_S))
    assert process.returncode == code, printed
    return printed


def folder_of(user, number):
    return next(user.folder.glob(f"runs/*/{number}"))


def seen(user, number):
    return json.loads((folder_of(user, number) / "seen.json").read_text())
