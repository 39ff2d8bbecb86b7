"""What calls and futures do, on this machine. The tests share one Executor where they can."""

import asyncio
import concurrent.futures as futures
import ctypes
import importlib.util
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import gpulane
from gpulane.client.executor import jobs, pool, workers
from tests.harness import is_alive, until


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    root = tmp_path_factory.mktemp("executor")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPULANE_HOME", str(root / "home"))
        patch.setenv("GPULANE_LOCK_DIR", str(root))
        patch.setenv("GPULANE_SIMULATE", "T4:2")
        patch.delenv("GPULANE_TARGET", raising=False)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.chdir(root)
        with gpulane.Client() as client:
            yield client
            client.cancel(*(job.id for job in client.jobs() if not job.has_ended))
            client.stop_queue()


@pytest.fixture(scope="module")
def one(client):
    with gpulane.Executor(gpus=0, max_workers=1) as executor:
        yield executor


@pytest.fixture
def gate(tmp_path):
    """A function that returns its GPU once `gate.open()` has been called."""
    path = tmp_path / "open"

    def gate(*_):
        while not path.exists():
            time.sleep(0.01)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    gate.open = path.touch
    yield gate
    path.touch()


def job_of(executor):
    return executor.submit(lambda: os.environ["GPULANE_JOB"]).result()


def test_each_worker_has_its_own_gpu_and_no_call_waits_behind_a_long_one(client, gate):
    folders = {*Path(client.shared_folder()).glob("executors/*")}
    with gpulane.Executor() as executor:
        assert isinstance(executor, futures.Executor) and executor.max_workers == 2
        long = executor.submit(gate)
        short = [executor.submit(lambda: os.environ["CUDA_VISIBLE_DEVICES"]) for _ in range(20)]
        [gpu] = {future.result() for future in futures.as_completed(short)}
        assert long.running()
        gate.open()
        assert {gpu, long.result()} == {"0", "1"}
    assert [(job.name, job.state) for job in client.jobs()[-2:]] == [("executor", "succeeded")] * 2
    assert {*Path(client.shared_folder()).glob("executors/*")} == folders
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)


def test_calls_in_turn_share_one_process(client):
    with gpulane.Executor() as executor:
        assert len({executor.submit(os.getpid).result() for _ in range(10)}) == 1


