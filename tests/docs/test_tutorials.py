"""A newcomer follows each tutorial word for word, on a real Slurm and with nothing installed."""

import hashlib
import os
import re
import shutil
import signal
import sys

import pytest

from testbed import index
from testbed.admin import RESTART
from testbed.batch import CARDS
from testbed.hosts import describe_gpus
from testbed.install import cached, call
from tests.docs.reader import ROOT, Reader, first_missing, steps_of
from tests.harness import PROGRAMS, until
from tests.lightning.environment import TORCH
from tests.targets.batch.pools import hurrying, native

pytestmark = pytest.mark.timeout(900)

PREEMPTING = (
    "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\nKillWait=60\n"
    "PartitionName=urgent Nodes=ALL PriorityTier=9 Hidden=YES"
)
EPILOG = "/usr/local/sbin/epilog.sh"
OWN_SETTINGS = f"Epilog={EPILOG}\nPartitionName=lab Nodes=gpu2 AllowAccounts=lab MaxTime=7-0"
# The losses and weights depend on the CPU, and the step at which a run is stopped on its speed.
TRAINING = (
    r"(?<=loss )[\d.]+",
    r"[\d.e-]+(?= +600$)",
    r"\d+% right, weights \w{16}",
    r"(?<=step )[1-9]\d*",
)
HOURS = (r"(?<=  )\d\.\d+(?= )",)
BROWSE = """
import sys, urllib.request as web
browser = web.build_opener(web.HTTPCookieProcessor, web.ProxyHandler({}))
print(browser.open(sys.argv[1]).read().decode())
"""


def downloaded(name, *requirements):
    """The wheels that these requirements need, from the testbed's cache."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", *requirements, "--dest"]
    return cached(name, lambda folder: call([*download, folder])).glob("*.whl")


def publish_working_tree(folder):
    """Make a git repository of the checkout as it is, with its uncommitted changes."""
    listed = call(
        ["git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    )
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message=All"]):
        call([*git, *words])


@pytest.fixture
def newcomer(user):
    """A user with Python, a package index and the pages' variables, but no gpulane or uv."""
    wheels, repository = user.folder.parent / "wheels", user.folder.parent / "repository"
    publish_working_tree(repository)
    index.add_uv(wheels)
    needs = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    for wheel in {
        each.name: each
        for each in (
            *downloaded(TORCH.replace("==", "-wheels-"), TORCH, "numpy"),
            *downloaded(f"gpulane-wheels-{needs}", f"{repository}[web]", "hatchling"),
        )
    }.values():
        (wheels / wheel.name).symlink_to(wheel)

    path = [each for each in user.env["PATH"].split(":") if each != PROGRAMS]
    user.env |= {name: None for name in os.environ if name.startswith(("PIP_", "UV_"))}
    with index.serving(user.popen, wheels) as address:
        user.env |= {
            "PATH": ":".join([f"{sys.base_prefix}/bin", *path]),
            "GPULANE_TARGET": None,
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": address,
            "REPOSITORY": repository.as_uri(),
            "LOGIN": user.bed.env["TEST_SSH"],
        }
        yield user


def read_until(process, words):
    """The output up to the end of the first line that holds these words."""
    output = ""
    while words not in output:
        line = process.stdout.readline()
        assert line, f"it ended without {words!r}:\n{output}"
        output += line
    return output


def steps_resumed_from(user):
    log = user.gpulane("logs", "last").stdout
    return [int(step) for step in re.findall(r"from step (\d+) on 2 x cpu", log)]


def weights_in(output):
    return re.search(r"(9\d|100)% right, weights \w{16}", output)[0]


