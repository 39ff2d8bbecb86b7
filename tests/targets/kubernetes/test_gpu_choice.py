"""How a job asks for its GPUs on clusters of many kinds, and when it waits for a node."""

import json
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulane.errors import Refused
from gpulane.gpu.card import GpuRequest
from gpulane.job.model import Job
from gpulane.launch.site import Run
from gpulane.schedulers.kubernetes import card_labels, devices, nodes, trouble
from gpulane.schedulers.kubernetes.card_labels import GKE, KARPENTER_AWS, MACHINE, PRODUCT
from gpulane.schedulers.kubernetes.jobs import job_manifest, steering
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.schedulers.kubernetes.survey import ClusterSurvey

GPU = "nvidia.com/gpu"
A100 = {PRODUCT: "NVIDIA-A100-SXM4-40GB", "nvidia.com/gpu.memory": "40960"}
T4 = {PRODUCT: "Tesla-T4", "nvidia.com/gpu.memory": "15360"}
KUEUE = {"kueue.x-k8s.io": "kueue.x-k8s.io/v1beta1"}


def node(name, labels=(), resources=None, taints=(), ready="True"):
    amounts = {"cpu": "8", **({GPU: "2"} if resources is None else resources)}
    status = {"capacity": amounts, "allocatable": amounts}
    status["conditions"] = [{"type": "Ready", "status": ready}]
    spec = {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]}
    return {"metadata": {"name": name, "labels": dict(labels)}, "spec": spec, "status": status}


def cloud(*groups, nodes=()):
    """A cluster with these API groups, whose first node has no GPU."""
    return ClusterSurvey([node("cpu", (), {}), *nodes], groups={g: f"{g}/v1" for g in groups})


def gb(size):
    return {"memory_mib": size * 1024, "memory_is_nominal": True}


class Sent:
    """What would be sent for a job that asks for these GPUs."""

    def __init__(self, survey, *models, force=False, keys=(), **gpus):
        survey = ClusterSurvey(survey) if isinstance(survey, list | None) else survey
        job = Job(command="true", gpus=GpuRequest(models=models, **gpus), **dict(keys))
        run, settings = Run(id="1", token="t0ken", job=job), KubernetesSettings()
        steered = steering.decide(job, settings, survey, force=force)
        self.job = job_manifest.job_manifest(run, settings, steered, has_depot=False)
        self.pod = self.job["spec"]["template"]["spec"]
        self.limits = self.pod["containers"][0]["resources"].get("limits", {})
        self.claim = steering.claim_template(run, steered)
        self.warnings = " ".join(steered.gpus.warnings) if steered.gpus else ""
        launcher = job_manifest.scripts(run, steered, has_depot=False)["launch.sh"]
        [self.sharing_nodes] = re.findall(r"_hook_sharing_nodes=('.*?'|\S*)", launcher)
        self.checks_model = "_gl_models='.*'" not in launcher

    def admits(self, labels):
        def passes(key, operator, values=()):
            if operator in ("In", "NotIn"):
                return (labels.get(key) in values) == (operator == "In")
            if operator == "DoesNotExist":
                return key not in labels
            low, high = (values[0], labels.get(key))[:: 1 if operator == "Gt" else -1]
            return key in labels and int(low) < int(high)

        required = self.pod.get("affinity", {}).get("nodeAffinity", {}).values()
        terms = [term for each in required for term in each["nodeSelectorTerms"]] or [{}]
        return self.pod.get("nodeSelector", {}).items() <= labels.items() and any(
            all(passes(**test) for test in term.get("matchExpressions", ())) for term in terms
        )


LABELS = {  # of a node with a T4, and of one with an A100 of 80 GB
    "gke": ({GKE: "nvidia-tesla-t4"}, {GKE: "nvidia-a100-80gb"}),
    "karpenter": (
        {KARPENTER_AWS: "t4"},
        {KARPENTER_AWS: "a100", "karpenter.k8s.aws/instance-gpu-memory": "81920"},
    ),
    "eks": ({MACHINE: "g4dn.xlarge"}, {MACHINE: "p4de.24xlarge"}),
    "aks": (
        {MACHINE: "Standard_NC4as_T4_v3", "accelerator": "nvidia"},
        {MACHINE: "standard_nc24ads_a100_v4", "accelerator": "nvidia"},
    ),
    "own": ({"example.org/gpu-type": "t4"}, {"example.org/gpu-type": "A100_80GB"}),
    "mixed": (T4, {GKE: "nvidia-a100-80gb"}),
    "only-product": ({PRODUCT: "Tesla-T4"}, {PRODUCT: "NVIDIA-A100-SXM4-80GB"}),
}


