import re
import signal
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import testbed
from tests import plug_in
from tests.harness import User

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")
# Hypothesis also draws on the constants of whichever modules are loaded, so a seed alone would
# give each worker other examples on each run.
providers._get_local_constants = providers.Constants

# About how many usual tests one in these folders lasts.
_SLOW_FOLDERS = {"docs": 25, "training": 12, "cluster": 3, "dirac": 3, "kubernetes": 3}


def _pool_of(item):
    marker = item.get_closest_marker("pool")
    options = sorted(marker.kwargs.items()) if marker else ()
    return "+".join([*marker.args, *(f"{k}={v}" for k, v in options)]) if marker else ""


def _group_of(item):
    if marker := item.get_closest_marker("xdist_group"):
        return marker.args[0]
    pool = _pool_of(item)
    # On one worker, the plain Kubernetes pool's tests would outlast all the others.
    half = "+own" if pool == "kubernetes" == item.path.parent.name else ""
    return re.sub(r"\W+", "-", pool + half)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each pool's tests together, and on one worker, so that it starts once.

    The longest groups go first, so that none is left running alone at the end.
    """
    lengths = Counter()
    for item in items:
        if _pool_of(item):
            item.add_marker(pytest.mark.testbed)
            item.add_marker(pytest.mark.xdist_group(_group_of(item)))
        if group := _group_of(item):
            lengths[group] += _SLOW_FOLDERS.get(item.path.parent.name, 1)
    items.sort(key=lambda item: (-lengths[_group_of(item)], _group_of(item)))


@pytest.fixture(scope="session", autouse=True)
def _terminal_signals():
    """Let what tests start receive the signals that `nohup` and `&` make pytest ignore.

    A child inherits an ignored signal, but not a handler.
    """
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def _running_pool():
    with ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def bed(request, _running_pool):
    """The testbed that the test's `pool` mark names, with no jobs. Leave it as you found it."""
    stack, running = _running_pool
    pool = _pool_of(request.node)
    if pool in running:
        running[pool].pool.clear()
    else:
        running.clear()
        stack.close()
        marker = request.node.get_closest_marker("pool")
        running[pool] = stack.enter_context(testbed.start(*marker.args, **marker.kwargs))
    return running[pool]


@pytest.fixture
def user(request, tmp_path):
    """Someone with an empty folder and no jobs: in the test's pool, or else on simulated GPUs."""
    bed = request.getfixturevalue("bed") if _pool_of(request.node) else None
    with User(Path(mkdtemp(dir=bed.workdir)) if bed else tmp_path, bed) as someone:
        yield someone


@pytest.fixture(scope="session")
def _toyq_installed(tmp_path_factory):
    return plug_in.install(tmp_path_factory.mktemp("plug-in"))


@pytest.fixture
def toyq(user, tmp_path, _toyq_installed):
    """Give the user the example scheduler and its plug-in. The value is the scheduler's folder."""
    return plug_in.offer(user, _toyq_installed, tmp_path)