def test_a_call_that_is_cancelled_never_runs(one, gate, tmp_path):
    running, waiting = one.submit(gate), one.submit((tmp_path / "ran").touch)
    until(running.running)
    assert (running.cancel(), waiting.cancel()) == (False, True)
    with pytest.raises(futures.TimeoutError):
        running.result(0.01)
    with pytest.raises(futures.TimeoutError):
        next(one.map(abs, [1], timeout=0.01))
    gate.open()
    assert not futures.wait([running, waiting, one.submit(int)]).not_done
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("chunksize", [1, 3, 100])
def test_map_keeps_order_and_raises_at_the_item(one, chunksize):
    assert list(one.map(pow, range(8), [2] * 9, chunksize=chunksize)) == [n * n for n in range(8)]
    values = one.map(lambda n: 6 // n, [1, 2, 3, 6, 0, 1], chunksize=chunksize)
    assert [next(values) for _ in range(4)] == [6, 3, 2, 1]
    with pytest.raises(ZeroDivisionError):
        next(values)


def test_arguments_are_taken_as_they_are_at_submission(one, gate, monkeypatch):
    monkeypatch.setattr(pool, "_HELD_BYTES", 1)
    one.submit(gate)
    data, sums = bytearray(2 << 20), []
    for value in range(3):
        data[0] = value
        sums.append(one.submit(lambda data, fn: data[0] + fn, data, fn=10))
    shelf = one._pool._shelf.name
    assert len(os.listdir(shelf)) == 2
    gate.open()
    assert [future.result() for future in sums] == [10, 11, 12]
    until(lambda: not os.listdir(shelf))


def test_threads_callbacks_and_asyncio(one):
    with futures.ThreadPoolExecutor(8) as threads:
        assert [*threads.map(lambda n: one.submit(abs, -n).result(), range(40))] == [*range(40)]
    second = futures.Future()
    one.submit(abs, -2).add_done_callback(
        lambda f: second.set_result(one.submit(pow, f.result(), 3))
    )
    assert second.result().result() == 8

    async def both():
        loop = asyncio.get_running_loop()
        wrapped = asyncio.wrap_future(one.submit(abs, -1))
        return await asyncio.gather(wrapped, loop.run_in_executor(one, abs, -2))

    assert asyncio.run(both()) == [1, 2]


def test_exceptions_keep_their_class_their_data_and_their_traceback(one):
    class Odd(Exception):
        def __init__(self, code, *, step):
            super().__init__(f"code {code}")
            self.step, self.lock = step, threading.Lock()

    class Missing(FileNotFoundError):
        def __init__(self):
            super().__init__(2, "gone", "a.pt")

    def throw(kind, *args, **keys):
        raise kind(*args, **keys)

    error = one.submit(throw, Odd, 3, step=7).exception()
    assert (type(error), str(error), error.step) == (Odd, "code 3", 7) and "lock" in error.lock
    assert "in throw\n    raise kind(*args, **keys)" in str(error.__cause__)
    error = one.submit(throw, Missing).exception()
    assert (type(error), error.errno, error.filename) == (Missing, 2, "a.pt")
    assert one.submit(sys.exit, 4).exception().code == 4


def test_what_cannot_be_pickled_fails_its_own_call(one, tmp_path):
    assert "pickle" in str(one.submit(id, threading.Lock()).exception())
    assert "result can't be pickled" in str(one.submit(threading.Lock).exception().__cause__)
    (tmp_path / "only_there.py").write_text("class Trouble(Exception): pass")

    def foreign(raises):
        sys.path.append(str(tmp_path))
        trouble = __import__("only_there").Trouble("no such layer")
        if raises:
            raise trouble
        return trouble

    with pytest.raises(gpulane.RemoteError, match=r"only_there\.Trouble: no such layer"):
        one.submit(foreign, True).result()
    with pytest.raises(gpulane.RemoteError, match=r"can't be unpickled here.*only_there"):
        one.submit(foreign, False).result()
    assert "inputs=" in str(one.submit(__import__, "absent").exception().__cause__)


def test_streams_and_forks_are_the_function_s_own(client, one):
    def noisy():
        os.write(1, b"glx1 on the output\n")
        return sys.stdin.read(), bool(os.fork())

    assert one.submit(noisy).result() == ("", True)
    assert b"on the output" in b"".join(chunk.data for chunk in client.logs(job_of(one)))


@pytest.mark.parametrize(
    ("death", "said"),
    [
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: ctypes.string_at(0), "killed by SIGSEGV(.|\n)*Segmentation fault"),
    ],
)
def test_a_crash_fails_one_call_and_takes_its_processes_along(one, tmp_path, death, said):
    def crash():
        if not (pid := os.fork()):
            time.sleep(600)
        with open(tmp_path / "runs", "a") as runs:
            print(pid, file=runs)
        death()

    job, crashed, after = (
        job_of(one),
        one.submit(crash),
        one.submit(lambda: os.environ["GPULANE_JOB"]),
    )
    with pytest.raises(gpulane.WorkerFailed, match=said) as raised:
        crashed.result()
    assert raised.value.job == job == after.result()
    [pid] = (tmp_path / "runs").read_text().split()
    until(lambda: not is_alive(pid))


@pytest.mark.long
def test_a_worker_that_is_killed_or_cancelled_is_replaced(client, one, gate):
    job, child = job_of(one), one.submit(os.getpid).result()
    killed = one.submit(lambda: os.kill(os.getppid(), signal.SIGKILL) or time.sleep(600))
    after = one.submit(abs, -1)
    assert killed.exception().job == job and after.result() == 1
    until(lambda: not is_alive(child))
    os.kill(one.submit(os.getppid).result(), signal.SIGKILL)  # while it is idle
    job = job_of(one)
    cancelled = one.submit(lambda: print("begun") or gate())
    until(lambda: any(b"begun" in chunk.data for chunk in client.logs(job)))
    client.cancel(job)
    assert "the job was cancelled" in str(cancelled.exception()) and job_of(one) != job


def test_a_new_process_after_so_many_calls_and_a_new_worker_after_a_rest(client, tmp_path):
    with gpulane.Executor(max_workers=1, max_tasks_per_child=2, idle_timeout=0.2) as executor:
        pids = list(executor.map(lambda _: os.getpid(), range(4)))
        assert pids[0] == pids[1] != pids[2] == pids[3]
        job = job_of(executor)
        assert client.wait(job).state == "succeeded"
        assert job_of(executor) != job


def test_a_queued_worker_holds_up_nothing_and_leaves_no_job(client, gate):
    holder = client.submit(command="sleep 600")
    executor = gpulane.Executor()
    running, waiting = executor.submit(gate), executor.submit(int)
    until(lambda: running.running() and len(client.find_jobs(start=holder, reverse=True)) == 3)
    executor.shutdown(wait=False, cancel_futures=True)
    assert waiting.cancelled()
    until(lambda: len(client.find_jobs(start=holder, reverse=True)) == 2)
    gate.open()
    executor.shutdown()
    client.cancel(holder)
    states = [job.state for job in client.find_jobs(start=holder, reverse=True)]
    assert running.result() and states == ["cancelled", "succeeded"]


@pytest.mark.long
def test_the_time_limit_is_each_call_s(client):
    def exit_when_told():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        time.sleep(600)

    with gpulane.Executor(max_workers=1, time="3s") as executor:
        job = job_of(executor)
        with pytest.raises(gpulane.WorkerFailed, match="time limit of 3 s"):
            executor.submit(time.sleep, 600).result()
        assert "time limit of 3 s" in str(executor.submit(exit_when_told).exception())
        assert job_of(executor) == job


