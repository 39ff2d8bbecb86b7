import json

import pytest
import yaml

from gpulane.errors import Refused
from gpulane.job.model import Mount
from gpulane.schedulers.kubernetes.format.write import with_fragments
from tests.formats.reading import adapted, convert, read, refusal, warned

GPU = {"limits": {"nvidia.com/gpu": 1}}


def pod_spec(spec=None, **container):
    return {"containers": [{"name": "a", "image": "x", **container}], **(spec or {})}


def manifest(kind, spec, version="v1"):
    document = {"apiVersion": version, "kind": kind, "metadata": {"name": "n"}, "spec": spec}
    return read(yaml.safe_dump(document, sort_keys=False))


def pod(spec=None, **container):
    return manifest("Pod", pod_spec(spec, **container))


def affinity(*terms):
    tests = [[dict(zip(("key", "operator", "values"), t, strict=True)) for t in x] for x in terms]
    required = {"nodeSelectorTerms": [{"matchExpressions": each} for each in tests]}
    node = {"requiredDuringSchedulingIgnoredDuringExecution": required}
    return {"affinity": {"nodeAffinity": node}}


@pytest.mark.parametrize(
    ("cpu", "memory", "cpus", "mib"),
    [("100m", "1G", 1, 954), (1.5, "129e6", 2, 124), ("4", "1.5Gi", 4, 1536), (2, "1024Ki", 2, 1)],
)
def test_quantities(cpu, memory, cpus, mib):
    job = pod(resources={"limits": {"cpu": cpu, "memory": memory}}).job
    assert (job.cpus, job.memory_mib, job.gpus.count) == (cpus, mib, 0)


def test_the_largest_init_container_is_a_floor_and_a_sidecar_adds():
    def starter(cpu, **more):
        return {"name": f"s{cpu}", "resources": {"requests": {"cpu": cpu}}, **more}

    main = {"requests": {"cpu": 2}}
    assert pod({"initContainers": [starter(5), starter(3)]}, resources=main).job.cpus == 5
    sidecar = starter(1, restartPolicy="Always")
    assert pod({"initContainers": [sidecar]}, resources=main).job.cpus == 3


def test_cards_come_from_required_affinity():
    product, memory = "nvidia.com/gpu.product", "nvidia.com/gpu.memory"
    one = pod(affinity([(product, "In", ["A", "B"]), (memory, "Gt", ["15999"])]), resources=GPU)
    assert (one.job.gpus.models, one.job.gpus.memory_mib) == (("A", "B"), 16000)
    assert adapted(one, "local").warnings == ()
    barred = pod(affinity([(product, "NotIn", ["A"])]), resources=GPU)
    assert barred.job.gpus.models == () and warned(adapted(barred, "local"), "affinity")
    assert warned(pod({"nodeSelector": {product: "A"}}), "no container requests one")


def test_references_expand_as_the_kubelet_would():
    env = [{"name": "A", "value": "1"}, {"name": "B", "value": "$(A)2"}]
    job = pod(command=["echo", "$(B)"], args=["$$(A)", "$(C)"], env=env).job
    assert (job.command, job.env) == (("echo", "12", "$(A)", "$(C)"), {"A": "1", "B": "12"})


def test_host_paths_are_mounts():
    volumes = {"volumes": [{"name": "d", "hostPath": {"path": "/data"}}]}
    described = pod(volumes, volumeMounts=[{"name": "d", "mountPath": "/d", "readOnly": True}])
    assert described.job.mounts == (Mount("/data", "/d", read_only=True),)
    assert adapted(described, "local").warnings == ()


def test_other_kinds():
    template = {"template": {"spec": pod_spec(resources=GPU)}}
    job = manifest("Job", {"completions": 5, "backoffLimit": 2, **template}).job
    assert (job.tasks, job.max_parallel, job.retries) == (5, 1, 2)
    cron = manifest("CronJob", {"schedule": "@daily", "jobTemplate": {"spec": template}})
    assert cron.job.gpus.count == 1 and warned(adapted(cron, "kubernetes"), "schedule")
    roles = {"Master": template, "Worker": {"replicas": 3, **template}}
    training = manifest("PyTorchJob", {"pytorchReplicaSpecs": roles})
    assert (training.job.nodes, training.job.gpus.count) == (4, 1)
    with pytest.raises(Refused, match="operator"):
        adapted(training, "local")
    items = [{"kind": "Service"}, {"kind": "Pod", "spec": pod_spec(resources=GPU)}]
    assert read(json.dumps({"kind": "List", "items": items})).job.gpus.count == 1


