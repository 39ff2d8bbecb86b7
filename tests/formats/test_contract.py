"""Formats that gpulane doesn't ship work through the contract alone."""

import subprocess

import pytest
from msgspec.structs import replace

from gpulane.client.formats import format_named, installed_formats
from gpulane.config.text import decode
from gpulane.formats import batch_script, conversion, script
from gpulane.formats.contract import Format, NamedFormat
from gpulane.formats.detection import read_any
from gpulane.formats.for_target import TargetTraits, for_target
from gpulane.formats.surroundings import HOSTS, Surroundings
from tests.formats.reading import read, refusal, sbatch, warned


def read_oar(reading):
    for line in batch_script.directives(reading, "#OAR"):
        name, _, value = line.text().strip().partition("=")
        if name == "gpus":
            reading.set("gpus.count", line.where, count=int(value))
        elif name == "ranks":
            reading.set("nodes", line.where, nodes=2, spread=False)
            reading.set("cpus", line.where, cpus=8)
            reading.note(ranks_per_node=int(value))
        else:
            reading.keep(line.text().strip(), line.where)
    batch_script.read_body(reading)


def write_oar(writing):
    writing.can_say(())
    first, body = batch_script.interpreter_and_body(
        writing, writing.streams, task="$OAR_INDEX", job_id="$OAR_ID"
    )
    directives = [f"gpus={writing.job.gpus.count}", *writing.native]
    return batch_script.assemble(first, "#OAR", directives, body)


OAR = NamedFormat("oar", "OAR", Format(marker="#OAR", read=read_oar, write=write_oar))
NO_FORMAT = NamedFormat("pool", "the pool", has_target=True)
SCRIPT = "#!/bin/sh\n#OAR gpus=2\n#OAR team=lab\n./work\n"


def read_with(text, *formats):
    return read_any(decode(text.encode(), "job"), lambda: [*installed_formats(), *formats])


def run_on(described, source, target):
    return for_target(described, source, target, TargetTraits(shares_files=True))


def test_a_few_lines_make_a_format_that_runs_anywhere():
    described = read_with(SCRIPT, NO_FORMAT, OAR)
    assert (described.format, described.job.gpus.count) == ("oar", 2)
    assert run_on(described, OAR, OAR).job.native == {"oar": ("team=lab",)}
    away = run_on(described, OAR, NO_FORMAT)
    assert (away.job.command, away.job.native) == ("./work", {})
    assert away.warnings == ("job:3: team=lab can't carry over to the pool",)


def test_a_few_lines_make_a_format_that_converts_both_ways():
    to_slurm = conversion.convert(read_with(SCRIPT, OAR), OAR, format_named("slurm"))
    assert read(to_slurm.text).job.gpus.count == 2
    from_slurm = conversion.convert(sbatch("--gpus=3 -t 5"), format_named("slurm"), OAR)
    assert from_slurm.text == "#!/bin/bash\n#OAR gpus=3\n\n./work\n"
    assert warned(from_slurm, "job:2: time is left out", "in OAR")


def test_a_target_with_no_format_runs_native_scripts():
    described = sbatch("-a 4-5", body="srun echo $SLURM_ARRAY_TASK_ID")
    work = script.work(run_on(described, format_named("slurm"), NO_FORMAT).job)
    shell = ["sh", "-c", f"GPULANE_JOB=7 GPULANE_TASK=1\n{work}"]
    assert subprocess.run(shell, capture_output=True, text=True).stdout == "5\n"


def test_an_mpi_script_gets_its_ranks_and_hosts_from_slurm():
    around = Surroundings({"OAR_HOSTS": f'"{HOSTS}"'})
    oar = replace(OAR, format=replace(OAR.format, surroundings=lambda *_: around))
    slurm = format_named("slurm")
    described = read_with('#OAR ranks=4\nmpirun -H "$OAR_HOSTS" ./work\n', oar)
    converted = conversion.convert(described, oar, slurm)
    back = read(converted.text)
    assert (back.job.nodes, back.job.cpus, back.terms.ranks_per_node) == (2, 8, 4)
    assert "=$(scontrol show hostnames)\nexport OAR_HOSTS=" in converted.text
    assert converted.warnings == ()
    sent = run_on(described, oar, slurm).job
    assert (sent.cpus, sent.native["slurm"]) == (None, ("--ntasks-per-node=4", "--cpus-per-task=2"))
    assert warned(run_on(described, oar, NO_FORMAT), "no means to start ranks")


def test_a_role_that_a_format_lacks_is_refused():
    described = read("command: ls")
    own = format_named("gpulane")
    assert "can't write files for the pool" in refusal(
        conversion.convert, described, own, NO_FORMAT
    )
    only_marked = NamedFormat("oar", "OAR", Format(marker="#OAR"))
    assert "for OAR, which gpulane can't read" in refusal(read_with, SCRIPT, only_marked)


@pytest.mark.parametrize(
    ("lines", "format"),
    [
        (["#OAR -x", "ls"], "oar"),
        (["#SBATCH -n 1", "#$ -cwd", "ls"], "slurm"),
        (["#SBATCH -n 1", "#$ -cwd", "#$ -V", "ls"], "gridengine"),
        (["#OAR a", "cat <<E", "#SBATCH -n 1", "#SBATCH -c 1", "E"], "oar"),
        (["#OAR a", "#OAR b", "#OAR c", "#SBATCH -n 1", "#SBATCH -c 1", "ls"], "slurm"),
        (["#OAR a", "#OAR b", "#OAR c", "#$ -S /bin/sh", "ls"], "oar"),
    ],
)
def test_a_script_goes_to_the_format_with_the_most_directives(lines, format):
    assert read_with("\n".join(["#!/bin/sh", *lines]), OAR).format == format


def test_a_script_with_no_directives_is_told_every_marker():
    message = refusal(read_with, "#!/bin/sh\nls\n", OAR)
    assert "no #SBATCH, " in message and "#OAR or #$ directives" in message
