"""Real Snakemake with `--executor gpulane`. Each of its jobs costs a start of Snakemake."""

import re
import signal
import sys
from importlib.util import find_spec

import pytest

import gpulane
from tests.harness import PATIENCE_S, PROGRAMS, until
from tests.targets.batch.pools import Spy, native

pytestmark = pytest.mark.skipif(not find_spec("snakemake"), reason="needs Python 3.11")
SNAKEMAKE = [f"{PROGRAMS}/snakemake", "--executor", "gpulane", "--jobs", "9"]
SNAKEMAKE += ["--scheduler", "greedy"]
SECRET = "hush-4711"


def start(user, snakefile, *words, before=()):
    user.write("Snakefile", snakefile)
    env = {"XDG_CACHE_HOME": str(user.folder.parent / "cache"), "TOKEN": SECRET}
    return user.popen([*before, *SNAKEMAKE, *words], env=env)


def finish(process, code=0):
    said = "".join(process.communicate(timeout=PATIENCE_S))
    assert process.returncode == code, said
    assert "Traceback" not in said and SECRET not in said, said
    return said


def jobs_by_name(user):
    jobs = {}
    for job in user.json("status"):
        jobs.setdefault(job["name"], []).append(job)
    return jobs


LOCAL = r"""
envvars: "TOKEN"
workdir: "results"
localrules: here
NAMES = ["it's $(touch run) `id` \\ \"x\" y", "64,64"]

rule all:
    input: expand("{name}.model", name=NAMES), "report", "grown", "too_large", "here"
rule train:
    output: "{name}.model"
    resources: gpu=1, gpu_model="A100", mem="1GB", runtime="2h", slurm_account="lab"
    shell: "printf '%s\n' {wildcards.name:q} {config[text]:q} $GPULANE_GPU_UUIDS $TOKEN >{output:q}"
rule first:
    output: temp("half")
    group: "pair"
    resources: runtime=2
    shell: "echo \"[$CUDA_VISIBLE_DEVICES] $MODE {resources.mem_mb}\" >{output}"
rule second:
    input: "half"
    output: "report"
    group: "pair"
    resources: runtime=3, gpulane_env="MODE=a b", mem_mb=lambda _, input: input.size_mb + 1
    shell: "cp {input} {output}"
rule grow:
    output: "grown"
    retries: 1
    resources: mem_mib=lambda _, attempt: 100 * attempt
    shell: "[ {resources.mem_mib} = 200 ] || {{ echo 'KeyError: 7' >&2; exit 3; }}; touch {output}"
rule too_large:
    output: "too_large"
    resources: gpu=9
    shell: "touch {output}"
rule here:
    output: "here"
    shell: "echo ${{GPULANE_JOB:-none}} >{output}"
"""


@pytest.mark.long
def test_a_workflow_on_this_machine(user):
    text = "a {{task}} it's $HOME"
    words = ["--keep-going", "--default-resources", "mem=700*attempt", "--config", f"text={text}"]
    said = finish(start(user, LOCAL, *words), code=1)
    jobs = jobs_by_name(user)
    assert {name: [job["state"] for job in each] for name, each in jobs.items()} == {
        "train": ["succeeded", "succeeded"],
        "pair_first_second": ["succeeded"],
        "grow": ["failed", "succeeded"],
    }

    given = {user.status(job["id"])["tasks"][0]["gpus"][0] for job in jobs["train"]}
    seen = set()
    for name in 'it\'s $(touch run) `id` \\ "x" y', "64,64":
        wildcard, setting, gpu, token = user.read(f"results/{name}.model").splitlines()
        assert (wildcard, setting, token) == (name, text, SECRET)
        seen.add(gpu)
    assert seen == given
    assert not list(user.folder.rglob("run"))
    assert (user.read("results/report"), user.read("results/here")) == ("[] a b 700\n", "none\n")
    holders = {path.name for path in user.home.glob("jobs/*/*") if holds_the_secret(path)}
    assert holders and holders <= {"secrets.sh", "environ"}

    with gpulane.Client(user.home) as client:
        asked = {name: [client.definition(job["id"]) for job in jobs[name]] for name in jobs}
    assert {
        name: [(job.gpus.count, job.gpus.models, job.memory_mib, job.time_s) for job in each]
        for name, each in asked.items()
    } == {
        "train": [(1, ("A100",), 954, 7200)] * 2,
        "pair_first_second": [(0, (), 668, 300)],
        "grow": [(0, (), 100, None), (0, (), 200, None)],
    }

    assert re.search(
        r"message: gpulane: Job \d failed.*(\n.*)?\n +The log says: KeyError: 7", said
    ), said
    assert re.search(rf"log: {re.escape(str(user.home))}/jobs/\S+/tasks/0.1.err", said)
    assert re.search(r"Error in rule too_large:\n +message: gpulane: .*9 GPUs", said), said
    assert said.count("slurm_account is for Slurm") == 1
    assert "mem_mb of rule second depends on a file not yet made" in said
    assert "(simulated)" in said and "warning: 'disk'" not in said


def holds_the_secret(path):
    return path.is_file() and SECRET.encode() in path.read_bytes()


ENDLESS = """
rule all:
    input: "a", "b"
rule sleep:
    output: "{name,a|b}"
    resources: gpu=4
    shell: "touch started; sleep 600"
"""


@pytest.mark.long
def test_ctrl_c_cancels_the_running_and_the_waiting(user):
    process = start(user, ENDLESS)
    until((user.folder / "started").exists, "the first job to start")
    until(lambda: len(user.json("status")) == 2, "the second job")
    process.send_signal(signal.SIGINT)
    finish(process, code=1)
    assert [job["state"] for job in user.json("status")] == ["cancelled", "cancelled"]