def test_bad_manifests_are_refused():
    assert "only: Service n" in refusal(manifest, "Service", {})
    assert "not a Kubernetes quantity" in refusal(pod, resources={"limits": {"memory": "8GB"}})
    assert "whole GPUs" in refusal(pod, resources={"limits": {"nvidia.com/gpu": 0.5}})


def test_kubernetes_keeps_the_pod_and_other_targets_name_its_fields():
    resources = {"requests": {"cpu": "500m"}, "limits": {"cpu": 2, "nvidia.com/gpu": 1}}
    spec = {"priorityClassName": "low", "hostIPC": True, "nodeSelector": {"zone": "1"}}
    described = pod(spec, args=["--fast"], resources=resources, securityContext={"runAsUser": 7})
    home = adapted(described, "kubernetes").job
    main = {"name": "main", "args": ["--fast"], "securityContext": {"runAsUser": 7}}
    main["resources"] = resources
    assert with_fragments({}, home.native["kubernetes"]) == {"spec": spec | {"containers": [main]}}
    assert (home.command, home.cpus, home.gpus.count) == (None, None, 1)
    away = adapted(described, "slurm")
    for name in ("priorityClassName", "hostIPC", "zone", "securityContext", "entrypoint"):
        assert warned(away, "job:", name, "can't carry over")


def test_converting_an_old_deployment_brings_it_up_to_date():
    resources = {"limits": {"alpha.kubernetes.io/nvidia-gpu": 1}}
    template = {"metadata": {"labels": {"app": "y"}}, "spec": pod_spec(resources=resources)}
    old = manifest("Deployment", {"template": template}, "extensions/v1beta1")
    new = yaml.safe_load(convert(old, "kubernetes").text)
    assert (new["apiVersion"], new["spec"]["selector"]) == (
        "apps/v1",
        {"matchLabels": {"app": "y"}},
    )
    assert new["spec"]["template"]["spec"]["containers"][0]["resources"] == GPU


def claiming(*requests, use=None, kind="ResourceClaimTemplate", helpers=()):
    """A Pod whose container uses one claim, with that claim's object before it."""
    spec = {"devices": {"requests": [{"name": f"r{n}", **r} for n, r in enumerate(requests)]}}
    source = {"kind": kind, "apiVersion": "resource.k8s.io/v1", "metadata": {"name": "one"}}
    source["spec"] = {"spec": spec} if kind.endswith("Template") else spec
    resources = {"claims": [{"name": "c", **(use or {})}]}
    entry = {"name": "c", f"r{kind[1:]}Name": "one"}
    whole = pod_spec({"resourceClaims": [entry]}, resources=resources, command=["a"])
    whole["containers"] += [{"name": name, "resources": resources} for name in helpers]
    return read(yaml.safe_dump_all([source, {"kind": "Pod", "spec": whole}]))


def exactly(device_class="gpu.nvidia.com", *tests, **more):
    selectors = [{"cel": {"expression": test}} for test in tests]
    return {"exactly": {"deviceClassName": device_class, "selectors": selectors, **more}}


def test_claimed_gpus_are_counted():
    def count(*requests, **options):
        return claiming(*requests, **options).job.gpus.count

    assert count(exactly()) == count(exactly(), helpers=["b"]) == 1
    assert count(exactly(count=3), exactly(), exactly("nic.example.org", count=8)) == 4
    assert count(exactly(count=3), exactly(), use={"request": "r1"}) == 1
    assert count({"deviceClassName": "gpu.nvidia.com", "count": 2}, kind="ResourceClaim") == 2
    assert count({"firstAvailable": [{"deviceClassName": "gpu.nvidia.com", "count": 2}]}) == 2
    assert count(exactly("compute-domain-default-channel.nvidia.com")) == 0
    for template, gpus in [("single-gpu", 1), ("imex-channel", 0)]:
        elsewhere = {"resourceClaims": [{"name": "c", "resourceClaimTemplateName": template}]}
        assert pod(elsewhere, resources={"claims": [{"name": "c"}]}).job.gpus.count == gpus


