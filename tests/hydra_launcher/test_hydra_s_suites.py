"""The tests that Hydra has for every launcher."""

import pytest
from hydra.test_utils import launcher_common_tests as suites

pytestmark = [pytest.mark.testbed, pytest.mark.usefixtures("in_process")]


@pytest.mark.parametrize(("launcher_name", "overrides"), [("gpulane", [])])
class TestLauncher(suites.LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    ("launcher_name", "overrides"), [("gpulane", ["hydra.sweeper.max_batch_size=2"])]
)
class TestBatches(suites.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize(
    ("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=gpulane"])]
)
class TestIntegration(suites.IntegrationTestSuite):
    pass
