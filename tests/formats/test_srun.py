"""The stand-in for srun, alone and beside Slurm's own."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane.formats.script import work
from gpulane.schedulers.slurm.format.variables import surroundings
from tests.formats import srun_corpus
from tests.formats.reading import adapted, convert, read, sbatch
from tests.harness import is_alive, until
from tests.targets.batch.pools import native

JOB = {"GPULANE_JOB": "7", "GPULANE_TASK": "0", "CUDA_VISIBLE_DEVICES": "0,1"}


def environment(folder, **more):
    return {"PATH": os.environ["PATH"], "TMPDIR": str(folder), **JOB, **more}


def run(described, folder, shell="bash", **variables):
    """Run an adapted job's shell text as the launcher would."""
    text = work(described.job)
    options = {"cwd": folder, "env": environment(folder, **variables), "stdin": subprocess.DEVNULL}
    return subprocess.run([shell, "-c", text], capture_output=True, text=True, **options)


def away(*directives, body):
    return adapted(sbatch(*directives, body=body), "local")


@pytest.fixture(scope="module")
def srun(tmp_path_factory):
    described = sbatch("-n 1")
    path = tmp_path_factory.mktemp("bin") / "srun"
    path.write_text(surroundings(described, described.terms, False).scripts["srun"])
    return path


@pytest.mark.long
@pytest.mark.parametrize("directives", srun_corpus.CORPUS)
def test_the_stand_in_gives_what_slurm_gives(directives, tmp_path):
    done = run(adapted(read(srun_corpus.script(directives)), "local"), tmp_path)
    assert srun_corpus.results(directives, done.stdout) == srun_corpus.CORPUS[directives]


@pytest.mark.pool("slurm")
def test_slurm_gives_what_the_corpus_says(user):
    jobs = {}
    for number, directives in enumerate(srun_corpus.CORPUS):
        user.write(f"{number}.sbatch", srun_corpus.script(directives))
        words = ["-W", "-o", f"{number}.out", "-e", f"{number}.err", f"{number}.sbatch"]
        jobs[directives] = user.popen(["sbatch", *words])
    for number, (directives, job) in enumerate(jobs.items()):
        job.communicate(timeout=300)
        got = srun_corpus.results(directives, user.read(f"{number}.out"))
        assert got == srun_corpus.CORPUS[directives], user.read(f"{number}.err")


@pytest.mark.pool("slurm")
def test_each_option_takes_a_value_where_slurm_s_does(user, srun):
    """Slurm's own parser says of each option whether it needs a value, or allows one."""
    table = re.search(r'_s_options="([^"]*)"', srun.read_text())[1].split()
    kinds = dict(re.match(r"([^:=]+)([:=]+)", entry).groups() for entry in table)
    listed = set(re.findall(r"(?m)^ +(?:-\w, )?--([\w-]+)", native(user, "srun", "--help")))
    asking = """for name; do
        echo "$name $(srun --$name=1 -Y 2>&1 | head -1) / $(srun -Q --$name 2>&1 | head -1)"
    done"""
    names = sorted(listed - {"help", "usage", "version"})
    assert len(names) > 80 and set(names) <= set(kinds)
    for line in native(user, "sh", "-c", asking, "sh", *names).splitlines():
        if "unrecognized" not in line:
            kind = "=" if "doesn't allow" in line else ":" if "requires an arg" in line else "::"
            # Later releases let some options, such as --pty, have a value too.
            assert kinds[line.split()[0]] in (kind, kind.replace("=", "::")), line


VALUES = st.text("ab -=:'\"$*\\,", max_size=5)
OPTIONS = st.one_of(
    st.sampled_from(["-u", "-uQ", "-K", "-K0", "--exclusive", "--overlap=force", "--pty"]).map(
        lambda word: [word]
    ),
    st.tuples(st.sampled_from(["--comment", "--container-mounts", "--mail-u", "-uA"]), VALUES),
    st.tuples(st.sampled_from(["--comment=", "--wck=", "-Ax", "-upx"]), VALUES).map(
        lambda pair: ["".join(pair)]
    ),
)


