"""Whole programs that use an Executor on this machine, and how they end."""

import signal

import pytest

from tests.harness import PATIENCE_S, is_alive, until

pytestmark = pytest.mark.long
BUSY = """
    def work():
        open("pid", "w").write(str(os.getpid()))
        os.rename("pid", "begun")
        time.sleep(600)

    executor = gpulane.Executor(gpus=4, max_workers=2)
    futures = [executor.submit(work) for _ in range(3)]
"""


def test_a_script_s_own_classes_globals_and_modules(user, program):
    user.write("helpers.py", "def triple(n): return 3 * n")
    program("""
    import dataclasses, enum, functools, inspect, multiprocessing, pickle, helpers
    SCALE, MODEL = 2, None

    class Mode(enum.Enum):
        FAST = 1

    @dataclasses.dataclass
    class Score:
        value: int
        mode: Mode = Mode.FAST
        def scaled(self):
            return self.value * SCALE

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    def load():
        global MODEL
        MODEL = MODEL or os.urandom(8)
        return MODEL

    def in_a_pool(method):
        with multiprocessing.get_context(method).Pool(1) as processes:
            return processes.map(helpers.triple, [1, 2])

    def square(n):
        return n * n

    def checkpoint(score):
        with multiprocessing.get_context("fork").Pool(1) as processes:
            return pickle.dumps((score, processes.map(square, [3]), processes.map(fibonacci, [9])))

    with gpulane.Executor() as executor:
        call = lambda *args: executor.submit(*args).result()
        score = call(lambda score: Score(score.scaled()), Score(2))
        SCALE = 10
        assert score == Score(4) and score.mode is Mode.FAST and score.scaled() == 40
        assert call(lambda: fibonacci(80)) == fibonacci(80)
        assert call(load) == call(load)
        for _ in range(2):
            assert pickle.loads(call(checkpoint, Score(1))) == (Score(1), [9], [34])
            assert call(square, 2) == 4
        assert call(in_a_pool, "fork") == call(in_a_pool, "spawn") == [3, 6]
        assert call(lambda: (os.getcwd(), sys.executable)) == (os.getcwd(), sys.executable)
        assert call(lambda: inspect.getsource(load)) == inspect.getsource(load)
        assert call(lambda data: data[::-1], bytes(200 << 20) + b"x")[:2] == b"x\\0"
        if not (pid := os.fork()):
            sys.exit()
        os.waitpid(pid, 0)
        assert call(abs, -1) == 1
    """)


def test_a_program_s_end_waits_for_its_calls(user, program):
    program("""
    executor = gpulane.Executor(max_workers=1)
    for name in "ab":
        executor.submit(lambda: open(name, "w").close())
    """)
    assert user.read("a") == user.read("b") == ""
    assert [job["state"] for job in user.json("status")] == ["succeeded"]


@pytest.mark.parametrize(
    ("ending", "number"),
    [
        ("with executor: futures[0].result()", signal.SIGINT),
        ("executor.shutdown()", signal.SIGINT),
        ("futures[0].result()", signal.SIGINT),
        ("os.fork() or (os.closerange(0, 3), time.sleep(30), os._exit(0)); time.sleep(600)", 9),
    ],
)
def test_no_worker_outlives_an_interrupted_or_killed_program(user, start, ending, number):
    process = start(f"{BUSY}\n    until(lambda: len(states()) == 2)\n    print()\n    {ending}")
    process.stdout.readline()
    until((user.folder / "begun").exists)
    pid = user.read("begun")
    process.send_signal(number)
    assert process.wait(PATIENCE_S) != 0
    until(lambda: not is_alive(pid))
    until(lambda: not {job["state"] for job in user.json("status")} & {"pending", "running"})
    assert user.read("begun") == pid and not list(user.home.glob("executors/*"))
