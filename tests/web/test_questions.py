import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from gpulane.errors import Unreachable
from gpulane.schedulers.local.target import LocalTarget
from gpulane.web.console import Console
from gpulane.web.pages.job import _why
from gpulane.web.questions import Question, Questions
from tests.harness import PATIENCE_S, until

FOR_GOOD = float("inf")


@pytest.fixture
def questions():
    return Questions()


@pytest.fixture
def hung_cluster(user):
    """A target named `hung`, whose API server takes requests and answers none until released."""
    asked, release = [], threading.Event()

    class Hanging(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            release.wait(PATIENCE_S)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hanging) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": address}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        path = user.write("kubeconfig", json.dumps(config))
        entry = {"hung": {"scheduler": "kubernetes", "kubeconfig": str(path)}}
        user.home.mkdir(exist_ok=True)
        (user.home / "targets.yaml").write_text(json.dumps({"targets": entry}))
        yield asked, release
        release.set()
        server.shutdown()


def test_a_hung_target_marks_its_own_panel_and_is_asked_once(hung_cluster, user, console):
    asked, release = hung_cluster
    assert "4 of 4 free" in console.until("/", "hung is slow to answer").text
    with ThreadPoolExecutor(8) as tabs:
        pages = list(tabs.map(console.get, ["/", "/jobs"] * 16))
    assert {page.status for page in pages} == {200}
    assert len(asked) == 1
    console.post("/jobs/new", {"command": "echo still here"})
    assert "Standard output · its last part still here" in console.until("/jobs/1", "End of").text
    release.set()
    assert "4 of 4 free" in console.until("/", "hung: Kubernetes at http://127.0.0.1").text


def test_a_submission_to_a_hung_target_holds_up_no_page_and_no_exit(hung_cluster, console):
    asked, _ = hung_cluster
    form = {"on": "hung", "command": "true", "image": "busybox"}
    with ThreadPoolExecutor(1) as tab:
        tab.submit(console.post, "/jobs/new", form)
        until(lambda: asked)
        assert "No jobs yet" in console.get("/jobs").text
        console.process.terminate()
        assert console.process.wait(PATIENCE_S) == 0
    assert "Traceback" not in console.process.errors.read_text()


def test_an_answer_is_shared_until_it_is_old_or_expired(questions):
    counter = iter(range(100))

    def ask(fresh_s):
        return questions.ask("line", "key", lambda: next(counter), fresh_s).answer(PATIENCE_S).value

    assert [ask(FOR_GOOD), ask(FOR_GOOD), ask(0), ask(FOR_GOOD)] == [0, 0, 1, 1]
    questions.expire("another line")
    assert ask(FOR_GOOD) == 1
    questions.expire("line")
    assert ask(FOR_GOOD) == 2


def test_a_fault_keeps_the_last_value_and_the_line(questions):
    questions.ask("line", "key", lambda: "known", 0).answer(PATIENCE_S)
    answer = questions.ask("line", "key", lambda: 1 / 0, 0).answer(PATIENCE_S)
    assert answer.value == "known" and "ZeroDivisionError" in answer.error.message
    assert questions.ask("line", "other", lambda: "alive", 0).answer(PATIENCE_S).value == "alive"


def test_a_target_that_takes_seconds_rests_between_questions(monkeypatch):
    question, waits = Question(lambda: None), []
    question.answered = 0
    for took in (0.9, 4, 100):
        with monkeypatch.context() as patch:
            clock = SimpleNamespace(monotonic=iter([0, took]).__next__, time=float)
            patch.setattr("gpulane.web.questions.time", clock)
            question.put()
        waits.append(next(now for now in range(999) if question.is_due(now, fresh_s=5)))
    assert waits == [5, 8, 30]


def test_a_silent_target_is_asked_ever_more_rarely():
    question, waits = Question(None), []
    question.answered = 0
    for _ in range(7):
        question.fail(Unreachable("no answer"))
        waits.append(next(now for now in range(999) if question.is_due(now, fresh_s=1)))
    assert waits == [5, 10, 20, 40, 80, 120, 120]


def test_an_answer_from_an_earlier_visit_is_not_current_while_it_is_asked_again(questions):
    release = threading.Event()

    def ask_after(seconds):
        questions.ask("line", "key", lambda: "then", FOR_GOOD).answer(PATIENCE_S)
        questions.ask("line", "key", None, FOR_GOOD).answered -= seconds
        release.clear()
        question = questions.ask("line", "key", lambda: release.wait(PATIENCE_S), 5)
        meanwhile = question.answer(0)
        release.set()
        assert question.answer(PATIENCE_S).is_current
        return meanwhile

    assert not ask_after(6).is_old
    meanwhile = ask_after(3600)
    assert meanwhile.value and meanwhile.is_old and not meanwhile.is_current


def test_why_a_job_failed_is_asked_again_only_while_its_target_is_silent(user, monkeypatch):
    job = user.submit("--", "false")
    user.until_state(job, "failed")
    answers = [Unreachable("no answer"), ["its node had rebooted"]]
    monkeypatch.setenv("GPULANE_HOME", str(user.home))
    monkeypatch.setattr(LocalTarget, "explain", Mock(side_effect=answers))
    console = Console("local")
    visit = SimpleNamespace(console=console, client=console.client)

    def reasons_much_later():
        question = _why(visit, console.client.status(job, refresh=False))
        reasons = question.answer(PATIENCE_S).value.reasons
        question.answered -= 3600
        return reasons

    with console.client:
        assert "local can't be asked for more: no answer" in reasons_much_later()
        assert "its node had rebooted" in reasons_much_later()
        assert "its node had rebooted" in reasons_much_later()
    assert LocalTarget.explain.call_count == 2
