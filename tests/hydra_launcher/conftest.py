import pytest


@pytest.fixture
def in_process(user, monkeypatch):
    """Make this process the user, for sweeps that start in it."""
    for name, value in user.env.items():
        if value is None:
            monkeypatch.delenv(name, raising=False)
        else:
            monkeypatch.setenv(name, value)
    monkeypatch.chdir(user.folder)