@pytest.mark.parametrize(("small", "large"), LABELS.values(), ids=LABELS)
def test_any_label_that_names_a_card_steers_the_job(small, large):
    nodes = [node("a", small), node("b", large)]
    for sent in (Sent(nodes, "A100"), Sent(nodes, **gb(80)), Sent(nodes, min_capability=(8, 0))):
        assert (sent.admits(small), sent.admits(large), sent.warnings) == (False, True, "")
    assert Sent(nodes, "turing").admits(small) and not Sent(nodes, "turing").admits(large)
    if KARPENTER_AWS in small:  # which can add other nodes
        assert Sent(nodes, "H100").admits({KARPENTER_AWS: "h100"})
    else:
        with pytest.raises(Refused, match="H100"):
            Sent(nodes, "H100")


def test_a_site_s_word_is_sent_as_it_is_and_not_checked_on_the_node():
    labels = {"lab.example/gpu-class": "Heron", **A100}
    sent = Sent([node("a", labels), node("b", A100)], "heron")
    assert (sent.admits(labels), sent.admits(A100), sent.checks_model) == (True, False, False)
    assert Sent([node("a", labels)], "A100").checks_model
    for word in ("nvidia-tesla-a100", "nvidia-h100-mega-80gb", "nvidia-x9000"):
        sent = Sent(cloud("networking.gke.io"), word)
        assert (sent.pod["nodeSelector"], sent.checks_model) == ({GKE: word}, False)
        assert Sent(None, word).admits({GKE: word})


def test_a_card_that_no_label_names_is_checked_on_the_node():
    sent = Sent([node("a", T4), node("b")], "A100")
    assert (sent.admits(T4), sent.admits({}), sent.checks_model) == (False, True, True)
    assert "no label is known" in sent.warnings
    assert not Sent([node("a", A100), node("b")], "A100").admits({})


def test_a_user_who_sees_no_nodes_asks_in_every_known_label():
    sent = Sent(None, "T4")
    assert all(map(sent.admits, (T4, {GKE: "nvidia-tesla-t4"}, {KARPENTER_AWS: "t4"})))
    assert not any(map(sent.admits, (A100, {GKE: "nvidia-l4"}, {})))


@pytest.mark.parametrize(
    ("group", "fitting", "small"),
    [
        ("networking.gke.io", {GKE: "nvidia-a100-80gb"}, {GKE: "nvidia-tesla-a100"}),
        ("karpenter.k8s.aws", {MACHINE: "p4de.24xlarge"}, {MACHINE: "p4d.24xlarge"}),
        ("vpcresources.k8s.aws", {MACHINE: "p4de.24xlarge"}, {MACHINE: "p4d.24xlarge"}),
        ("karpenter.azure.com", {MACHINE: "Standard_NC24ads_A100_v4"}, {MACHINE: "Standard_D4"}),
    ],
)
def test_from_zero_only_labels_that_the_autoscaler_knows_are_used(group, fitting, small):
    sent = Sent(cloud(group), "A100", cuda=(12, 0), **gb(80))
    assert (sent.admits(fitting), sent.admits(small), sent.warnings) == (True, False, "")
    assert "nvidia.com" not in json.dumps(sent.pod.get("affinity"))


def test_a_cluster_that_may_grow_or_shows_no_gpu_refuses_nothing():
    growing = ClusterSurvey([node("a", T4)], has_autoscaler=True)
    sent = Sent(growing, "H100", count=8, keys={"cpus": 99})
    assert (sent.limits, sent.admits(T4), sent.admits({})) == ({GPU: 8}, False, True)
    assert "waits for one" in Sent([node("cpu", (), {})]).warnings
    assert Sent([node("a", T4, ready="False")], "T4").admits(T4)
    assert Sent([node("a", T4), node("b", A100, {GPU: "0"})], "A100").admits(A100)
    forced = Sent([node("a", {GKE: "nvidia-tesla-t4"})], "L4", force=True)
    assert forced.pod["nodeSelector"] == {GKE: "nvidia-l4"}


@given(st.sampled_from([*card_labels.CLOUD_LABELS, "aws", "azure"]), st.integers(8, 200))
def test_no_card_of_a_cloud_that_is_too_small_is_admitted(name, size):
    survey = ClusterSurvey([])
    survey.cloud, survey.may_grow = name, True
    sent = Sent(survey, memory_mib=size * 1024)
    for card in card_labels.cards_of_cloud(name):
        if not sent.warnings:
            assert sent.admits(dict(card.labels)) == (card.gpu.memory_mib >= size * 1024)


