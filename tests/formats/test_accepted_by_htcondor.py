import pytest

from tests.formats.accepted import EXPECTED, converted, printed, run
from tests.formats.samples import SAMPLES

pytestmark = pytest.mark.pool("htcondor")
NEEDS_LAUNCHER = ("--env", "UNUSED=1")


def test_a_converted_job_runs_on_the_cards_that_it_asked_for(user):
    flags = ("--gpus", "A100:1", "--gpu-memory", "40GB", "--capability", "8.0", "--cuda", "12.0")
    run(user, "condor_submit", converted(user, "htcondor", *flags))
    run(user, "condor_submit", converted(user, "htcondor", "--script", "run.sh"))
    assert printed(user, "job.*.out", 4) == EXPECTED * 2


def test_a_list_command_needs_no_shell(user):
    job = """command: [./work.sh, "it's \\"$(x)\\"", "", "{{x}}"]\nsweep: {x: [a, b]}\n"""
    run(user, "condor_submit", converted(user, "htcondor", job=job))
    assert printed(user, "job.*.out") == ['0||it\'s "$(x)"||a', '1||it\'s "$(x)"||b']


def test_a_submit_file_does_the_same_under_the_launcher_as_through_condor_submit(user):
    work = user.write("bin/work.sh", '#!/bin/sh\necho "$* $THREADS $(cat)"\n')
    user.write("in.0", "zero")
    user.write("in.1", "one")
    user.write(
        "job.sub",
        f"executable = {work}\ninput = in.$(Process)\noutput = out.$(Process)\nrequest_gpus = 1\n"
        "arguments = $$(Machine) $$([ TotalCpus * 2 ]) $$(Rack:none) $$(DOLLARDOLLAR)(x)\n"
        'environment = "THREADS=$$(Cpus)"\nrequirements = Machine == "gpu2"\n'
        "max_idle = 1\nqueue 2\n",
    )
    run(user, "condor_submit", "job.sub")
    expected = printed(user, "out.?")
    assert expected[1].startswith("gpu2 ") and expected[1].endswith(" none $$(x) 1 one")
    assert user.gpulane("run", "job.sub", *NEEDS_LAUNCHER).returncode == 0
    assert printed(user, "gpulane-out/*/*/out.?") == expected


def test_a_submit_file_that_lists_no_files_runs_in_its_folder_where_the_host_sees_that(user):
    folder = user.bed.scratch / user.home.parent.name
    run(user, "sh", "-c", f"mkdir {folder} && echo unlisted >{folder}/data")
    (folder / "job.sub").write_text("executable = /bin/cat\narguments = data\nqueue\n")
    assert user.gpulane("run", "job.sub", *NEEDS_LAUNCHER, cwd=folder).stdout == "unlisted\n"


@pytest.mark.parametrize("source", SAMPLES)
def test_every_format_converts_to_a_file_that_condor_submit_takes(user, source):
    user.write("data/table.csv", "")
    user.write("logs/.keep", "")
    file = converted(user, "htcondor", "--time", "1h", job=SAMPLES[source])
    ads = run(user, "condor_submit", "-dry-run", "-", file)
    assert "RequestCpus=4" in ads and "3 job(s)" in ads


def test_a_manifest_s_working_folder_is_the_image_s(user):
    main = "{name: main, image: busybox, workingDir: /etc, command: [pwd]}"
    user.write("pod.yaml", f"apiVersion: v1\nkind: Pod\nspec:\n  containers: [{main}]\n")
    image = user.bed.env["TEST_IMAGE"]
    assert user.gpulane("run", "pod.yaml", "--image", image).stdout == "/etc\n"
