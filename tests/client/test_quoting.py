"""Users' text passes through the launcher unchanged, whatever it is and whichever sh runs it."""

import json
import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane.job.model import Job
from gpulane.launch.script import launcher, read_secrets, secrets_script
from gpulane.launch.site import Run, Site
from gpulane.store.folder import JobFolder

TEXT = st.text(st.sampled_from("'\"$`\\\n\r\t *?[]{}()#;&|<>!%-=~aé\x01\x7f\x81"), max_size=10)
SHELLS = [shell for shell in (["dash"], ["bash"], ["busybox", "sh"]) if shutil.which(shell[0])]
PRINT = 'printf "%s\\0" "$@" "$x" "$PLAIN" "$SECRET"'


@pytest.mark.parametrize("shell", SHELLS, ids=json.dumps)
@settings(max_examples=40)
@given(TEXT, TEXT, TEXT, st.booleans(), st.booleans())
@pytest.mark.long
def test_text_stays_text(tmp_path_factory, shell, word, value, setting, in_rows, with_setup):
    folder = JobFolder(str(tmp_path_factory.mktemp("it's $a job")))
    folder.create()
    job = Job(
        command=("/bin/sh", "-c", PRINT, "sh", word, f"{word}{{{{x}}}}.{{{{task}}}}"),
        setup=":" if with_setup else None,
        env={"PLAIN": setting},
        **(
            {"rows": ({"x": "other"}, {"x": value})}
            if in_rows
            else {"sweep": {"x": ("other", value)}}
        ),
        hand_over=False,
    )
    run = Run(id="1", token="0", job=job, has_secrets=True)
    folder.write("launch.sh", launcher(run, Site(folder=folder.path)))
    folder.write("secrets.sh", secrets_script({"SECRET": word}))
    subprocess.run([*shell, folder.file("launch.sh"), "1"], check=True)
    with open(folder.log(1, 1, "out"), "rb") as log:
        printed = os.fsdecode(log.read()).split("\0")
    assert printed == [word, f"{word}{value}.1", value, setting, word, ""]


@given(st.dictionaries(st.sampled_from(["A", "b_1", "TOKEN"]), TEXT))
def test_secrets_are_read_back(variables):
    assert read_secrets(secrets_script(variables)) == variables