@pytest.mark.pool("slurm", config=PREEMPTING)
def test_a_researcher_trains_through_two_time_limits_and_a_preemption(newcomer):
    user, hurry = newcomer, hurrying(newcomer)
    reader = Reader(user, "docs/tutorial.md", TRAINING)
    reader.follow_until("gpulane run job.yaml")
    uninterrupted = weights_in(reader.run())
    reader.follow_until("--lr -1")
    reader.run(code=1)
    reader.follow_until("gpulane logs")
    assert (user.folder / "spirals/gpulane-out/3/2/weights.pt").exists()
    user.write("spirals/src/spirals/__init__.py", "raise SystemExit('an edit has reached the job')")
    for _ in ("logs", "exec", "status"):
        reader.repeat(meanwhile=hurry)

    until(lambda: hurry() or len(steps_resumed_from(user)) >= 3, "a second time limit")
    native(user, "srun", "-p", "urgent", "-w", "gpu1", "--exclusive", "--gres=gpu:2", "true")
    while (restarts := native(user, "squeue", "-hO", "RestartCnt")) != "":
        until(lambda: hurry() or native(user, "squeue", "-hO", "RestartCnt") != restarts)
    reader.follow_until("gpulane logs")
    assert weights_in(reader.run()) == uninterrupted
    ends = [attempt["exit_code"] for attempt in user.status("last")["tasks"][0]["attempts"]]
    assert ends.count(None) == 1 and ends.count(124) >= 2 and ends[-1] == 0, ends
    steps = steps_resumed_from(user)
    assert len(set(steps)) >= 4 and steps == sorted(steps), steps

    reader.follow_until("gpulane ui")
    console = reader.start()
    said = read_until(console, "?token=")
    jobs_page = said.split()[-1].replace("/?token=", "/jobs?token=")
    assert "spirals" in native(user, sys.executable, "-c", BROWSE, jobs_page)
    os.killpg(console.pid, signal.SIGINT)
    reader.finish(console, already_read=said)

    reader.follow_to_the_end()
    assert (user.folder / "spirals/checkpoint.pt").exists()
    for cache in (user.home / "cache", user.bed.pool.remote_home / ".gpulane/cache"):
        assert user.bed.admin(["find", cache, "-name", "torchrun"]) == ""


@pytest.mark.pool("slurm", suite="trixie", mig=True, config=OWN_SETTINGS)
def test_an_admin_adopts_a_cluster_with_a_running_job(newcomer):
    user, bed = newcomer, newcomer.bed
    bed.write(EPILOG, "#!/bin/sh\ntouch /run/epilog-ran\n", 0o755)
    bed.write(
        "/usr/local/sbin/systemctl", f'#!/bin/sh\n[ "$1" = restart ] && {RESTART} "$2"', 0o755
    )
    settings = bed.admin("grep -r '' /etc/slurm | sort")

    def as_visitor(command):
        return ["ssh", bed.env["TEST_SSH"], command]

    loop = "echo up; until [ -e end ]; do sleep 0.1; done; echo finished"
    job = user.popen(as_visitor(f"srun -J resnet -w gpu1 --gres=gpu:1 sh -c '{loop}'"))
    read_until(job, "up")

    reader = Reader(user, "docs/tutorial-admin.md", HOURS)
    reader.follow_until("cluster apply")
    assert bed.admin("grep -r '' /etc/slurm | sort") == settings
    apply = reader.start()
    said = read_until(apply, "gpu1: waiting until it is idle")
    native(user, *as_visitor("touch end"))
    reader.finish(apply, already_read=said)
    assert (job.stdout.read(), job.wait()) == ("finished\n", 0)

    reader.follow_until("node list")
    reader.run()
    bed.admin("rm -f /run/epilog-ran", host="gpu2")
    describe_gpus(bed, "gpu2", CARDS["gpu2"], "wrong-result")
    user.popen(as_visitor("sbatch -w gpu2 --gres=gpu:2 --wrap true")).wait()
    reader.repeat(meanwhile=lambda: None)
    reader.run(code=1)
    until(lambda: "epilog-ran" in bed.admin("ls /run", host="gpu2"), "the site's own epilog")
    describe_gpus(bed, "gpu2", CARDS["gpu2"])

    reader.follow_to_the_end()
    assert bed.admin("grep -r '' /etc/slurm | sort") == settings
    assert set(native(user, "sinfo", "-hNo", "%t").split()) == {"idle"}


@pytest.mark.parametrize("page", ["tutorial.md", "tutorial-admin.md"])
def test_each_block_of_a_tutorial_is_one_that_is_checked(page):
    text = (ROOT / "docs" / page).read_text()
    assert len(steps_of(text)) == len(re.findall(r"(?m)^\s*\$ ", text))


def test_a_block_that_nothing_would_check_is_refused():
    with pytest.raises(AssertionError, match="nothing checks"):
        steps_of("```sh\ngpulane status\n```\n")


@pytest.mark.parametrize(
    ("shown", "missing"),
    [
        (["job 1  failed", "loss 0.7", "See ...'."], None),
        (["loss 0.7", "job 1 failed"], "job 1 failed"),
        (["job 2 failed"], "job 2 failed"),
        (["job 1"], "job 1"),
        (["loss none"], "loss none"),
    ],
)
def test_shown_output_must_be_whole_lines_in_their_order(shown, missing):
    output = "job 1 failed\nnoise\nloss 0.25\nSee 'why'.\n"
    assert first_missing(shown, output, [r"\d\.\d+"]) == missing
