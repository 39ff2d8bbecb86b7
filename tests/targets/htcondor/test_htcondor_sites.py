"""The main job on each kind of site, and what else such a site does to a job, in a real pool."""

import pytest

from tests.harness import until
from tests.targets.batch.pools import Spy, native
from tests.targets.main_job import run_main_job

in_pool = pytest.mark.pool("htcondor")


def tried_out(user, *flags):
    until(lambda: not native(user, "condor_q", "-allusers", "-af", "ClusterId"), "earlier jobs")
    before = native(user, "condor_history", "-limit", "1", "-af", "ClusterId")
    said = user.gpulane("targets", "add", "site", "--scheduler", "htcondor", "--replace", *flags)
    assert native(user, "condor_history", "-limit", "1", "-af", "ClusterId") == before
    return said.stderr


def ad_of(user, job, attribute):
    cluster = user.status(job)["native_id"]
    asked = (cluster, "-af", attribute)
    return until(lambda: native(user, "condor_q", *asked) or native(user, "condor_history", *asked))


@in_pool
def test_a_site_that_forbids_streaming_needs_no_setting(user):
    script = (
        'echo "try $GPULANE_TASK.$GPULANE_ATTEMPT" | tee -a made; echo noise >&2\n'
        "case $GPULANE_TASK.$GPULANE_ATTEMPT in 0.1) exit 3 ;; 1.[12]) sleep 600 ;; esac"
    )
    with user.bed.pool.as_site("no-streaming"):
        assert "That needs no setting" in tried_out(user)
        flags = ["--array", "2", "--pack", "2", "--retries", "1", "--output", "made"]
        pack = user.submit(*flags, "-c", script)
        user.gpulane(
            "targets",
            "add",
            "far",
            "--scheduler",
            "htcondor",
            "--no-trial",
            "--ssh",
            user.bed.env["TEST_SSH"],
        )
        far = user.submit("--on", "far", "--gpus", "0", "-c", "echo far; sleep 600")
        run_main_job(user)
        user.until_output(pack, "try 1.1")
        user.until_output(far, "far")
        assert user.status(pack)["tasks"][1]["gpus"]
        native(user, "condor_vacate_job", user.status(pack)["native_id"])
        user.gpulane("cancel", far)
        until(lambda: user.status(pack)["tasks"][1]["attempt"] == 2, "the next start")
        user.until_output(pack, "try 1.2")
        user.gpulane("cancel", pack)
        assert [task["state"] for task in user.status(pack)["tasks"]] == ["succeeded", "cancelled"]
        user.gpulane("retry", pack)
        user.gpulane("wait", pack)
    logs = user.gpulane("logs", pack)
    assert logs.stdout == "try 0.1\ntry 0.2\ntry 1.1\ntry 1.2\ntry 1.3\n"
    assert logs.stderr == "noise\n" * 5
    assert user.read(f"gpulane-out/{pack}/1/made") == "try 1.1\ntry 1.2\ntry 1.3\n"
    assert user.gpulane("logs", far).stdout == "far\n"


@in_pool
def test_a_schedd_that_keeps_its_rule_on_streaming_to_itself_gets_one_job(user):
    with user.bed.pool.as_site("no-streaming"):
        Spy(user, "condor_config_val", before="exit 1")
        run_main_job(user)
    assert len(user.json("status")) == 1