@settings(max_examples=20)
@given(st.lists(OPTIONS, max_size=5), st.lists(VALUES, min_size=1, max_size=3))
def test_no_option_or_value_is_taken_for_the_command(srun, options, words):
    argv = ["sh", srun, *(word for option in options for word in option), "printf", "[%s]", *words]
    done = subprocess.run(argv, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
    assert (done.stdout, done.stderr) == ("".join(f"[{word}]" for word in words), "")


@pytest.mark.parametrize("shell", [["dash"], ["busybox", "sh"]])
def test_small_shells_run_it(srun, shell):
    if not shutil.which(shell[0]):
        pytest.skip(f"needs {shell[0]}")
    line = 'read -r word; echo "$word $CUDA_VISIBLE_DEVICES $GPULANE_GPU_UUIDS"; exit $SLURM_PROCID'
    argv = [*shell, srun, "-ln2", "--tres-per-task=gres/gpu=1", "--site=own", "sh", "-c", line]
    variables = environment(srun.parent, SLURM_JOB_GPUS="3,5", GPULANE_GPU_UUIDS="GPU-a,GPU-b")
    done = subprocess.run(argv, input="in\n", capture_output=True, text=True, env=variables)
    assert sorted(done.stdout.splitlines()) == ["0: in 3 GPU-a", "1: in 5 GPU-b"]
    assert done.returncode == 1 and "task 1: Exited with exit code 1" in done.stderr
    assert "ignoring --site=own" in done.stderr


@pytest.mark.parametrize("streams", [">out 2>err", ">out 2>&1"])
def test_ranks_that_copy_files_to_one_file_do_not_write_over_each_other(srun, tmp_path, streams):
    """GNU cat copies within the kernel, where writers that share a position don't take turns."""
    (tmp_path / "part").write_text("row\n")
    rank = "cat $(yes part | head -n 3000); cat $(yes part | head -n 3000) >&2"
    line = f"""{{ echo first; sh "$0" -n4 sh -c '{rank}'; echo last; }} {streams}; cat out err"""
    options = {"cwd": tmp_path, "env": environment(tmp_path), "capture_output": True, "text": True}
    lines = subprocess.run(["sh", "-c", line, srun], **options).stdout.split()
    last = 12001 if "err" in streams else 24001
    assert (lines.count("row"), lines.index("first"), lines.index("last")) == (24000, 0, last)


@pytest.mark.long
def test_a_process_that_a_rank_has_left_does_not_hold_up_the_step(srun, tmp_path):
    rank = "env -i /bin/sleep 600 & echo $! >>left; echo hello"
    try:
        with (tmp_path / "out").open("w") as out:
            argv, streams = ["sh", srun, "-n2", "sh", "-c", rank], {"stdout": out, "stderr": out}
            subprocess.run(argv, cwd=tmp_path, env=environment(tmp_path), timeout=100, **streams)
    finally:
        for pid in (tmp_path / "left").read_text().split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
    assert (tmp_path / "out").read_text() == "hello\n" * 2


@pytest.mark.parametrize(("option", "code"), [("--time=0:30", 143), ("--wait=20", 137)])
def test_a_step_ends_at_its_limit_with_all_that_it_started(tmp_path, option, code):
    # Once the rank has started its child, each look at this clock finds it 20 seconds later.
    clock = tmp_path / "date"
    clock.write_text("#!/bin/sh\n[ ! -s pid ] || echo >>ticks\necho $(($(wc -l <ticks) * 20))\n")
    clock.chmod(0o755)
    rank = "[ $SLURM_PROCID = 0 ] || { sleep 600 & echo $! >pid; wait; }"
    described = away("-n 2", body=f": >ticks; srun {option} sh -c '{rank}'")
    assert run(described, tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}").returncode == code
    until(lambda: not is_alive(int((tmp_path / "pid").read_text())))


@pytest.mark.parametrize(("name", "to_all"), [("USR1", False), ("TERM", False), ("TERM", True)])
def test_each_rank_gets_a_signal_once(srun, tmp_path, name, to_all):
    rank = (
        f"trap 'echo got; left=10' {name}; left=900; echo ready\n"
        "while [ $((left -= 1)) -gt 0 ]; do sleep 0.05; done"
    )
    argv = ["bash", srun, "-n2", "sh", "-c", rank]
    options = {"env": environment(tmp_path), "text": True, "start_new_session": True}
    with subprocess.Popen(argv, stdout=subprocess.PIPE, **options) as process:
        try:
            assert [process.stdout.readline() for _ in "ab"] == ["ready\n"] * 2
            (os.killpg if to_all else os.kill)(process.pid, signal.Signals[f"SIG{name}"])
            assert (process.stdout.read(), process.wait()) == ("got\n" * 2, 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_srun_is_found_from_another_script_and_leaves_no_folder(user, tmp_path):
    user.write("inner.sh", "srun printenv CUDA_VISIBLE_DEVICES\n")
    user.write("job.sbatch", "#!/bin/bash\n#SBATCH -n2 --gpus-per-task=1\nsh inner.sh\n")
    (temporary := tmp_path / "tmp").mkdir()
    result = user.gpulane("run", "job.sbatch", env={"TMPDIR": str(temporary)})
    assert sorted(result.stdout.split()) == ["0", "1"]
    assert not list(temporary.glob("gpulane-*"))


def test_srun_is_found_after_the_script_sets_its_own_path(tmp_path):
    assert run(away("-n 2", body="PATH=/usr/bin:/bin\nsrun echo a"), tmp_path).stdout == "a\na\n"


@pytest.mark.parametrize(("more", "kind"), [("", "file"), ("BASH_ENV=/dev/null", "function")])
def test_srun_is_found_after_a_login_shell_s_profile(user, tmp_path, more, kind):
    (tmp_path / ".bash_profile").write_text(f"PATH=/usr/bin:/bin {more}\n")
    user.write("job.sbatch", "#!/bin/bash -l\n#SBATCH -n1\ntype -t srun; type srun\n")
    printed = user.gpulane("run", "job.sbatch", env={"HOME": str(tmp_path)}).stdout
    assert kind in printed.splitlines() and re.search(r"/gpulane-\d|_gpulane_bin", printed)


def test_mpi_libraries_are_kept_from_calling_on_slurm(tmp_path):
    body = "echo $HYDRA_LAUNCHER $OMPI_MCA_ras"
    assert run(away("-c 2", body=body), tmp_path).stdout == "fork ^slurm\n"
    assert run(away("-n 2", body=body), tmp_path).stdout == "fork\n"
    (tmp_path / "orted").touch(0o755)
    body = "PATH=$PWD:$PATH; srun sh -c 'echo ${SLURM_STEP_ID-none}'"
    assert run(away("-n 1", body=body), tmp_path).stdout == "none\n"
    assert not run(away("-N 2", body="env | grep 'NODELIST\\|HYDRA'"), tmp_path).stdout


def test_the_variables_of_a_job_around_the_submitter_are_dropped(tmp_path):
    described = away("-J a", body="srun sh -c 'echo $SLURM_JOB_ID $SLURM_NTASKS $SLURM_MEM_BIND'")
    outer = {"SLURM_JOB_ID": "99", "SLURM_NTASKS": "8", "SLURM_MEM_BIND": "local"}
    assert run(described, tmp_path, **outer).stdout == "7 1\n"


def test_a_converted_file_leaves_slurm_s_own_variables_and_srun_alone(tmp_path):
    body = "srun echo $SLURM_JOB_ID $SLURM_ARRAY_TASK_ID"
    described = read(convert(sbatch("-n 2 -a 4-5", body=body), "gpulane").text)
    assert run(described, tmp_path).stdout == "70 4\n" * 2
    (tmp_path / "srun").write_text('#!/bin/sh\necho real "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    real = {"SLURM_JOB_ID": "99", "SLURM_ARRAY_TASK_ID": "0"}
    done = run(described, tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}", **real)
    assert done.stdout == "real echo 99 4\n"
