"""What New job says of a job before it is submitted: each mistake, and a file's own tasks."""

import pytest

from tests.harness import until


@pytest.mark.parametrize(
    ("typed", "wrong"),
    [
        (
            {"gpus.memory": "900GB", "gpus.capability": "12.0", "cpus": "9999", "memory": "90TB"},
            {"gpus-memory", "gpus-capability", "cpus", "memory"},
        ),
        (
            {"command": "", "gpus.model": "H100", "hosts": "nowhere", "inputs": "absent"},
            {"command", "gpus-model", "hosts", "inputs"},
        ),
        ({"gpus.count": "3", "gpus.model": "T4"}, {"gpus-count"}),  # only together
        ({"time": "90", "grace": "1m", "signal": "USR1", "resume": "2"}, {"time"}),
        ({"time": "90", "grace": "5x", "signal": "NONE"}, {"time", "grace", "signal"}),
        ({"workdir": "absent", "inputs": "a", "gpus.count": "9"}, {"workdir", "gpus-count"}),
    ],
)
def test_all_mistakes_are_told_at_once_and_no_others(console, typed, wrong):
    errors = console.post("/jobs/new", {"command": "true"} | typed).errors()
    assert {name.removeprefix("form-") for name in errors} == wrong, errors


def test_a_pasted_files_mistakes_stand_beside_it_and_an_overrides_beside_that(console):
    form = {"pasted": "command: true\ngpus: H100:9", "cpus": "9999", "args": "'open"}
    page = console.post("/jobs/new?from=file", form)
    assert page.errors().keys() == {"form-pasted", "form-cpus", "form-args"}
    assert "only 4 can serve it. <br>No host has a card of the model H100." in page.html


def test_the_preview_gives_each_formats_own_indices(console):
    for text, tasks in {
        "#!/bin/bash\n#PBS -J 1-7:2\necho $PBS_ARRAY_INDEX": "Indices 1, 3, 5, 7",
        '#!/bin/bash\n#BSUB -J "a[1-7:2]"\n#BSUB -o o.%I\necho $LSB_JOBINDEX': "Indices 1, 3, 5, 7",
        "#!/bin/bash\n#SBATCH -a 10-29\ntrue": "20, 21 and 8 more",
        "executable = /bin/echo\narguments = $(n)\nqueue n in (1, 3)": "n=1 , n=3",
    }.items():

        def previewed(text=text):
            page = console.post("/jobs/new/preview?from=file", {"pasted": text})
            return page if "data-awaited" not in page.html else None

        page = until(previewed)
        assert tasks in page.text and "launch.sh" in page.text


def test_scheduler_options_for_a_target_with_no_scheduler(console):
    errors = console.post("/jobs/new", {"command": "true", "native": "--account=lab"}).errors()
    assert errors == {"form-native": "local has no scheduler to give options to."}