@in_pool
def test_time_picks_the_site_s_step(user):
    rules = (
        "SUBMIT_REQUIREMENT_NAMES = Project, Length, Owner\n"
        'SUBMIT_REQUIREMENT_Project = Project =!= undefined || GPUJobLength == "long"\n'
        'SUBMIT_REQUIREMENT_Project_REASON = "name your project"\n'
        "SUBMIT_REQUIREMENT_Length = isString(GPUJobLength)\n"
        'SUBMIT_REQUIREMENT_Owner = Owner != "nobody" && RequestCpus < 4\n'
    )
    with user.bed.pool.as_site("job-length", rules):
        said = tried_out(user)
        assert "name your project" in said and said.count("would refuse") == 1
        assert """--default 'native.htcondor=+Project = "VALUE"'""" in said
        assert "the site reads +GPUJobLength" in said
        project = ["--default", 'native.htcondor=+Project = "vision"']
        assert "would refuse" not in tried_out(user, *project)
        assert "RequestCpus < 4" in tried_out(user, *project, "--default", "cpus=4")
        run_main_job(user, "--time", "48h")
        assert ad_of(user, "last", "GPUJobLength") == "long\n"
        tried_out(user, "--time-attribute", "GPUJobLength: short=1h, medium=2h")
        refusal = user.gpulane("submit", "--on", "site", "--time", "3h", "--", "true", code=2)
        assert "medium, is 2h" in refusal.stderr


@in_pool
def test_time_reaches_a_limit_in_seconds(user):
    with user.bed.pool.as_site("max-runtime", "USUAL_RUNTIME = 1\n"):
        unsaid = user.submit("--gpus", "0", "--", "sleep", "600")
        told = user.submit("--gpus", "0", "--time", "1h", "--", "sleep", "600")
        user.until_state(told, "running")
        later = user.submit("--gpus", "0", "--", "sleep", "600")
        run_main_job(user, "--time", "1h")
        for job in (unsaid, later):
            assert "SYSTEM_PERIODIC_REMOVE" in user.gpulane("wait", job, code=130).stderr
        assert user.status(told)["state"] == "running"


@in_pool
def test_disk_is_asked_for_where_it_is_enforced(user):
    filling = ["--gpus", "0", "-c", "head -c 30000000 /dev/zero >big; sleep 600"]
    with user.bed.pool.as_site("enforced-disk"):
        roomy = user.submit("--disk", "100MB", "--discard", "big", *filling)
        tight = user.submit("--discard", "big", *filling)
        run_main_job(user)
        assert "more disk than it asked" in user.gpulane("wait", tight, code=125).stderr
        until(lambda: int(ad_of(user, roomy, "DiskUsage")) > 25_000, "its use to be known")
        assert user.status(roomy)["state"] == "running"
        assert ad_of(user, roomy, "RequestDisk") == "102400\n"
        held = ["--native", "htcondor=hold = true", "--", "true"]
        pulling = user.submit("--image", "docker://registry.example.org/big:1", *held)
        most_kib = max(map(int, native(user, "condor_status", "-af", "TotalDisk").split()))
        assert min(20 << 20, most_kib // 3) < int(ad_of(user, pulling, "RequestDisk"))


@in_pool
@pytest.mark.parametrize("site", ["hidden-machines", "glideins"])
def test_htcondor_judges_where_the_survey_cannot(user, site):
    with user.bed.pool.as_site(site):
        assert "HTCondor alone judges" in tried_out(user)
        beyond = user.submit("--gpus", "H100:8", "--", "true")
        run_main_job(user, "--gpus", "A100:1")
        assert user.status("last")["tasks"][0]["host"] == "gpu2"
        assert "not in sight" in user.gpulane("why", beyond).stdout


@pytest.mark.pool("htcondor", site="own-card-names", gpu1="T4,A100-40GB")
def test_a_site_s_word_for_a_card_picks_it_and_passes_on_the_node(user):
    both = user.submit("--gpus", "2", "--host", "gpu1", "--", "true")
    run_main_job(user, "--gpus", "small:1")
    assert user.status("last")["tasks"][0]["host"] == "gpu1"
    name = 'nvidia-smi --query-gpu=name --format=csv,noheader -i "$GPULANE_GPU_UUIDS"'
    assert "A100" in user.gpulane("run", "--gpus", "a100l:1", "--host", "gpu1", "-c", name).stdout
    assert "small card" in user.gpulane("submit", "--gpus", "huge:1", "--", "true", code=2).stderr
    user.gpulane("wait", both)
