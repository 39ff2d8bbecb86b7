import pytest

from gpulane.config.value import Value
from gpulane.errors import Refused
from gpulane.job.description import overridden
from tests.formats.reading import adapted, convert, read, refusal, sbatch, warned


@pytest.mark.parametrize(
    ("options", "nodes", "gpus", "cpus", "memory"),
    [
        ("--gres=gpu", 1, 1, None, None),
        ("--gres=tmp:10G,gpu:v100:3 --mem 1500K", 1, 3, None, 2),
        ("--gres=gpu:4 --gres=gpu:0 --mem=0", 1, 0, None, None),
        ("-N2 -G 8 -n 8 -c2 --mem-per-cpu=1g", 2, 4, 8, 8192),
        ("-n 8 --ntasks-per-node=4 --gpus-per-task=1", 2, 4, 4, None),
        ("--nodes=2-4 --gpus-per-node=a100:2 --cpus-per-gpu=3 --mem-per-gpu=1T", 2, 2, 6, 2**21),
        ("--gpus=2 --ntasks-per-gpu=2", 1, 2, 4, None),
        ("--gpus=4 --gpus-per-task=2 -c 3", 1, 4, 6, None),
        ("--gpus-per-socket=2 --sockets-per-node=2", 1, 4, None, None),
        ("--tres-per-task=cpu=4,gres/gpu:a100=2", 1, 2, 4, None),
        ("--cpus-per-t 2 --tasks-per-node=3  # --gres=gpu:1", 1, 0, 6, None),
    ],
)
def test_resources_are_per_node(options, nodes, gpus, cpus, memory):
    job = sbatch(options).job
    assert (job.nodes, job.gpus.count, job.cpus, job.memory_mib) == (nodes, gpus, cpus, memory)
    assert job.spread == (nodes == 1)


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("5", 5), ("5:01", 6), ("1:02:00", 62), ("1-2", 1560), ("1-0:3", 1443), ("UNLIMITED", 0)],
)
def test_times(time, minutes):
    assert sbatch(f"-t {time}").job.time_s == (minutes * 60 or None)


@pytest.mark.parametrize(
    ("array", "tasks", "at_once"), [("3", 1, None), ("0-15:4%2", 4, 2), ("1-3,2,7", 4, None)]
)
def test_arrays(array, tasks, at_once):
    job = sbatch(f"--array={array}").job
    assert (job.array, job.max_parallel) == (tasks, at_once)


def test_a_card_s_memory_as_a_generic_resource():
    described = sbatch("--gpus=1 --gres=gpumem:24g")
    away, home = adapted(described, "local"), adapted(described, "slurm").job
    assert (away.job.gpus.memory_mib, away.warnings) == (24576, ())
    assert (home.gpus.memory_mib, home.native["slurm"]) == (None, ("--gres=gpumem:24g", "--gpus=1"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-p gpu-long", "add --gpus 1"),
        ("--container-image=example.org#a/b:1", "in quotes"),
        ("--gres=shard:2", "one whole GPU"),
        ("-o /scratch/$USER/out", "$USER stays as it is"),
        ("-p gpu -G 1", None),
        ("-p nogpu", None),
    ],
)
def test_a_directive_that_does_less_than_it_seems_to(options, message):
    described = sbatch(options)
    assert warned(described, "job:2", message) if message else not described.warnings


def test_export():
    assert sbatch("-n 1").job.pass_env == ("*",)
    assert sbatch("--export=NONE").job.pass_env == ()
    job = sbatch("--export=HOME,MODE='a b'").job
    assert (job.pass_env, job.env) == (("HOME",), {"MODE": "a b"})


def test_only_an_unusual_first_line_stays_in_the_command():
    assert sbatch("-n 1", body="a\nb").job.command == "a\nb"
    assert read("#!/bin/bash -l\n#SBATCH -n 1\na").job.command == "#!/bin/bash -l\na"


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("#SBTACH --gres=gpu:1", ["job:3", "#SBTACH"]),
        ("#sbatch --gres=gpu:1", ["job:3", "must start with #SBATCH"]),
        ("  #SBATCH --gres=gpu:1", ["job:3", "must start with #SBATCH"]),
        ("module purge\n#SBATCH --gres=gpu:1", ["job:4", "after the first command (line 3)"]),
        ("#SBATCH --gpu-per-node=1", ["job:3", "--gpus-per-node?"]),
    ],
)
def test_a_directive_that_sbatch_would_not_take_asks_for_nothing(line, parts):
    described = sbatch("-t 5", body=f"{line}\n./work")
    assert described.job.gpus.count == 0
    assert warned(described, *parts)


