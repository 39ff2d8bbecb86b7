"""The main job where pilots run it in a container, and the trial of a grid, on real services."""

import pytest

from testbed.pools.dirac.grid import Element
from tests.harness import until
from tests.targets.main_job import run_main_job

pytestmark = pytest.mark.pool("dirac")


def test_in_a_container_each_task_gets_its_own_pilot_s_card(user):
    go = user.bed.scratch / user.home.parent.name
    meet = f"touch {go}.$GPULANE_TASK; until [ -e {go}.0 -a -e {go}.1 ]; do sleep 0.1; done"
    with user.bed.pool.in_containers(Element(), Element()):
        both = user.submit("--array", "2", "-c", f"test -f /tmp/dirac_container.sh && {meet}")
        run_main_job(user)
        user.gpulane("wait", both)
    assert len({uuid for task in user.status(both)["tasks"] for uuid in task["gpus"]}) == 2


def test_without_a_card_of_its_own_a_task_fails_before_its_command(user):
    go = user.bed.scratch / user.home.parent.name
    unnamed = Element(names_card=False)
    with user.bed.pool.in_containers(unnamed, unnamed):
        whole = user.submit(
            "--gpus", "2", "-c", f"touch {go}.began; until [ -e {go} ]; do sleep 0.1; done"
        )
        until(go.with_suffix(".began").exists, "the task that asked for all the cards")
        one, rival = (user.submit("--gpus", count, "--", "echo", "began") for count in "12")
        user.gpulane("wait", one, rival, code=125)
        go.touch()
        user.gpulane("wait", whole)
    with user.bed.pool.in_containers(Element(has_nv=False)):
        bare = user.submit("--", "echo", "began")
        user.gpulane("wait", bare, code=125)
    for job, cause in [(one, "shows 2 cards"), (rival, "same cards"), (bare, "add --nv")]:
        assert cause in user.status(job)["tasks"][0]["reason"]
        assert user.gpulane("logs", job).stdout == ""


def test_a_trial_names_the_tag_and_the_site(user):
    flags = ["--gpu-tag", "cuda", "--site", "GRID.SURF.nl,LCG.Gone.org", "--max-parametric", "200"]
    said = user.gpulane("targets", "add", "grid", "--scheduler", "dirac", *flags).stderr
    assert "LCG.Gone.org is not among" in said and "GRID.SURF.nl is not" not in said
    assert "--replace --gpu-tag gpu --max-parametric 100\n" in said
