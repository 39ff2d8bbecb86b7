"""A flag replaces what it names in a manifest, and nothing else."""

import pytest
import yaml

from gpulane.config.value import Value
from gpulane.job.description import checked, overridden
from gpulane.launch.site import Run
from gpulane.schedulers.kubernetes.jobs import job_manifest, native
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from tests.formats.reading import adapted, read
from tests.targets.kubernetes.comparing import manifest

RENAMED = manifest(
    "a",
    job="{completions: 6, parallelism: 2, backoffLimit: 1, activeDeadlineSeconds: 60}",
    pod="nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB, zone: b}",
    main="{command: [train], resources: {limits: {nvidia.com/a100: 1, cpu: 500m}}}",
)
CLAIM = """
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: card}
spec: {spec: {devices: {requests: [{name: a, exactly: {deviceClassName: gpu.nvidia.com, %s}}]}}}
"""


def sent(objects, **flags):
    """The job, its Job's spec, its Pod's and its main container."""
    values = {key: Value.of(value, "a flag") for key, value in flags.items()}
    described = overridden(read(yaml.safe_dump_all(objects)), values)
    job = checked(adapted(described, "kubernetes")).job
    run = Run(id="1", token="t0ken", job=job)
    spec = job_manifest.job_manifest(run, KubernetesSettings(), None, has_depot=True)["spec"]
    return job, spec, spec["template"]["spec"], spec["template"]["spec"]["containers"][0]


def test_a_count_keeps_the_resource_s_name_and_a_model_replaces_it():
    _, _, pod, main = sent(RENAMED, gpus="2")
    assert main["resources"]["limits"] == {"nvidia.com/a100": 2, "cpu": "500m"}
    assert len(pod["nodeSelector"]) == 2 and "affinity" not in pod
    _, _, pod, main = sent(RENAMED, gpus="T4:1")
    assert main["resources"]["limits"] == {"nvidia.com/gpu": 1, "cpu": "500m"}
    assert pod["nodeSelector"] == {"zone": "b"} and "Tesla-T4" in str(pod["affinity"])
    _, _, _, main = sent(RENAMED, gpus="0")
    assert main["resources"]["limits"] == {"cpu": "500m"} and main["env"][-1]["value"] == "void"


@pytest.mark.parametrize("terms", ["count: 1", "allocationMode: All"])
def test_gpus_from_a_flag_replace_a_claim(terms):
    use = "resourceClaims: [{name: a, resourceClaimTemplateName: card}]"
    claiming = manifest("a", pod=use, main="resources: {claims: [{name: a}]}", others=CLAIM % terms)
    job, _, pod, main = sent(claiming)
    assert main["resources"] == {"claims": [{"name": "a"}]} and native.extras(job).objects
    _, _, pod, main = sent(claiming, gpus="2")
    assert main["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert not (pod.get("resourceClaims") or main["resources"].get("claims"))


def test_other_flags_replace_their_own_fields():
    def fields(**flags):
        job, spec, _, main = sent(RENAMED, **flags)
        names = ("completions", "parallelism", "backoffLimit", "activeDeadlineSeconds")
        return *map(spec.get, names), main["command"][-1] == "train", job.time_s

    assert fields() == (6, 2, 1, 60, True, None)
    assert fields(time="5m") == (6, 2, 1, None, True, 300)
    assert fields(max_parallel=3, retries=0) == (6, 3, None, 60, True, None)
    assert fields(array=9) == (9, 2, None, 60, True, None)
    assert fields(command="true") == fields(setup="true") == (6, 2, 1, 60, False, None)


def test_the_sidecar_keeps_a_pod_s_guaranteed_class_of_service():
    exact = manifest("a", main="resources: {limits: {cpu: 2, memory: 1Gi}, requests: {cpu: 2000m}}")
    for objects, is_guaranteed in [(exact, True), (RENAMED, False)]:
        resources = sent(objects)[2]["initContainers"][0]["resources"]
        assert (resources["requests"] == resources["limits"]) == is_guaranteed