def test_directives_that_are_turned_off_draw_no_warning():
    assert sbatch("-t 5", body="##SBATCH -G 1\n# SBATCH -G 1\n# batch -x\n./work").warnings == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--time=2h", "not a Slurm time"),
        ("--mem=lots", "not a size"),
        ("--array=9-1", "not a range"),
        ("--array=0-999999999", "over the limit"),
        ("--gres=gpu:999", "over the limit"),
        ("-J 'open", "quote is not closed"),
        ("-J two words", "not an option"),
        ("\u2013\u2013mem=1G", "plain hyphens"),
        ("--mem", "needs a value"),
        ("--gres=gpu:${N}", "sbatch expands nothing"),
    ],
)
def test_bad_values_are_refused_with_their_line(options, message):
    error = refusal(sbatch, options)
    assert error.startswith("job:2: ") and message in error


@pytest.mark.parametrize(
    ("body", "image", "lacks"),
    [
        ("apptainer exec --nv -B /a:/a x.sif ./work", "x.sif", None),
        ("I=/c/x.sif\nsrun singularity -q run \\\n  --bind /a ${I} 2>err", "/c/x.sif", "--nv"),
        ("apptainer exec $OPTIONS x.sif ./work", "x.sif", None),
        ("export APPTAINER_NV=1; apptainer exec x.sif ./work", "x.sif", None),
        ("docker run --rm -it -v /a:/a lab/x:1 ./work", "lab/x:1", "--gpus"),
        ("docker run --gpus all lab/x:1", "lab/x:1", None),
        ("# apptainer exec a.sif\necho apptainer exec b.sif\ncat <<E\ndocker run c\nE", None, None),
    ],
)
def test_a_container_that_the_script_starts(body, image, lacks):
    described = sbatch("-G 1", body=body)
    assert described.job.image == image
    assert warned(described, f"without {lacks}") if lacks else not described.warnings
    assert adapted(described, "local").job.image is None


def test_overwriting_the_visible_devices_is_named():
    assert warned(sbatch("-G 1", body="a\nCUDA_VISIBLE_DEVICES=0 b"), "job:4", "overwrites")
    assert not sbatch("-G 1", body='echo CUDA_VISIBLE_DEVICES="$CUDA_VISIBLE_DEVICES"').warnings


def test_pyxis_images_are_left_to_slurm_and_started_elsewhere():
    described = sbatch(r"--container-image=example.org\#lab/x:1 --container-mounts=/a:/b:ro")
    home, away = adapted(described, "slurm").job, adapted(described, "local").job
    assert (home.image, home.mounts) == (None, ())
    assert "--container-image=example.org#lab/x:1" in home.native["slurm"]
    assert (away.image, away.mounts[0].read_only) == ("example.org/lab/x:1", True)


def test_slurm_keeps_every_directive_and_other_targets_name_them():
    described = sbatch("-A lab", "--future-option=1 --exclusive", "-n 4 --mem-per-cpu=1G")
    home = adapted(described, "slurm")
    assert set(home.job.native["slurm"]) == {
        *("--account=lab", "--future-option=1", "--exclusive", "--ntasks=4", "--mem-per-cpu=1G")
    }
    assert (home.job.cpus, home.job.memory_mib, home.warnings) == (None, None, ())
    away = adapted(described, "htcondor")
    assert (away.job.cpus, away.job.memory_mib, away.job.native) == (4, 4096, {})
    assert [warning.split(" can't")[0] for warning in away.warnings] == [
        *("job:2: --account=lab", "job:3: --future-option=1", "job:3: --exclusive")
    ]


def test_a_flag_beats_the_directives_that_it_replaces():
    described = overridden(sbatch("-n 4 --mem-per-cpu=1G"), {"memory": Value("9GB", "--memory")})
    job = adapted(described, "slurm").job
    assert (job.memory_mib, job.native["slurm"]) == (9216, ("--ntasks=4",))


def test_what_the_script_will_miss_is_named():
    away = adapted(sbatch("-t 5", body="echo $SLURM_JOB_QOS\nscontrol requeue 1"), "local")
    assert warned(away, "job:3", "SLURM_JOB_QOS") and warned(away, "job:4", "scontrol")


def test_a_heterogeneous_job_runs_on_slurm_alone():
    described = sbatch("-G 1", "hetjob", "-G 4")
    assert described.job.gpus.count == 1
    with pytest.raises(Refused, match="job:3"):
        adapted(described, "local")
    assert adapted(described, "slurm").warnings == ()


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("--gres=gpu:1 \\", "--gres=gpu:1"),
        ("--gres=gpu:1\\ ", "--gres=gpu:1"),
        ('--constraint="a\\|b"', "--constraint=a|b"),
        ("--gres=gpu:1,tmp:9G", "--gres=gpu:1,tmp:9G"),
        ("--tres-per-task=cpu=2,license/x=1", "--tres-per-task=cpu=2,license/x=1"),
    ],
)
def test_a_directive_stays_as_sbatch_reads_it(line, option):
    assert adapted(sbatch(line), "slurm").job.native["slurm"] == (option,)


def test_a_converted_job_file_keeps_the_ranks_for_slurm():
    described = read(convert(sbatch("-n 2 --gpus-per-task=1 -A lab"), "gpulane").text)
    assert (described.job.cpus, described.job.gpus.count) == (2, 2)
    assert described.job.native == {"slurm": ("--ntasks=2", "--gpus-per-task=1", "--account=lab")}
