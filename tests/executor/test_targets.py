"""An Executor on each real target."""

import signal
import subprocess

import pytest

from tests.contract.conftest import site  # noqa: F401
from tests.harness import until
from tests.mac.pretend import make_a_mac

HELPERS = "class Diverged(Exception): pass\ndef fail(): raise Diverged('loss is nan')"
EVERYWHERE = """
    import helpers
    def where():
        print("from a call")
        return os.environ["GPULANE_JOB"], os.getpid(), os.environ["GPULANE_GPU_UUIDS"]

    with gpulane.Executor(max_workers=1, native=limit) as executor:
        first, failed, died = map(executor.submit, [where, helpers.fail, lambda: os._exit(3)])
        assert first.result()[2].startswith("GPU-")
        assert type(failed.exception()) is helpers.Diverged
        assert "raise Diverged" in str(failed.exception().__cause__)
        assert type(died.exception()) is gpulane.WorkerFailed and "code 3" in str(died.exception())
        if stays:
            assert executor.submit(where).result() == executor.submit(where).result()
            assert executor.submit(where).result()[0] == first.result()[0]
            assert executor._pool.jobs.usable_s("1") == (7200 if limit else None)
            data = os.urandom(3 << 20)
            assert executor.submit(bytes, data).result() == data
    assert states() == (["succeeded"] if stays else ["succeeded", "succeeded", "failed"])
"""
NOTING = """
    def note(name, seconds=0):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with open(name, "a") as file:
            print(os.environ["GPULANE_JOB"], file=file)
        time.sleep(seconds)
        return os.environ["GPULANE_JOB"]
"""
LIMITS = {"slurm": ["--time=120"], "gridengine": ["-l h_rt=2:00:00"]}  # as if they were the site's
CUT = 'for s in /tmp/gpulane-ssh-$(id -u)/*; do ssh -S "$s" -O exit "$TEST_SSH"; done'


def over_ssh(user):
    user.gpulane("targets", "add", "hpc", "--scheduler", "slurm", "--ssh", user.bed.env["TEST_SSH"])
    user.env["GPULANE_TARGET"] = "hpc"


@pytest.mark.long
def test_calls_errors_and_crashes(site, program):  # noqa: F811
    if site.env["GPULANE_TARGET"] in ("hpc", "box", "kubernetes"):
        make_a_mac(site)
    site.write("helpers.py", HELPERS)
    limit = {name: words for name, words in LIMITS.items() if name == site.scheduler} or None
    program(f"    stays, limit = {site.scheduler != 'dirac'}, {limit}{EVERYWHERE}")
    assert "from a call" in site.gpulane("logs", "1").stdout
    assert site.json("files", "1") == [] and not list(site.home.glob("executors/*"))


@pytest.mark.pool("slurm")
def test_a_worker_that_the_scheduler_ends_fails_only_its_own_call(user, program):
    program(f"""{NOTING}
    with gpulane.Executor(max_workers=1) as executor, gpulane.Client() as client:
        doomed, after = executor.submit(note, "runs", 600), executor.submit(note, "after")
        until(lambda: os.path.exists("runs"))
        os.system(f"scancel {{client.status(1).native_id}}")
        assert doomed.exception().job == "1" and "cancelled" in str(doomed.exception())
        assert after.result() == "2"
        pid = executor.submit(os.getppid).result()
        killing = f"(until [ -e idle ]; do sleep 0.1; done; kill -9 {{pid}}; touch killed)"
        executor.submit(os.system, f"setsid sh -c '{{killing}}' &").result()
        open("idle", "w").close()
        until(lambda: os.path.exists("killed"))
        assert executor.submit(note, "last").result() == "3"
    """)
    assert (user.read("runs"), user.read("last")) == ("1\n", "3\n")


@pytest.mark.pool("slurm")
def test_an_old_worker_takes_no_call_and_a_container_s_works(user, program):
    program(f"""{NOTING}
    keys = {{"time": "10m", "call_time": "9m59s", "image": os.environ["TEST_IMAGE"]}}
    with gpulane.Executor(max_workers=1, **keys) as executor:
        assert list(executor.map(note, "ab", [1.1, 0])) == ["1", "2"]
    assert states() == ["succeeded"] * 2
    """)


@pytest.mark.pool("slurm")
def test_a_broken_connection_loses_nothing_and_a_silent_client_its_workers(user, start):
    over_ssh(user)
    process = start(
        f"""
    def count():
        time.sleep(2)
        sys.runs = getattr(sys, "runs", 0) + 1
        return sys.runs

    executor = gpulane.Executor(max_workers=1, client_timeout=15)
    assert executor.submit(abs, -1).result() == 1
    futures = [executor.submit(count) for _ in range(2)]
    until(lambda: futures[0].running() or futures[0].done())
    os.system({CUT!r})
    assert [future.result() for future in futures] == [1, 2]
    last = executor.submit(lambda: print("begun") or time.sleep(600))
    print("asleep")
    sys.stdin.readline()
    assert "Executor has gone" in str(last.exception()), last.exception()
    assert executor.submit(abs, -2).result() == 2
    """,
        stdin=subprocess.PIPE,
    )
    assert process.stdout.readline() == "asleep\n", process.communicate()
    user.until_output("1", "begun")
    process.send_signal(signal.SIGSTOP)
    until(lambda: user.status("1")["state"] == "failed")
    process.send_signal(signal.SIGCONT)
    assert process.communicate("\n") and process.returncode == 0


@pytest.mark.pool("htcondor")
def test_where_the_way_in_is_closed_each_call_is_a_job(user, program):
    with user.bed.pool.configured("ENABLE_SSH_TO_JOB = false\n"):
        _, errors = program("""
        with gpulane.Executor(max_workers=1) as executor:
            assert executor.submit(abs, -1).result() == 1
        """)
    assert "each call will be a job of its own" in errors