def test_a_claim_s_selectors_are_read_or_named():
    of, has = "device.attributes['gpu.nvidia.com']", 'device.capacity["gpu.nvidia.com"]'
    either = (
        f"({of}.productName == 'NVIDIA L4' || {of}.productName.lowerAscii().matches('^.*a100.*$'))"
    )
    plain = claiming(
        exactly("gpu.nvidia.com", f"{either} && {has}.memory.compareTo(quantity('20Gi')) >= 0")
    )
    assert (plain.job.gpus.models, plain.job.gpus.memory_mib) == (("NVIDIA L4", "a100"), 20480)
    assert adapted(plain, "local").warnings == adapted(plain, "kubernetes").warnings == ()
    piece = claiming(exactly("mig.nvidia.com", f"{of}.profile == '1g.5gb'"))
    assert piece.job.gpus.models == ("1g.5gb",)
    for odd in (exactly("gpu.nvidia.com", f"{of}.index > 3"), exactly(allocationMode="All")):
        assert warned(adapted(claiming(odd), "local"), "the claim c", "can't carry over")
        assert adapted(claiming(odd), "kubernetes").warnings == ()


def test_of_a_key_that_is_given_twice_the_last_counts():
    text = """kind: Pod
spec:
  containers:
  - resources: {requests: {cpu: 250m}}
    image: x
    resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpu: 2}}
"""
    described = read(text)
    assert (described.job.gpus.count, described.job.cpus) == (2, None)
    assert warned(described, ":6:", "'resources' is given twice", ":4")
    assert "250m" not in convert(described, "kubernetes").text


PRODUCT, CLOUDS = "nvidia.com/gpu.product", "cloud.google.com/gke-accelerator"


@pytest.mark.parametrize(
    ("resource", "selector", "terms", "models"),
    [
        ("mig-2g.12gb", {PRODUCT: "NVIDIA-A30"}, [], ["NVIDIA-A30 2g.12gb"]),
        ("mig-1g.10gb.me", {}, [["A100", "H100"]], ["A100 1g.10gb+me", "H100 1g.10gb+me"]),
        ("mig-1g.5gb", {"nvidia.com/mig-1g.5gb.product": "A30-MIG-1g.5gb"}, [], ["A30-MIG-1g.5gb"]),
        ("gpu", {CLOUDS: "nvidia-tesla-a100", "cloud.google.com/gke-gpu-partition-size": "1g.5gb"},
         [], ["nvidia-tesla-a100 1g.5gb"]),
        ("a100", {PRODUCT: "NVIDIA-A100-SXM4-80GB"}, [], ["NVIDIA-A100-SXM4-80GB"]),
        ("a100.shared", {}, [["Tesla-T4", "NVIDIA-A100-PCIE-40GB"]], ["NVIDIA-A100-PCIE-40GB"]),
        ("gpu", {PRODUCT: "Tesla-T4"}, [["Tesla-T4", "NVIDIA-L4"]], ["Tesla-T4"]),
        ("gpu", {"accelerator": "nvidia", PRODUCT: "Tesla-T4"}, [], ["Tesla-T4"]),
        ("gpu", {}, [["Tesla-T4"], ["NVIDIA-L4"]], ["Tesla-T4", "NVIDIA-L4"]),
        ("gpu", {}, [["Tesla-T4"], []], []),
        ("gpu-large", {}, [], []),
    ],
)  # fmt: skip
def test_all_that_a_pod_says_of_its_card_must_hold(resource, selector, terms, models):
    tests = [[(PRODUCT, "In", each) if each else ("zone", "In", ["a"])] for each in terms]
    spec = {"nodeSelector": selector, **(affinity(*tests) if terms else {})}
    gpus = pod(spec, resources={"limits": {f"nvidia.com/{resource}": 1}}).job.gpus
    assert (gpus.count, list(gpus.models)) == (1, models)


def test_ephemeral_storage_is_disk():
    described = pod(resources={"limits": {"ephemeral-storage": "2Gi", "nvidia.com/rdma0": 1}})
    assert (described.job.disk_mib, described.job.gpus.count) == (2048, 0)
    written = convert(read("{command: a, image: x, disk: 3GB}"), "kubernetes").text
    assert "ephemeral-storage: 3Gi" in written