@pytest.mark.long
def test_a_target_without_the_user_s_files_is_refused_at_the_start(user):
    user.gpulane("targets", "add", "far", "--scheduler", "slurm", "--ssh", "nowhere.invalid",
                 "--no-trial")  # fmt: skip
    said = finish(start(user, ENDLESS, "--gpulane-on", "far"), code=1)
    assert "jobs on far don't see this machine's files" in said
    assert "--shared-fs-usage none" in said and "rule sleep" not in said


@pytest.mark.long
def test_those_who_don_t_use_it_load_no_more_of_gpulane(user):
    code = (
        "import sys, snakemake.cli as cli; cli.get_argument_parser().parse_args(['--gpulane-on=a'])"
        "; print([name for name in sys.modules if name.startswith(('gpulane', 'msgspec'))])"
    )
    assert finish(user.popen([sys.executable, "-c", code])) == "['gpulane']\n"


SLURM = """
envvars: "TOKEN"
REPORT = "scontrol -o show job $SLURM_JOB_ID >{output};"
REPORT += "echo $GPULANE_GPU_UUIDS {threads} [$CUDA_VISIBLE_DEVICES] >>{output}"

rule all:
    input: "train", "legacy", "plain"
rule train:
    output: "train"
    threads: 3
    resources:
        gpu=1, gpu_model="a100", mem_mb=2000, runtime=7, slurm_partition="gpu",
        slurm_account="lab", slurm_extra="'--comment=hello --nice=5'"
    shell: REPORT
rule legacy:
    output: "legacy"
    resources: gres="gpu:t4:2", cpus_per_task=2, mem_mb_per_cpu=300
    shell: REPORT
rule plain:
    output: "plain"
    shell: REPORT
"""


@pytest.mark.pool("slurm")
def test_a_workflow_on_slurm_from_within_a_job_and_through_an_outage(user):
    # The first sbatch loses its answer, and after each the controller misses two queries.
    silence = "echo 'error: Unable to contact slurm controller (connect failure)' >&2; exit 1"
    queries = "awk '/sbatch/ { n = 0; on = 1 } /squeue/ { n += on } END { print n }' \"$log\""
    spy = Spy(user, "squeue", before=f"case $({queries}) in 1 | 2) {silence}; esac")
    lose = f'[ $(grep -c sbatch "$log") != 1 ] || {{ "$real" "$@" >/dev/null; {silence}; }}'
    Spy(user, "sbatch", before=f"real={native(user, 'sh', '-c', 'command -v sbatch')}{lose}")
    outer = ["srun", "--gres=gpu:a100:1", "--mem=700", "--cpus-per-task=1", "--time=20"]
    said = finish(start(user, SLURM, "--default-resources", before=outer))
    assert "trying again" in said and spy.calls().count("sbatch") == 3

    jobs = {name: user.status(job["id"]) for name, [job] in jobs_by_name(user).items()}
    wanted = {
        "train": "JobName=train TimeLimit=00:07:00 CPUs/Task=3 MinMemoryNode=1908M Partition=gpu "
        "Account=lab Comment=hello Nice=5 TresPerNode=gres:gpu:a100:1",
        "legacy": "CPUs/Task=2 MinMemoryCPU=300M TresPerNode=gres:gpu:t4:2",
        "plain": "CPUs/Task=1 MinMemoryNode=954M",
    }
    # The job that runs Snakemake has the first A100.
    views = {"train": (1, "3", "[1]"), "legacy": (2, "1", "[0,1]"), "plain": (0, "1", "[]")}
    for name, (count, threads, visible) in views.items():
        *record, seen = user.read(name).replace("gres/", "gres:").splitlines()
        assert set(wanted[name].split()) <= set(" ".join(record).split())
        gpus = jobs[name]["tasks"][0]["gpus"]
        assert len(gpus) == count
        assert seen.replace(",", " ", count - 1).split() == [*gpus, threads, visible]
    assert "gres" not in user.read("plain")


STORED = """
configfile: "settings [1].yaml"
envvars: "TOKEN"
rule shout:
    input: "text"
    output: "loud"
    resources: gpu=1
    script: "scripts/shout.py"
"""
SHOUT = """
import getpass, os
words = [open(snakemake.input[0]).read().upper(), snakemake.config["end"], getpass.getuser()]
with open(snakemake.output[0], "w") as file:
    print(*words, os.environ["TOKEN"], len(os.environ["GPULANE_GPU_UUIDS"].split(",")), file=file)
"""


@pytest.mark.pool("slurm")
def test_over_ssh_the_sources_are_carried_and_the_data_comes_from_storage(user):
    storage = user.bed.scratch / user.folder.parent.name
    storage.mkdir()
    storage.chmod(0o777)
    (storage / "text").write_text("hello")
    user.write("settings [1].yaml", "end: '!'\n")
    user.write("scripts/shout.py", SHOUT)
    far = ["--scheduler", "slurm", "--ssh", user.bed.env["TEST_SSH"], "--no-trial"]
    user.gpulane("targets", "add", "far", *far, "--default", f"setup=PATH={PROGRAMS}:$PATH")
    words = ["--gpulane-on", "far", "--shared-fs-usage", "none"]
    words += ["--default-storage-provider", "fs", "--default-storage-prefix", storage]
    finish(start(user, STORED, *words))
    assert (storage / "loud").read_text() == f"HELLO ! visitor {SECRET} 1\n"
    assert user.json("files", "last") == []