@pytest.mark.parametrize(
    ("labels", "resource", "told"),
    [
        ({"gpulane/shares": "4"}, GPU, "1,"),
        ({"nvidia.com/gpu.replicas": "4"}, GPU, "1,"),
        ({}, "nvidia.com/gpu.shared", "1,1"),
        ({}, GPU, ","),
    ],
)
def test_the_sampler_is_told_on_which_nodes_a_card_is_shared(labels, resource, told):
    sent = Sent([node("gpu1", T4 | labels, {resource: "8"}), node("gpu", T4, {resource: "2"})])
    ask = 'GPULANE_HOST={}; before_unit 0; printf %s "$gpulane_gpus_are_shared"'
    script = f"_hook_sharing_nodes={sent.sharing_nodes}\n{job_manifest.script('hooks.sh')}\n"
    script += f"({ask.format('gpu1')}); printf ,; ({ask.format('gpu')})"
    assert subprocess.check_output(["sh", "-c", script], text=True) == told


def test_a_job_with_two_gpus_keeps_off_the_cards_that_a_cluster_file_shares():
    labels = T4 | {"gpulane/shares": "4"}
    shared, whole = node("a", labels, {GPU: "8"}), node("b", T4)
    assert "shared" in Sent([shared]).warnings and Sent([shared, whole]).admits(labels)
    for models in ((), ("T4",)):
        sent = Sent([shared, whole], *models, count=2)
        assert sent.admits(T4) and not sent.admits(labels) and not sent.warnings
    with pytest.raises(Refused, match="that aren't shared"):
        Sent([shared], count=2)


def test_a_renamed_resource_is_asked_for_only_where_it_is_the_one_that_fits():
    nodes = [
        node("a", T4, {GPU: "2", "nvidia.com/rdma0": "9", "nvidia.com/gpumem": "99"}),
        node("b", A100, {"nvidia.com/a100": "4", GPU: "0"}),
        node("c", (), {"nvidia.com/rtxa6000": "1"}),
        node("d", {PRODUCT: "NVIDIA-L4-SHARED"}, {"nvidia.com/gpu.shared": "8"}),
        node("e", {PRODUCT: "NVIDIA-H200"}, {"nvidia.com/large": "1"}),
    ]
    assert Sent(nodes).limits == {GPU: 1}
    assert Sent(nodes, "A100").limits == {"nvidia.com/a100": 1}
    assert Sent(nodes, count=3).limits == {"nvidia.com/a100": 3}
    assert Sent(nodes, "A6000").limits == {"nvidia.com/rtxa6000": 1}
    assert Sent(nodes, "H200").limits == Sent(nodes, "large").limits == {"nvidia.com/large": 1}
    assert not Sent(nodes, "large").checks_model
    shared = Sent(nodes, "L4")
    assert shared.limits == {"nvidia.com/gpu.shared": 1} and "shared" in shared.warnings
    assert "nvidia.com/a100" in [each["key"] for each in Sent(nodes, "A100").pod["tolerations"]]
    both = [node("a", A100, {GPU: "1", "nvidia.com/a100": "1"})]
    assert (Sent(both, "A100").limits, Sent(both, "a100").limits) == (
        {GPU: 1},
        {"nvidia.com/a100": 1},
    )
    with pytest.raises(Refused, match="the largest has 4"):
        Sent(nodes, count=5)


@pytest.mark.parametrize("profile", ["1g.10gb", "1g.10gb+me", "1g.24gb+gfx", "1c.3g.40gb"])
def test_a_mig_profile_has_its_resource(profile):
    resource = f"nvidia.com/mig-{profile.replace('+', '.')}"
    nodes = [node("a", A100, {"nvidia.com/mig-2g.20gb": "1", resource: "3", GPU: "1"})]
    for seen in (nodes, None):
        sent = Sent(seen, profile)
        assert sent.limits == {resource: 1} and sent.admits(A100)


