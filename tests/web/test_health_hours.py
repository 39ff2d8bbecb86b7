"""Health's GPU hours: the command's figures, as a chart and as tables."""

import re
import shlex
import threading
import time
from datetime import date, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane import Client
from gpulane.client.usage.report import UsageRow
from gpulane.errors import Refused
from gpulane.web.console import Console
from gpulane.web.hours import HoursChart, HoursChoice
from tests.client.test_usage import HOUR, NOON, stored
from tests.harness import PATIENCE_S
from tests.web.figures import command_figures, page_figures


def hours_ago(*hours):
    """Moments as `stored` takes them."""
    return tuple((time.time() - NOON) / HOUR - each for each in hours)


def store_some_days(home):
    two = ("GPU-1", "GPU-2")
    stored(
        home, "long", {"hours": hours_ago(100, 30), "gpus": two, "mean_gpu_use": 80}, target="local"
    )
    stored(home, "unmeasured", {"hours": hours_ago(60, 50)}, target="local")
    stored(home, "pretend", {"hours": hours_ago(52, 40)}, target="local", simulated=True)
    stored(home, "old", {"hours": hours_ago(500, 490), "mean_gpu_use": 5}, target="local")
    stored(home, "elsewhere", {"hours": hours_ago(9, 2)}, target="gone")


def test_the_figures_are_those_of_the_command_that_the_page_names(user, console):
    store_some_days(user.home)
    for query, total in [({"days": 7}, "150.0"), ({}, "160.0"), ({"on": "*"}, "167.0")]:
        page = console.until("/health", "Added up", **query)
        words = shlex.split(re.search("as by gpulane (.*) Add up again", page.text)[1])
        assert page_figures(page, "day") == command_figures(user, *words)
        assert page_figures(page, "user") == command_figures(user, *words, "--by", "user")
        assert re.search(rf"GPU hours since \S+ {total} ", page.text)
        assert re.search(r"Simulated GPU hours since \S+ 12.0 ", page.text)
        assert "local: from the job store, which has only your own jobs" in page.text
    for wrong in ({"days": 8}, {"days": "x"}, {"on": "nowhere"}):
        assert console.get("/health", **wrong).status == 404


def test_hours_are_added_up_again_on_request(user, console):
    console.until("/health", "No GPU hours since", on="*")
    store_some_days(user.home)
    assert "No GPU hours since" in console.get("/health", on="*").text
    console.post("/health/hours?on=*")
    console.until("/health", "167.0", on="*")


def test_slow_accounts_hold_up_nothing_and_failing_ones_are_asked_rarely(tmp_path, monkeypatch):
    release, asked = threading.Event(), []

    def refuse_at_last(*_, **terms):
        asked.append(terms["by"])
        release.wait(PATIENCE_S)
        raise Refused("the accounts are closed")

    monkeypatch.setenv("GPULANE_HOME", str(tmp_path))
    monkeypatch.setattr(Client, "usage_reports", refuse_at_last)
    console, choice = Console("local"), HoursChoice("hpc")
    with console.client:
        question = console.hours(choice)
        assert console.ask("hpc", "other", lambda: "alive").answer(PATIENCE_S).value == "alive"
        assert console.hours(choice).answer(0).is_awaited
        release.set()
        assert question.answer(PATIENCE_S).error.message == "the accounts are closed"
        question.answered -= 100
        console.hours(choice).answer(PATIENCE_S)
        assert len(asked) == 1


@settings(max_examples=60)
@given(
    st.dictionaries(
        st.tuples(st.integers(0, 29), st.booleans()),
        st.tuples(st.floats(1e-9, 1e6), st.floats(0, 1), st.integers(0, 100)),
        min_size=1,
    )
)
def test_each_bar_is_as_high_as_its_day_on_the_scale(days):
    first = date(2026, 3, 15)
    rows = [
        UsageRow(str(first + timedelta(day)), hours, use, hours * measured, simulated)
        for (day, simulated), (hours, measured, use) in sorted(days.items())
    ]
    chart = HoursChart(rows, first, first + timedelta(29))
    top = float(chart.scale[-1][1].replace(",", ""))
    assert len(chart.scale) <= 5 and len(chart.bars) == len({day for day, _ in days})
    for bar in chart.bars:
        hours = sum(row.gpu_hours for row in bar.rows)
        assert sum(part.height for part in bar.parts) * top / 100 == pytest.approx(hours)
        assert bar.parts[-1].y > -1e-6
        assert first + timedelta(int(bar.x * 30 / 100)) == date.fromisoformat(bar.rows[0].name)
