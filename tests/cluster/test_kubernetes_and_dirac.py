"""apply and revert against a real API server and a real configuration server."""

import json
from pathlib import Path
from tempfile import mkdtemp

import pytest

import testbed
from testbed.pools.dirac import release
from tests.cluster.support import example
from tests.harness import User, until

pytestmark = pytest.mark.testbed
IBM = "securityenforcement.admission.cloud.ibm.com"
POLICY_KIND = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": f"clusterimagepolicies.{IBM}"},
    "spec": {
        "group": IBM,
        "scope": "Cluster",
        "names": {"plural": "clusterimagepolicies", "kind": "ClusterImagePolicy"},
        "versions": [
            {
                "name": "v1beta1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


@pytest.fixture(scope="module")
def kubernetes():
    with testbed.start("kubernetes", bare=True) as bed:
        yield bed


@pytest.fixture
def admin(kubernetes):
    with User(Path(mkdtemp(dir=kubernetes.workdir)), kubernetes) as someone:
        yield someone


def refusal(bed, *words):
    return bed.run(["kubectl", *words, "--dry-run=server"]).stderr


def test_the_api_server_takes_the_objects_and_enforces_the_allowed_images(admin):
    bed, kubectl = admin.bed, admin.bed.pool.kubectl
    file = bed.env["TEST_CLUSTER"]
    kinds = "runtimeclass,ds,cm,validatingadmissionpolicy,validatingadmissionpolicybinding"

    def state():
        marks = kubectl("get", "node", "gpu1", "-o", "jsonpath={.metadata.labels}{.spec.taints}")
        return marks, kubectl("get", kinds, "-n", "kube-system", "-o", "name")

    start = state()
    assert not any(c["needs_consent"] for c in admin.json("cluster", "plan", file)["consequences"])
    kubectl("run", "older", "--image=busybox:stable", "--", "sleep", "600")
    admin.gpulane("cluster", "apply", file, "--yes", "--allow", "lockout")
    admin.gpulane("cluster", "plan", file, "--exit-code")
    assert '"nvidia.com/gpu.product":"A100-40GB"' in state()[0] and "NoSchedule" in state()[0]
    plugins = ("get", "pods", "-n", "kube-system", "-o", "jsonpath={.items[*].spec.nodeName}")
    assert until(lambda: kubectl(*plugins), "the plugin's Pod") == "gpu1"

    assert "docker.io/library/python:3" in until(
        lambda: refusal(bed, "run", "p", "--image=python:3")
    )
    for image in ("nvidia/cuda:8.0-runtime", "docker.io/nvidia/cuda", "localhost/any:1"):
        assert refusal(bed, "run", "p", f"--image={image}") == ""
    for image in (
        "nvidia2/cuda",
        "dockerXio.org/nvidia/cuda",
        "example.org/docker.io/nvidia/x",
        "nvidia",
    ):
        assert "is not allowed" in refusal(bed, "run", "p", f"--image={image}")
    for kind in ("job", "deployment"):
        assert "is not allowed" in refusal(bed, "create", kind, "p", "--image=python")
    starting = {"spec": {"initContainers": [{"name": "i", "image": "python"}]}}
    assert "is not allowed" in refusal(
        bed, "run", "p", "--image=nvidia/a", f"--overrides={json.dumps(starting)}"
    )
    assert refusal(bed, "run", "p", "--image=python", "-n", "kube-system") == ""
    kubectl("label", "pod", "older", "still=editable")

    kubectl("taint", "node", "gpu1", "later=edit:PreferNoSchedule")
    admin.gpulane("cluster", "revert", file, "--yes")
    kubectl("taint", "node", "gpu1", "later-")
    assert state() == start
    kubectl("delete", "pod", "older", "--now")
    bed.pool.await_any_image()


def test_the_rendered_objects_pass_strict_validation(admin):
    admin.gpulane(
        "cluster",
        "render",
        admin.write("c.yaml", example("kubernetes-mixed").read_text()),
        "--out",
        ".",
    )
    words = [
        "kubectl",
        "apply",
        "--dry-run=server",
        "--validate=strict",
        "-o",
        "json",
        "-f",
        "kubernetes/objects",
    ]
    done = admin.bed.run(words, cwd=admin.folder)
    objects = {item["kind"]: item for item in json.loads(done.stdout)["items"]}
    assert (done.returncode, len(objects)) == (0, 4)
    assert '"values": ["amd64", "arm64"]' in json.dumps(objects["DaemonSet"]["spec"])


def test_images_are_added_to_ibms_policy_and_taken_out_again(admin):
    kubectl = admin.bed.pool.kubectl
    kubectl("create", "-f", "-", input=json.dumps(POLICY_KIND))
    kubectl("wait", "--for=condition=Established", f"crd/clusterimagepolicies.{IBM}")
    own = {"name": "mycluster.icp:8500/*", "policy": {"va": {"enabled": True}}}
    policy = {
        "apiVersion": f"{IBM}/v1beta1",
        "kind": "ClusterImagePolicy",
        "metadata": {"name": "site"},
    }
    kubectl("create", "-f", "-", input=json.dumps(policy | {"spec": {"repositories": [own]}}))
    admin.write(
        "c.yaml",
        "scheduler: kubernetes\nimages: nvidia/*\nnodes: {cpu: {hosts: gpu1}}\n"
        "kubernetes: {cluster_image_policy: site}\n",
    )

    def repositories():
        return json.loads(
            kubectl("get", "clusterimagepolicy", "site", "-o", "jsonpath={.spec.repositories}")
        )

    admin.gpulane("cluster", "apply", "c.yaml", "--yes")
    assert repositories() == [own, {"name": "docker.io/nvidia/*"}]
    admin.gpulane("cluster", "revert", "c.yaml", "--yes")
    assert repositories() == [own]
    admin.gpulane("cluster", "render", "c.yaml", "--out", ".")
    admin.bed.run(["kubernetes/cluster-image-policy.sh"], cwd=admin.folder).check_returncode()
    admin.gpulane("cluster", "plan", "c.yaml", "--exit-code")


@pytest.mark.pool("dirac")
def test_dirac_reads_the_rendered_section_and_takes_the_tags(user, bed):
    text = Path(bed.env["TEST_CLUSTER"]).read_text()
    user.write("c.yaml", text.replace("queues: [gpu]", "queues: [gpu], tag: t4, required: no"))
    user.gpulane("cluster", "render", bed.env["TEST_CLUSTER"], "--out", ".")
    queue = "Resources/Sites/GRID/GRID.SURF.nl/CEs/ce.example.org/Queues/gpu"
    section = f"CFG().loadFromFile('dirac/gpu-queues.cfg').getAsDict('{queue}')"
    load = f"from diraccfg import CFG; print({section})"
    python = release.install() / "bin/python"
    assert (
        bed.run([python, "-c", load], cwd=user.folder).stdout
        == "{'Tag': 'gpu', 'RequiredTag': 'gpu'}\n"
    )

    (step,) = user.json("cluster", "apply", "c.yaml", "--yes")["steps"]
    assert step["difference"] == ["- Tag = gpu", "+ Tag = gpu, t4"]
    (step,) = user.json("cluster", "revert", "c.yaml", "--yes")["steps"]
    assert step["difference"] == ["- Tag = gpu, t4", "+ Tag = gpu"]
