"""The main job on each site profile, which is put on the one running pool and taken off again."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from gpulane.schedulers.kubernetes import trouble
from gpulane.schedulers.kubernetes.survey import ClusterSurvey
from testbed.pools.kubernetes import sites
from tests.harness import until
from tests.targets.kubernetes.comparing import (
    assert_recorded_alike,
    assert_seen_alike,
    manifest,
    send,
)
from tests.targets.main_job import run_main_job

pytestmark = pytest.mark.pool("kubernetes")

CLAIM = """
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: card}
spec: {spec: {devices: {requests: [{name: a, exactly: {deviceClassName: gpu.nvidia.com}}]}}}
"""


def sent(space):
    """The spec of the one Job's Pods."""
    [job] = space.get("jobs")
    return job["spec"]["template"]["spec"]


def why(user, job):
    return " ".join(user.json("why", job)["reasons"])


def cards(user):
    [host] = user.json("gpus")["hosts"]
    return [(gpu["name"], gpu["state"]) for gpu in host["gpus"]]


def test_a_driver_that_is_only_mounted_is_found_whatever_the_job_sets(user, space, bed):
    with bed.pool.site("mounted-driver"):
        run_main_job(user, "--gpus", "A100:1", "--env", "LD_LIBRARY_PATH=/opt/lib", "--disk", "1GB")
    assert sent(space)["containers"][0]["resources"]["requests"] == {"ephemeral-storage": "1Gi"}


def test_a_cloud_s_label_names_the_card(user, space, bed):
    with bed.pool.site("cloud-labels"):
        run_main_job(user, "--gpus", "A100:1", "--gpu-memory", "40GB")
        refusal = user.gpulane("submit", "--gpus", "H100:1", "--", "true", code=2).stderr
        assert "not even the nvidia-tesla-a100" in refusal
    assert sent(space)["nodeSelector"] == {sites.CARD_LABEL: sites.CARD_WORD}


def test_a_site_s_word_for_a_card_is_not_checked_on_the_node(user, space, bed):
    space.name_as_target(user, "--keep-logs", "never")
    space.kubectl("label", "node", "gpu1", "example.org/gpu-class=Heron")
    try:
        assert "A100" in user.gpulane("run", "--gpus", "heron:1", "--", "nvidia-smi", "-L").stdout
    finally:
        space.kubectl("label", "node", "gpu1", "example.org/gpu-class-")
    assert '"values": ["Heron"]' in json.dumps(sent(space)["affinity"])


def test_strict_admission_takes_the_task_s_pod_and_the_file_pod(user, student, bed):
    with bed.pool.site("strict-admission"):
        run_main_job(user, "--gpus", "A100:1")
    assert sent(student)["nodeSelector"] == {sites.CARD_LABEL: sites.CARD_WORD}


def test_a_renamed_resource_is_counted_and_asked_for(user, space, bed):
    with bed.pool.site("renamed-resource"):
        assert cards(user) == [("NVIDIA A100 SXM4 40GB", "free")] * 2
        run_main_job(user)
    assert sent(space)["containers"][0]["resources"]["limits"] == {"nvidia.com/a100": "1"}


def test_gpus_are_claimed_where_the_cluster_offers_them_only_so(user, space, plain, bed):
    use = "resourceClaims: [{name: a, resourceClaimTemplateName: card}]"
    main = "{image: 'busybox:stable', resources: {claims: [{name: a}]}}"
    corpus = [manifest("claimed", pod=use, main=main, others=CLAIM)]
    with bed.pool.site("device-claims"):
        needs = ["--gpu-memory", "40GB", "--capability", "8.0", "--cuda", "12.0"]
        run_main_job(user, "--gpus", "A100:1", *needs)
        space.name_as_target(user, "--keep-logs", "never")
        jobs = send(user, plain, corpus)
        assert assert_seen_alike(user, plain, jobs)["claimed"][0]["cards"] == 1
        assert_recorded_alike(plain, space, corpus)

        holder = user.submit("--gpus", "2", "--", "sleep", "600")
        until(lambda: [state for _, state in cards(user)] == ["busy"] * 2, "both to be claimed")
        waiter = user.submit("--", "true")
        until(lambda: "devices free that it claims" in why(user, waiter), "the reason")
        user.gpulane("cancel", waiter, holder)
        user.gpulane("clean", "--force")
        until(lambda: len(space.names("resourceclaimtemplates")) == 1, "only the file's to stay")


def test_a_sweep_that_is_larger_than_the_queue_s_quota_runs(user, space, bed):
    with bed.pool.site("quota-queue"):
        space.create("kueue.x-k8s.io/v1beta2", "LocalQueue", "lab")
        place = ["--scheduler", "kubernetes", "--namespace", space.name]
        assert "--replace --queue lab" in user.gpulane("targets", "add", "new", *place).stderr
        space.name_as_target(user, "--queue", "lab", "--keep-logs", "never")
        large = user.submit("--gpus", "2", "--", "true")
        sweep = user.submit("--array", "2", "--", "true")
        run_main_job(user)
        user.gpulane("wait", sweep)
        assert "Kueue holds it in the queue lab: couldn't assign" in why(user, large)
        assert "Ask for less" in why(user, large)


def test_a_job_waits_for_a_node_that_an_autoscaler_adds(user, space, bed):
    with bed.pool.site("scale-from-zero"):
        space.name_as_target(user, "--keep-logs", "never")
        other = user.submit("--gpus", "H100:1", "--", "true")
        until(lambda: "the autoscaler adds none yet" in why(user, other), "the autoscaler's answer")
        run_main_job(user, "--gpus", "A100:1", "--gpu-memory", "40GB")
        assert user.status(other)["state"] == "pending"


def test_a_job_waits_out_a_passing_taint(user, space, bed):
    def turned_down():
        return [pod for pod in space.get("pods") if "taint" in str(pod["status"])]

    with ThreadPoolExecutor() as threads:
        with bed.pool.site("passing-taint"):
            runner = threads.submit(run_main_job, user)
            [pod], tainted = until(turned_down, "the scheduler's verdict"), space.get("nodes")
        # However long it has waited, and also when the taint has gone before the next verdict.
        pod["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
        for nodes in (tainted, space.get("nodes"), None):
            assert not trouble.of_pod(pod, list, partial(ClusterSurvey, nodes)).is_permanent
        runner.result()


def test_a_login_plug_in_prompts_once_and_its_certificate_is_used(user, space, bed):
    with bed.pool.site("login-prompt"):
        run_main_job(user)
        assert user.gpulane("submit", "--dry-run", "--", "true").stderr.count(sites.PROMPT) == 1


def test_a_new_target_is_told_what_the_namespace_demands(user, space, bed):
    hard = {"requests.cpu": "90", "limits.cpu": "90", "limits.memory": "90Gi"}
    space.create("v1", "ResourceQuota", "all", spec={"hard": hard})
    space.kubectl("label", "namespace", space.name, "pod-security.kubernetes.io/enforce=restricted")
    space.wait("--for=jsonpath={.status.hard}", "quota/all")
    add = ["targets", "add", "new", "--scheduler", "kubernetes", "--namespace", space.name]
    said = user.gpulane(*add).stderr
    assert "violates PodSecurity" in said and "must specify" in said
    flags = shlex.split(said.rpartition("again with: ")[2])
    assert "takes a trial job" in user.gpulane(*add, *flags).stderr and not space.names()
    user.env["KUBECONFIG"] = bed.env["TEST_LIMITED_KUBECONFIG"]
    assert "you may not create or list" in user.gpulane(*add, "--replace").stderr
