import pytest

from tests.web.chromium import chromium_page
from tests.web.visitor import Visitor, open_console


@pytest.fixture
def console(user):
    """Someone who has opened the address that `gpulane ui` printed."""
    with Visitor(*open_console(user)) as visitor:
        yield visitor


@pytest.fixture
def page(user, tmp_path):
    """A tab of Chromium, on the user's network."""
    with chromium_page(user.bed, tmp_path) as page:
        yield page