@pytest.mark.parametrize(
    ("left_s", "call_s", "expected_s"),
    [(60, None, 30), (600, None, 120), (14_400, None, 1440), (14_400, 600, 13_800)],
)
def test_how_long_a_worker_on_a_cluster_takes_calls(left_s, call_s, expected_s):
    assert workers.serving_s(left_s, call_s) == expected_s


def test_a_site_that_takes_only_one_job_still_runs_all_calls(client, monkeypatch):
    holder, asked = client.submit(command="sleep 600", gpus=2), []

    def submit(*arguments, real=jobs.WorkerJobs.submit):
        asked.append(arguments)
        if asked[1:]:
            raise gpulane.Refused("too many jobs")
        return real(*arguments)

    monkeypatch.setattr(jobs.WorkerJobs, "submit", submit)
    with gpulane.Executor(max_workers=4) as executor:
        executor._pool.submitting.acquire()
        values = executor.map(abs, range(9))
        executor._pool.submitting.release()
        until(lambda: len(asked) == 4)
        client.cancel(holder)
        assert list(values) == [*range(9)]


@pytest.mark.long
def test_a_job_for_one_call_never_runs_it_again(client, tmp_path):
    def crash():
        with open(tmp_path / "runs", "a") as runs:
            runs.write("once")
        os._exit(3)

    with gpulane.Executor(max_workers=1) as executor:
        executor._pool.jobs.way = "once"
        job = executor.submit(crash).exception().job
        assert executor.submit(abs, -1).result() == 1
    assert client.wait(client.retry(job).id).exit_code == 1
    assert (tmp_path / "runs").read_text() == "once"


def test_a_module_that_was_loaded_from_a_path_travels_whole(one, tmp_path, monkeypatch):
    (tmp_path / "settings.py").write_text("class Rate: value = 3\ndef rate(): return Rate()")
    spec = importlib.util.spec_from_file_location("loaded_settings", tmp_path / "settings.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert type(one.submit(module.rate).result()) is module.Rate


@pytest.mark.long
def test_inputs_outputs_and_setup(client):
    Path("corpus.txt").write_text("text")
    keys = {"inputs": ["corpus.txt"], "outputs": ["model"], "setup": "export MODE=fast"}
    with gpulane.Executor(max_workers=1, **keys) as executor:
        assert executor.submit(os.listdir).result() == ["corpus.txt"]
        executor.submit(lambda: Path("model").write_text(os.environ["MODE"]))
    assert Path("model").read_text() == "fast"


@pytest.mark.parametrize(
    ("keys", "error", "said"),
    [
        ({"command": "true"}, gpulane.BadInput, "takes no 'command'"),
        ({"retries": 1}, gpulane.BadInput, "never runs a call twice"),
        ({"gpu": 1}, gpulane.BadInput, "Did you mean 'gpus'"),
        ({"nodes": 2}, gpulane.BadInput, "one node"),
        ({"inputs": ["absent"]}, gpulane.BadInput, "doesn't exist"),
        ({"call_time": "1m"}, gpulane.BadInput, "needs a 'time'"),
        ({"on": "nowhere"}, gpulane.BadInput, "nowhere"),
        ({"on": 4}, TypeError, "max_workers=4"),
        ({"initializer": print}, gpulane.BadInput, "functools.cache"),
        ({"max_workers": 0}, ValueError, "greater than 0"),
    ],
)
def test_bad_arguments_fail_at_once(client, keys, error, said):
    with pytest.raises(error, match=said):
        gpulane.Executor(**keys)


@pytest.mark.long
def test_workers_that_cannot_start_fail_the_calls(client, tmp_path):
    other = tmp_path / "python3"
    other.write_text(
        f'#!/bin/sh\ncode=$2; shift 2\nexec {sys.executable} -c "import sys\n'
        "sys.implementation.cache_tag = 'cpython-38'; sys.version = '3.8.10'\n$code\" \"$@\"\n"
    )
    other.chmod(0o755)
    own = "{}.{}".format(*sys.version_info)
    for keys, said in (
        ({"setup": "echo no such module >&2; false"}, "no such module"),
        ({"setup": f"PATH={tmp_path}:$PATH"}, f"has Python 3.8.10 .* has Python {own}\n.*image="),
        ({"setup": "PATH=/absent"}, "no Python on this worker's PATH"),
        ({"gpus": 3}, "needs 3"),
    ):
        before = len(client.jobs())
        with gpulane.Executor(max_workers=2, **keys) as executor:
            for future in [executor.submit(int) for _ in range(5)]:
                with pytest.raises(gpulane.GpulaneError, match=said):
                    future.result()
        assert len(client.jobs()) <= before + 10