def test_slices_that_are_offered_as_gpus_are_told_by_their_labels():
    single = {PRODUCT: "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}
    on_gke = {GKE: "nvidia-tesla-a100", card_labels.GKE_SLICE: "1g.5gb"}
    for sliced, whole in [(single, A100), (on_gke, {GKE: "nvidia-tesla-a100"})]:
        nodes = [node("a", sliced), node("b", whole)]
        piece, card = Sent(nodes, "1g.5gb"), Sent(nodes, "A100")
        assert (piece.limits, piece.admits(sliced), piece.admits(whole)) == ({GPU: 1}, True, False)
        assert (card.admits(sliced), card.admits(whole)) == (False, True)


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_claims_are_made_in_the_cluster_s_own_version(version):
    def device(name, **facts):
        details = {"attributes": {key: {"string": value} for key, value in facts.items()}}
        return {"name": name, **(details if version == "v1" else {"basic": details})}

    def listing(generation, *entries):
        pool = {"name": "a", "generation": generation}
        return {"spec": {"driver": devices.DRIVER, "pool": pool, "devices": entries}}

    card = device("x", type="gpu", productName='NVIDIA H100 "NVL"')
    piece = device("y", type="mig", productName="NVIDIA A30", profile="1g.6gb")
    slices = [listing(1, device("z", productName="Tesla T4")), listing(2, card, piece)]
    groups = {devices.GROUP: f"{devices.GROUP}/{version}"}
    survey = ClusterSurvey([node("a", (), {})], groups=groups, slices=slices)
    for model, name, device_class in [
        ("H100", 'NVIDIA H100 "NVL"', "gpu.nvidia.com"),
        ("1g.6gb", "NVIDIA A30 1g.6gb", "mig.nvidia.com"),
    ]:
        sent = Sent(survey, model)
        [request] = sent.claim["spec"]["spec"]["devices"]["requests"]
        asked = request["exactly"] if version == "v1" else request
        assert (sent.claim["apiVersion"], sent.limits) == (groups[devices.GROUP], {})
        assert asked["deviceClassName"] == device_class
        assert asked["selectors"][0]["cel"]["expression"].endswith(json.dumps([name]))
    with pytest.raises(Refused, match="T4"):
        Sent(survey, "T4")


def test_kueue_may_admit_a_sweep_in_part():
    def least(survey, **keys):
        annotations = Sent(survey, keys=keys).job["metadata"].get("annotations", {})
        return annotations.get("kueue.x-k8s.io/job-min-parallelism")

    queued = {"kubernetes": ("job: {metadata: {labels: {kueue.x-k8s.io/queue-name: lab}}}",)}
    assert (
        least(None, array=20, native=queued) == least(ClusterSurvey(groups=KUEUE), array=2) == "1"
    )
    # Kueue refuses the annotation on a Job of one Pod.
    assert least(None, array=20) is least(None, array=20, max_parallel=1, native=queued) is None


@pytest.mark.parametrize(
    ("taint", "is_drain"),
    [
        ("nvidia.com/gpu=present", False),
        ("node.kubernetes.io/gpu=true", False),
        ("node.kubernetes.io/instance-type=g4dn.xlarge", False),
        ("karpenter.sh/capacity-type=spot", False),
        ("dedicated=startup-lab", False),
        ("project=structure-determination", False),
        ("node.kubernetes.io/memory-pressure=", True),
        ("node.kubernetes.io/network-unavailable=", True),
        ("node.kubernetes.io/out-of-service=x", True),
        ("node.cloudprovider.kubernetes.io/uninitialized=true", True),
        ("karpenter.sh/disrupted=", True),
        ("example.org/startup-taint=", True),
        ("cloud.google.com/impending-node-termination=", True),
        ("dedicated=maintenance", True),
    ],
)
def test_a_sites_lasting_taint_is_no_drain(taint, is_drain):
    key, _, value = taint.partition("=")
    tainted = node("a", taints=[key])
    tainted["spec"]["taints"][0]["value"] = value
    assert bool(nodes.why_drained(tainted)) == is_drain
    assert bool(nodes.why_closed(tainted, ())) != is_drain


TAINTED = "1 node(s) had untolerated taint(s)"
TOO_FEW = "1 Insufficient nvidia.com/gpu"


@pytest.mark.parametrize(
    ("verdict", "survey", "is_permanent"),
    [
        (TAINTED, [node("a", taints=["lab"])], True),
        (TAINTED, [node("a", taints=["lab", "node.kubernetes.io/not-ready"])], True),
        (TAINTED, [node("a", taints=["node.kubernetes.io/disk-pressure"])], False),
        (TAINTED, [node("a", taints=["node.cilium.io/agent-not-ready"])], False),
        (TAINTED, [node("a")], False),
        (TAINTED, None, False),
        ("1 node(s) had untolerated taint {node.kubernetes.io/not-ready: }", None, False),
        (TOO_FEW, [node("a", T4, {GPU: "1"})], True),
        (TOO_FEW, [node("a", T4, {GPU: "0"})], False),
        (TOO_FEW, [node("a", T4, {GPU: "2"})], False),
        (TOO_FEW, cloud("karpenter.sh"), False),
        ("1 cannot allocate all claims. still not schedulable,", [node("a")], False),
    ],
)
def test_a_pod_waits_while_a_node_may_come_back_or_be_added(verdict, survey, is_permanent):
    start, end = "0/1 nodes are available:", "1 Preemption is not helpful for scheduling."
    unplaced = {"type": "PodScheduled", "status": "False"}
    unplaced["message"] = f"{start} {verdict}. preemption: {start} {end}"
    pod = {
        "metadata": {"creationTimestamp": "2020-01-01T00:00:00Z"},
        "spec": {"containers": [{"resources": {"limits": {GPU: "2"}}}]},
        "status": {"conditions": [unplaced]},
    }
    survey = ClusterSurvey(survey) if isinstance(survey, list | None) else survey
    assert trouble.of_pod(pod, list, lambda: survey).is_permanent == is_permanent
    assert not trouble.of_pod(pod, list, lambda: survey, is_patient=True).is_permanent
