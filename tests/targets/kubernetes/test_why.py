import json

import pytest

from tests.harness import until

pytestmark = pytest.mark.pool("kubernetes")

ADMISSION = "admissionregistration.k8s.io/v1"


def why(user, job):
    return " ".join(user.json("why", job)["reasons"])


@pytest.fixture
def spare_node(bed):
    """Adds Nodes with no kubelet behind them, which is enough for the scheduler."""
    names = []

    def add(name, labels, resources, taints=()):
        amounts = {"cpu": "8", "memory": "16Gi", "pods": "20", **resources}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}
        ready = [{"type": "Ready", "status": "True"}]
        node["status"] = {"capacity": amounts, "allocatable": amounts, "conditions": ready}
        names.append(name)
        bed.pool.kubectl("create", "-f-", input=json.dumps(node))
        patch = json.dumps({"spec": {"taints": list(taints)}})
        bed.pool.kubectl("patch", "node", name, "--type=merge", f"--patch={patch}")

    yield add
    for name in names:
        selector = f"--field-selector=spec.nodeName={name}"
        bed.pool.kubectl("delete", "node", name)
        bed.pool.kubectl("delete", "pods", "-A", selector, "--force", "--wait=false")


def test_run_ends_on_what_waiting_cannot_mend_for_a_user_who_cannot_list_nodes(user, student):
    assert "doesn't let student list nodes" in user.gpulane("gpus", code=2).stderr
    volume = "{name: key, secret: {secretName: absent}}"
    main = "{name: main, volumeMounts: [{name: key, mountPath: /key}]}"
    user.write(
        "a.yaml", f"native: {{kubernetes: 'spec: {{volumes: [{volume}], containers: [{main}]}}'}}"
    )
    causes = {
        'secret "absent" not found': ["a.yaml"],
        "no node has 9 GPUs at all": ["--gpus", "9"],
        "matches its affinity": ["--gpus", "H100:1"],
        "example.invalid/absent:1 can't be pulled": ["--image", "example.invalid/absent:1"],
    }
    jobs = {cause: user.submit(*flags, "--", "true") for cause, flags in causes.items()}
    patient = user.submit("--force", "--gpus", "9", "--", "true")
    for cause, job in jobs.items():
        assert cause in user.gpulane("wait", job, code=125).stderr
        assert cause in why(user, job)
    assert user.status(patient)["state"] == "pending"
    user.gpulane("cancel", patient)
    until(lambda: not student.names(), "the jobs' objects to go")


def test_a_taint_is_explained_and_the_gpu_taint_is_tolerated(user, space):
    space.kubectl("taint", "node", "gpu1", "nvidia.com/gpu=present:NoSchedule")
    try:
        barred = user.submit("--gpus", "0", "--", "true")
        user.gpulane("run", "--", "true")
        until(lambda: "taint that it doesn't tolerate" in why(user, barred), "the verdict")
    finally:
        space.kubectl("taint", "node", "gpu1", "nvidia.com/gpu-")


def test_a_quota_that_is_used_up_holds_a_job_and_one_too_small_ends_it(user, space):
    space.create("v1", "ResourceQuota", "gpus", spec={"hard": {"requests.nvidia.com/gpu": "1"}})
    space.wait("--for=jsonpath={.status.hard}", "quota/gpus")
    assert "quota gpus allows" in user.gpulane("run", "--gpus", "2", "--", "true", code=125).stderr
    holder = user.submit("--", "sleep", "600")
    user.until_state(holder, "running")
    waiter = user.submit("--", "true")
    until(lambda: "quota gpus is used up" in why(user, waiter), "the quota to be named")
    assert user.status(waiter)["state"] == "pending"


def test_an_out_of_memory_kill_is_named(user, space):
    eat = "data = b'x' * (400 << 20)"
    user.gpulane("run", "--memory", "100MB", "--", "python3", "-c", eat, code=137)
    assert "it ran out of memory" in why(user, "last")


def test_an_image_that_a_policy_refuses_ends_the_job(user, space):
    pods = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods"],
    }
    rule = {"expression": "object.spec.containers.all(c, c.image.startsWith('localhost/'))"}
    rule["message"] = "only our own images"
    policy = {"matchConstraints": {"resourceRules": [pods]}, "validations": [rule]}
    here = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": space.name}}}
    binding = {"policyName": space.name, "validationActions": ["Deny"], "matchResources": here}
    space.create(ADMISSION, "ValidatingAdmissionPolicy", space.name, spec=policy)
    space.create(ADMISSION, "ValidatingAdmissionPolicyBinding", space.name, spec=binding)
    trial = ["kubectl", "-n", space.name, "run", "trial", "--image=busybox", "--dry-run=server"]
    until(lambda: user.bed.run(trial).returncode, "the policy to be in force")

    user.gpulane("run", "--", "true", code=125)
    assert "admission policy" in why(user, "last") and "only our own images" in why(user, "last")
    assert "only our own" in user.gpulane("submit", "--output", "a", "--", "true", code=2).stderr
    until(lambda: not space.names(), "the jobs' objects to go")


def test_work_is_placed_by_architecture_and_mig_profile(user, space, spare_node):
    space.name_as_target(user, "--keep-logs", "never")  # No file Pod could start on these nodes.
    one_gpu = {"nvidia.com/gpu": "4"}
    spare_node("mainframe", {"kubernetes.io/arch": "s390x"}, one_gpu)
    spare_node("power", {"kubernetes.io/arch": "ppc64le"}, {"nvidia.com/gpu": "1"})
    spare_node("sliced", {"kubernetes.io/arch": "amd64"}, {"nvidia.com/mig-1g.5gb": "7"})
    user.submit("--name", "slice", "--gpus", "1g.5gb:1", "--", "true")
    user.gpulane("deploy", "--name", "power", "--image", "nvidia/cuda-ppc64le", "--no-wait")
    too_large = user.submit("--name", "large", "--gpus", "4", "--force", "--", "true")

    def places():
        pods = space.get("pods")
        return {p["metadata"]["name"].partition("-")[0]: p["spec"].get("nodeName") for p in pods}

    until(lambda: "Insufficient nvidia.com/gpu" in why(user, too_large), "the scheduler's verdict")
    until(lambda: all(map(places().get, ("slice", "power"))), "the other two to be placed")
    assert places() == {"slice": "sliced", "power": "power", "large": None}
    space.kubectl("delete", "jobs,deployments", "--all")
